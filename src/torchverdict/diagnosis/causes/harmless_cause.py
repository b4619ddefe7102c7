"""Puts the evidence about a harmless difference into a stage, a place and a cause."""

import linecache

from torchverdict.candidates.recipes import Level
from torchverdict.experiments import switches
from torchverdict.experiments.call import Call
from torchverdict.experiments.switches import Switch
from torchverdict.operators import table
from torchverdict.reasons import Cause, Reason
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Intermediate
from torchverdict.verdict import Verdict

# A setting that leaves less of the difference than this is its main cause.
_MOSTLY_GONE = 0.25


def describe(call: Call, analysis: Analysis, results: dict[Switch, Experiment]) -> Culprit:
    rows = analysis.trace.intermediates if analysis.trace else []
    free = next((row for row in rows if row.local_verdict is Verdict.UNSPECIFIED), None)
    began = rows[analysis.began] if analysis.began is not None else None
    differing = (switch for switch, each in results.items() if each.effect in (Effect.NONE, Effect.CHANGES))
    level = min((switch.recipe.level for switch in differing), default=Level.KERNELS)
    if call.finding.verdict is Verdict.UNSPECIFIED:
        first = call.finding.differences[0]
        why = switches.RANDOM.doing if switches.RANDOM in results else f"{first.name} {first.reason}"
        began, causes = free or _drawing(rows, results), [Cause.ALLOWED(why=why)]
    elif call.finding.verdict is Verdict.INCONCLUSIVE:
        wrong = next((row for row in rows if row.local_verdict is Verdict.BUG), None)
        began, causes = wrong or began, [_undecided(wrong, rows)]
    else:
        causes = _rounding(began, level, results) + _about_autotuning(analysis.error, results)
    source = began.source if began else None
    text = linecache.getline(source.file, source.line).strip() if source else ""
    stage, ops = call.candidate.stage_at(level), began.ops if began else []
    return Culprit.of(stage, *causes, ops=ops, source=source, source_text=text, experiments=list(results.values()))


def _drawing(rows: list[Intermediate], results: dict[Switch, Experiment]) -> Intermediate | None:
    drawing = (row for row in rows if any(map(table.draws, row.ops)))
    return next(drawing, None) if switches.RANDOM in results else None


def _undecided(wrong: Intermediate | None, rows: list[Intermediate]) -> Reason:
    right = sum(row.local_verdict is not None and row.local_verdict.harmless for row in rows)
    return Cause.UNDECIDED_KERNEL(ops=wrong.ops) if wrong else Cause.UNDECIDED(right=right, rows=len(rows))


def _rounding(began: Intermediate | None, level: Level, results: dict[Switch, Experiment]) -> list[Reason]:
    measured = {switch: each for switch, each in results.items() if switch.doing and each.remaining is not None}
    main = min(measured, key=lambda switch: (_left(measured[switch]), switch.broad), default=None)
    if main and _left(measured[main]) < _MOSTLY_GONE:
        share = "all" if measured[main].effect is Effect.EXACT else "most"
        return [Cause.SETTING(why=main.doing, setting=main.label, share=share)]
    if began is None:
        return [Cause.STAGE_ROUNDS(rounding=f"in_{level.term}")]
    acting = (switch for switch, each in measured.items() if each.effect is Effect.CHANGES)
    why = next((switch.doing for switch in acting if switch.affects_any(began.ops)), _how_it_rounds(began, results))
    earlier = [Cause.STAGE_ROUNDS_TOO(rounding=f"in_{level.term}")] if level < Level.KERNELS else []
    return [Cause.KERNEL_ROUNDS(ops=began.ops, rounding=why), *earlier]


def _about_autotuning(error: float | None, results: dict[Switch, Experiment]) -> list[Reason]:
    default = next((each for switch, each in results.items() if switch.label == switches.DEFAULT_MODE), None)
    if default is None or default.error is None or error is None:
        return []
    return [(Cause.SAME_TUNED if default.effect is Effect.NONE else Cause.TUNED)(error=error, default=default.error)]


def _how_it_rounds(began: Intermediate, results: dict[Switch, Experiment]) -> str:
    if len(began.ops) > 1 and switches.CASTS in results and began.dtype in ("float16", "bfloat16"):
        return "in_fusion"
    sums = set(map(table.adds_terms, began.ops))
    return "in_both" if len(sums) > 1 else "in_sums" if True in sums else "in_formulas"


def _left(experiment: Experiment) -> float:
    return 0.0 if experiment.effect is Effect.EXACT else experiment.remaining or 1.0
