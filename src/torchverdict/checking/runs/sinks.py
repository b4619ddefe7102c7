"""Keeps what tapped kernels write."""

from typing import Any

import torch

from torchverdict.compat import devices, taps, tensors
from torchverdict.judge.kernels.memory import GraphRun
from torchverdict.tape.spool import Spool


class Recording(taps.Sink):
    """Each graph's inputs, and its buffers by name."""

    def __init__(self) -> None:
        self.runs: list[GraphRun] = []
        self._spool = Spool()

    def start(self, lowered: taps.Lowered, inputs: list[Any]) -> None:
        kept: list[tuple[Any, torch.Tensor | None]] = []
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        for value in inputs:
            if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
                kept.append((value, None))
                continue
            if (key := tensors.storage_key(value)) not in storages:
                storages[key] = self._spool.keep_storage(value)
            kept.append(((tensors.on_storage(storages[key], value), value.device), storages[key]))
        self.runs.append(GraphRun(lowered, kept, devices.random_states()))

    def take(self, kernel: taps.Kernel, buffer: str, value: torch.Tensor) -> None:
        self.runs[-1].buffers.pop(buffer, None)
        self.runs[-1].buffers[buffer] = kernel, self._spool.keep(value)


class Buffers(taps.Sink):
    """Every value that any buffer has had."""

    def __init__(self) -> None:
        self.values: list[torch.Tensor] = []
        self._spool = Spool()

    def take(self, kernel: taps.Kernel, buffer: str, value: torch.Tensor) -> None:
        if tensors.is_dense(value):
            self.values.append(self._spool.keep(value))
