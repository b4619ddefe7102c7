"""What the random numbers of a call add to its verdict."""

import numpy as np
import torch

from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.checking.runs.twins import Run, around_graphs
from torchverdict.checking.state.holders import Holder
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.context import holding
from torchverdict.judge.alternatives import streams
from torchverdict.judge.pairs import Ruling
from torchverdict.reasons import Advice, Caveat, Detail, Doubt, Free
from torchverdict.tape.draws import DrawLog
from torchverdict.verdict import Evidence, Verdict


def same_state(generator: Holder, first: Snapshot | Run, second: Run) -> bool:
    states = (each.contents[generator][0][1] for each in (first, second))
    return all(np.array_equal(mine, theirs) for mine, theirs in zip(*states, strict=False))


def faults_of_draws(call: CheckedCall, comparison: Comparison) -> list[Evidence]:
    """Return what is wrong with the random draws themselves, given twins that drew their own numbers."""
    return [*streams.out_of_range(call.tape, comparison.pairs), *_stuck(call, comparison)]


def with_draws(call: CheckedCall, outcome: Outcome, comparison: Comparison) -> Outcome:
    """Add to a forward outcome that the compiled code drew other numbers, or that the sides may not share them."""
    if not (random := streams.random_storages(call.tape)):
        return outcome
    given = call.eager.recorded.draws
    reached: list[Evidence] = [each for each in outcome.rulings if each.pair.ref and each.pair.ref.storage in random]
    reached += comparison.divergences if streams.draws_steer(call.tape, random) else []
    if not all(each.verdict.harmless for each in reached) and not _drew_alike(call):
        call.caveat = Caveat.OTHER_DRAWS()
        add_caveat(reached, call.caveat)
    outcome.evidence += given.implausible[:1] if given else faults_of_draws(call, comparison)
    if given and outcome.verdict is not Verdict.BUG:
        outcome.evidence += given.impossible[:1]
    if given and call.drew_other_numbers:
        for each in (each for each in reached if isinstance(each, Ruling) and each.verdict is not Verdict.INCONCLUSIVE):
            each.reasons.append(Detail.SAME_DRAWS())
        names = [pair.name for pair in comparison.pairs if pair.ref and pair.ref.storage in random]
        if names and outcome.verdict.harmless:
            outcome.evidence.append(Evidence(names[0], [Free.RANDOM(are_masks=not given.are_not_only_masks)]))
    if (call.drew_other_numbers or call.caveat == Caveat.OTHER_DRAWS()) and outcome.verdict is not Verdict.BUG:
        outcome.advice = outcome.advice or [Advice.EAGER_RANDOM()]
    return outcome


def _drew_alike(call: CheckedCall) -> bool:
    if not same_state(call.snapshot.torch_random, call.eager.plain, call.real):
        return False
    if given := call.eager.recorded.draws:
        return not (given.has_strayed or given.implausible)
    if call.has_effect:
        return True
    # No tap has seen the draws, so the backend makes them again.
    twin, log = CompiledTwin(call.snapshot, call.untracked, call.variant), DrawLog()
    with holding(around_graphs, log):
        twin.call(call.compiled_function)
    return twin.error is None and log.matches(call.tape)


def _stuck(call: CheckedCall, comparison: Comparison) -> list[Evidence]:
    """Return a doubt if the compiled call drew random numbers without advancing the generator.

    Each call would be right by itself, but all would get the same numbers.
    """
    snapshot, generators, random = call.snapshot, call.snapshot.torch_random, streams.random_storages(call.tape)
    drawn = next((pair.name for pair in comparison.pairs if pair.ref and pair.ref.storage in random), None)
    unmoved = [same_state(generators, snapshot, run) for run in (call.eager.plain, call.real)]
    if drawn is None or unmoved != [False, True]:
        return []
    first = next(step.random_state for step in call.tape.steps if step.random_state is not None)
    # A call that sets a seed may well end where the one before it did.
    if not any(torch.equal(first, state) for state in snapshot.contents[generators][0][1]):
        return []
    return [Evidence(drawn, [Doubt.STUCK_GENERATOR()])]
