"""Works out the stage, the place and the cause of a bug, and what might get round it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from torch.fx import Node

from torchverdict.compat import provenance
from torchverdict.compat.recipes import AOT, DYNAMO, Level, Recipe
from torchverdict.diagnosis.causes import custom_ops
from torchverdict.diagnosis.causes.piece_cause import STAGES, explain_piece, rung
from torchverdict.diagnosis.remedies import Diagnosis, Remedy, RemedyKind
from torchverdict.experiments import switches, tracing
from torchverdict.experiments.call import Call
from torchverdict.experiments.culprits import Search, levels_before_kernels
from torchverdict.experiments.program import Program
from torchverdict.experiments.symptom import Result
from torchverdict.experiments.tracing import Traced
from torchverdict.experiments.trials import Trials, Tried
from torchverdict.processes.forks import Lost
from torchverdict.results import OWN_FAULT, Analysis, Culprit, Effect, Experiment

Found = tuple[Culprit, list[Remedy]]

_WITHOUT_CACHE = Remedy(RemedyKind.SETTINGS, {f"{AOT}enable_autograd_cache": "False"})


def explain_bug(call: Call, thorough: bool) -> Diagnosis:
    analysis = Analysis()
    found = _in_dynamo(call) or _in_custom_op(call)
    if not found:
        call.progress("comparing every intermediate")
        traced = tracing.start_tracing(call)
        found = _in_pieces(call, traced, thorough) or _in_whole_call(call)
        if isinstance(result := traced(), Lost):
            analysis.notes.append(f"The intermediates were not compared: {result.reason}.")
        else:
            analysis.trace = result.trace
            _prefer_real_kernels(call, [culprit for culprit, _ in found], result)
    analysis.culprits = [culprit for culprit, _ in found]
    diagnosis = Diagnosis(analysis, [remedies for _, remedies in found], call.user_functions())
    diagnosis.blames_a_cache = [_WITHOUT_CACHE] in diagnosis.remedies
    return diagnosis


def _prefer_real_kernels(call: Call, culprits: list[Culprit], traced: Traced) -> None:
    """To those that were generated for the culprit alone."""
    for culprit in culprits:
        origin = None if culprit.graph_run is None else call.programs[culprit.graph_run].origin
        own = (each for each in traced.suspects if call.graphs[each.graph] is origin)
        culprit.generated_code = next(
            (each.code for each in own if each.nodes & {*culprit.nodes}), culprit.generated_code
        )


def _in_dynamo(call: Call) -> list[Found]:
    (own_graphs,) = call.attempts([Recipe(Level.DYNAMO)])
    if not own_graphs.fails:
        return []
    fresh = call.attempt_without_history()
    experiments = [rung(Level.DYNAMO, own_graphs), Experiment("tracing anew for this call", fresh.effect, fresh.detail)]
    remedies = []
    if fresh.result is Result.PASS:
        cause = (
            "Dynamo reuses code that it traced for an earlier call, although something that the code depends on has "
            "changed since: a guard is missing. Traced anew for this call, it is right."
        )
        if any(name.endswith("_hooks") and hooks for name, hooks in _module_attributes(call)):
            remedies.append(Remedy(RemedyKind.SETTINGS, {f"{DYNAMO}skip_nnmodule_hook_guards": "False"}))
    else:
        cause = (
            "Dynamo's translation of the Python code does something else than Python does. The result is wrong even "
            "when eager mode runs Dynamo's graphs, so no backend is involved."
        )
    return [(Culprit("dynamo", cause, experiments=experiments), remedies)]


def _module_attributes(call: Call) -> list[tuple[str, object]]:
    objects = (value for _, value in call.check.snapshot.objects.values())
    return [item for value in objects if hasattr(type(value), "named_modules") for item in vars(value).items()]


def _in_custom_op(call: Call) -> list[Found]:
    for program in call.programs:
        if fault := custom_ops.misdeclared(program):
            node, op, wrong = fault
            if without := _trial_without(call, program, node):
                return [_blame_custom_op(call, node, op, wrong, without)]
    return []


def _trial_without(call: Call, program: Program, node: Node) -> Tried | None:
    """None if that changes nothing: a wrong declaration need not be what is wrong here."""
    trials = [(program, Recipe()), (program.leaving_to_eager([node]), Recipe())]
    before, after = Trials(call.symptom).attempts(trials)
    matters = before.result is not Result.PASS and (after.result is Result.PASS or after.detail != before.detail)
    return after if matters else None


def _blame_custom_op(call: Call, node: Node, op: str, wrong: str, without: Tried) -> Found:
    name = op.replace(".", "::")
    seen = next((fault for each, fault in call.check.tape.misdeclared.items() if each.split(".")[0] == name), wrong)
    cause = (
        f"{OWN_FAULT}: the custom operator {name} {seen}, and the compiler relies on the "
        "declaration. torch.library.opcheck fails for it."
    )
    source = provenance.source_of(node, call.finding.called_from)
    remedies = [Remedy(RemedyKind.EXPRESSION, source=source, words=[op.rpartition(".")[2]])]
    if written := custom_ops.written_arguments(call.check.tape, op):
        remedies.insert(0, Remedy(RemedyKind.DECLARATION, name=name, words=written))
    effect = Effect.CURES if without.result is Result.PASS else Effect.UNKNOWN
    experiment = Experiment(f"{name} left to eager mode", effect, without.detail)
    return Culprit("aot_autograd", cause, [op], source, experiments=[experiment]), remedies


def _in_pieces(call: Call, traced: Callable[[], Traced | Lost], thorough: bool) -> list[Found]:
    trials, found = Trials(call.symptom), list[Found]()
    search, blamed = Search(trials, call.progress), set()
    for number, program in enumerate(call.programs):
        if program.origin in blamed or (found and not thorough):
            continue
        for piece in search.pieces(program, functools.partial(tracing.suspects_from, call, traced), thorough):
            call.progress("trying settings on the culprit")
            culprit, remedies = explain_piece(call, trials, piece)
            culprit.graph_run, culprit.nodes = number, piece.program.names
            found.append((culprit, remedies))
            blamed.add(program.origin)
    return found


def _in_whole_call(call: Call) -> list[Found]:
    """No graph fails when it is compiled alone, so the call's history or its surroundings matter."""
    call.progress("rebuilding the whole call, stage by stage")
    backend = call.graphs[0].backend if call.graphs else "unknown"
    levels = [*levels_before_kernels(backend), Level.KERNELS]
    tried = dict(zip(levels, call.attempts(map(Recipe, levels)), strict=True))
    experiments = [rung(level, each) for level, each in tried.items()]
    if tried[Level.KERNELS].result is Result.PASS:
        culprit, remedies = _in_history(call)
        return [(dataclasses.replace(culprit, experiments=experiments), remedies)]
    failing = (Result.SAME_BUG, Result.OTHER_FAILURE)
    level = next((level for level, each in tried.items() if each.result in failing), None)
    if level is None:
        cause = f"The cause was not found: rebuilding the call settled nothing ({tried[Level.KERNELS].detail})."
        return [(Culprit(None, cause, experiments=experiments), [])]
    ops = [op for program in call.programs for op in program.ops]
    candidates = switches.that_bear_on(call.graphs[0], ops, call.device, call.has_narrow_floats)
    sifted = switches.sift(
        [[switch for switch in candidates if switch.level <= level and not switch.broad]] * tried[level].fails,
        lambda recipes: (Experiment("", each.effect) for each in call.attempts(r.at(level) for r in recipes)),
    )
    curing = [switch for switch, experiment in sifted.items() if experiment.effect is Effect.CURES]
    cause = f"It goes wrong in {STAGES[level][1] if backend == 'inductor' else f'the backend {backend}'}"
    if curing:
        cause += f", when {curing[0].doing}."
    elif level is Level.AOT and any(program.inputs_overlap for program in call.programs):
        cause += ", which has to rebuild writes to, and views of, inputs that share memory."
    else:
        cause += ", but no part of a graph shows it when compiled alone."
    stage = STAGES[level][0] if backend == "inductor" or level < Level.KERNELS else None
    remedies = [Remedy(RemedyKind.SETTINGS, switch.assignments) for switch in curing]
    return [(Culprit(stage, cause, experiments=[*experiments, *sifted.values()]), remedies)]


def _in_history(call: Call) -> Found:
    again = "Built anew for this call, the same graph is right."
    if any(graph.came_from_cache for graph in call.graphs):
        cause = f"AOTAutograd's cache returned code that was compiled for other values: its key misses one. {again}"
        return Culprit("aot_autograd", cause), [_WITHOUT_CACHE]
    if not any(graph.runs > 1 for graph in call.graphs):
        cause = f"{again} So the fault comes and goes, as a race or a read of unwritten memory does."
        return Culprit(None, cause), []
    if any(program.inputs_overlap for program in call.programs):
        cause = (
            "AOTAutograd compiled the graph for an earlier call, whose inputs shared no memory or shared it in "
            f"another way, and no guard notices that these overlap. {again}"
        )
        return Culprit("aot_autograd", cause), []
    cause = f"The backend assumed something about the inputs of an earlier call that no guard checks. {again}"
    return Culprit("inductor" if call.graphs[0].backend == "inductor" else None, cause), []
