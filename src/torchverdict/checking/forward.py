"""Judges the results of a call, once eager mode has been made to follow the compiled code wherever both are right."""

import dataclasses

from torchverdict import policy
from torchverdict.checking import failures, random_streams
from torchverdict.checking.cached_functions import judge_ignored_caches
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.chain import Phase, judge_phase
from torchverdict.checking.comparison.aliasing import overwritten_results
from torchverdict.checking.comparison.compare import Comparison, other_switches
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.random_streams import same_state
from torchverdict.checking.reruns import Reruns
from torchverdict.checking.runs.twins import Run
from torchverdict.compat.capture import dynamo
from torchverdict.judge.alternatives import flips
from torchverdict.judge.pairs import Ruling
from torchverdict.reasons import Caveat, Detail, Doubt, Free, Rounding, Skipped
from torchverdict.results import RESULT
from torchverdict.verdict import Evidence, Verdict


def judge_forward(call: CheckedCall) -> Outcome:
    """Judge the results of a call that both sides have made. Raises CannotRepeat."""
    call.handlers.take_out_of(call.real.contents)
    if _only_eager_draws_from_numpy(call):
        call.run_eager_again(numpy_is_traced=True)
    outcome = _against_eager(call)
    # One twin is enough to clear a call. It takes two to tell what differs between any two runs, as a clock does.
    if call.eager.plain is call.eager.recorded and not outcome.verdict.harmless:
        call.left_out = []
        call.run_eager_again(in_full=True, draws=[])
        outcome = _against_eager(call)
    if outcome.verdict is Verdict.BUG and call.eager.askers and not call.eager.conditions.as_if_compiled:
        outcome = _on_compiled_branch(call, outcome)
    if call.eager.plain.copy.muted.has_text:
        call.left_out.append(Skipped.TEXT())
    if call.eager.conditions.numpy_is_traced and outcome.verdict.harmless:
        outcome.evidence.append(Evidence("what it draws from numpy.random", [Free.RANDOM()]))
    if (call.eager.plain.error is None) == (call.real.error is None):
        outcome.evidence += other_switches(call.eager.plain, call.real)
    if type(call.real) is Run:
        outcome.evidence += overwritten_results(call.eager.plain, call.real) + _frozen_values(call)
        behind = call.new_versions_on_one_side(compiled_side=False)
        outcome.evidence += (Evidence(each.name, [Free.SAME_VERSION()]) for each in behind[:1])
    return call.handlers.excuse(outcome)


def line_up(call: CheckedCall) -> Comparison:
    """Compare the two sides, with the kernels judged and with eager mode given the numbers that they drew."""
    comparison = call.compare_results()
    is_random = call.tape.draws
    if call.kernels.unseen and (is_random or any(pair.differs for pair in comparison.pairs)):
        (call.kernels,) = Reruns(call).kernels([call.real.judge], comparison.pairs)
    if not (is_random and any(call.kernels.draws)):
        return comparison
    about_draws = random_streams.faults_of_draws(call, comparison)
    call.run_eager_again(draws=call.kernels.draws)
    comparison = call.compare_results()
    comparison.mismatches += about_draws
    return comparison


def _against_eager(call: CheckedCall) -> Outcome:
    if (errors := _about_errors(call)) and not errors.verdict.harmless:
        return errors
    about_caches = judge_ignored_caches(call)
    comparison = line_up(call)
    comparison.mismatches += about_caches
    # Given the compiled code's random numbers, eager mode may raise where it did not.
    if (errors := _about_errors(call)) and not errors.verdict.harmless:
        return errors
    _notice_unrepeatable(call)
    outcome = judge_phase(Phase("forward", call, comparison, call.kernels, Reruns(call)))
    if outcome.verdict is Verdict.INCONCLUSIVE:
        outcome = _on_another_branch(call) or outcome
    outcome = random_streams.with_draws(call, outcome, comparison)
    call.unrepeatable = comparison.unrepeatable
    return _after_errors(call, errors, outcome) if errors else outcome


def _about_errors(call: CheckedCall) -> Outcome | None:
    sides = call.eager.plain.error, call.real.error
    if all(each is None for each in sides):
        return None
    outcome = failures.judge_errors("the call", *sides)
    add_caveat(outcome.evidence, call.caveat if call.has_effect else None)
    return outcome


def _after_errors(call: CheckedCall, errors: Outcome, state: Outcome) -> Outcome:
    """Join the outcome for the two errors with that for the state they left, which an `except` block would see."""
    assert call.real.error is not None
    # Dynamo raises a tracing error before it runs any of that code. That does not excuse an earlier graph's results.
    is_from_tracing = dynamo.is_from_tracing(call.real.error) and not call.kernels.fault
    unwritten = {each.name for each in call.snapshot.tensors.values() if is_from_tracing and not each.was_written()}
    for each in (each for each in state.evidence if each.verdict is Verdict.BUG):
        if not is_from_tracing:
            each.reasons.append(Detail.AFTER_ERROR())
        elif isinstance(each, Ruling) and each.name in call.real.tensors.keys() - unwritten:
            each.reasons.append(Caveat.PARTLY_RUN())
        else:
            each.reasons = [Free.NOT_RUN()]
    return dataclasses.replace(state, evidence=errors.evidence + state.evidence)


def _frozen_values(call: CheckedCall) -> list[Evidence]:
    """Return a doubt for each value that varies between eager runs, but is the same as in an earlier compiled call.

    No single reading of a clock is wrong, but the same one in two calls is.
    """
    earlier, graphs = call.judged_graphs.unrepeatable, tuple(call.snapshot.graphs)
    frozen = [name for name, value in call.unrepeatable.items() if earlier.get((graphs, name)) == value]
    earlier |= {(graphs, name): value for name, value in call.unrepeatable.items()}
    return [Evidence(name, [Doubt.FROZEN()]) for name in frozen]


def _only_eager_draws_from_numpy(call: CheckedCall) -> bool:
    snapshot = call.snapshot
    unmoved = [same_state(snapshot.numpy_random, snapshot, run) for run in (call.eager.plain, call.real)]
    return unmoved == [False, True] and not same_state(snapshot.torch_random, snapshot, call.real)


def _notice_unrepeatable(call: CheckedCall) -> None:
    snapshot, twin = call.snapshot, call.eager.plain
    if not same_state(snapshot.numpy_random, call.real, twin):
        call.caveat = Caveat.NUMPY_DRAWS()
    if snapshot.arrays_alias_tensors():
        call.caveat = Caveat.NUMPY_SHARES()
    if any(not snapshot.tensors[key].is_leaf and leaf.grad is not None for key, leaf in twin.copy.leaves.items()):
        call.caveat = Caveat.OWN_BACKWARD()


def _on_compiled_branch(call: CheckedCall, first: Outcome) -> Outcome:
    """Judge the call again, with eager mode on the branch that the program takes when `is_compiling()` is true.

    What the program itself does differently when it is compiled is not the compiler's doing.
    """
    source, call.left_out = dataclasses.asdict(call.eager.askers[0]), []
    call.run_eager_again(as_if_compiled=True, draws=[])
    if call.eager.plain.error is not None and call.real.error is None:
        call.run_eager_again(as_if_compiled=False)
    outcome = _against_eager(call)
    if outcome.verdict.harmless:
        wrong = [each for each in first.evidence if each.verdict is Verdict.BUG]
        # If the two branches compute different values, only their author knows which is right.
        if apart := [each for each in first.rulings if each.verdict is Verdict.BUG and each.name.startswith(RESULT)]:
            outcome.evidence.append(dataclasses.replace(apart[0], reasons=[Doubt.OWN_BRANCH(source=source)]))
        else:
            outcome.evidence.append(Evidence(wrong[0].name, [Free.OWN_BRANCH(source=source)]))
    return outcome


def _on_another_branch(call: CheckedCall) -> Outcome | None:
    """Try eager mode on the other branch of each near-tie that Python read, and return a harmless outcome or None.

    The compiled code may be right to take the branch that eager mode did not.
    """
    with call.eager.recorded.isolated():
        alternatives = flips.close_calls(call.tape).alternatives
    first, left_out = call.eager, call.left_out
    for alternative in alternatives[: policy.MOST_BRANCHES]:
        call.left_out = []
        call.run_eager_again(forced_read=alternative)
        if call.eager.plain.error is None:
            outcome = judge_phase(Phase("forward", call, call.compare_results(), call.kernels, None))
            if outcome.verdict.harmless:
                limits = [it for each in outcome.rulings for it in each.reasons if it.is_a(Detail.RESOLUTION)]
                return Outcome([Evidence("the call", [Rounding.OTHER_BRANCH(), *limits[:1]])])
    call.eager, call.left_out = first, left_out
    return None
