"""Follows one kernel's part of a graph, from the tensors that were in memory to the one that it stores."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch, settings, tensors
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.bounds.rules import bound, may_be_bounded, scaled
from torchverdict.judge.kernels.bounds.selections import reinterpreted
from torchverdict.judge.kernels.intervals import FUNCTION_ERROR, SIXTEEN_BITS, Interval, Unbounded, held_as
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.memory import RunMemory, Stored
from torchverdict.judge.kernels.slabs import Slab
from torchverdict.operators import philox
from torchverdict.operators.rule import SUMS, Arguments, Bounds, Kind
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import map_nested

# Eager mode may refuse a dtype, or an index at the end of its bounds.
_REFUSALS = (RuntimeError, IndexError, TypeError, OverflowError)
# Returns the value of a node's operand in the given registers.
Operand = Callable[["Registers", Node], Any]
# A template may round a convolution before it adds the bias, and truncate or round float32 factors to TF32. Some
# functions may flush a subnormal argument to zero.
_OPEN_ON_GPU = BEFORE_BIAS, TO_TF32, TO_NEAREST, FLUSH = "before bias", "to TF32", "to nearest", "flush"


class Choice(NamedTuple):
    """One place where a kernel may round or not. Loops that share a node can differ in this."""

    # The node whose buffer the loop fills.
    loop: Node
    node: Node
    # Its "result", the "numbers" among its arguments, its "operands", the "scaled" one, or a "load" of its buffer.
    # On a GPU also one of _OPEN_ON_GPU.
    what: str

    def is_open(self, memory: RunMemory) -> bool:
        """Tell whether a correct kernel may go either way here.

        It is up to its code whether it reloads what it has stored, and whether it keeps a rounding that was asked for.
        """
        if self.what in _OPEN_ON_GPU:
            return True
        if self.what == "load":
            return memory.layout.share_kernel(self.node, self.loop)
        return self.node in memory.rounded or provenance.rounds_like_eager(self.node)


class Registers:
    """Computes bounds on the values that a correct kernel holds on its way to one stored tensor.

    A kernel is expected to round only what passes through memory. In the `switched` choices it does the opposite.
    """

    _may_accuse = True
    # About this many bytes are alive for each element of an operand.
    _BYTES_EACH = 96

    def __init__(self, memory: RunMemory, target: Node, switched: frozenset[Choice] = frozenset()) -> None:
        """Set up registers for computing what is stored for `target`."""
        self._memory, self._target, self._switched = memory, target, switched
        self._facts = memory.plan.facts
        self._shared: dict[tuple[Node, ...], Any] = {}
        self._contents: dict[Node, Interval] = {}
        # Registers for a slab hold only that part of each value, and get whole values from `_whole`.
        self._slab: Slab | None = None
        self._whole: Registers | None = None
        self.computed: set[Node] = set()
        # The choices met so far, in order.
        self.choices: dict[Choice, None] = {}
        # The number of terms of each sum on the way.
        self.terms = {0}
        # The same for the products that a template makes on tensor cores.
        self.depths = {0}

    def in_slab(self, slab: Slab | None) -> "Registers":
        """Return registers for one slab. They record the nodes, choices and sums that they meet in these."""
        if slab is None:
            return self
        part = copy.copy(self)
        part._slab, part._whole, part._shared = slab, self, {}
        return part

    def result_for(self, stored: Stored) -> Any:
        """Return the tensor's value before the kernel rounded it into memory, or raise Unbounded."""
        if stored.write is None:
            return self.compute(stored.node, stored.node)
        return self._view(stored.node, self._storage_after(stored.write))

    def compute(self, node: Node, loop: Node) -> Any:
        """Return the node's value as the loop that fills the buffer of `loop` computes it, or raise Unbounded."""
        if (node, loop) in self._shared:
            return self._shared[node, loop]
        if self._slab is None and (slabs := self._memory.slabs_of(node, self._target)):
            parts = (self.in_slab(slab).compute(node, loop) for slab in slabs)
            value = map_nested(functools.partial(_joined, slabs[0].split.dims[node]), *parts)
        else:
            # A sum is a loop of its own, even where its node stands for something made from it.
            own_loop, reader = node if self._facts[node].is_reduction else loop, self._facts[node].call
            value = self._call(node, own_loop, lambda registers, each: registers.operand(reader, each, own_loop))
            if node is not loop and (dtype := self._facts[node].dtype) in SIXTEEN_BITS:
                value = self._rounded(value, dtype, Choice(loop, node, "result"), node in self._memory.rounded)
        if len(node.users) > 1 or node is loop:
            self._shared[node, loop] = value
        return value

    def _call(self, node: Node, loop: Node, operand: Operand) -> Any:
        slab = self._slab
        if slab and node not in slab.split.operands:
            return self._part(
                node, self._from_whole((node, loop, node), lambda whole: whole._call(node, loop, operand))
            )
        if node in self._memory.without_bias:
            product = self._memory.in_registers(self._memory.without_bias[node], self._BYTES_EACH)
            return self._with_bias(node, product, operand(self, provenance.arguments_of(node)["bias"]))
        facts, given = self._facts[node], {}
        call, op, example = facts.call, facts.op, facts.example
        if call.op != "call_function" or not self._can_follow(call, is_one_item=call is not node):
            raise Unbounded
        for source in facts.sources:
            if slab and source not in slab.split.operands[node]:
                given[source] = self._from_whole((node, loop, source), functools.partial(_take, operand, source))
            else:
                given[source] = operand(self, source)
        args, kwargs = map_arg(facts.operands, given.__getitem__)
        try:
            if example is None or not isinstance(op, dispatch.Operator):
                return op(*(each.low if isinstance(each, Interval) else each for each in args), **kwargs)
            arguments = self._with_numbers(call, op, dispatch.by_name(op, args, kwargs), loop)
            if facts.rule.draws_from_seed:
                value = self._drawn(node, arguments)
            elif op.is_view and "dtype" in arguments:
                value = reinterpreted(arguments["self"], _example_of_self(call).dtype, example.dtype)
            else:
                sizes = {name: slab.shape_of(node) for name in arguments.keys() & {"size", "shape"}} if slab else {}
                apply = self._apply if example.is_cpu else functools.partial(self._apply_on_gpu, loop)
                value = apply(call, op, arguments | sizes, example.dtype)
        except _REFUSALS as error:
            raise Unbounded from error
        if isinstance(value, Interval):
            self._memory.require_room(value.low.numel() * self._BYTES_EACH, value.low.device)
        self.computed.add(call)
        return value

    def _from_whole(self, key: tuple[Node, ...], work: Callable[["Registers"], Any]) -> Any:
        """Have the registers for whole values do some work, once for all slabs."""
        assert self._whole is not None
        if key not in self._whole._shared:
            self._whole._shared[key] = work(self._whole)
        return self._whole._shared[key]

    def _part(self, node: Node, whole: Any) -> Any:
        slab = self._slab
        return map_nested(lambda each: each.map(functools.partial(slab.of, node)), whole) if slab else whole

    def _load(self, node: Node) -> Any:
        value = self._memory.values[node]
        # A weight that a library has packed is for that library to read.
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return value
        return self._memory.in_registers(self._slab.of(node, value) if self._slab else value, self._BYTES_EACH)

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        if rule_of(op).reads_storage:
            arguments = arguments | {"self": _laid_out_like(arguments["self"], _example_of_self(node))}
        return bound(op, arguments, dtype)

    def _apply_on_gpu(self, loop: Node, node: Node, op: dispatch.Operator, given: Arguments, dtype: torch.dtype) -> Any:
        rule = rule_of(op)
        # Checking for subnormal values syncs with the device, which a first estimate must not do.
        may_flush = rule.flushes and (self._may_accuse or self._switched) and dtype is not torch.float64
        if may_flush and given["self"].has_subnormals() and self._chooses(Choice(loop, node, FLUSH), False):
            given = given | {"self": given["self"].flushed()}
        if rule.bounds is not Bounds.MATRIX_PRODUCT or not dtype.is_floating_point or self._is_library_call(node):
            return self._apply(node, op, given, dtype)
        uses_tf32 = _may_use_tf32(node) and self._chooses(Choice(loop, node, TO_TF32), True)
        if uses_tf32:
            cut = functools.partial(Interval.in_tf32, to_nearest=self._chooses(Choice(loop, node, TO_NEAREST), False))
            given = given | {
                name: cut(it) for name, it in given.items() if isinstance(it, Interval) and name != rule.bias
            }
        if uses_tf32 or dtype in SIXTEEN_BITS:
            self.depths.add(estimates.depth_of(op, given))
        has_bias = rule.kind is Kind.CONVOLUTION and given["bias"] is not None
        if has_bias and dtype in SIXTEEN_BITS and self._chooses(Choice(loop, node, BEFORE_BIAS), True):
            return self._with_bias(
                node, self._apply(node, op, given | {"bias": None}, dtype).rounded(dtype), given["bias"]
            )
        return self._apply(node, op, given, dtype)

    def _is_library_call(self, node: Node) -> bool:
        return node in self._memory.layout.library_calls

    def slack(self, dtype: torch.dtype) -> float:
        """Return how far from an estimate a right value may be, after the sums that were met on the way."""
        return estimates.slack_for(max(self.terms), dtype, max(self.depths))

    def _can_follow(self, node: Node, is_one_item: bool) -> bool:
        facts = self._facts[node]
        if not isinstance(op := facts.op, dispatch.Operator):
            return provenance.is_plain_python(node)
        if dispatch.is_loop(op) and (dispatch.declared_writes(op) or not is_one_item):
            return False
        gives_size = facts.example is None and not facts.rule.tells_python
        return dispatch.is_pytorchs(op) and (gives_size or facts.rule.draws_from_seed or self._can_apply(op, node))

    def _can_apply(self, op: dispatch.Operator, node: Node) -> bool:
        example, setting = provenance.first_result(node), rule_of(op).precision_setting
        if example is None or setting is None:
            return may_be_bounded(op)
        # A library may round inside a product, and so may a CPU's template. How Triton's does is known.
        if example.dtype is torch.float32 and settings.reduced_float32(setting, example.device):
            return may_be_bounded(op) and not (example.is_cpu or self._is_library_call(node))
        is_coarse = setting == "matmul" and settings.sums_in_low_precision(example.dtype, example.device)
        return may_be_bounded(op) and not (is_coarse and self._is_library_call(node))

    def _drawn(self, node: Node, arguments: Arguments) -> Interval:
        generator, seed, shape = self._memory.plan.generators[node], arguments["seed"].low, arguments["size"]
        # Triton's generators are known only from their source, which is too little to accuse a kernel.
        if generator is None or (self._may_accuse and generator != "cpp"):
            raise Unbounded
        axes = [torch.arange(size, device=seed.device) for size in shape]
        grids = torch.meshgrid(axes, indexing="ij") if axes else ()
        steps = torch.empty(shape, device="meta").stride()
        parts = (self._slab.of(node, each) if self._slab else each for each in grids)
        positions = sum((each * step for each, step in zip(parts, steps, strict=True)), seed.new_zeros(()))
        value = Interval.exactly(philox.drawn(generator, arguments, seed, positions))
        is_rounded = self._may_accuse and arguments.get("mode") == "randn"
        return value.widened(value.size() * FUNCTION_ERROR) if is_rounded else value

    def _with_bias(self, node: Node, product: Interval, bias: Interval) -> Any:
        by_channel = bias.map(lambda end: end.view(-1, *[1] * (product.low.dim() - 2)))
        self.computed.add(node)
        return self._apply(node, torch.ops.aten.add.Tensor, {"self": product, "other": by_channel}, product.dtype)

    def _with_numbers(self, node: Node, op: dispatch.Operator, arguments: Arguments, loop: Node) -> Arguments:
        if (dtype := self._facts[node].sixteen_bits) is None:
            return arguments
        numbers = {name: each for name, each in arguments.items() if type(each) in (int, float)}
        held = {name: held_as(each, dtype) for name, each in numbers.items() if dispatch.is_scalar(op, name)}
        changed = {name: each for name, each in held.items() if each != numbers[name]}
        is_rounded = changed and self._chooses(Choice(loop, node, "numbers"), self._facts[node].dtype is torch.bool)
        arguments = arguments | changed if is_rounded else arguments
        is_scaled = arguments.get("alpha", 1) != 1 and "other" in arguments
        if is_scaled and self._chooses(Choice(loop, node, "scaled"), node in self._memory.rounded):
            alpha = arguments["alpha"]

            def term(other: Any) -> Any:
                if isinstance(other, Interval):
                    return scaled(other, alpha).rounded(dtype)
                return held_as(other * alpha, dtype)

            return arguments | {"other": map_nested(term, arguments["other"]), "alpha": 1}
        return arguments

    def operand(self, node: Node, source: Node, loop: Node) -> Any:
        # For one result of several, the `getitem` node itself decides whether it is in memory.
        is_loaded = (node, source) in self._memory.loads and node.target is not operator.getitem
        value = self._read(source, node, loop, is_loaded)
        facts, own_dtype = self._facts[node], self._facts[source].dtype
        if facts.rounds_like_eager and own_dtype in SIXTEEN_BITS:
            return self._rounded(value, own_dtype, Choice(loop, node, "operands"), True)
        dtype = facts.sixteen_bits
        if dtype and facts.is_pointwise and own_dtype not in (dtype, torch.bool) and not facts.is_cast:
            return self._rounded(value, dtype, Choice(loop, node, "operands"), facts.rounds_like_eager)
        return value

    def _read(self, node: Node, reader: Node, loop: Node, is_loaded: bool) -> Any:
        memory = self._memory
        if write := memory.layout.last_write(node, reader):
            whole = self._whole or self
            return self._part(node, whole._view(node, whole._read_back(write, provenance.base_of(node), loop)))
        if node in memory.values and node not in memory.generated:
            return self._load(node)
        if self._facts[node].is_view and not (is_loaded and node in memory.values):
            # A view computes nothing, so what counts is whether its base was in memory when the reader ran.
            return self._call(node, loop, lambda registers, each: registers._read(each, reader, loop, is_loaded))
        if not is_loaded:
            return self.compute(node, loop)
        dtype = self._facts[node].dtype
        # Within one loop, a value that has just been stored is still in its register.
        if dtype in SIXTEEN_BITS:
            is_in_register = memory.layout.share_loop(node, loop) and not self._facts[node].rounds_like_eager
            if self._chooses(Choice(loop, node, "load"), is_in_register):
                return self.compute(node, node)
        if node in memory.values:
            return self._load(node)
        if node in memory.released:
            raise Unbounded
        return _stored_as(self._compute_unseen(node), dtype)

    def _compute_unseen(self, node: Node) -> Any:
        """Compute a value that was in memory, but was gone before a tap could read it."""
        is_from_library = self._is_library_call(provenance.producer_of(node))
        is_narrow = self._facts[node].dtype in SIXTEEN_BITS and node not in self._memory.without_bias
        if self._may_accuse and is_from_library and is_narrow:
            raise Unbounded  # bounds are for float32, and a library may work in 16 bits
        return self.compute(node, node)

    def _read_back(self, write: Node, base: Node, loop: Node) -> Interval:
        """Return the whole storage of `base`, which `write` wrote to, as a later loop loads it."""
        dtype = self._facts[write].dtype
        if dtype in SIXTEEN_BITS and self._chooses(Choice(loop, write, "load"), False):
            return self._storage_after(write)
        if (written := self._memory.written.get(write, {}).get(base)) is not None:
            return self._memory.in_registers(written, self._BYTES_EACH)
        contents: Interval = _stored_as(self._storage_after(write), dtype)
        return contents

    def _storage_after(self, write: Node) -> Interval:
        """Return the whole storage that `write` writes to, with the new values in their places and not yet rounded."""
        if write not in self._contents:
            base, dtype = provenance.base_of(write), self._facts[write].dtype
            if base is write or dtype is None or provenance.written_by(write) != [provenance.aliased_by(write)]:
                raise Unbounded
            before, values = self._read(base, write, write, is_loaded=True), self._compute_unseen(write)
            shape = before.low.shape
            numbers = Interval.exactly(torch.arange(shape.numel(), device=before.low.device).view(shape))
            given = {"self": before.map(torch.flatten), "indices": [self._view(write, numbers)], "values": values}
            with _as_unbounded():
                after = self._apply(write, torch.ops.aten.index_put.default, given, dtype)
            self._contents[write] = after.map(lambda end: end.view(shape))
        return self._contents[write]

    def _view(self, node: Node, storage: Interval) -> Any:
        """Take the views that lead from a storage to the node."""
        if (aliased := provenance.aliased_by(node)) is None:
            return storage
        inner, op = self._view(aliased, storage), node.target
        if provenance.written_by(node):
            return inner
        args, kwargs = map_arg((node.args[1:], node.kwargs), lambda size: self.operand(node, size, node))
        if op is operator.getitem:
            return inner[args[0]]
        if self._facts[node].dtype is not _example_of_self(node).dtype or not callable(op):
            raise Unbounded
        with _as_unbounded():
            inner = _laid_out_like(inner, _example_of_self(node)) if rule_at(node).reads_storage else inner
            low = op(inner.low, *args, **kwargs)
            return map_nested(Interval, low, low if inner.is_exact else op(inner.high, *args, **kwargs))

    def _rounded(self, value: Any, dtype: torch.dtype, choice: Choice, is_expected: bool) -> Any:
        return value.rounded(dtype) if isinstance(value, Interval) and self._chooses(choice, is_expected) else value

    def _chooses(self, choice: Choice, is_expected: bool) -> bool:
        self.choices[choice] = None
        return is_expected != (choice in self._switched)


class EstimatedRegisters(Registers):
    """Registers that hold one estimate in place of each pair of bounds."""

    _may_accuse = False
    _BYTES_EACH = 16

    def compute(self, node: Node, loop: Node) -> Any:
        if self._slab or self._facts[node].rule.bounds is not Bounds.VARIANCE:
            return super().compute(node, loop)
        # A variance is slow, and a normalisation stores two or three buffers from it, one after the other.
        known = self._memory.latest_variance
        if node not in known or type(self) is not EstimatedRegisters:
            registers = EstimatedRegisters(self._memory, self._target)
            known.clear()
            known[node] = Registers.compute(registers, node, loop), registers
        value, registers = known[node]
        self.computed |= registers.computed
        self.terms |= registers.terms
        self.depths |= registers.depths
        return value

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        result = estimates.estimate(op, arguments, dtype)
        if estimates.adds_up(op):
            self.terms.add(estimates.terms_in(op, arguments, result))
        return result

    def _can_apply(self, op: dispatch.Operator, node: Node) -> bool:
        return estimates.may_be_estimated(op)


class TermRegisters(EstimatedRegisters):
    """Registers that give, for a stored sum, the size of its terms in place of its value."""

    _sum: Node

    @classmethod
    def of(cls, memory: RunMemory, target: Node) -> "TermRegisters | None":
        """Return None unless the target is a sum, or a view or a cast of one."""
        registers = cls(memory, node := target)
        while node.all_input_nodes and (provenance.is_view(node) or memory.plan.facts[node].is_cast):
            node = node.all_input_nodes[0]
        registers._sum = node
        return registers if rule_at(node).kind in SUMS else None

    def _apply(self, node: Node, op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
        if node is not self._sum:
            return super()._apply(node, op, arguments, dtype)
        return estimates.size_of_terms(op, arguments, dtype)


@contextlib.contextmanager
def _as_unbounded() -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        raise Unbounded from error


def _may_use_tf32(product: Node) -> bool:
    example, setting = provenance.first_result(product), rule_at(product).precision_setting
    assert example is not None and setting is not None
    return example.dtype is torch.float32 and settings.reduced_float32(setting, example.device) is not None


def _take(operand: Operand, source: Node, registers: Registers) -> Any:
    return operand(registers, source)


def _joined(dim: int, *parts: Interval) -> Interval:
    low = torch.cat([each.low for each in parts], dim)
    return Interval(low, low if all(each.is_exact for each in parts) else torch.cat([each.high for each in parts], dim))


def _stored_as(value: Any, dtype: torch.dtype | None) -> Any:
    return value.rounded(dtype) if dtype in SIXTEEN_BITS and isinstance(value, Interval) else value


def _example_of_self(node: Node) -> torch.Tensor:
    example = provenance.first_result(node.all_input_nodes[0])
    assert example is not None
    return example


def _laid_out_like(value: Interval, example: torch.Tensor) -> Interval:
    """Give the ends the strides that the graph has for them, if its tensor is a whole storage of fixed size."""
    is_fixed = all(type(each) is int for each in (*example.shape, *example.stride(), example.storage_offset()))
    if not is_fixed or example.storage_offset() or tensors.end_of(example) != example.numel():
        raise Unbounded
    return value.map(lambda end: tensors.copy_in_layout(end, end.dtype, example.stride()))
