"""Judges the results of a compared call, and then its gradients."""

from torchverdict.checking import failures
from torchverdict.checking.chain import Phase, judge_phase
from torchverdict.checking.compared.call import ComparedCall
from torchverdict.checking.compared.links import judge_candidate
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.reasons import NOT_ABOUT_VALUES, Advice, Caveat, Doubt, Fault
from torchverdict.results import RESULT
from torchverdict.verdict import Evidence, Verdict


def judge_results(call: ComparedCall) -> tuple[Outcome, list[Evidence]]:
    """Return the outcome, and the results that share memory on one side only, which two implementations may do."""
    if call.real.error is not None:
        return failures.judge_errors("the call", None, call.real.error), []
    comparison = call.compare_results()
    found = comparison.mismatches
    results = (each for each in found if each.name.startswith(RESULT))
    sharing = [each for each in results if each.reasons[0].is_a(Fault.SHARES, Fault.DOES_NOT_SHARE)]
    ignored = (
        *NOT_ABOUT_VALUES,
        Fault.SHARES,
        Fault.DOES_NOT_SHARE,
        *(() if call.has_gradients else (Fault.DETACHED,)),
    )
    comparison.mismatches = [each for each in found if not each.reasons[0].is_a(*ignored)]
    outcome = _judged("forward", call, comparison)
    if outcome.verdict.harmless:
        outcome.evidence += _without_substance(call, comparison)
    if any(each.reasons[0].is_a(Fault.DETACHED) for each in comparison.mismatches):
        outcome.advice = [Advice.ONLY_FORWARD()]
    return outcome, sharing


def judge_gradients(call: ComparedCall, made_up: BackwardPass) -> Outcome:
    """Judge the gradients of the `made_up` backward pass. Raise whatever the reference's backward pass raises."""
    expected = call.eager.plain.gradients(made_up)
    try:
        comparison = call.compare_gradients(made_up, expected)
    except Exception as error:
        call.real.error = error
        outcome = failures.judge_errors("the backward pass", None, error)
        outcome.advice = outcome.advice or [Advice.ONLY_FORWARD()]
        return outcome
    return _judged("backward", call, comparison)


def _without_substance(call: ComparedCall, comparison: Comparison) -> list[Evidence]:
    """Return why the agreement of the two sides shows nothing, if that is so."""
    if not comparison.pairs and not isinstance(call.real.result, int | str | list | tuple | dict):
        return [Evidence(RESULT, [Doubt.NOTHING_COMPARED()])]
    floats = [pair for pair in comparison.pairs if pair.eager.is_floating_point() and pair.eager.numel()]
    if floats and all(pair.eager.isnan().all() for pair in floats):
        return [Evidence(floats[0].name, [Doubt.ALL_NAN()])]
    return []


def _judged(name: str, call: ComparedCall, comparison: Comparison) -> Outcome:
    outcome = judge_phase(Phase(name, call, comparison, KernelFindings(), None), judge_candidate)
    if call.caveat == Caveat.OWN_DRAWS() and outcome.verdict is Verdict.INCONCLUSIVE:
        outcome.advice = [Advice.NO_DROPOUT()]
    return outcome
