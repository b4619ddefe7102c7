"""Runs the compiled side again, built in other ways, to see what its results alone do not show."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.runs.sinks import Buffers, Recording
from torchverdict.checking.runs.twins import CompiledTwin, RecordedCompiledTwin, RecordedTwin, Twin
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import taps, tensors
from torchverdict.compat.redirect import Call
from torchverdict.judge import rewrite
from torchverdict.judge.kernels.stored_values import check_kernels
from torchverdict.judge.pairs import Pair, Ruling, same_bits
from torchverdict.judge.rulings import can_be_settled, settle
from torchverdict.reasons import Reason, Skipped
from torchverdict.results import KernelCheck
from torchverdict.tape.model import Ref, Tape
from torchverdict.verdict import Verdict

Named = dict[str, torch.Tensor]
# Takes a twin that has made the call through the phase that is being judged, and gives its tensors.
Finish = Callable[[Twin], Named]


@dataclass
class CloserLook:
    snapshot: Snapshot
    compiled_function: Call
    eager: Twin
    recorded: RecordedTwin
    has_kernels: bool
    # The tapped build that should give the results being judged.
    variant: Variant
    finish: Finish
    skipped: list[Reason] = field(default_factory=list)

    def look_below_rounding(self, rulings: list[Ruling]) -> KernelCheck | None:
        """Where rounding is coarse, it could hide a graph or a kernel that computes something else."""
        if _has_bug(rulings) or not (precisions := rewrite.coarsely_judged(self.recorded.tape, rulings)):
            return None
        coarse, precision = [each for each in rulings if each.pair in precisions], max(precisions.values()).name
        try:
            compiled, refs = self._compiled_tape(coarse)
            with self.recorded.isolated():
                rewrite.find_rewrites(self.recorded.tape, coarse, compiled, refs)
        except rewrite.CannotCompare as failure:
            self.skipped.append(Skipped.REWRITES(why=failure.why, precision=precision))
        return self._check_kernels(coarse, precision) if self.has_kernels and not _has_bug(coarse) else None

    def _check_kernels(self, rulings: list[Ruling], precision: str) -> KernelCheck | None:
        recording = Recording()

        def finish_last_phase(twin: Twin) -> Named:
            forward = len(recording.runs)
            results = self.finish(twin)
            recording.runs = recording.runs[forward:] or recording.runs
            return results

        results, runs = self._tapped_results(recording, finish_last_phase), recording.runs
        if not (runs and results):
            self.skipped.append(Skipped.KERNELS(why="not_tapped", precision=precision))
            return None
        found = check_kernels(runs)
        if not (found.fault or _reproduces(results, [each.pair for each in rulings])):
            self.skipped.append(Skipped.KERNELS(why="other_bits", precision=precision))
            return None
        if found.fault:
            worst = max(rulings, key=lambda each: each.excess)
            worst.reasons, worst.smooth = [found.fault], False
        elif found.left:
            phase = "backward" if all(run.lowered.is_backward for run in runs) else "forward"
            self.skipped.append(Skipped.OPERATORS(ops=found.operators_left(), phase=phase, precision=precision))
        return found.summary()

    def _tapped_results(self, sink: taps.Sink, finish: Finish) -> Named:
        return self._finished(CompiledTwin(self.snapshot, self.recorded.untracked, self.variant, sink), finish)

    def _compiled_tape(self, rulings: list[Ruling]) -> tuple[Tape, list[Ref]]:
        draws = any(step.random_state is not None for step in self.recorded.tape.steps)
        twin = RecordedCompiledTwin(self.snapshot, self.variant.recipe, eager_random=draws)
        # Kernels that are run again might write to tensors that no twin has a copy of.
        results = {} if self.recorded.untracked else self._finished(twin, self.finish)
        found = [results[each.name] for each in rulings if each.name in results]
        if len(found) < len(rulings) or not all(map(tensors.is_dense, found)):
            raise rewrite.CannotCompare("not_rebuilt")
        return twin.tape, list(map(twin.recorder.ref, found))

    def settle(self, rulings: list[Ruling]) -> list[Ruling]:
        """Takes up what is inconclusive again, with every tensor that the compiled code makes on the way."""
        unsettled = [ruling.pair for ruling in rulings if can_be_settled(ruling)]
        if _has_bug(rulings) or not (unsettled and self.has_kernels):
            return rulings
        is_real = _reproduces(self._tapped_results(buffers := Buffers(), self.finish), unsettled)
        with self.recorded.isolated():
            settled = settle(self.recorded.tape, rulings, buffers.values)
        # Atomics and autotuning change bits from run to run. A result that follows from any legal intermediates is
        # legal, but one that does not may have had others.
        return [new if is_real or new.verdict.harmless else old for old, new in zip(rulings, settled, strict=True)]

    def _finished(self, twin: CompiledTwin, finish: Finish) -> Named:
        """Nothing, if it fails. What it was to show then stays in doubt, or is listed as not checked."""
        twin.call(self.compiled_function)
        if twin.error is not None:
            return {}
        observe([self.eager, twin])
        return finish(twin)


def _has_bug(rulings: list[Ruling]) -> bool:
    return any(each.verdict is Verdict.BUG for each in rulings)


def _reproduces(results: Named, pairs: list[Pair]) -> bool:
    """Otherwise the intermediates are those of another computation."""
    return all(pair.name in results and same_bits(results[pair.name], pair.compiled) for pair in pairs)
