"""Experiments on the smallest failing piece of a graph, and the cause and the remedies that follow from them."""

import re

import torch
from torch.fx import Node

from torchverdict.candidates.recipes import Level, Recipe
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import passes
from torchverdict.diagnosis.causes.triggers import triggers_of
from torchverdict.diagnosis.remedies import Remedy, RemedyKind
from torchverdict.experiments import switches
from torchverdict.experiments.answers import Tried
from torchverdict.experiments.call import Call
from torchverdict.experiments.culprits import Piece
from torchverdict.experiments.switches import Switch
from torchverdict.experiments.trials import Trials
from torchverdict.graphs.program import facts_of
from torchverdict.operators import table
from torchverdict.reasons import Cause, Reason
from torchverdict.results import Culprit, Effect, Experiment

_MOST_FALLBACKS = 4


def stopping_after(level: Level, tried: Tried) -> Experiment:
    result = tried.experiment("building the graphs anew")
    return result if level is Level.KERNELS else switches.stopping_after(level).experiment(result)


def explain_piece(call: Call, trials: Trials, piece: Piece, is_small: bool) -> tuple[Culprit, list[Remedy]]:
    """Try settings, passes and fallbacks on a piece, and return its culprit and the remedies for it.

    `is_small` says whether the call that the piece was cut from is small.
    """
    program, level = piece.program, piece.level
    candidate, trials.shortcut, trials.symptom = program.origin.candidate, piece.shortcut, piece.symptom
    settings = switches.that_bear_on(program.origin, program.ops, call.device, call.has_narrow_floats)
    settings = [switch for switch in settings if switch.level <= level]
    earlier = max(each for each in (Level.DYNAMO, *candidate.stops) if each < level)
    before = trials.attempt(program, Recipe(earlier))
    # A wrongly rewritten graph may not run in eager mode at all. Then only leaving passes out can tell.
    may_be_a_pass = Level.PASSES in (level, earlier) and (level is Level.PASSES or before.effect is not Effect.CURES)
    if level is Level.KERNELS and not may_be_a_pass:
        settings = [switch for switch in settings if switch.level is Level.KERNELS or switch.rounds]
    left_out = [switches.leaving_out(name) for name in piece.failure.fired] if may_be_a_pass else []
    fallbacks = [switches.falling_back(op) for op in _fallback_candidates(piece, call.finding.phase)]
    solo = [[switch] for switch in (*left_out, *fallbacks, *(switch for switch in settings if switch.broad))]
    sifted = switches.sift(
        [*solo, [switch for switch in settings if not switch.broad]],
        lambda recipes: map(Tried.experiment, trials.attempts((program, recipe.at(level)) for recipe in recipes)),
    )
    settings, left_out, fallbacks = (
        [switch for switch in group if sifted[switch].effect is Effect.CURES]
        for group in (settings, left_out, fallbacks)
    )
    ops = _faulty_ops(piece, fallbacks)
    experiments = [stopping_after(earlier, before), *sifted.values()]
    # With a single node nothing would be left to compile, so that was not tried.
    tried = piece.curing if len(program.units) > 1 else []
    experiments += [Experiment(f"{provenance.name_of(node)} left to eager mode", Effect.CURES) for node in tried]
    # The partitioner acts between the decompositions and the passes, and is AOTAutograd's.
    if level is Level.DECOMPOSED and settings and not fallbacks:
        level = Level.AOT
    elif level is Level.AOT and _is_one_decomposition(piece):
        level = Level.DECOMPOSED
    elif left_out:
        level = Level.PASSES
    stage = candidate.stage_at(level)
    doing = next((switch.doing for switch in settings), "")
    doing = re.sub("^AOTAutograd", "it", doing) if level is Level.AOT else doing
    what = _main_cause(piece, level, left_out, call) if stage else Cause.BACKEND(backend=candidate.name)
    source, triggers = provenance.source_of(piece.blamed, call.finding.called_from), triggers_of(piece, trials)
    code = "\n\n".join(kernel.code for kernel in piece.kernels)
    if (suspect := call.finding.suspect) and (suspect.source, suspect.stage) == (source, stage):
        code = suspect.generated_code or code
    culprit = Culprit.of(
        stage,
        what.adding(ops=ops, doing=doing),
        Cause.FAILS_ALONE(detail=_without_piece_names(piece.failure.detail)),
        *triggers.reasons,
        ops=ops,
        source=source,
        generated_code=code,
        experiments=experiments,
    )
    own, words = provenance.source_of(piece.blamed), _words_for(piece.blamed)
    cheapest = [
        Remedy(RemedyKind.CONVERSION, source=own, words=words, conversion=each) for each in triggers.conversions
    ]
    return culprit, (cheapest if own else []) + _remedies(piece, level, settings, fallbacks, is_small)


def _is_one_decomposition(piece: Piece) -> bool:
    facts = facts_of(piece.blamed)
    return (
        len(piece.program.units) == 1 and not facts.writes and any(map(provenance.is_traced_through_python, facts.ops))
    )


def _without_piece_names(detail: str) -> str:
    """Replace the names of a piece's inputs and outputs, which mean nothing to the user, with general words."""
    detail = re.sub(r"(?<=gradient of )`?args\[\d+\]`?", "an input", detail)
    for pattern, words in ((r"`?output\[\d+\]`?", "its result"), (r"`?args\[\d+\]`?", "an input, after the call,")):
        detail = re.sub(pattern, words, detail)
    return detail


def _fallback_candidates(piece: Piece, phase: str) -> list[str]:
    if not piece.program.origin.candidate.has_kernels or piece.level not in (Level.DECOMPOSED, Level.KERNELS):
        return []
    own = [op for op in facts_of(piece.blamed).ops if not table.is_view(op)]
    generated = [op for kernel in piece.kernels if not kernel.is_library_call for op in kernel.ops]
    related = [op for op in generated if any(op.startswith(each) for each in own)]
    ordered = [*related, *generated] if phase == "backward" else [*reversed(own), *related]
    return [op for op in dict.fromkeys(ordered) if op.startswith("aten.")][:_MOST_FALLBACKS]


def _faulty_ops(piece: Piece, curing_fallbacks: list[Switch]) -> list[str]:
    if curing_fallbacks:
        return [*curing_fallbacks[0].recipe.fallbacks]
    nodes = piece.curing if piece.level is Level.PASSES and piece.curing else [piece.blamed]
    return list(dict.fromkeys(map(_op_of, reversed(nodes))))


def _op_of(node: Node) -> str:
    """Return the name of the node's operator. A function that runs several operators, or none, goes by its own name."""
    ops = [op for op in facts_of(node).ops if not table.is_view(op)] or list(facts_of(node).ops)
    name = provenance.name_of(node)
    return ops[0] if len(ops) == 1 else f"aten.{name}" if hasattr(torch.ops.aten, name) else name


def _main_cause(piece: Piece, level: Level, left_out: list[Switch], call: Call) -> Reason:
    if level is Level.KERNELS:
        return Cause.KERNEL(language="C++" if call.device == "cpu" else "Triton")
    if level is Level.PASSES and left_out:
        # Each of a chain of rewrites is needed. Only after the last is the graph wrong.
        *before, last = (name for switch in left_out for name in switch.recipe.skipped)
        if passes.is_custom(last):
            return Cause.CUSTOM_PASS(rewrite=last)
        return Cause.LAST_REWRITE(rewrite=last, before=before) if before else Cause.REWRITE(rewrite=last)
    if level > Level.AOT:
        return Cause.PASSES() if level is Level.PASSES else Cause.DECOMPOSITION()
    if call.finding.phase == "backward":
        return Cause.UNUSED_RESULT() if piece.program.unused else Cause.DERIVATIVE()
    if piece.program.inputs_overlap:
        return Cause.SHARED_INPUTS()
    return Cause.LOST_WRITE() if any(facts_of(node).writes for node in piece.program.units) else Cause.TRACING()


def _remedies(
    piece: Piece, level: Level, settings: list[Switch], fallbacks: list[Switch], is_small: bool
) -> list[Remedy]:
    """Return the remedies for a piece, the narrowest first."""
    nodes = sorted(piece.curing, key=lambda node: node is not piece.blamed)[:2]
    placed = [(node, source) for node in nodes if (source := provenance.source_of(node))]
    expressions = [Remedy(RemedyKind.EXPRESSION, source=source, words=_words_for(node)) for node, source in placed]
    kernels = [Remedy(RemedyKind.FALLBACK, name=op) for switch in fallbacks[:1] for op in switch.recipe.fallbacks]
    narrow, broad = (
        [Remedy(RemedyKind.SETTINGS, each.assignments, is_broad=wanted) for each in settings if each.broad is wanted][
            :2
        ]
        for wanted in (False, True)
    )
    larger = [Remedy(RemedyKind.FUNCTION, source=source) for _, source in placed[:1]]
    if module := provenance.module_of(piece.blamed):
        larger.insert(0, Remedy(RemedyKind.MODULE, name=module))
    # A graph break costs a large model its fusion across the break. A fallback needs private imports.
    is_setting_first = level in (Level.AOT, Level.PASSES) or not is_small
    return [*([*narrow, *expressions] if is_setting_first else [*expressions, *narrow]), *kernels, *larger, *broad]


def _words_for(node: Node) -> list[str]:
    """Return the names that the expression which made this node may have in the source."""
    return [provenance.name_of(node), *(provenance.module_of(node) or "").split(".")[-1:]]
