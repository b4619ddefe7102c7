"""Combines what is known about a call whose compiled code drew other random numbers than eager mode."""

from __future__ import annotations

from torchverdict.capture.compare import Comparison
from torchverdict.capture.outcome import Outcome
from torchverdict.results import Difference, Verdict

ADVICE = "To get eager mode's random numbers, set torch._inductor.config.fallback_random = True."


def split(comparison: Comparison, random: set[int], draws_steer: bool) -> tuple[Comparison, Comparison]:
    """The part of a comparison that randomness cannot reach, and the part that it can."""
    fixed, drawn = Comparison(mismatches=comparison.mismatches), Comparison()
    for pair in comparison.pairs:
        (drawn if pair.ref and pair.ref.storage in random else fixed).pairs.append(pair)
    (drawn if draws_steer else fixed).divergences = comparison.divergences
    return fixed, drawn


def combine(fixed: Outcome, rerun: Outcome, changed: str | None) -> Outcome:
    """`rerun` judged the random part on eager's draws. `changed` names something that the real draws changed."""
    for ruling in rerun.rulings:
        if ruling.verdict is not Verdict.INCONCLUSIVE:
            ruling.reason += ", when both sides are given the same random numbers"
    outcome = Outcome(
        fixed.rulings + rerun.rulings, fixed.differences + rerun.differences, fixed.advice or rerun.advice
    )
    if changed and rerun.verdict.harmless:
        reason = "comes from another random stream; given the same random numbers, the two sides agree"
        outcome.differences.append(Difference(changed, Verdict.UNSPECIFIED, reason))
    if outcome.verdict in (Verdict.UNSPECIFIED, Verdict.INCONCLUSIVE):
        outcome.advice = outcome.advice or ADVICE
    return outcome
