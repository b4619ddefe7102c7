"""Explains a difference that is not a bug: where it began, what made it grow, and which settings remove it."""

import functools
import linecache

from torchverdict.candidates.recipes import Level
from torchverdict.compat.runtime import settings
from torchverdict.diagnosis.causes.eager_bits import Choice, Experiments, left_by, measure
from torchverdict.diagnosis.remedies import Diagnosis
from torchverdict.experiments import switches, timing, tracing
from torchverdict.experiments.call import Call
from torchverdict.experiments.switches import Switch
from torchverdict.operators import table
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost
from torchverdict.reasons import Cause, Reason
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Intermediate
from torchverdict.verdict import Verdict

# Growth by less than this factor is ordinary variation from one step to the next.
_AMPLIFYING = 8.0
# Each experiment compiles the whole call again, which takes a minute or more with this many buffers.
_LARGE = 200
_ONLY_A_FEW = "The graph is large, so only the likeliest settings were tried, and not each by itself."


def explain_harmless(call: Call) -> Diagnosis:
    analysis, results = Analysis(), dict[Switch, Experiment]()
    is_large = sum(map(len, call.outcome.kernels.statuses.values())) > _LARGE
    call.progress("comparing every intermediate, and trying settings")
    has_kernels = any(graph.candidate.has_kernels for graph in call.graphs)
    wait_for_trace = forks.start(
        lambda: tracing.traced(call, apart=not is_large) if has_kernels else Lost("no graph went through Inductor")
    )
    baseline = forks.run(functools.partial(measure, call, None))
    if isinstance(baseline, Lost):
        analysis.notes.append(f"No experiments were made: {baseline.reason}.")
    elif call.graphs:
        experiments, analysis.error = Experiments(call, baseline), baseline.error
        if is_large:
            experiments.on_likely_settings()
            analysis.notes.append(_ONLY_A_FEW)
        else:
            experiments.on_each_stage()
            experiments.on_each_setting([] if isinstance(traced := wait_for_trace(), Lost) else traced.fired)
        results, closest = experiments.results, experiments.closest(is_thorough=not is_large)
        # Other work would disturb the timing.
        wait_for_trace()
        _add_settings(analysis, call, closest)
    if isinstance(traced := wait_for_trace(), Lost):
        analysis.notes.append(f"The intermediates were not compared: {traced.reason}.")
    else:
        analysis.trace = traced.trace
        _mark_rows(analysis)
    analysis.culprits = [describe(call, analysis, results, not is_large)]
    return Diagnosis(analysis)


def _add_settings(analysis: Analysis, call: Call, closest: Choice | None) -> None:
    chosen = ([switches.RANDOM] if call.check.drew_other_numbers else []) + (closest.switches if closest else [])
    if closest is None or not chosen:
        return
    lines = [settings.statement(*each) for switch in chosen for each in switch.assignments.items()]
    if closest.remaining:
        analysis.closest_settings, analysis.remaining = lines, closest.remaining
    else:
        analysis.exact_settings = lines
    variant = call.variant(closest.recipe if closest.switches else None)
    analysis.before = timing.time_call(call.check, call.real_pass is not None)
    analysis.after = timing.time_call(call.check, call.real_pass is not None, variant)


def _mark_rows(analysis: Analysis) -> None:
    assert analysis.trace is not None
    rows = analysis.trace.intermediates
    differing = (n for n, row in enumerate(rows) if row.difference)
    analysis.began = next(differing, None)
    most = max(range(len(rows)), key=lambda n: rows[n].growth, default=None)
    analysis.amplified = most if most is not None and rows[most].growth >= _AMPLIFYING else None


# A setting that leaves less of the difference than this is its main cause.
_MOSTLY_GONE = 0.25


def describe(call: Call, analysis: Analysis, results: dict[Switch, Experiment], has_tried_all: bool) -> Culprit:
    rows = analysis.trace.intermediates if analysis.trace else []
    free = next((row for row in rows if row.difference and any(map(_is_free, row.ops))), None)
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
        causes = _rounding(began, level, results, has_tried_all) + _about_autotuning(analysis.error, results)
    source = began.source if began else None
    text = linecache.getline(source.file, source.line).strip() if source else ""
    stage, ops = call.candidate.stage_at(level), began.ops if began else []
    return Culprit.of(stage, *causes, ops=ops, source=source, source_text=text, experiments=list(results.values()))


def _is_free(op: str) -> bool:
    rule = table.rule_named(op)
    return bool(rule.freedom or rule.leaves_unwritten)


def _drawing(rows: list[Intermediate], results: dict[Switch, Experiment]) -> Intermediate | None:
    drawing = (row for row in rows if any(map(table.draws, row.ops)))
    return next(drawing, None) if switches.RANDOM in results else None


def _undecided(wrong: Intermediate | None, rows: list[Intermediate]) -> Reason:
    right = sum(row.local_verdict is not None and row.local_verdict.harmless for row in rows)
    return Cause.UNDECIDED_KERNEL(ops=wrong.ops) if wrong else Cause.UNDECIDED(right=right, rows=len(rows))


def _rounding(
    began: Intermediate | None, level: Level, results: dict[Switch, Experiment], has_tried_all: bool
) -> list[Reason]:
    measured = {switch: each for switch, each in results.items() if switch.doing and each.remaining is not None}
    main = min(measured, key=lambda switch: (left_by(measured[switch]), switch.broad), default=None)
    if main and left_by(measured[main]) < _MOSTLY_GONE:
        share = "all" if measured[main].effect is Effect.EXACT else "most"
        return [Cause.SETTING(why=main.doing, setting=main.label, share=share)]
    if began is None:
        return [Cause.STAGE_ROUNDS(rounding=f"in_{level.term}")]
    acting = (switch for switch, each in measured.items() if each.effect is Effect.CHANGES)
    why = next((switch.doing for switch in acting if switch.affects_any(began.ops)), _how_it_rounds(began, results))
    earlier = [Cause.STAGE_ROUNDS_TOO(rounding=f"in_{level.term}")] if level < Level.KERNELS else []
    return [
        Cause.KERNEL_ROUNDS(ops=began.ops, rounding=why),
        *([Cause.NO_SETTING()] if has_tried_all else []),
        *earlier,
    ]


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
