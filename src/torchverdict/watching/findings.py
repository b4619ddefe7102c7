"""Turns the evidence about one phase of one call into a finding, with its figures and its text."""

import math
import statistics

from torchverdict import sentences
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.sizes import sizes_of
from torchverdict.judge import measure
from torchverdict.judge.pairs import Ruling
from torchverdict.reasons import NOT_ABOUT_VALUES, Detail
from torchverdict.results import RESULT, Difference, Finding, Sign, Tolerance
from torchverdict.verdict import Evidence, Verdict

_MOST_SHOWN = 4


def finding_of(outcome: Outcome, region: str, names: dict[str, str], reference: str | None = None) -> Finding:
    """Describe an outcome in which something differs, from eager mode or from the `reference` of that name."""
    found = sorted(outcome.differences, key=_rank)
    # A cache has many tensors with other strides, which would crowd out the differences in values.
    alike = list(filter(_has_equal_values, found))[1:]
    found.sort(key=lambda each: any(each is other for other in alike))
    shown = [
        Difference.of(each, measure.measure(each) if isinstance(each, Ruling) else None) for each in found[:_MOST_SHOWN]
    ]
    resolutions = [each.resolution for each in outcome.rulings if each.resolution and math.isfinite(each.resolution)]
    finding = Finding(
        verdict=outcome.verdict,
        summary="",
        differences=shown,
        differences_omitted=len(found) - len(shown),
        excess=max((ruling.excess for ruling in outcome.rulings), default=0.0),
        torch_same=None if reference else measure.torch_same(outcome.rulings),
        advice=sentences.say(*outcome.advice) or None,
        reasons=shown[0].reasons + outcome.advice,
        kernels=outcome.kernels.summary(),
        resolution=statistics.median(resolutions) if resolutions else None,
        names=names,
        reference=reference,
    )
    for measured in (each.measurements for each in shown if each.measurements and reference):
        measured.from_compare = True
    place = region if reference else f"compiled {region}"
    finding.summary = f"In {place}, {finding.known_as(shown[0].name)} {shown[0].reason}."
    return finding


def _rank(evidence: Evidence) -> tuple[float, ...]:
    """Return a sort key that puts the worst evidence first, and among equals that of which least is known."""
    limits = (each.facts["resolution"] for each in evidence.reasons if each.is_a(Detail.RESOLUTION))
    return (
        -evidence.verdict.severity,
        _has_equal_values(evidence),
        -getattr(evidence, "excess", math.inf),
        -max(limits, default=0.0),
    )


def _has_equal_values(evidence: Evidence) -> bool:
    return evidence.reasons[0].is_a(*NOT_ABOUT_VALUES)


def kind_of(outcome: Outcome) -> frozenset[object]:
    """Return a key that is equal for calls that seem to have gone wrong in the same way."""
    verdict = outcome.verdict
    if verdict.harmless:
        return frozenset()
    worst = [
        Difference.of(each) for each in outcome.evidence if each.verdict is verdict and not isinstance(each, Ruling)
    ]
    kinds = {(each.sign if verdict is Verdict.BUG else each.reasons[-1].code, each.error) for each in worst}
    return frozenset(kinds or {(Sign.VALUES, "")})


def tolerance_of(outcome: Outcome) -> Tolerance | None:
    in_values = [each for each in outcome.differences if not _has_equal_values(each)]
    if {each.verdict for each in in_values} != {Verdict.ROUNDING} or len(outcome.rulings) < len(in_values):
        return None
    return measure.tolerance(outcome.rulings)


def top1_changes(outcome: Outcome) -> tuple[int, int]:
    """Count the rows, and those whose argmax changed, in the first output with rows: by convention the prediction."""
    counts = (measure.top1_changes(ruling) for ruling in outcome.rulings if ruling.name.startswith(RESULT))
    return next((count for count in counts if count[0]), (0, 0))


def not_finite_in_both(outcome: Outcome, infinity_counts: bool) -> tuple[str, str] | None:
    """Return the name of a tensor that is not finite on both sides, and whether it has NaN or infinite values."""
    pairs = [each.pair for each in outcome.evidence if isinstance(each, Ruling)]
    for pair, eager in zip(pairs, sizes_of(each.eager for each in pairs), strict=True):
        counts = eager.has_nan or (eager.has_infinity and infinity_counts)
        if counts and not sizes_of([pair.compiled])[0].is_finite:
            return pair.name, "NaN" if eager.has_nan else "infinite values"
    return None
