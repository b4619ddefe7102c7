"""Judges each stretch of the tape from the values that the compiled code really had at its start.

End to end, an ill-conditioned step or a flipped branch widens the allowance until it could hide a bug. Cut at the
compiled code's own intermediates, nothing is amplified: each stretch is either legal rounding or it is not.
"""

import dataclasses
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.errors import NoReference
from torchverdict.judge.allowance import dependencies
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.allowance.sums import evaluate_product
from torchverdict.judge.end_to_end import rule_end_to_end
from torchverdict.judge.local.cuts import CutTape, Place, in_batches
from torchverdict.judge.local.matching import Matcher
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.evaluate import evaluate_as_eager
from torchverdict.judge.reference.precision import Precision, is_narrow, precision_of
from torchverdict.judge.reference.replay import Replay, Variation
from torchverdict.operators.rule import PRODUCTS, Arguments, Kind
from torchverdict.reasons import Detail, Free, Rounding
from torchverdict.tape.model import Ref, Step, Tape
from torchverdict.tape.spool import Spool, release_pages
from torchverdict.verdict import Verdict


@dataclass
class _Cut:
    # What eager mode's kernel gives on the compiled code's inputs, and what the compiled code has.
    eager: torch.Tensor
    compiled: torch.Tensor


def rule_locally(tape: Tape, pairs: list[Pair], intermediates: list[torch.Tensor]) -> list[Ruling]:
    """Rulings for the pairs that the intermediates settle. They have no reference."""
    pairs = [pair for pair in pairs if pair.ref]
    rejected: set[Place] = set()
    for _ in range(tape.tries(policy.MATCHINGS)):
        matcher = Matcher(intermediates)
        guide = _Guide(tape, matcher, rejected, {pair.ref.storage for pair in pairs if pair.ref})
        try:
            values = Replay(tape).run(guide, [pair.ref for pair in pairs if pair.ref])
            spool = Spool()
            finals = {
                dataclasses.replace(pairs[n], eager=spool.shelve(value.to(pairs[n].eager.dtype))): pairs[n]
                for n, value in values
            }
        except NoReference:
            # Nothing is settled, so the pairs are judged end to end, or stay inconclusive.
            return []
        if not guide.cuts:
            return []
        cut = CutTape(tape, {place: each.compiled for place, each in guide.cuts.items()}, lambda _: True)
        verdicts = _judge_cuts(cut, guide.cuts)
        illegal = {place for place, verdict in verdicts.items() if not verdict.harmless}
        if not illegal:
            break
        rejected |= illegal
    free = {place for place, verdict in verdicts.items() if verdict is Verdict.UNSPECIFIED}
    after_illegal, after_free = (
        cut.tape.storages_after({cut.splices[place] for place in group}.__contains__) for group in (illegal, free)
    )
    after_guess, after_unsure = (tape.storages_after(each.__contains__) for each in (matcher.guessed, matcher.unsure))
    settled = {}
    for ruling, pair in zip(rule_end_to_end(cut.tape, list(finals)), finals.values(), strict=True):
        assert pair.ref is not None
        release_pages()
        if ruling.verdict is Verdict.BUG:
            # A guess hides the rounding that went before it, and so cannot convict of an error of that size.
            is_small = _within(pair, guide.precision_of(pair.ref).ordinary_error)
            if pair.ref.storage in after_unsure or (is_small and pair.ref.storage in after_guess):
                continue
        if pair.ref.storage not in after_illegal and ruling.verdict is not Verdict.INCONCLUSIVE:
            settled[pair] = _restated(pair, ruling, guide.precision_of(pair.ref), pair.ref.storage in after_free)
    return [settled[pair] for pair in pairs if pair in settled]


def _judge_cuts(cut: CutTape, cuts: dict[Place, _Cut]) -> dict[Place, Verdict]:
    verdicts = {}
    for batch in in_batches(cuts, lambda place: place[1].numel):
        places = {}
        for place in batch:
            device = cut.tape.storages[place[1].storage].device
            sides = cuts[place].eager.to(device), cuts[place].compiled.to(device)
            places[Pair(str(place[0].op), *sides, cut.asides[place])] = place
        verdicts.update({places[ruling.pair]: ruling.verdict for ruling in rule_end_to_end(cut.tape, list(places))})
    return verdicts


def _restated(pair: Pair, local: Ruling, precision: Precision, after_free_choice: bool) -> Ruling:
    if local.verdict is Verdict.BUG:
        return Ruling.on(pair, *local.reasons, Detail.INTERMEDIATES(), excess=local.excess)
    if local.verdict is Verdict.UNSPECIFIED:
        return Ruling.on(pair, *local.reasons)
    if after_free_choice:
        return Ruling.on(pair, Free.AFTER_CHOICE())
    smooth = pair.eager.is_floating_point() and _within(pair, policy.SMOOTH_SHARE)
    return Ruling.on(pair, Rounding.STEP_BY_STEP(precision=precision.name), smooth=smooth, resolution=local.resolution)


def _within(pair: Pair, share: float) -> bool:
    eager, compiled = pair.eager.flatten(), pair.compiled.flatten()
    return gap_norm(compiled, eager) <= share * float(torch.linalg.vector_norm(eager, dtype=torch.float64))


class _Guide(Variation):
    """Runs eager mode's own kernels, and goes on from the compiled code's value wherever it finds one."""

    def __init__(self, tape: Tape, matcher: Matcher, rejected: set[Place], results: set[int]) -> None:
        self._matcher, self._rejected, self._results = matcher, rejected, results
        self._coarsest = dependencies.coarsest_precisions(tape)
        self._spool = Spool()
        self.cuts: dict[Place, _Cut] = {}

    def precision_of(self, ref: Ref) -> Precision:
        return max(self._coarsest[ref.storage], precision_of(ref.dtype))

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step.rule.kind in PRODUCTS and is_narrow(step.outputs[0].dtype):
            # As legal as eager mode's 16-bit kernel, which on many processors is tens of times slower.
            products = zip(evaluate_product(step, arguments), step.outputs, strict=True)
            values = [value.to(ref.dtype).double() for value, ref in products]
        else:
            values = evaluate_as_eager(step, arguments)
        if step.rule.leaves_unwritten or (step.kind is Kind.EXACT and not step.decides):
            return values
        for n, (ref, value) in enumerate(zip(step.outputs, values, strict=True)):
            # A vendor's integers are seeds and scratch memory, which no reference has.
            if (step, ref) not in self._rejected and (ref.inexact or not step.rule.plain):
                found = self._matcher.find(step, arguments, ref, value, self.precision_of(ref))
                # A result is known, and a lookalike must not stand in for it.
                if found is not None and ref.storage in self._results and step in self._matcher.unsure:
                    self._matcher.unsure.discard(step)
                elif found is not None:
                    compiled = found.new_empty(ref.shape, dtype=ref.dtype).copy_(found)
                    self.cuts[step, ref] = _Cut(self._spool.keep(value.to(ref.dtype)), self._spool.keep(compiled))
                    values[n] = found
        return values
