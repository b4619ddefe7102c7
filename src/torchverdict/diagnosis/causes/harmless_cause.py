"""Puts the evidence about a harmless difference into a stage, a place and a sentence."""

from __future__ import annotations

import linecache

from torchverdict.compat.recipes import Level
from torchverdict.diagnosis.causes.piece_cause import STAGES
from torchverdict.experiments import switches
from torchverdict.experiments.call import Call
from torchverdict.experiments.switches import Switch
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Intermediate, Verdict

# A setting that leaves less of the difference than this is its main cause.
_MOSTLY_GONE = 0.25
_SUMS = ("sum", "mean", "var", "norm", "softmax", "mm", "prod", "conv", "attention", "pool", "loss")
_EARLY_CAUSES = {
    Level.AOT: "AOTAutograd traces some operators into other ones than eager mode runs",
    Level.DECOMPOSED: "operators are decomposed into simpler ones, which round at other points",
    Level.PASSES: "Inductor's graph passes replace operators by equivalent ones, which round at other points",
}


def describe(call: Call, analysis: Analysis, results: dict[Switch, Experiment]) -> Culprit:
    rows = analysis.trace.intermediates if analysis.trace else []
    free = next((row for row in rows if row.local_verdict is Verdict.UNSPECIFIED), None)
    began = rows[analysis.began] if analysis.began is not None else None
    early = (
        switch.level
        for switch, each in results.items()
        if _is_rung(switch) and each.effect in (Effect.NONE, Effect.CHANGES)
    )
    level = next(early, Level.KERNELS)
    if call.finding.verdict is Verdict.UNSPECIFIED:
        first = call.finding.differences[0]
        why = switches.RANDOM.doing if switches.RANDOM in results else f"{first.name} {first.reason}"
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


def _is_rung(switch: Switch) -> bool:
    return switch.recipe.level < Level.KERNELS


def _drawing(rows: list[Intermediate], results: dict[Switch, Experiment]) -> Intermediate | None:
    words = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "exponential")
    drawing = (row for row in rows if any(word in op for op in row.ops for word in words))
    return next(drawing, None) if switches.RANDOM in results else None


def _undecided(wrong: Intermediate | None, rows: list[Intermediate]) -> str:
    if wrong:
        return f"Still undecided, but the kernel for {', '.join(wrong.ops)} is outside the allowance on its own inputs."
    compared = sum(row.local_verdict is not None and row.local_verdict.harmless for row in rows)
    return f"Still undecided: {compared} of {len(rows)} intermediates are shown to be right on their own inputs."


def _rounding(began: Intermediate | None, level: Level, results: dict[Switch, Experiment]) -> str:
    measured = {switch: each for switch, each in results.items() if switch.doing and each.remaining is not None}
    main = min(measured, key=lambda switch: (_left(measured[switch]), switch.broad), default=None)
    if main and _left(measured[main]) < _MOSTLY_GONE:
        share = "all" if measured[main].effect is Effect.EXACT else "most"
        return f"{_sentence(main.doing)}; {main.label} removes {share} of the difference."
    if began is None:
        return f"{_sentence(_EARLY_CAUSES.get(level, 'the backend rounds at other points than eager mode'))}."
    names = ", ".join(began.ops)
    acting = (switch for switch, each in measured.items() if each.effect is Effect.CHANGES)
    if switch := next((switch for switch in acting if any(part in names for part in switch.ops)), None):
        why = switch.doing
    else:
        why = _why_a_kernel_rounds(began, results)
    earlier = f" Besides, {_EARLY_CAUSES[level]}." if level in _EARLY_CAUSES else ""
    return f"It begins in the kernel for {names}, where {why}. No single setting accounts for it.{earlier}"


def _about_autotuning(error: float | None, results: dict[Switch, Experiment]) -> str:
    default = next((each for switch, each in results.items() if switch.label == switches.DEFAULT_MODE), None)
    if default is None or default.error is None or error is None:
        return ""
    if default.effect is Effect.NONE:
        return f" max-autotune gives the same bits as the default mode, with {error:.2f} times eager's error."
    return f" With max-autotune the error is {error:.2f} times eager's, and in the default mode {default.error:.2f}."


def _why_a_kernel_rounds(began: Intermediate, results: dict[Switch, Experiment]) -> str:
    if len(began.ops) > 1 and switches.CASTS in results and began.dtype in ("float16", "bfloat16"):
        return "fused 16-bit operators round at other points than eager mode's separate ones"
    sums = [any(word in op for word in _SUMS) for op in began.ops]
    ways = ["adds the same terms in another order"] * any(sums)
    ways += ["evaluates the same formula with other roundings"] * (not all(sums))
    return f"the compiled code {', or '.join(ways) or 'rounds differently'}"


def _left(experiment: Experiment) -> float:
    return 0.0 if experiment.effect is Effect.EXACT else experiment.remaining or 1.0


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
