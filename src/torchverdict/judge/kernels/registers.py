"""Follows one kernel's part of a graph, from the tensors that were in memory to the one that it stores."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict.compat import dispatch, provenance, taps, tensors
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS, Interval, Unbounded, bound, register_dtype
from torchverdict.tape import free_memory

# A node, and one of its inputs or None for its constants. These are the places where a kernel can round to 16 bits.
Edge = tuple[Node, Node | None]
# About this many bytes are alive for each element of an operand.
_WORKING_BYTES = 96


@dataclass
class GraphRun:
    """One run of a forward or backward graph, with tapped kernels."""

    lowered: taps.Lowered
    # Each input, and for a tensor the bytes that its storage held.
    inputs: list[tuple[Any, torch.Tensor | None]]
    random_state: list[torch.Tensor]
    # A buffer's last contents are the ones that its node stands for.
    buffers: dict[str, tuple[taps.Kernel, torch.Tensor]] = field(default_factory=dict)


class Memory:
    """What the run had in memory, by the graph's nodes."""

    def __init__(self, run: GraphRun) -> None:
        self.module = module = run.lowered.module
        self.order = {node: n for n, node in enumerate(module.graph.nodes)}
        self.kernels = {node: each for each in reversed(run.lowered.kernels) for node in each.origins}
        given = (value if initial is None else value[0] for value, initial in run.inputs)
        self.values: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
        self.values |= {node: provenance.constant_of(node) for node in module.graph.find_nodes(op="get_attr")}
        self.writers: dict[Node, taps.Kernel] = {}
        nodes = {node.name: node for node in self.order}
        writes = Counter(name for kernel in run.lowered.kernels for name in kernel.buffers)
        for name, (kernel, value) in run.buffers.items():
            node = nodes.get(kernel.buffers[name] or "")
            if node is not None and writes[name] == 1 and provenance.could_be_value_of(node, value):
                self.values[node], self.writers[node] = value, kernel
        self._first_writes = {
            provenance.base_of(each): n
            for node, n in reversed(self.order.items())
            for each in provenance.written_by(node)
        }

    def is_overwritten(self, node: Node, reader: Node) -> bool:
        return self._first_writes.get(provenance.base_of(node), math.inf) < self.order[reader]

    def load(self, node: Node) -> Any:
        value = self.values[node]
        if not isinstance(value, torch.Tensor):
            return value
        if not tensors.is_dense(value) or (example := provenance.first_result(node)) is None:
            raise Unbounded
        _require_room(value.numel(), example.device)
        return Interval.exactly(value.detach().to(example.device, register_dtype(value.dtype)))


class Registers:
    """A kernel is taken to round only what it passes through memory, and to do the opposite along `switched` edges."""

    def __init__(self, memory: Memory, kernel: taps.Kernel, switched: frozenset[Edge]) -> None:
        self._memory, self._kernel, self._switched = memory, kernel, switched
        self._fused = set(kernel.origins)
        self._shared: dict[Node, Any] = {}
        self.computed: set[Node] = set()
        # Those on the way that would make a difference if they were switched.
        self.edges: dict[Edge, None] = {}

    def compute(self, node: Node) -> Any:
        """Raises Unbounded."""
        if node in self._shared:
            return self._shared[node]
        if node.op != "call_function":
            raise Unbounded
        try:
            value = self._call(node)
        except (RuntimeError, IndexError, TypeError, OverflowError) as error:
            raise Unbounded from error
        if isinstance(value, Interval):
            _require_room(value.low.numel(), value.low.device)
        self.computed.add(node)
        if len(node.users) > 1:
            self._shared[node] = value
        return value

    def _call(self, node: Node) -> Any:
        op, example = node.target, provenance.first_result(node)
        if not (isinstance(op, dispatch.Operator) or provenance.is_plain_python(node)):
            raise Unbounded
        operands = {each: self._operand(node, each) for each in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        if example is None or not isinstance(op, dispatch.Operator):
            args = tuple(each.low if isinstance(each, Interval) else each for each in args)
            return op(*args, **kwargs)  # type: ignore[operator]
        arguments = dispatch.by_name(op, args, kwargs)
        if dtype := _sixteen_bits_at(node):
            numbers = {name: each for name, each in arguments.items() if type(each) in (int, float)}
            rounded = {name: _rounded(each, dtype) for name, each in numbers.items() if dispatch.is_scalar(op, name)}
            if any(each != numbers[name] for name, each in rounded.items()) and self._is_switched((node, None)):
                arguments |= rounded
        return bound(op, arguments, example.dtype)

    def _operand(self, node: Node, source: Node) -> Any:
        if self._memory.is_overwritten(source, node):
            raise Unbounded
        kernel = self._kernel if node in self._fused else self._memory.kernels.get(node, self._kernel)
        is_inlined = source in (self._fused if kernel is self._kernel else kernel.origins)
        own_dtype = _dtype_of(source)
        if source in self._memory.values:
            writer = self._memory.writers.get(source)
            # What a kernel has stored itself is what it goes on with, unless storing rounds it.
            has_choice = writer and not writer.is_library_call and (writer is not kernel or own_dtype in SIXTEEN_BITS)
            if has_choice and is_inlined != self._is_switched((node, source)):
                return self._recomputed(source)
            value, is_rounded = self._memory.load(source), False
        else:
            value, is_rounded = self.compute(source), not is_inlined and own_dtype in SIXTEEN_BITS
        # An operand of another type may be converted to the operator's.
        dtype = own_dtype if own_dtype in SIXTEEN_BITS else _sixteen_bits_at(node)
        if not (dtype and isinstance(value, Interval)):
            return value
        is_number = value.is_float or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not is_number or (value.is_exact and torch.equal(value.rounded(dtype).low, value.low)):
            return value
        return value.rounded(dtype) if is_rounded != self._is_switched((node, source)) else value

    def _recomputed(self, node: Node) -> Any:
        try:
            return self.compute(node)
        except Unbounded:
            # It cannot be told how the stored value was rounded, so it may be anything that rounds to it.
            return _before_rounding(self._memory.load(node), self._memory.values[node].dtype)

    def _is_switched(self, edge: Edge) -> bool:
        self.edges[edge] = None
        return edge in self._switched


def _before_rounding(stored: Interval, dtype: torch.dtype) -> Interval:
    if not dtype.is_floating_point:
        return stored
    limits = torch.finfo(dtype)
    return stored.widened(stored.size().clamp_(min=limits.tiny).mul_(limits.eps))


def _dtype_of(node: Node) -> torch.dtype | None:
    return getattr(provenance.first_result(node), "dtype", None)


def _sixteen_bits_at(node: Node) -> torch.dtype | None:
    """The 16-bit type in which eager mode would run it. A comparison has that of its operands."""
    dtypes = list(map(_dtype_of, (node, *node.all_input_nodes)))
    return next((each for each in (dtypes if dtypes[0] is torch.bool else dtypes[:1]) if each in SIXTEEN_BITS), None)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _require_room(elements: int, device: torch.device) -> None:
    if free_memory.shortage(elements * _WORKING_BYTES, device):
        raise Unbounded
