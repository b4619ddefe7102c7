"""Puts the evidence about a harmless difference into a stage, a place and a sentence."""

from __future__ import annotations

import linecache

from torchverdict.internals.recipes import Level
from torchverdict.lab import knobs
from torchverdict.lab.call import Call
from torchverdict.lab.knobs import Knob
from torchverdict.lab.piece_cause import STAGES
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Intermediate, Verdict

# A setting that leaves less of the difference than this is its main cause.
_MOSTLY_GONE = 0.25
_SUMS = ("sum", "mean", "var", "norm", "softmax", "mm", "prod", "conv", "attention", "pool", "loss")
_EARLY_CAUSES = {
    Level.AOT: "AOTAutograd traces some operators into other ones than eager mode runs",
    Level.DECOMPOSED: "operators are decomposed into simpler ones, which round at other points",
    Level.PASSES: "Inductor's graph passes replace operators by equivalent ones, which round at other points",
}


def describe(call: Call, analysis: Analysis, results: dict[Knob, Experiment]) -> Culprit:
    rows = analysis.trace.intermediates if analysis.trace else []
    free = next((row for row in rows if row.local_verdict is Verdict.UNSPECIFIED), None)
    began = rows[analysis.began] if analysis.began is not None else None
    early = (
        knob.level for knob, each in results.items() if _is_rung(knob) and each.effect in (Effect.NONE, Effect.CHANGES)
    )
    level = next(early, Level.KERNELS)
    if call.finding.verdict is Verdict.UNSPECIFIED:
        first = call.finding.differences[0]
        why = knobs.RANDOM.doing if knobs.RANDOM in results else f"{first.name} {first.reason}"
        began, cause = free or _drawing(rows, results), f"PyTorch allows both results: {why}."
    elif call.finding.verdict is Verdict.INCONCLUSIVE:
        wrong = next((row for row in rows if row.local_verdict is Verdict.BUG), None)
        began, cause = wrong or began, _undecided(wrong, rows)
    else:
        cause = _rounding(began, level, results) + _about_autotuning(analysis.error, results)
    source = began.source if began else None
    text = linecache.getline(source.file, source.line).strip() if source else ""
    is_inductor = any(graph.backend == "inductor" for graph in call.graphs)
    stage = STAGES[level][0] if is_inductor or level < Level.KERNELS else None
    return Culprit(stage, cause, began.ops if began else [], source, text, experiments=list(results.values()))


def _is_rung(knob: Knob) -> bool:
    return knob.recipe.level < Level.KERNELS


def _drawing(rows: list[Intermediate], results: dict[Knob, Experiment]) -> Intermediate | None:
    words = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "exponential")
    drawing = (row for row in rows if any(word in op for op in row.ops for word in words))
    return next(drawing, None) if knobs.RANDOM in results else None


def _undecided(wrong: Intermediate | None, rows: list[Intermediate]) -> str:
    if wrong:
        return f"Still undecided, but the kernel for {', '.join(wrong.ops)} is outside the allowance on its own inputs."
    compared = sum(row.local_verdict is not None and row.local_verdict.harmless for row in rows)
    return f"Still undecided: {compared} of {len(rows)} intermediates are shown to be right on their own inputs."


def _rounding(began: Intermediate | None, level: Level, results: dict[Knob, Experiment]) -> str:
    switches = {knob: each for knob, each in results.items() if knob.doing and each.remaining is not None}
    main = min(switches, key=lambda knob: (_left(switches[knob]), knob.broad), default=None)
    if main and _left(switches[main]) < _MOSTLY_GONE:
        share = "all" if switches[main].effect is Effect.EXACT else "most"
        return f"{_sentence(main.doing)}; {main.label} removes {share} of the difference."
    if began is None:
        return f"{_sentence(_EARLY_CAUSES.get(level, 'the backend rounds at other points than eager mode'))}."
    names = ", ".join(began.ops)
    acting = (knob for knob, each in switches.items() if each.effect is Effect.CHANGES)
    if knob := next((knob for knob in acting if any(part in names for part in knob.ops)), None):
        why = knob.doing
    else:
        why = _why_a_kernel_rounds(began, results)
    earlier = f" Besides, {_EARLY_CAUSES[level]}." if level in _EARLY_CAUSES else ""
    return f"It begins in the kernel for {names}, where {why}. No single setting accounts for it.{earlier}"


def _about_autotuning(error: float | None, results: dict[Knob, Experiment]) -> str:
    default = next((each for knob, each in results.items() if knob.label == knobs.DEFAULT_MODE), None)
    if default is None or default.error is None or error is None:
        return ""
    if default.effect is Effect.NONE:
        return f" max-autotune gives the same bits as the default mode, with {error:.2f} times eager's error."
    return f" With max-autotune the error is {error:.2f} times eager's, and in the default mode {default.error:.2f}."


def _why_a_kernel_rounds(began: Intermediate, results: dict[Knob, Experiment]) -> str:
    if len(began.ops) > 1 and knobs.CASTS in results and began.dtype in ("float16", "bfloat16"):
        return "fused 16-bit operators round at other points than eager mode's separate ones"
    sums = [any(word in op for word in _SUMS) for op in began.ops]
    ways = ["adds the same terms in another order"] * any(sums)
    ways += ["evaluates the same formula with other roundings"] * (not all(sums))
    return f"the compiled code {', or '.join(ways) or 'rounds differently'}"


def _left(experiment: Experiment) -> float:
    return 0.0 if experiment.effect is Effect.EXACT else experiment.remaining or 1.0


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
