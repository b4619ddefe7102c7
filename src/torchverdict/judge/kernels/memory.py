"""The tensors that one run of a graph had in memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat import provenance, tensors
from torchverdict.compat.lowered import Kernel, Lowered
from torchverdict.judge.kernels.intervals import Interval, Unbounded, register_dtype
from torchverdict.judge.kernels.layout import layout_of
from torchverdict.tape import free_memory

# About this many bytes are alive for each element of an operand.
_WORKING_BYTES = 96


@dataclass
class GraphRun:
    """One run of a forward or backward graph, with tapped kernels."""

    lowered: Lowered
    # Each input, and for a tensor the bytes that its storage held.
    inputs: list[tuple[Any, torch.Tensor | None]]
    random_state: list[torch.Tensor]
    # A buffer's last contents are the ones that its node stands for.
    buffers: dict[str, tuple[Kernel, torch.Tensor]] = field(default_factory=dict)
    # Inputs that it wrote to, and outputs that are no one buffer, such as a concatenation.
    at_end: dict[Node, torch.Tensor] = field(default_factory=dict)


@dataclass
class Stored:
    node: Node
    value: torch.Tensor
    is_from_library: bool = False
    is_without_bias: bool = False
    # It is known which loop stored it, and so where that may round.
    has_loop: bool = True
    # The last of the later nodes that wrote to it, if any did.
    write: Node | None = None


class RunMemory:
    """What the run had in memory, by the graph's nodes."""

    def __init__(self, run: GraphRun) -> None:
        self.layout, self.loads, self.rounded = layout_of(run.lowered), run.lowered.loads, run.lowered.rounded
        given = (value if initial is None else value[0] for value, initial in run.inputs)
        self.values: dict[Node, Any] = dict(zip(self.layout.inputs, given, strict=True))
        constants = run.lowered.module.graph.find_nodes(op="get_attr")
        self.values |= {node: provenance.constant_of(node) for node in constants}
        # In the order in which they were written.
        self.stored: list[Stored] = []
        # What kernels of Inductor's stored, and so may also have kept in a register.
        self.generated: set[Node] = set()
        self.without_bias: dict[Node, torch.Tensor] = {}
        # By the last node that wrote to it, a whole storage as it then was.
        self.written: dict[Node, torch.Tensor] = {}
        self._known_to_fit: Counter[torch.device] = Counter()
        for name, (kernel, value) in run.buffers.items():
            writer, node = self.layout.buffers.get(name, (None, None))
            if node is not None and writer is kernel and provenance.could_be_value_of(node, value):
                self._add(node, value, kernel.is_library_call)
        for node, value in run.at_end.items():
            if provenance.could_be_value_of(node, value):
                has_loop, write = node in self.layout.written_inputs, self.layout.last_write(node)
                self.stored.append(Stored(node, value, has_loop=has_loop, write=write))

    def _add(self, node: Node, value: torch.Tensor, is_from_library: bool) -> None:
        if write := self.layout.last_write(node):
            self.stored.append(Stored(node, value, write=write))
            if provenance.base_of(node) is node:
                self.written[write] = value
            return
        is_without_bias = is_from_library and node in self.layout.without_bias
        self.stored.append(Stored(node, value, is_from_library or node in self.layout.rearranged, is_without_bias))
        (self.without_bias if is_without_bias else self.values)[node] = value
        if not is_from_library:
            self.generated.add(node)

    def load(self, node: Node) -> Any:
        value = self.values[node]
        return self.in_registers(node, value) if isinstance(value, torch.Tensor) else value

    def in_registers(self, node: Node, value: torch.Tensor) -> Interval:
        return Interval.exactly(self.on_device(node, value).to(register_dtype(value.dtype)))

    def on_device(self, node: Node, value: torch.Tensor) -> torch.Tensor:
        if not tensors.is_dense(value) or (example := provenance.first_result(node)) is None:
            raise Unbounded
        self.require_room(value.numel(), example.device)
        return value.detach().to(example.device)

    def require_room(self, elements: int, device: torch.device) -> None:
        if elements > self._known_to_fit[device]:
            if free_memory.shortage(elements * _WORKING_BYTES, device):
                raise Unbounded
            self._known_to_fit[device] = elements
