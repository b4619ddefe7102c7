"""Keeps the buffers of a call's kernels, each with what the kernel judge says of it."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.compiler import taps
from torchverdict.compat.compiler.lowered import Kernel, LibraryCall, Lowered
from torchverdict.compat.runtime import devices, tensors
from torchverdict.judge.kernels.graph_check import KernelFindings, Statuses
from torchverdict.tape.disk_store import DiskStore


@dataclass
class GraphRun:
    """One run of a forward or backward graph, with tapped kernels."""

    lowered: Lowered
    # Each input, and for a tensor the bytes that its storage held.
    inputs: list[tuple[Any, torch.Tensor | None]]
    random_state: list[torch.Tensor]
    # A buffer's last contents are the ones that its node stands for.
    buffers: dict[str, tuple[Kernel, torch.Tensor]] = field(default_factory=dict)
    statuses: Statuses = field(default_factory=dict)


class Recording(KernelJudge):
    """A sink that keeps each graph's inputs, and its buffers by name."""

    def __init__(self, snapshot: Snapshot, known: dict[Lowered, Statuses]) -> None:
        """Graphs whose statuses are in `known` are not judged again."""
        super().__init__(snapshot)
        self._known = known
        self.graph_runs: list[GraphRun] = []
        self._disk = DiskStore()

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        kept: list[tuple[Any, torch.Tensor | None]] = []
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        for value in inputs:
            if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
                kept.append((value, None))
                continue
            if (key := tensors.storage_key(value)) not in storages:
                storages[key] = self._disk.keep_storage(value)
            kept.append(((tensors.on_storage(storages[key], value), value.device), storages[key]))
        self.graph_runs.append(run := GraphRun(graph, kept, devices.random_states()))
        run.statuses = self._known.get(graph, {})
        if graph not in self._known:
            self.findings = KernelFindings(statuses={graph: run.statuses}, goes_on=True)
            super().start(graph, inputs)

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        kept = self.graph_runs[-1].buffers
        for name in (name for name, value in buffers.items() if tensors.is_dense(value)):
            kept.pop(name, None)
            kept[name] = kernel, self._disk.keep(buffers[name])
        super().take(kernel, buffers, call)


class Checksums(taps.Sink):
    """A sink that keeps only enough to tell whether a second run was the same."""

    def __init__(self) -> None:
        self.runs: list[dict[str, int]] = []

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        self.runs.append({})

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        self.runs[-1] |= {name: checksum(value) for name, value in buffers.items()}


def checksum(value: torch.Tensor) -> int:
    compact = value.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(tensors.readable_bytes(compact))
