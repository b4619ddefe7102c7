"""The chain of checks for a candidate that is another implementation.

The candidate's operators take the place of the compiler's graph: without rounding they must give what the reference's
give. Its kernels are eager mode's own, except hand-written ones, which are judged by their errors in the results.
"""

import contextlib
import dataclasses

import torch

from torchverdict.checking.chain import Phase, by_allowance
from torchverdict.checking.compared.call import ComparedCall
from torchverdict.errors import NoReference
from torchverdict.judge.gaps import errs_like_eager
from torchverdict.judge.pairs import Pair, Ruling, find_differences
from torchverdict.judge.reference.precision import Precision, unit
from torchverdict.judge.reference.replay import plain_arithmetic
from torchverdict.judge.rulings import with_references
from torchverdict.judge.two_sides.formulas import Deviation, find_deviations
from torchverdict.judge.two_sides.memory import other_writes, unwritten_reads
from torchverdict.judge.two_sides.patterns import pattern_of
from torchverdict.judge.two_sides.stability import by_stability
from torchverdict.judge.two_sides.unseen import UnseenCode
from torchverdict.verdict import Verdict


def judge_candidate(phase: Phase) -> list[Ruling]:
    """Return a ruling for each pair of tensors. Once one is known to be wrong, the slower checks are not made."""
    call, pairs = phase.call, phase.comparison.pairs
    assert isinstance(call, ComparedCall)
    # A replay calls the user's kernels, which may print or change state.
    with call.eager.recorded.isolated(), plain_arithmetic():
        # Reads of unwritten memory are looked for even where both sides have equal bits.
        found = list(unwritten_reads(*call.sides, pairs)) or _by_links(call, _precisions(call, pairs))
    rulings = {each.pair: each for each in found}
    if not any(each.verdict is Verdict.BUG for each in rulings.values()):
        rulings |= by_allowance(call, [pair for pair in pairs if pair not in rulings])
    return [rulings[pair] for pair in pairs if pair in rulings]


def _precisions(call: ComparedCall, pairs: list[Pair]) -> dict[Pair, Precision]:
    """Return, for each pair that differs, the coarsest rounding behind it on either side."""
    find_differences(pairs)
    on_tape = (pair for pair in pairs if pair.differs and pair.name in call.sides[0].refs)
    found = {
        pair: max(side.precision_of(pair.name) for side in call.sides if pair.name in side.refs) for pair in on_tape
    }
    return {pair: precision for pair, precision in found.items() if precision.unit}


def _by_links(call: ComparedCall, precisions: dict[Pair, Precision]) -> list[Ruling]:
    """Return rulings on the pairs that have a float64 reference."""
    reference, candidate = call.sides
    rulings = with_references(reference.tape, list(precisions))

    earlier = {each.name for each in call.snapshot.tensors.values()}
    if faults := list(other_writes(reference, candidate, [each for each in rulings if each.name in earlier])):
        return faults

    # Is it the same mathematics?
    same, deviations = _compare_formulas(call, rulings, precisions)
    wrong = [each for each in rulings if each.pair in deviations and deviations[each.pair].fault]
    if faults := _with_other_formulas(call, wrong, deviations):
        return faults

    # Then only rounding differs, unless a kernel does something else in 16 bits than it did in the replay.
    kernels = candidate.after_kernels()
    known = {
        each.pair
        for each in rulings
        if each.pair in same and candidate.refs[each.name].storage not in kernels
        if call.follows_its_tape or errs_like_eager(each, precisions[each.pair])
    }
    unseen = UnseenCode(reference, precisions, call.inputs, same, deviations)
    return [
        *(
            by_stability(each, *(side.precision_of(each.name) for side in call.sides))
            for each in rulings
            if each.pair in known
        ),
        *unseen.judge([each for each in rulings if each.pair not in known]),
    ]


def _compare_formulas(
    call: ComparedCall, rulings: list[Ruling], precisions: dict[Pair, Precision]
) -> tuple[set[Pair], dict[Pair, Deviation]]:
    """Return the results that are the same without rounding, and those that are not. Of the rest, nothing is known."""
    reference, candidate = call.sides
    unseen, kernels = candidate.after_unseen_code(), reference.after_kernels()
    seen = [it for it in rulings if it.name in candidate.refs and candidate.refs[it.name].storage not in unseen]
    # Replays are compared only as sharply as float32 is.
    seen = [each for each in seen if precisions[each.pair].unit >= unit(torch.float32)]
    # Without a replay, the candidate counts as unseen code.
    with contextlib.suppress(NoReference, torch.OutOfMemoryError):
        rounded = {each.name: each for each in rulings if reference.refs[each.name].storage in kernels}
        for name, value in reference.replay(list(rounded)):
            rounded[name].reference = value
        deviations = find_deviations(reference, candidate, seen, precisions)
        return {each.pair for each in seen} - deviations.keys(), deviations
    return set(), {}


def _with_other_formulas(call: ComparedCall, wrong: list[Ruling], deviations: dict[Pair, Deviation]) -> list[Ruling]:
    # A free choice, such as which of several equal values is picked, is not a difference in the formula.
    free = [each.pair for each in wrong if any(step.freedom for step in call.sides[0].steps_behind([each.name]))]
    choices = {pair for pair, each in by_allowance(call, free).items() if each.verdict is Verdict.UNSPECIFIED}
    faults = []
    for each in (each for each in wrong if each.pair not in choices):
        assert each.reference is not None
        deviation = deviations[each.pair]
        reasons = [*deviation.fault, *pattern_of(deviation.value, each.reference, call.inputs)]
        faults.append(dataclasses.replace(each, reasons=reasons, excess=reasons[0].facts["effect"]))
    return faults
