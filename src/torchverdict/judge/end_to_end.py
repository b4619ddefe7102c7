"""Tries one explanation after another on the elements that differ, and rules on what is left."""

import functools
import math
from collections.abc import Iterator

import torch

from torchverdict import policy
from torchverdict.errors import NoReference
from torchverdict.judge.allowance import dependencies
from torchverdict.judge.allowance.noise import NoiseByValue
from torchverdict.judge.allowance.open_elements import OpenElements
from torchverdict.judge.allowance.rounding import RoundingModel, Sample, Settled
from torchverdict.judge.allowance.spread import Spread, distance, gap_norm, threshold
from torchverdict.judge.alternatives.choices import Garbage, try_choices
from torchverdict.judge.alternatives.flips import Flips, operands_of
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import precision_of
from torchverdict.judge.reference.replay import Replay, Variation
from torchverdict.reasons import Caveat, Detail, Doubt, Fault, Free, Gap, Reason, Rounding, Same
from torchverdict.tape.disk_store import DiskStore, release_pages
from torchverdict.tape.model import Ref, Step, Tape
from torchverdict.verdict import Verdict


def rule_end_to_end(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """Return one ruling for each pair, in order. Even equal bits are unspecified if they are uninitialised memory."""
    allocations = dependencies.uninitialised_steps(tape)
    unwritten = tape.storages_after(allocations.__contains__) if allocations else set()
    on_tape = [pair for pair in pairs if pair.ref and (pair.differs or pair.ref.storage in unwritten)]
    try:
        rulings = _EndToEnd(tape, allocations).rule(on_tape) if on_tape else {}
        gap = tape.gap or Gap.NOT_DENSE()
    except NoReference as error:
        rulings, gap = {}, error.reason
    ruled = (rulings.get(pair) or Ruling.on(pair, gap) for pair in pairs)
    return [
        each if each.pair.differs or each.verdict is Verdict.UNSPECIFIED else Ruling.on(each.pair, Same.BITS())
        for each in ruled
    ]


class _EndToEnd:
    def __init__(self, tape: Tape, allocations: set[Step]) -> None:
        self.tape, self.allocations = tape, allocations
        self.replay = Replay(tape)
        self.model = RoundingModel()
        self.elements = 0

    def rule(self, pairs: list[Pair]) -> dict[Pair, Ruling]:
        coarsest = dependencies.coarsest_precisions(self.tape)
        refs = [pair.ref for pair in pairs if pair.ref]
        self.elements = sum(ref.numel for ref in set(refs))
        disk = DiskStore()
        tensors = [
            OpenElements(pairs[n], value, max(coarsest[refs[n].storage], precision_of(refs[n].dtype)), disk)
            for n, value in self.replay.run(Variation(), refs)
        ]
        self._set_aside_uninitialised(tensors)
        self._sample_rounding(tensors)
        for explain in (functools.partial(try_choices, self.replay), self._try_flips, self._try_strict_arithmetic):
            if still_open := [elements for elements in tensors if len(elements.open)]:
                explain(still_open)
        return {elements.pair: self._ruling(elements) for elements in tensors}

    def _replayed_values(
        self, variation: Variation, tensors: list[OpenElements]
    ) -> Iterator[tuple[OpenElements, torch.Tensor]]:
        for n, value in self.replay.run(variation, _refs(tensors)):
            yield tensors[n], tensors[n].flatten(value)
            release_pages()

    def _set_aside_uninitialised(self, tensors: list[OpenElements]) -> None:
        if self.allocations.isdisjoint(self.tape.steps_behind(_refs(tensors))):
            return
        for filler in policy.GARBAGE:
            for elements, values in self._replayed_values(Garbage(self.allocations, filler), tensors):
                if (free := distance(values, elements.spread.centre) > 0).any():
                    elements.ignore(free)
                    elements.freedoms = ["unwritten"]

    def _sample_rounding(self, tensors: list[OpenElements]) -> None:
        # Samples that jumped would make all values between two legal ones look legal. `_try_flips` handles jumps.
        staircases = dependencies.lone_staircases(self.tape, _refs(tensors))
        pinned = operands_of(staircases, self.replay, Variation(), _refs(tensors))
        after = self.tape.storages_after(staircases.__contains__) if staircases else set()
        for elements in tensors:
            elements.may_jump = elements.ref.storage in after
        drawn, first = 0, self.tape.tries(policy.FIRST_SAMPLES)
        # Kernels mostly round equal values alike, except in a loop's tail. Independent errors are quicker to draw.
        alike = RoundingModel(noise=NoiseByValue)
        for target in (each for each in policy.SAMPLE_ROUNDS if each >= first):
            for seed in range(drawn, target):
                model = alike if seed >= first and seed % policy.INDEPENDENT_EVERY else self.model
                for elements, values in self._replayed_values(Sample(model, seed, pinned), tensors):
                    elements.spread.add(values)
            drawn = target
            sizes = dependencies.sizes_before_cancellation(self.tape, self.model)
            for elements in tensors:
                terms = functools.partial(dependencies.terms_of_elements, self.tape, self.model, elements.ref)
                elements.reassess(self.elements, sizes[elements.ref.storage], terms)
                release_pages()
            beyond_help = policy.HOPELESS_EXCESS if first < policy.HOPELESS_AFTER <= drawn else math.inf
            tensors = [each for each in tensors if 1 < each.worst <= beyond_help]
            if not tensors:
                return

    def _try_flips(self, tensors: list[OpenElements]) -> None:
        flips = Flips(self.replay, self.model, _refs(tensors))
        if not flips.steps:
            return
        matched = {each: torch.zeros_like(each.open, dtype=torch.bool) for each in tensors}
        spreads = {each: Spread(each.centre) for each in tensors}
        pooled = dict.fromkeys(tensors, 0.0)
        active, tries, at_halfway = tensors, self.tape.tries(policy.FLIPS), {}
        for seed in range(tries):
            if seed == tries // 2:
                at_halfway = {each: int(matched[each].sum()) for each in active}
            for n, value in flips.run(seed, _refs(active)):
                elements, flat = active[n], active[n].flatten(value)
                spreads[elements].add(flat[elements.open])
                matched[elements] |= _reproduces(elements, flat[elements.open])
                pooled[elements] = max(pooled[elements], gap_norm(flat, elements.spread.centre) / math.sqrt(len(flat)))
            active = [each for each in active if _worth_another_flip(matched[each], spreads[each])]
            if not active:
                break
        summed = dependencies.sums_over(self.tape, flips.steps)
        for elements, spread in spreads.items():
            own_spread = (spread.squares / len(spread.norms)).sqrt()
            # After a sum, an element may depend on several flips at once, in a combination that no sample had.
            own_spread = own_spread.clamp(min=pooled[elements]) if elements.ref.storage in summed else own_spread
            elements.jumped = int(matched[elements].sum())
            # Each replay flips only some near-ties. If the second half of the replays explained as many elements as are
            # left, more replays might explain those too.
            explained_late = elements.jumped - at_halfway.get(elements, elements.jumped)
            if (elements.may_jump or elements.pair.is_discrete) and len(own_spread) - elements.jumped <= explained_late:
                own_spread = torch.full_like(own_spread, math.inf)
            elements.close_or_doubt(
                matched[elements], threshold(policy.MOST_SAMPLES, self.elements) * own_spread, "close_call"
            )

    def _try_strict_arithmetic(self, tensors: list[OpenElements]) -> None:
        """Judge the elements again without the allowance that comes from steps which both sides must round alike."""
        tensors = [each for each in tensors if not each.doubt and each.worst <= policy.CLEAR_EXCESS]
        settled = dependencies.settled_steps(self.tape).intersection(self.tape.steps_behind(_refs(tensors)))
        if not tensors or not settled:
            return
        model = RoundingModel(settled)
        spreads = {each: Spread(values[each.open]) for each, values in self._replayed_values(Settled(model), tensors)}
        samples = self.tape.tries(policy.STRICT_SAMPLES)
        for seed in range(samples):
            for elements, values in self._replayed_values(Sample(model, seed), tensors):
                spreads[elements].add(values[elements.open])
        for elements, spread in spreads.items():
            allowance = threshold(samples, self.elements) * (spread.squares / samples).sqrt()
            allowance += elements.ordinary_gap(spread.centre)
            elements.excess = torch.maximum(elements.excess, elements.excess_over(spread.centre, allowance))

    def _ruling(self, elements: OpenElements) -> Ruling:
        reasons = self._reasons_against(elements) if len(elements.open) else _reasons_in_favour(elements)
        smooth = reasons[-1].is_a(Rounding) and elements.ref.inexact
        release_pages()
        excess = elements.worst if elements.worst > 1 else 0.0
        figures = {"reference": elements.reference, "excess": excess, "resolution": elements.resolution}
        return Ruling.on(elements.pair, *reasons, smooth=smooth, **figures)

    def _reasons_against(self, elements: OpenElements) -> list[Reason]:
        worst, parts = elements.worst, 2 if elements.ref.dtype.is_complex else 1
        outside = len((elements.open[elements.excess > 1] // parts).unique_consecutive())
        facts = {"outside": outside, "total": elements.ref.numel, "precision": elements.precision.name}
        caveats = [Caveat.BRANCH()] if self.replay.control_flow_varies else []
        if worst <= 1:
            return [Doubt.AMPLIFIED(cause=elements.doubt or "conditioning"), *caveats]
        if worst <= policy.CLEAR_EXCESS:
            return [Doubt.NEAR_ALLOWANCE(**facts), *caveats]
        if self._python_took_part(elements) and elements.is_ordinary_from(elements.eager).all():
            caveats.append(Caveat.PYTHON_ARITHMETIC())
        rounds = elements.precision.unit and elements.ref.inexact
        excess = worst if math.isfinite(worst) else None
        fault = Fault.OUTSIDE_ALLOWANCE(**facts, excess=excess) if rounds else Fault.EXACT_VALUES(**facts)
        is_lost = (elements.excess > 1) & elements.eager.isfinite() & ~elements.compiled.isfinite()
        lost = len((elements.open[is_lost] // parts).unique_consecutive())
        details = [Detail.NOT_FINITE(count=lost)] if lost else []
        return [fault, *details, *caveats]

    def _python_took_part(self, elements: OpenElements) -> bool:
        steps = self.tape.steps_behind([elements.ref])
        refs = [elements.ref, *(ref for step in steps for ref in step.sources)]
        return any(self.tape.storages[ref.storage].derived for ref in refs) or any(s.after_python_read for s in steps)


def _reasons_in_favour(elements: OpenElements) -> list[Reason]:
    if elements.freedoms:
        return [Free.CHOICE(freedoms=elements.freedoms)]
    if elements.only_zero_signs_differ:
        return [Rounding.ZERO_SIGNS()]
    jumps = [Detail.CLOSE_CALLS(count=elements.jumped)] if elements.jumped else []
    return [Rounding.WITHIN_ALLOWANCE(precision=elements.precision.name), *jumps]


def _refs(tensors: list[OpenElements]) -> list[Ref]:
    return [elements.ref for elements in tensors]


def _reproduces(elements: OpenElements, values: torch.Tensor) -> torch.Tensor:
    """Mark the open elements that this flip reproduces to the last bits, or roughly but along with their whole row."""
    gap, moved = distance(elements.compiled, values), distance(values, elements.centre)
    rough = gap <= elements.ordinary_gap(values).minimum(moved * policy.ROUGH_SHARE)
    rows = elements.open // (elements.ref.shape[-1] if elements.ref.shape else 1)
    # Where the samples did not jump, the allowance is that of the steps around the jump.
    slack = elements.allowance.minimum(moved * policy.ROUGH_SHARE) if elements.may_jump else 0
    return (moved > 0) & ((gap <= elements.last_bits(values) + slack) | ~torch.isin(rows, rows[~rough]))


def _worth_another_flip(matched: torch.Tensor, spread: Spread) -> bool:
    untouched = len(spread.norms) >= policy.FRUITLESS_FLIPS and not spread.squares[~matched].any()
    return not matched.all() and not untouched
