"""Works out the stage, the place and the cause of a bug, and what might get round it."""

import dataclasses
import functools
from collections.abc import Iterable

from torch.fx import Node

from torchverdict import policy
from torchverdict.candidates.recipes import AOT, DYNAMO, Level, Recipe
from torchverdict.compat.capture import provenance
from torchverdict.diagnosis.causes import custom_ops
from torchverdict.diagnosis.causes.piece_cause import explain_piece, stopping_after
from torchverdict.diagnosis.remedies import Diagnosis, Remedy, RemedyKind
from torchverdict.experiments import switches, tracing
from torchverdict.experiments.answers import Result, Tried
from torchverdict.experiments.call import Call
from torchverdict.experiments.culprits import Search
from torchverdict.experiments.trials import Trials
from torchverdict.graphs.program import Program, facts_of
from torchverdict.processes import forks
from torchverdict.reasons import Cause, Detail, Reason
from torchverdict.reporters.page import printable
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Source

SearchResult = tuple[Culprit, list[Remedy]]

_MOST_NAMES = 3
_WITHOUT_CACHE = Remedy(RemedyKind.SETTINGS, {f"{AOT}enable_autograd_cache": "False"})


def explain_bug(call: Call, thorough: bool) -> Diagnosis:
    found = (
        _between_passes(call)
        or _in_dynamo(call)
        or _in_custom_op(call)
        or _in_pieces(call, enumerate(call.programs), thorough)
        or _in_pieces(call, call.programs_with_own_cotangents(), thorough)
        or _in_whole_call(call)
    )
    diagnosis = _diagnosis_of(_led_by_rewrite(call.finding.suspect, found), call.user_functions())
    # With no wrong step to show, the intermediates may tell where the sides diverge, or what changes from run to run.
    if call.finding.suspect is None and call.outcome.kernels.statuses:
        call.progress("comparing every intermediate")
        if isinstance(result := forks.run(lambda: tracing.traced(call, apart=False)), forks.Lost):
            diagnosis.analysis.notes.append(f"The intermediates were not compared: {result.reason}.")
        else:
            diagnosis.analysis.trace = result.trace
    diagnosis.blames_a_cache = [_WITHOUT_CACHE] in diagnosis.remedies
    if not any(diagnosis.remedies) and all(culprit.stage != "dynamo" for culprit, _ in found):
        diagnosis.guesses = _guesses(call)
    return diagnosis


def explain_part(call: Call) -> Diagnosis:
    """Explain the fault of a few operators that were cut from a large graph. It has no culprit if they have none."""
    found = _in_pieces(call, enumerate(call.programs), is_part=True)
    return _diagnosis_of(found or _in_pieces(call, call.programs_with_own_cotangents(), is_part=True), [])


def _led_by_rewrite(suspect: Culprit | None, found: list[SearchResult]) -> list[SearchResult]:
    """Put the suspect first if it is a wrong pass or decomposition.

    Such a rewrite was seen to give the error in the whole graph, and a part may behave differently. A wrong kernel may
    be a lesser fault, so for kernels the search's result stands.
    """
    if not (suspect and suspect.source) or suspect.reasons[0].is_a(Cause.KERNEL):
        return found
    if any(culprit.source == suspect.source for culprit, _ in found):
        return sorted(found, key=lambda each: each[0].source != suspect.source)
    words = [suspect.ops[0].rpartition(".")[2]] if suspect.ops else [""]
    own = [Remedy(RemedyKind.EXPRESSION, source=suspect.source, words=words)]
    (first, remedies), *others = found
    if first.source and first.stage != suspect.stage:
        return [(suspect, own), *found]
    settings = [each for each in remedies if each.kind is RemedyKind.SETTINGS]
    return [(dataclasses.replace(suspect, experiments=first.experiments), settings + own), *others]


def _diagnosis_of(found: list[SearchResult], functions: list[Source]) -> Diagnosis:
    return Diagnosis(Analysis([culprit for culprit, _ in found]), [remedies for _, remedies in found], functions)


def _guesses(call: Call) -> list[Remedy]:
    """Return a remedy that leaves each node to eager mode, for when no node is to blame.

    The fault is then mostly in how writes are rebuilt, so the nodes that write come first.
    """
    nodes = sorted((node for each in call.programs for node in each.units), key=lambda node: not facts_of(node).writes)
    placed = ((node, provenance.source_of(node)) for node in nodes)
    return [Remedy(RemedyKind.EXPRESSION, source=at, words=[provenance.name_of(node)]) for node, at in placed if at]


def _between_passes(call: Call) -> list[SearchResult]:
    """Look for faults that need a second backward pass, or state that changed between forward and backward.

    No single pass from the call's own state has these faults.
    """
    if any(each.is_a(Detail.SECOND_PASS) for each in call.finding.reasons):
        return [(Culprit.of("aot_autograd", Cause.ONE_NODE()), [])]
    if not (call.real_pass and (later := call.real_pass.later_state) and later.names):
        return []
    unchanged = dataclasses.replace(call, real_pass=dataclasses.replace(call.real_pass, later_state=None))
    (tried,) = unchanged.attempts([Recipe()])
    experiment = Experiment("the state as the call left it", tried.effect, tried.detail)
    cause = Cause.FROZEN_STATE(names=[f"`{name}`" for name in later.names[:_MOST_NAMES]])
    return [(Culprit.of("dynamo", cause, experiments=[experiment]), [])] if tried.result is Result.PASS else []


def _in_dynamo(call: Call) -> list[SearchResult]:
    (own_graphs,) = call.attempts([Recipe(Level.DYNAMO)])
    if not own_graphs.fails:
        return []
    fresh = call.attempt_without_history()
    experiments = [
        stopping_after(Level.DYNAMO, own_graphs),
        Experiment("tracing anew for this call", fresh.effect, fresh.detail),
    ]
    remedies = []
    if fresh.result is Result.PASS:
        cause = Cause.MISSING_GUARD()
        if any(name.endswith("_hooks") and hooks for name, hooks in _module_attributes(call)):
            remedies.append(Remedy(RemedyKind.SETTINGS, {f"{DYNAMO}skip_nnmodule_hook_guards": "False"}))
    else:
        cause = Cause.TRANSLATION()
    return [(Culprit.of("dynamo", cause, experiments=experiments), remedies)]


def _module_attributes(call: Call) -> list[tuple[str, object]]:
    objects = (value for _, value in call.check.snapshot.objects.values())
    return [item for value in objects if hasattr(type(value), "named_modules") for item in vars(value).items()]


def _in_custom_op(call: Call) -> list[SearchResult]:
    for program in call.programs:
        if fault := custom_ops.misdeclared(program, call.unanswered):
            node, op, wrong = fault
            if without := _trial_without(call, program, node):
                return [_blame_custom_op(call, node, op, wrong, without)]
    return []


def _trial_without(call: Call, program: Program, node: Node) -> Tried | None:
    """Return the trial with the node left to eager mode, or None if that changes nothing.

    A wrong declaration need not be the cause of this bug.
    """
    trials = [(program, Recipe()), (program.leaving_to_eager([node]), Recipe())]
    before, after = Trials(call.symptom, call.unanswered).attempts(trials)
    matters = before.result is not Result.PASS and (after.result is Result.PASS or after.detail != before.detail)
    return after if matters else None


def _blame_custom_op(call: Call, node: Node, op: str, wrong: Reason, without: Tried) -> SearchResult:
    name = op.replace(".", "::")
    seen = call.check.tape.misdeclared.get(name, wrong)
    source = provenance.source_of(node, call.finding.called_from)
    remedies = [Remedy(RemedyKind.EXPRESSION, source=source, words=[op.rpartition(".")[2]])]
    if written := custom_ops.written_arguments(call.check.tape, op):
        remedies.insert(0, Remedy(RemedyKind.DECLARATION, name=name, words=written))
    effect = Effect.CURES if without.result is Result.PASS else Effect.UNKNOWN
    experiment = Experiment(f"{name} left to eager mode", effect, without.detail)
    return Culprit.of(
        "aot_autograd", seen, Cause.DECLARATION(), ops=[op], source=source, experiments=[experiment]
    ), remedies


def _in_pieces(
    call: Call, programs: Iterable[tuple[int, Program]], thorough: bool = False, is_part: bool = False
) -> list[SearchResult]:
    trials, found = Trials(call.symptom, call.unanswered), list[SearchResult]()
    search, blamed = Search(trials, call.progress, call.suspects_in, functools.partial(_tell_place, call, [])), set()
    is_small = not is_part and sum(len(each.units) for each in call.programs) <= policy.SMALL_GRAPH
    for number, program in programs:
        if program.origin in blamed or (found and not thorough):
            continue
        trials.symptom = call.symptom
        for piece in (
            search.only_piece(program, _is_one_match(call, program)) if is_part else search.pieces(program, thorough)
        ):
            call.progress("trying settings on the culprit")
            culprit, remedies = explain_piece(call, trials, piece, is_small)
            culprit.graph_run, culprit.nodes = number, piece.program.names
            found.append((culprit, remedies))
            blamed.add(program.origin)
    return found


def _is_one_match(call: Call, program: Program) -> bool:
    """Return whether the program holds only the nodes that a wrong pattern matched, so that none can be removed."""
    suspect = call.finding.suspect
    is_pattern = suspect and str(suspect.reasons[0].facts.get("rewrite")).startswith("pattern")
    return bool(suspect and is_pattern and len(program.units) <= len(suspect.nodes))


def _tell_place(call: Call, told: list[Culprit], node: Node) -> None:
    if source := provenance.source_of(node, call.finding.called_from):
        told.append(Culprit.of(None, Cause.INTERRUPTED(op=provenance.name_of(node)), source=source))
        call.so_far(Diagnosis(Analysis(told), needs_patch=False))
        call.progress(f"place: {printable(call.place(source))}, {provenance.name_of(node)}")


def _in_whole_call(call: Call) -> list[SearchResult]:
    """Find the cause by rebuilding the whole call.

    This is for when no graph fails if compiled alone, so that the call's history or its surroundings matter.
    """
    call.progress("rebuilding the whole call, stage by stage")
    levels = [*call.candidate.stops, Level.KERNELS]
    tried = dict(zip(levels, call.attempts(map(Recipe, levels)), strict=True))
    experiments = [stopping_after(level, each) for level, each in tried.items()]
    if tried[Level.KERNELS].result is Result.PASS:
        culprit, remedies = _in_history(call)
        return [(dataclasses.replace(culprit, experiments=experiments), remedies)]
    failing = (Result.SAME_BUG, Result.OTHER_FAILURE)
    level = next((level for level, each in tried.items() if each.result in failing), None)
    if level is None:
        cause = Cause.NOT_FOUND(detail=tried[Level.KERNELS].detail)
        return [(Culprit.of(None, cause, experiments=experiments), [])]
    ops = [op for program in call.programs for op in program.ops]
    candidates = switches.that_bear_on(call.graphs[0], ops, call.device, call.has_narrow_floats)
    narrow = [switch for switch in candidates if switch.level <= level and not switch.broad]
    sifted = switches.sift(
        [narrow] if tried[level].fails else [],
        lambda recipes: (Experiment("", each.effect) for each in call.attempts(r.at(level) for r in recipes)),
    )
    curing = [switch for switch, experiment in sifted.items() if experiment.effect is Effect.CURES]
    stage = call.candidate.stage_at(level)
    if curing:
        cause = Cause.CALL_SETTING(doing=curing[0].doing)
    elif level is Level.AOT and any(program.inputs_overlap for program in call.programs):
        cause = Cause.CALL_SHARING()
    else:
        cause = Cause.CALL_ONLY()
    cause = cause.adding(stage=level.term if stage else "backend")
    remedies = [Remedy(RemedyKind.SETTINGS, switch.assignments) for switch in curing]
    return [(Culprit.of(stage, cause, experiments=[*experiments, *sifted.values()]), remedies)]


def _in_history(call: Call) -> SearchResult:
    again = Cause.RIGHT_ANEW()
    if any(graph.came_from_cache for graph in call.graphs):
        return Culprit.of("aot_autograd", Cause.CACHE_KEY(), again), [_WITHOUT_CACHE]
    if not any(graph.runs > 1 for graph in call.graphs):
        return Culprit.of(None, again, Cause.COMES_AND_GOES()), []
    if any(program.inputs_overlap for program in call.programs):
        return Culprit.of("aot_autograd", Cause.UNGUARDED_SHARING(), again), []
    return Culprit.of(call.candidate.stage_at(Level.KERNELS), Cause.UNGUARDED(), again), []
