"""Combines what is known about a call whose compiled code drew other random numbers than eager mode."""

import numpy as np
import torch

from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.twins import Run
from torchverdict.checking.sizes import sizes_of
from torchverdict.checking.state.holders import Holder
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.reasons import Advice, Detail, Doubt, Free
from torchverdict.tape.model import Tape
from torchverdict.verdict import Evidence, Verdict


def same_state(generator: Holder, first: Snapshot | Run, second: Run) -> bool:
    states = (each.contents[generator][0][1] for each in (first, second))
    return all(np.array_equal(mine, theirs) for mine, theirs in zip(*states, strict=False))


def stuck(comparison: Comparison, random: set[int], tape: Tape, eager: Run, compiled: Run) -> list[Evidence]:
    """Each call would be right by itself, and all would get the same numbers."""
    snapshot, generators = eager.snapshot, eager.snapshot.torch_random
    drawn = next((pair.name for pair in comparison.pairs if pair.ref and pair.ref.storage in random), None)
    if drawn is None or same_state(generators, snapshot, eager) or not same_state(generators, snapshot, compiled):
        return []
    first = next(step.random_state for step in tape.steps if step.random_state is not None)
    # A call that sets a seed may well end where the one before it did.
    if not any(torch.equal(first, state) for state in snapshot.contents[generators][0][1]):
        return []
    return [Evidence(drawn, [Doubt.STUCK_GENERATOR()])]


def not_finite_alone(sides: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> list[Evidence]:
    """Of eager and compiled tensors by name. A rerun with eager mode's numbers would never meet these values."""
    eager, compiled = (sizes_of(each[side] for each in sides.values()) for side in (0, 1))
    odd = (name for name, size in zip(sides, compiled, strict=True) if not size.is_finite)
    name = next(odd, None) if all(size.is_finite for size in eager) else None
    return [Evidence(name, [Doubt.OWN_DRAWS()])] if name else []


def split(comparison: Comparison, random: set[int], draws_steer: bool) -> tuple[Comparison, Comparison]:
    """The part of a comparison that randomness cannot reach, and the part that it can."""
    fixed, drawn = Comparison(mismatches=comparison.mismatches), Comparison()
    for pair in comparison.pairs:
        (drawn if pair.ref and pair.ref.storage in random else fixed).pairs.append(pair)
    (drawn if draws_steer else fixed).divergences = comparison.divergences
    return fixed, drawn


def combine(fixed: Outcome, rerun: Outcome, changed: str | None, tape: Tape) -> Outcome:
    """`rerun` judged the random part on eager's draws. `changed` names something that the real draws changed."""
    for ruling in rerun.rulings:
        if ruling.verdict is not Verdict.INCONCLUSIVE:
            ruling.reasons.append(Detail.SAME_DRAWS())
    outcome = Outcome(fixed.evidence + rerun.evidence, fixed.advice or rerun.advice, fixed.kernels or rerun.kernels)
    if changed and rerun.verdict.harmless:
        are_masks = all(step.is_dropout for step in tape.steps if step.random_state is not None)
        outcome.evidence.append(Evidence(changed, [Free.RANDOM(are_masks=are_masks)]))
    if outcome.verdict in (Verdict.UNSPECIFIED, Verdict.INCONCLUSIVE):
        outcome.advice = outcome.advice or [Advice.EAGER_RANDOM()]
    return outcome
