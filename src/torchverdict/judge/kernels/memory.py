"""The tensors that one run of a graph had in memory, and how Inductor laid its nodes out in kernels."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat import provenance, taps, tensors
from torchverdict.judge.kernels.intervals import (
    Interval,
    Unbounded,
    register_dtype,
)
from torchverdict.tape import free_memory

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


class RunMemory:
    """What the run had in memory, by the graph's nodes."""

    def __init__(self, run: GraphRun) -> None:
        module, self.loads, self.rounded = run.lowered.module, run.lowered.loads, run.lowered.rounded
        self.order = {node: n for n, node in enumerate(module.graph.nodes)}
        self._loops: dict[Node, set[tuple[taps.Kernel, int]]] = defaultdict(set)
        for kernel in run.lowered.kernels:
            for number, loop in enumerate(kernel.loops):
                for node in loop:
                    self._loops[node].add((kernel, number))
        given = (value if initial is None else value[0] for value, initial in run.inputs)
        self.values: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
        self.values |= {node: provenance.constant_of(node) for node in module.graph.find_nodes(op="get_attr")}
        self.writers: dict[Node, taps.Kernel] = {}
        nodes = {node.name: node for node in self.order}
        writes = Counter(name for kernel in run.lowered.kernels for name in kernel.buffers)
        for name, (kernel, value) in run.buffers.items():
            origin = nodes.get(kernel.buffers[name] or "")
            if origin is not None and writes[name] == 1 and provenance.could_be_value_of(origin, value):
                self.values[origin], self.writers[origin] = value, kernel
        self._first_writes = {
            provenance.base_of(each): n
            for node, n in reversed(self.order.items())
            for each in provenance.written_by(node)
        }

    def share_loop(self, first: Node, second: Node) -> bool:
        return not self._loops[first].isdisjoint(self._loops[second])

    def share_kernel(self, first: Node, second: Node) -> bool:
        return not {kernel for kernel, _ in self._loops[first]}.isdisjoint(kernel for kernel, _ in self._loops[second])

    def is_overwritten(self, node: Node, reader: Node) -> bool:
        return self._first_writes.get(provenance.base_of(node), math.inf) < self.order[reader]

    def load(self, node: Node) -> Any:
        value = self.values[node]
        if not isinstance(value, torch.Tensor):
            return value
        if not tensors.is_dense(value) or (example := provenance.first_result(node)) is None:
            raise Unbounded
        require_room(value.numel(), example.device)
        return Interval.exactly(value.detach().to(example.device, register_dtype(value.dtype)))


def require_room(elements: int, device: torch.device) -> None:
    if free_memory.shortage(elements * _WORKING_BYTES, device):
        raise Unbounded
