"""Judges the kernels of a call or a backward pass while they run."""

import os
from typing import Any

import torch

from torchverdict.checking import failures
from torchverdict.checking.runs.graph_calls import GraphCalls
from torchverdict.checking.state.quiet import without_warnings
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.compiler import taps
from torchverdict.compat.compiler.lowered import Kernel, LibraryCall, Lowered
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.compat.training import autograd
from torchverdict.judge.kernels.graph_check import GraphCheck, KernelFindings
from torchverdict.judge.reference.replay import plain_arithmetic


class KernelJudge(taps.Sink):
    """A sink that judges each kernel as it runs.

    It works inside the program's own call, and so never raises. A graph that it fails on counts as not judged.
    """

    def __init__(self, snapshot: Snapshot, is_for_program: bool = False) -> None:
        self._is_for_program = is_for_program
        # The program runs some of these graphs as CUDA graphs.
        self.has_replays = False
        self.findings = KernelFindings()
        # Each graph that ran, in order: its notes if it was tapped, and otherwise itself.
        self.runs: list[Lowered | taps.Loaded] = []
        self.calls = GraphCalls(snapshot)
        self._snapshot = snapshot
        self._check: GraphCheck | None = None

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        # A graph that never finished has raised, and the program has caught the error.
        if self._check:
            self.findings.unseen = "judge_failed"
        self.runs.append(graph)
        self.calls.start(graph, inputs)
        self._begin_check(graph, inputs)

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        if self._check:
            self._check.after_kernel(kernel, buffers, call)

    def reuse(self, buffer: torch.Tensor) -> None:
        if self._check:
            self._check.before_reuse(buffer)

    def finish(self, outputs: list[Any]) -> None:
        self._end_check(outputs)
        self.calls.finish(outputs)

    def run_nested(self, graph: Lowered, call: Call, inputs: list[Any]) -> Any:
        outer, self._check = self._check, None
        self.aside(self._begin_check, graph, inputs)
        outputs = call(inputs)
        self.aside(self._end_check, list(outputs))
        self._check = outer
        return outputs

    def _begin_check(self, graph: Lowered, inputs: list[Any]) -> None:
        self._check = GraphCheck(graph, inputs, self.findings, self._keep_storage)

    def _end_check(self, outputs: list[Any]) -> None:
        check, self._check = self._check, None
        if check:
            check.finish(outputs)

    def run_unseen(self, loaded: taps.Loaded, inputs: list[Any]) -> Any:
        self.runs.append(loaded)
        self.findings.unseen = "not_tapped"
        return loaded.call(inputs)

    def run_replayed(self, loaded: taps.Loaded, replay: Call, one_by_one: Call, inputs: list[Any]) -> Any:
        self.has_replays = True
        if not self._is_for_program:
            return one_by_one(inputs)
        self.runs.append(loaded)
        self.findings.unseen = "not_tapped"
        if loaded.graph is None:
            return replay(inputs)
        self.aside(self.calls.start, loaded.graph, inputs)
        outputs = replay(inputs)
        self.aside(self.calls.finish, list(outputs))
        return outputs

    def note_other_results(self) -> None:
        """Note that the program's results have replaced this twin's. A CUDA graph replay may be why they differ."""
        if self.has_replays:
            self.findings.unseen = "not_tapped"

    def aside(self, work: Call, *args: Any) -> None:
        with signals.postponed(), dispatch.without_modes(), dispatch.without_function_overrides():
            try:
                with plain_arithmetic(), without_warnings(), autograd.unprofiled():
                    work(*args)
            except Exception as error:
                is_full = failures.is_out_of_memory(error)
                self._check, self.findings.unseen = None, "no_memory" if is_full else "judge_failed"
                if os.environ.get("TORCHVERDICT_DEBUG") and not is_full:
                    raise

    def _keep_storage(self, value: torch.Tensor) -> torch.Tensor:
        known = self._snapshot.unchanged_bytes_of(value)
        return tensors.storage_bytes(value).clone() if known is None else known
