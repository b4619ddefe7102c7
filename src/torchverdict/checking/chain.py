"""How the values of a call get their verdict.

Three links lead from the program to a compiled result. Dynamo captures a graph, the compiler rewrites it, and kernels
compute it. A result that differs from eager mode's is harmless if the last graph is the same mathematics as the eager
run and as stable, which covers the first two links, and if each kernel is right on its own inputs.

The status of a link is None if it is right, a Fault if it is wrong, and a Doubt if it was not judged. It is a Skipped
if nothing could judge it, as with another backend's kernels. Only the allowance is left then, and the verdict says so.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.reruns import Reruns
from torchverdict.compat import probes
from torchverdict.judge.allowance.dependencies import precisions_of
from torchverdict.judge.alternatives import flips
from torchverdict.judge.gaps import errs_like_eager
from torchverdict.judge.kernels.graph_check import KernelFindings, names_of
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import Precision, unit
from torchverdict.judge.rewrite import CannotCompare, status_of
from torchverdict.judge.rulings import judge_tensors, with_references
from torchverdict.reasons import WRONG_KERNELS, Advice, Detail, Doubt, Fault, Free, Reason, Rounding, Same, Skipped
from torchverdict.verdict import Evidence, Verdict, decide

Status = Reason | None


@dataclass
class Phase:
    """The forward or the backward pass of a call, with both sides lined up."""

    name: str
    call: CheckedCall
    comparison: Comparison
    kernels: KernelFindings
    # None if no rerun can be expected to give these results.
    reruns: Reruns | None


def judge_phase(phase: Phase, links: Callable[[Phase], list[Ruling]] | None = None) -> Outcome:
    """Judge one phase of a call. Where the other side is not compiled code, `links` judges the values."""
    call, comparison = phase.call, phase.comparison
    rulings = (links or _judge_values)(phase)
    # A fused kernel may overwrite a buffer before it is tapped, and amplify its rounding too much to be judged.
    is_open = decide((), (each.verdict for each in rulings)) is Verdict.INCONCLUSIVE and phase.kernels.not_judged
    if is_open and phase.reruns and (apart := phase.reruns.kernels_apart(comparison.pairs)):
        rulings = _judge_values(phase := dataclasses.replace(phase, kernels=apart))
    if comparison.divergences:
        with call.eager.recorded.isolated():
            add_caveat(comparison.divergences, flips.close_calls(call.tape).caveat)
    add_caveat([*comparison.divergences, *rulings], call.caveat)
    for each in (*comparison.mismatches, *comparison.divergences, *rulings):
        add_caveat([each], comparison.caveats.get(each.name))
    call.left_out += comparison.skipped
    # This is the evidence that a call is identical: all of it was compared, and only these things differ.
    rest = Evidence("the rest", [Same.BITS()])
    if phase.kernels.fault and _equal_bits_prove_nothing(phase) and not any(pair.differs for pair in comparison.pairs):
        rest = Evidence("a value that it draws or hands to Python", [phase.kernels.fault])
    outcome = Outcome([*comparison.divergences, *comparison.mismatches, *rulings, rest], kernels=phase.kernels)
    if outcome.verdict is Verdict.BUG and call.tape.misdeclared:
        outcome.advice = [next(iter(call.tape.misdeclared.values())), Advice.OPCHECK()]
    elif outcome.verdict is Verdict.INCONCLUSIVE and call.ran_older_graph and phase.kernels.unseen:
        outcome.advice = [Advice.COMPILE_ANEW()]
    return outcome


def _equal_bits_prove_nothing(phase: Phase) -> bool:
    """Tell whether a wrong kernel could have left every compared result with eager mode's bits.

    It could if eager mode was given what the kernels drew, or if Python read a value, perhaps only to print it.
    """
    is_read = any(step.op is None for step in phase.call.tape.steps)
    return phase.name == "forward" and (is_read or bool(phase.call.eager.conditions.draws))


def _judge_values(phase: Phase) -> list[Ruling]:
    """Return one ruling for each pair of tensors."""
    call, pairs = phase.call, phase.comparison.pairs
    # For each pair that differs, the coarsest rounding behind it. A pair with the same bits is right.
    precisions = precisions_of(call.tape, pairs)

    # The kernels were judged as they ran. A wrong one decides the verdict, and the allowance only sizes the error.
    kernels = _status_of_kernels(phase)
    if kernels and kernels.is_a(Fault):
        return _with_wrong_kernel(by_allowance(call, pairs), kernels)

    # The graph was judged in an earlier call, unless these values make the two sides differ by more than they did then.
    judged_graph = None if kernels or call.tape.gap else call.judged_graphs.of(call.snapshot.graphs, call.tape)
    known = judged_graph.covered(precisions) if judged_graph else []
    rulings = {pair: _shown_right(Ruling.on(pair), precisions[pair]) for pair in known}
    if not (rest := [pair for pair in pairs if pair not in rulings]):
        return list(rulings.values())

    # The graph is as stable as eager mode if the errors are like eager mode's, or else within the allowance.
    is_huge = call.tape.elements > policy.HUGE_TAPE
    quick = [pair for pair in rest if not kernels and _allowance_is_weak(pair, precisions.get(pair), is_huge)]
    like_eager = _with_errors_like_eager(call, quick, precisions)
    sizes = like_eager | by_allowance(call, [pair for pair in rest if pair not in like_eager])

    # Is it the same mathematics? In float32 an allowance that passes is as sharp, and has answered that.
    has_bug = any(each.reasons and each.verdict is Verdict.BUG for each in sizes.values())
    asked = [each for pair, each in sizes.items() if not has_bug and _needs_graph(each, precisions.get(pair), kernels)]
    if phase.kernels.flushed and not kernels:
        asked = [each for pair, each in sizes.items() if pair in precisions and each.reference is not None]
    graph = _status_of_graph(phase, asked, precisions)
    sizes |= by_allowance(call, [pair for pair in like_eager if graph.get(pair, True)])

    for pair, size in sizes.items():
        rulings[pair] = _concluded(phase, size, precisions[pair], kernels, graph[pair]) if pair in graph else size
    if judged_graph and all(each.verdict.harmless for each in rulings.values()):
        for pair in (pair for pair in sizes if pair in precisions and not graph.get(pair)):
            judged_graph.add(rulings[pair], precisions[pair])
    return [rulings[pair] for pair in pairs]


def _concluded(phase: Phase, size: Ruling, precision: Precision, kernels: Status, graph: Status) -> Ruling:
    """Return a result's ruling, from the size of its error and the statuses of the links before it."""
    if graph and graph.is_a(Fault):
        return dataclasses.replace(size, reasons=[graph], smooth=False)
    if not (kernels or graph) and phase.kernels.flushed and size.reasons and not size.verdict.harmless:
        return dataclasses.replace(size, reasons=[Free.FLUSHED(ops=names_of(phase.kernels.flushed))], smooth=False)
    if not (kernels or graph):
        return _shown_right(size, precision) if _may_be_rounding(size) else size
    if kernels and kernels.is_a(Doubt.KERNEL) and size.verdict is not Verdict.BUG:
        return dataclasses.replace(size, reasons=[kernels], smooth=False)
    # In float32 the allowance is about as sharp as the checks of the links.
    if not (precision.is_coarse and size.verdict.harmless):
        return size
    gaps = [each.adding(precision=precision.name) for each in (kernels, graph) if each]
    if doubts := [each for each in gaps if each.is_a(Doubt)]:
        return dataclasses.replace(size, reasons=doubts[:1], smooth=False)
    phase.call.left_out += gaps
    resolution = [Detail.RESOLUTION(resolution=size.resolution)] if size.resolution else []
    return dataclasses.replace(size, reasons=[*size.reasons, *resolution])


def _status_of_kernels(phase: Phase) -> Status:
    found = phase.kernels
    if found.fault or found.doubt:
        return found.fault or found.doubt
    if phase.call.has_foreign_kernels or found.unseen == "sharded":
        return Skipped.KERNELS(why=found.unseen or "unseen")
    if probes.missing("taps") and any(graph.candidate.has_kernels for graph in phase.call.graphs):
        return Doubt.KERNELS(why="no_taps")
    if found.unseen:
        return Doubt.OLDER_GRAPH() if phase.call.ran_older_graph else Doubt.KERNELS(why=found.unseen)
    if found.not_judged:
        return Doubt.OPERATORS(ops=names_of(found.not_judged))
    return Skipped.OPERATORS(ops=names_of(found.vague), phase=phase.name) if found.vague else None


def _status_of_graph(phase: Phase, sizes: list[Ruling], precisions: dict[Pair, Precision]) -> dict[Pair, Status]:
    if not sizes:
        return {}
    pairs = [each.pair for each in sizes]
    if phase.reruns is None:
        return dict.fromkeys(pairs, status_of("other_branch"))
    try:
        rewrites = phase.reruns.rewrites(pairs)
        with phase.call.eager.recorded.isolated():
            return rewrites.judge(sizes, precisions)
    except CannotCompare as failure:
        is_foreign = failure.why in ("opaque", "unrecorded", "not_rebuilt") and phase.call.has_foreign_kernels
        return dict.fromkeys(pairs, status_of("unseen" if is_foreign else failure.why))


def _allowance_is_weak(pair: Pair, precision: Precision | None, is_huge: bool) -> bool:
    """Tell whether sampling the allowance is worth less than comparing errors with eager mode's.

    In 16 bits it passes faults of several percent. A huge call gets few samples, which take minutes, and no number of
    samples meets every near-tie behind a discrete result. Float64 is the exception, since graphs are compared only to
    float32's precision.
    """
    if precision is None or precision.unit < unit(torch.float32):
        return False
    return precision.is_coarse or is_huge or pair.is_discrete


def _needs_graph(size: Ruling, precision: Precision | None, kernels: Status) -> bool:
    if precision is None or size.reference is None:
        return False
    if not size.reasons or precision.is_coarse or (kernels and kernels.is_a(Doubt.KERNEL)):
        return True
    return not kernels and precision.unit >= unit(torch.float32) and size.verdict is Verdict.INCONCLUSIVE


def _may_be_rounding(size: Ruling) -> bool:
    """Tell whether a ruling's reasons leave rounding as the explanation, once the kernels and the graph are right.

    A wide allowance could hide a fault, but right kernels and a right graph leave room for none.
    """
    return all(each.is_a(Rounding, Detail, Doubt.AMPLIFIED, Doubt.NEAR_ALLOWANCE) for each in size.reasons) and not any(
        each.is_a(Rounding.ZERO_SIGNS) for each in size.reasons
    )


def _shown_right(size: Ruling, precision: Precision) -> Ruling:
    reasons = [Rounding.KERNEL_BY_KERNEL(precision=precision.name), *(it for it in size.reasons if it.is_a(Detail))]
    is_smooth = size.smooth if size.reasons else not size.pair.is_discrete
    return dataclasses.replace(size, reasons=reasons, smooth=is_smooth, resolution=None)


def _with_errors_like_eager(
    call: CheckedCall, pairs: list[Pair], precisions: dict[Pair, Precision]
) -> dict[Pair, Ruling]:
    """Return rulings for the pairs whose errors are like eager mode's. They have a reference, and no reasons yet."""
    if not pairs:
        return {}
    with call.eager.recorded.isolated():
        rulings = with_references(call.tape, pairs)
    return {each.pair: each for each in rulings if errs_like_eager(each, precisions[each.pair])}


def by_allowance(call: CheckedCall, pairs: list[Pair]) -> dict[Pair, Ruling]:
    if not pairs:
        return {}
    # A replay calls the user's custom operators, which may print or change state.
    with call.eager.recorded.isolated():
        return {each.pair: each for each in judge_tensors(call.tape, pairs)}


def _with_wrong_kernel(sizes: dict[Pair, Ruling], fault: Reason) -> list[Ruling]:
    """Attach a kernel's fault to the result that is furthest off. Results with eager mode's bits stay right."""
    if differing := [each for each in sizes.values() if each.pair.differs]:
        worst = max(differing, key=lambda each: (each.verdict is Verdict.BUG, each.excess))
        reasons = [fault]
        if worst.verdict is Verdict.BUG and fault.is_a(*WRONG_KERNELS):
            reasons = [*worst.reasons, Detail.FIRST_KERNEL(ops=fault.facts["ops"], source=fault.facts["source"])]
        sizes = sizes | {worst.pair: dataclasses.replace(worst, reasons=reasons, smooth=False)}
    return list(sizes.values())
