"""Judges the values of one phase of a call: kernel by kernel where that settles them, and otherwise end to end."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from torchverdict import policy
from torchverdict.checking.reruns import Reruns
from torchverdict.checking.runs.sinks import CallRecording
from torchverdict.judge.allowance.dependencies import precisions_of
from torchverdict.judge.gaps import errs_like_eager
from torchverdict.judge.kernels.stored_values import Found, check_kernels
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.precedents import Precedent, Precedents
from torchverdict.judge.reference.precision import Precision, unit
from torchverdict.judge.rewrite import CannotCompare, Rewrites
from torchverdict.judge.rulings import can_be_settled, judge_tensors, settle, with_references
from torchverdict.reasons import Detail, Doubt, Reason, Rounding, Skipped
from torchverdict.verdict import Verdict


@dataclass
class ValueCheck:
    pairs: list[Pair]
    reruns: Reruns
    # Of the run that gave the results. None if no graph of it has kernels.
    recording: CallRecording | None
    # What the compiled forward pass kept for its backward pass.
    saved: list[torch.Tensor]
    # None if the call may have run kernels that no recording sees.
    precedents: Precedents | None
    skipped: list[Reason] = field(default_factory=list)
    kernels: Found | None = None

    def __post_init__(self) -> None:
        self._twin = self.reruns.recorded
        self._precisions = precisions_of(self._twin.tape, self.pairs)
        self._coarse = [pair for pair, precision in self._precisions.items() if precision.is_coarse]
        self._has_kernels = self.recording is not None
        self._needs_new_build = self.recording is not None and not self.recording.is_whole
        self._can_compare_graphs = not self._twin.tape.gap

    def rule(self) -> list[Ruling]:
        if any(pair.differs for pair in self.pairs):
            self._check_kernels()
        precedent = self._precedent()
        known = [self._cleared(Ruling.on(pair)) for pair in self._covered_by(precedent)] if precedent else []
        rulings = self._cleared_by_graph(self._without(known)) if precedent else []
        if rest := self._without(known + rulings):
            # A replay calls the user's custom operators, which may print or change state.
            with self._twin.isolated():
                rulings += judge_tensors(self._twin.tape, rest, self.saved)
        if not _has_bug(rulings):
            self._compare_graphs(rulings)
        self._report_kernels(rulings)
        if precedent and not _has_bug(rulings):
            self._clear_amplified(rulings)
        rulings = self._settle(rulings)
        if self.kernels and self.kernels.doubt and not _has_bug(rulings):
            _accuse([each for each in rulings if each.pair.differs], self.kernels.doubt)
        if precedent and all(each.verdict.harmless for each in rulings):
            for ruling in (each for each in rulings if each.pair in self._precisions):
                precedent.add(ruling, self._precisions[ruling.pair])
        order = {pair.name: n for n, pair in enumerate(self.pairs)}
        return sorted(known + rulings, key=lambda each: order[each.name])

    @property
    def _precision(self) -> Precision:
        return max(self._precisions.values())

    @functools.cached_property
    def _is_huge(self) -> bool:
        return self._twin.tape.elements > policy.HUGE_TAPE

    def _without(self, rulings: list[Ruling]) -> list[Pair]:
        ruled = {each.pair for each in rulings}
        return [pair for pair in self.pairs if pair not in ruled]

    def _check_kernels(self) -> None:
        is_real = True
        if self._needs_new_build and self._precisions:
            real = self.recording
            self.recording, is_real = self.reruns.kernels(list(self._precisions))
            if real and self.recording and is_real:
                real.learn_from(self.recording)
        if self.recording and self.recording.runs:
            with self._twin.isolated():
                found = check_kernels(self.recording.runs, self._twin.tape)
            self.kernels = found if is_real or found.fault else None
        # In float32 the allowance is about as sharp, so nothing is lost.
        if self._needs_new_build and self._coarse and not self.kernels:
            why = "other_bits" if self.recording and self.recording.runs else "not_tapped"
            self.skipped.append(Skipped.KERNELS(why=why, precision=self._precision.name))

    def _precedent(self) -> Precedent | None:
        """There is one once every kernel is shown to be right."""
        if not (self.precedents and self.recording and self.kernels and self.kernels.is_complete):
            return None
        tape = self._twin.tape
        return None if tape.gap else self.precedents.of([run.lowered for run in self.recording.runs], tape)

    def _covered_by(self, precedent: Precedent) -> list[Pair]:
        return [pair for pair, precision in self._precisions.items() if precedent.covers(pair, precision)]

    def _cleared_by_graph(self, pairs: list[Pair]) -> list[Ruling]:
        """Right kernels can still follow an unstable formula, so their errors must also be like eager mode's."""
        if not (pairs := list(filter(self._is_for_the_graph, pairs))):
            return []
        with self._twin.isolated():
            rulings = with_references(self._twin.tape, pairs)
        if rulings := list(filter(self._errs_like_eager, rulings)):
            with self._graphs() as rewrites:
                return list(map(self._cleared, rewrites.unchanged(rulings))) if rewrites else []
        return []

    def _errs_like_eager(self, ruling: Ruling) -> bool:
        assert ruling.reference is not None
        return errs_like_eager(ruling.pair, ruling.reference, self._precisions[ruling.pair])

    def _is_for_the_graph(self, pair: Pair) -> bool:
        """Tell whether the graphs are compared before any rounding is sampled.

        In float32 the allowance is about as sharp. But a huge call gets few samples, which take minutes, and no
        number of samples meets every close call behind a discrete result.
        """
        if (precision := self._precisions.get(pair)) is None or precision.unit < unit(torch.float32):
            return False
        return precision.is_coarse or self._is_huge or pair.is_discrete

    def _clear_amplified(self, rulings: list[Ruling]) -> None:
        """Within an allowance that could hide a fault, right kernels and a right graph leave room for none."""
        amplified = [each for each in rulings if each.reasons == [Doubt.AMPLIFIED(cause="conditioning")]]
        # The graphs are compared only as sharply as float32 is.
        fine_enough = {pair for pair, precision in self._precisions.items() if precision.unit >= unit(torch.float32)}
        if amplified := [each for each in amplified if each.pair in fine_enough]:
            with self._graphs() as rewrites:
                for ruling in rewrites.unchanged(amplified) if rewrites else []:
                    self._cleared(ruling, is_smooth=False)

    def _cleared(self, ruling: Ruling, is_smooth: bool = True) -> Ruling:
        ruling.reasons = [Rounding.KERNEL_BY_KERNEL(precision=self._precisions[ruling.pair].name)]
        ruling.smooth = is_smooth and not ruling.pair.is_discrete
        return ruling

    def _compare_graphs(self, rulings: list[Ruling]) -> None:
        """Where rounding is coarse, it could hide a graph that computes something else."""
        names = {pair.name for pair in self._coarse}
        if not (coarse := [each for each in rulings if each.name in names and each.reference is not None]):
            return
        with self._graphs() as rewrites:
            if rewrites and (fault := rewrites.added_roundings(self._coarse)):
                _accuse(coarse, fault)
            elif rewrites:
                rewrites.convict([each for each in coarse if not each.reasons[0].is_a(Rounding.KERNEL_BY_KERNEL)])

    @functools.cached_property
    def _rewrites(self) -> Rewrites:
        is_cached = any(run.lowered.describes_cached for run in self.recording.runs) if self.recording else False
        return self.reruns.rewrites(list(self._precisions), self._needs_new_build or is_cached)

    @contextlib.contextmanager
    def _graphs(self) -> Iterator[Rewrites | None]:
        """Once they cannot be compared, the report says so and it is not tried again."""
        rewrites = None
        with self._noting_failure():
            rewrites = self._rewrites if self._can_compare_graphs else None
        with self._noting_failure(), self._twin.isolated():
            yield rewrites

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except CannotCompare as failure:
            self._can_compare_graphs = False
            why = "unseen" if failure.why == "opaque" and self.precedents is None else failure.why
            if self._coarse:
                self.skipped.append(Skipped.REWRITES(why=why, precision=self._precision.name))

    def _report_kernels(self, rulings: list[Ruling]) -> None:
        found, differing = self.kernels, [each for each in rulings if each.pair.differs]
        if found and found.fault and _has_bug(rulings):
            place = Detail.FIRST_KERNEL(**{name: found.fault.facts[name] for name in ("ops", "source")})
            max(differing, key=lambda each: (each.verdict.severity, each.excess)).reasons.append(place)
        elif found and found.fault:
            _accuse(differing, found.fault)
        elif found and found.left and self._coarse and self.recording and not _has_bug(rulings):
            phase = "backward" if all(run.lowered.is_backward for run in self.recording.runs) else "forward"
            self.skipped.append(
                Skipped.OPERATORS(ops=found.operators_left(), phase=phase, precision=self._precision.name)
            )

    def _settle(self, rulings: list[Ruling]) -> list[Ruling]:
        """Takes up what is inconclusive again, with every tensor that the compiled code makes on the way."""
        unsettled = [ruling.pair for ruling in rulings if can_be_settled(ruling)]
        if _has_bug(rulings) or not (unsettled and self._has_kernels):
            return rulings
        intermediates, is_real = self.reruns.intermediates(unsettled)
        with self._twin.isolated():
            settled = settle(self._twin.tape, rulings, intermediates)
        # Atomics and autotuning change bits from run to run. A result that follows from any legal intermediates is
        # legal, but one that does not may have had others.
        return [new if is_real or new.verdict.harmless else old for old, new in zip(rulings, settled, strict=True)]


def _has_bug(rulings: list[Ruling]) -> bool:
    return any(each.verdict is Verdict.BUG for each in rulings)


def _accuse(rulings: list[Ruling], fault: Reason) -> None:
    worst = max(rulings, key=lambda each: each.excess)
    worst.reasons, worst.smooth = [fault], False
