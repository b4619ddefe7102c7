"""Twins that run the compiled function again, to judge or record another build of its graphs."""

import contextlib
from collections.abc import Iterator

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.runs.twins import Drawn, RecordedTwin, Role, Run, Twin, Untracked, graph_log
from torchverdict.checking.runs.without_kernels import WithoutKernels
from torchverdict.checking.sizes import tensors_in
from torchverdict.checking.state.caches import held_by
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.compiler import generators, inductor, taps
from torchverdict.compat.compiler.taps import CannotRun
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.context import holding
from torchverdict.tape.recorder import CompiledRecorder


class CompiledTwin(Twin):
    """A twin that runs the compiled function, with its graphs built as a variant says.

    With no variant, Dynamo may trace anew.
    """

    role = Role.COMPILED_TWIN

    def __init__(
        self, snapshot: Snapshot, untracked: Untracked, variant: Variant | None = None, sink: taps.Sink | None = None
    ) -> None:
        # A compiled twin uses the real caches, so the tensors in them have to be restored afterwards.
        held = filter(tensors.is_dense, tensors_in(list(map(held_by, snapshot.cached_functions))))
        cached = [(live, live.clone()) for live in map(tensors.storage_bytes, held)]
        super().__init__(snapshot, [*untracked, *cached] if cached else untracked)
        self._prepare(variant, sink)

    def _prepare(self, variant: Variant | None, sink: taps.Sink | None) -> None:
        self._variant, self._sink = variant, sink
        self.graphs: list[int] = []
        self._generators = generators.Copies(self.snapshot.generator_states)
        # One judge for each phase, unless the twin was given another sink.
        self.judges: list[KernelJudge] = []
        # A Dynamo guard did not accept the twin's stand-ins.
        self.was_rejected = False

    def call(self, function: Call) -> None:
        if self.snapshot.aliases:
            # Dynamo has built calls of FSDP's hooks into the compiled code.
            self.error = CannotRun("compiled code that FSDP shards cannot run twice", "sharded")
            return
        building = inductor.running(self._variant) if self._variant else contextlib.nullcontext()
        with building, holding(graph_log, self.graphs):
            super().call(function)
        # Eager mode has then taken over, and would agree with itself.
        self.was_rejected = bool(self._variant and self.snapshot.graphs and not self.graphs and self.error is None)
        if self.was_rejected:
            self.error = CannotRun("its graphs are tied to particular tensors, as by mark_static_address")

    def call_graphs(self, real: Run) -> None:
        """Run the graphs of the real call, in place of its function."""
        self.call(lambda *_, **__: real.judge.calls.repeat(self._sink or self.judge, self.stand_in, real.tensors))
        self.tensors = self.result or {}

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        if self._sink is None:
            self.judge = KernelJudge(self.snapshot)
            self.judges.append(self.judge)
        with generators.using(self._generators), taps.collecting(self._sink or self.judge):
            yield


class RecordedCompiledTwin(RecordedTwin, CompiledTwin):
    """A compiled twin that writes the tape of the compiler's last graphs."""

    role = Role.COMPILED_TWIN

    def __init__(self, snapshot: Snapshot, variant: Variant | None, drawn: Drawn) -> None:
        super().__init__(snapshot, CompiledRecorder())
        self.without_kernels = WithoutKernels(self.recorder, list(drawn))
        self._prepare(variant, self.without_kernels)

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        with self.recorder.recording(), CompiledTwin._observed(self):
            yield
