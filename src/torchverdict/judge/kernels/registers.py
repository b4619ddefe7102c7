"""Follows one kernel's part of a graph, from the tensors that were in memory to the one that it stores."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict.compat import dispatch, provenance
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS, Interval, Unbounded, bound, may_be_bounded, product
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.memory import RunMemory
from torchverdict.operators.rule import SUMS, Arguments, Bounds
from torchverdict.operators.table import rule_of


class Choice(NamedTuple):
    """One place where a kernel may round to 16 bits or not. Loops that share a node can differ in this."""

    # The node whose buffer the loop fills.
    loop: Node
    node: Node
    # Its "result", the "numbers" among its arguments, its "operands", the "scaled" one, or a "load" of its buffer.
    what: str

    def is_open(self, memory: RunMemory) -> bool:
        """Whether a kernel reads back what it has stored, or keeps a rounding that was asked for, is up to its code."""
        if self.what == "load":
            return memory.layout.share_kernel(self.node, self.loop)
        return self.node in memory.rounded or provenance.rounds_like_eager(self.node)


class Registers:
    """A kernel is expected to round only what passes through memory. In the `switched` choices it does the opposite."""

    def __init__(self, memory: RunMemory, switched: frozenset[Choice], coarse_products: set[torch.dtype]) -> None:
        """Libraries may round inside their products of the `coarse_products` dtypes, and in float32 templates too."""
        self._memory, self._switched, self._coarse_products = memory, switched, coarse_products
        self._shared: dict[tuple[Node, Node], Any] = {}
        self.computed: set[Node] = set()
        # Those met on the way, in order.
        self.choices: dict[Choice, None] = {}

    def compute(self, node: Node, loop: Node) -> Any:
        """Raises Unbounded."""
        if (node, loop) in self._shared:
            return self._shared[node, loop]
        # A sum is a loop of its own, even where its node stands for something made from it.
        own_loop = node if _is_reduction(node) else loop
        value = self._call(node, own_loop, lambda each: self.operand(node, each, own_loop))
        if node is not loop and (dtype := _dtype_of(node)) in SIXTEEN_BITS:
            value = self._rounded(value, dtype, Choice(loop, node, "result"), node in self._memory.rounded)
        if len(node.users) > 1 or node is loop:
            self._shared[node, loop] = value
        return value

    def _call(self, node: Node, loop: Node, operand: Callable[[Node], Any]) -> Any:
        op, example = node.target, provenance.first_result(node)
        if node in self._memory.without_bias:
            return self._with_bias(node, operand)
        if node.op != "call_function" or not self._can_follow(node):
            raise Unbounded
        args, kwargs = map_arg((node.args, node.kwargs), {each: operand(each) for each in node.all_input_nodes}.get)
        try:
            if example is None or not isinstance(op, dispatch.Operator):
                return op(*(each.low if isinstance(each, Interval) else each for each in args), **kwargs)  # type: ignore[operator]
            value = self._apply(
                node, op, self._with_numbers(node, op, dispatch.by_name(op, args, kwargs), loop), example.dtype
            )
        except (RuntimeError, IndexError, TypeError, OverflowError) as error:
            raise Unbounded from error
        if isinstance(value, Interval):
            self._memory.require_room(value.low.numel(), value.low.device)
        self.computed.add(node)
        return value

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        return bound(op, arguments, dtype)

    def _can_follow(self, node: Node) -> bool:
        if not isinstance(op := node.target, dispatch.Operator):
            return provenance.is_plain_python(node)
        gives_size = provenance.first_result(node) is None and not rule_of(op).tells_python
        return dispatch.is_builtin(op) and (gives_size or self._can_apply(op, node))

    def _can_apply(self, op: dispatch.Operator, node: Node) -> bool:
        if _bounds_of(node) is Bounds.PRODUCT and (dtype := _dtype_of(node)) in self._coarse_products:
            return dtype in SIXTEEN_BITS and node not in self._memory.layout.library_calls
        return may_be_bounded(op)

    def _with_bias(self, node: Node, operand: Callable[[Node], Any]) -> Any:
        product = self._memory.in_registers(node, self._memory.without_bias[node])
        bias = operand(provenance.arguments_of(node)["bias"])
        by_channel = bias.map(lambda end: end.view(-1, *[1] * (product.low.dim() - 2)))
        self.computed.add(node)
        return self._apply(node, torch.ops.aten.add.Tensor, {"self": product, "other": by_channel}, product.dtype)

    def _with_numbers(self, node: Node, op: dispatch.Operator, arguments: Arguments, loop: Node) -> Arguments:
        if (dtype := _sixteen_bits_at(node)) is None:
            return arguments
        numbers = {name: each for name, each in arguments.items() if type(each) in (int, float)}
        held = {name: _held(each, dtype) for name, each in numbers.items() if dispatch.is_scalar(op, name)}
        changed = {name: each for name, each in held.items() if each != numbers[name]}
        is_rounded = changed and self._takes(Choice(loop, node, "numbers"), _dtype_of(node) is torch.bool)
        arguments = arguments | changed if is_rounded else arguments
        if arguments.get("alpha", 1) != 1 and self._takes(Choice(loop, node, "scaled"), node in self._memory.rounded):
            other, alpha = arguments["other"], arguments["alpha"]
            scaled = (
                product(other, alpha).rounded(dtype) if isinstance(other, Interval) else _held(other * alpha, dtype)
            )
            return arguments | {"other": scaled, "alpha": 1}
        return arguments

    def operand(self, node: Node, source: Node, loop: Node) -> Any:
        # One result of several is in memory or not as a node of its own.
        is_loaded = (node, source) in self._memory.loads and node.target is not operator.getitem
        value = self._read(source, node, loop, is_loaded)
        own_dtype, dtype = _dtype_of(source), _sixteen_bits_at(node)
        is_converted = own_dtype not in (dtype, torch.bool) and torch.Tag.pointwise in getattr(node.target, "tags", ())
        if provenance.rounds_like_eager(node) and own_dtype in SIXTEEN_BITS:
            return self._rounded(value, own_dtype, Choice(loop, node, "operands"), True)
        if dtype and is_converted and not _is_cast(node):
            return self._rounded(value, dtype, Choice(loop, node, "operands"), provenance.rounds_like_eager(node))
        return value

    def _read(self, node: Node, reader: Node, loop: Node, is_loaded: bool) -> Any:
        memory = self._memory
        if memory.layout.is_overwritten(node, reader):
            raise Unbounded
        if node in memory.values and node not in memory.generated:
            return memory.load(node)
        is_view = provenance.is_view(node) or (node.target is operator.getitem and provenance.base_of(node) is not node)
        if is_view and not (is_loaded and node in memory.values):
            # It does nothing by itself, so what counts is whether its base was in memory when the reader came.
            return self._call(node, loop, lambda each: self._read(each, reader, loop, is_loaded))
        if not is_loaded:
            return self.compute(node, loop)
        dtype = _dtype_of(node)
        # Within one loop, a value that has just been stored is still in its register.
        is_in_register = memory.layout.share_loop(node, loop) and not provenance.rounds_like_eager(node)
        if dtype in SIXTEEN_BITS and self._takes(Choice(loop, node, "load"), is_in_register):
            return self.compute(node, node)
        if node in memory.values:
            return memory.load(node)
        value = self.compute(node, node)
        return value.rounded(dtype) if dtype in SIXTEEN_BITS and isinstance(value, Interval) else value

    def _rounded(self, value: Any, dtype: torch.dtype, choice: Choice, is_expected: bool) -> Any:
        return value.rounded(dtype) if isinstance(value, Interval) and self._takes(choice, is_expected) else value

    def _takes(self, choice: Choice, is_expected: bool) -> bool:
        self.choices[choice] = None
        return is_expected != (choice in self._switched)


class EstimatedRegisters(Registers):
    """With one value in place of each pair of bounds."""

    def __init__(self, memory: RunMemory) -> None:
        super().__init__(memory, frozenset(), set())
        # Of the longest sum on the way.
        self.terms = 0

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        result = estimates.estimate(op, arguments, dtype)
        self.terms = max(self.terms, estimates.terms_in(op, arguments, result))
        return result

    def _can_apply(self, op: dispatch.Operator, node: Node) -> bool:
        return estimates.may_be_estimated(op)


class TermRegisters(EstimatedRegisters):
    """For a stored sum, gives the size of its terms in place of its value."""

    def __init__(self, memory: RunMemory, stored: Node) -> None:
        super().__init__(memory)
        while stored.all_input_nodes and (provenance.is_view(stored) or _is_cast(stored)):
            stored = stored.all_input_nodes[0]
        if rule_at(stored).kind not in SUMS:
            raise Unbounded
        self._sum = stored

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        if node is not self._sum:
            return super()._apply(node, op, arguments, dtype)
        return estimates.size_of_terms(op, arguments, dtype)


def _bounds_of(node: Node) -> Bounds | None:
    return rule_at(node).bounds


def _is_reduction(node: Node) -> bool:
    return _bounds_of(node) in (Bounds.SUM, Bounds.VARIANCE)


def _is_cast(node: Node) -> bool:
    return _bounds_of(node) is Bounds.CAST


def _dtype_of(node: Node) -> torch.dtype | None:
    return getattr(provenance.first_result(node), "dtype", None)


def _sixteen_bits_at(node: Node) -> torch.dtype | None:
    """The 16-bit type in which eager mode would run it. A comparison has that of its operands."""
    dtypes = list(map(_dtype_of, (node, *node.all_input_nodes)))
    return next((each for each in (dtypes if dtypes[0] is torch.bool else dtypes[:1]) if each in SIXTEEN_BITS), None)


def _held(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
