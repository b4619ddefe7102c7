"""Keeps what tapped kernels write."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import devices, taps, tensors
from torchverdict.compat.lowered import Kernel, Lowered
from torchverdict.judge.kernels.layout import layout_of
from torchverdict.judge.kernels.memory import GraphRun
from torchverdict.tape import free_memory
from torchverdict.tape.spool import Spool

_KEPT_IN_MEMORY = 192 << 20
# Copies stay on a GPU up to one part in this many of its free memory.
_SHARE_OF_GPU = 8


class Recording(taps.Sink):
    """Each graph's inputs, and its buffers by name."""

    def __init__(self) -> None:
        self.runs: list[GraphRun] = []
        self._spool = Spool()

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        kept: list[tuple[Any, torch.Tensor | None]] = []
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        for value in inputs:
            if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
                kept.append((value, None))
                continue
            if (key := tensors.storage_key(value)) not in storages:
                storages[key] = self._keep_storage(value)
            kept.append(((tensors.on_storage(storages[key], value), value.device), storages[key]))
        self.runs.append(GraphRun(graph, kept, devices.random_states()))

    def take(self, kernel: Kernel, buffer: str, value: torch.Tensor) -> None:
        if tensors.is_dense(value):
            self.runs[-1].buffers.pop(buffer, None)
            self.runs[-1].buffers[buffer] = kernel, self._spool.keep(value)

    def _keep_storage(self, value: torch.Tensor) -> torch.Tensor:
        return self._spool.keep_storage(value)


class CallRecording(Recording):
    """For the check of the kernels. It may be made during the program's own call, and so never raises."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.is_whole = True
        self._snapshot = snapshot
        gpus = {each.live.device for each in snapshot.tensors.values() if each.live.is_cuda}
        self._spool = Spool(int(min(map(free_memory.available, gpus)) / _SHARE_OF_GPU) if gpus else _KEPT_IN_MEMORY)
        self._written: dict[Node, torch.Tensor] = {}
        # Each graph that ran, or None where it could be tapped.
        self._unseen: list[taps.Loaded | None] = []

    def learn_from(self, rebuilt: "CallRecording") -> None:
        """A new build of the same call has given the same bits. Later calls may then need none."""
        if len(rebuilt.runs) == len(self._unseen):
            for loaded, run in zip(self._unseen, rebuilt.runs, strict=True):
                if loaded:
                    loaded.recognise(run.lowered)

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        self._unseen.append(None)
        with self._giving_up():
            if self.is_whole:
                super().start(graph, inputs)
                self._written = {node: inputs[number] for node, number in layout_of(graph).written_inputs.items()}

    def take(self, kernel: Kernel, buffer: str, value: torch.Tensor) -> None:
        with self._giving_up():
            if self.is_whole and buffer in layout_of(self.runs[-1].lowered).buffers:
                super().take(kernel, buffer, value)

    def finish(self, outputs: list[Any]) -> None:
        with self._giving_up():
            if self.is_whole:
                run = self.runs[-1]
                found = {node: outputs[number] for node, number in layout_of(run.lowered).loose_outputs.items()}
                run.at_end = {node: self._spool.keep(value) for node, value in (found | self._written).items()}
        self._written = {}

    def run_unseen(self, loaded: taps.Loaded, inputs: list[Any]) -> Any:
        self.is_whole, self.runs = False, []
        self._unseen.append(loaded)
        return loaded.call(inputs)

    def _keep_storage(self, value: torch.Tensor) -> torch.Tensor:
        known = self._snapshot.unchanged_bytes_of(value)
        return super()._keep_storage(value) if known is None else known

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # such as a full device or disk; the kernels then count as not checked
            self.is_whole, self.runs = False, []


class Buffers(taps.Sink):
    """Every value that any buffer has had."""

    def __init__(self) -> None:
        self.values: list[torch.Tensor] = []
        self._spool = Spool()

    def take(self, kernel: Kernel, buffer: str, value: torch.Tensor) -> None:
        if tensors.is_dense(value):
            self.values.append(self._spool.keep(value))
