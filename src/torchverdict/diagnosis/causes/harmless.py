"""Explains a difference that is not a bug: where it began, what made it grow, and which settings remove it."""

import functools
import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict.candidates.recipes import Level, Recipe
from torchverdict.compat import provenance, settings
from torchverdict.diagnosis.remedies import Diagnosis
from torchverdict.experiments import switches, tracing
from torchverdict.experiments.call import Call
from torchverdict.experiments.recording import checksum
from torchverdict.experiments.switches import Switch
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.precision import REDUCED
from torchverdict.operators import table
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost
from torchverdict.reasons import Cause, Reason
from torchverdict.results import Analysis, Culprit, Effect, Experiment, Intermediate
from torchverdict.tape.spool import release_pages
from torchverdict.verdict import Verdict

# Below this, growth is the ordinary give and take between one step and the next.
_AMPLIFYING = 8.0
_MOST_PATTERNS = 4
# Each experiment compiles the whole call again, which from so many intermediates on takes a minute or more.
_LARGE = 200
_ONLY_A_FEW = "The graph is large, so only the settings that bear on where the difference began were tried."


@dataclass(frozen=True)
class _Measured:
    checksums: tuple[int, ...]
    is_exact: bool
    difference: float
    # Against float64, in units of eager mode's own error.
    error: float | None


def explain_harmless(call: Call) -> Diagnosis:
    analysis = Analysis()
    wait_for_trace = tracing.Tracing(call).start()
    baseline = forks.run(functools.partial(_measure, call, None))
    experiments = _Experiments(call, baseline) if call.graphs and not isinstance(baseline, Lost) else None
    # These do not depend on the trace, and run beside it.
    results = experiments.on_each_stage() if experiments else {}
    if isinstance(traced := wait_for_trace(), Lost):
        analysis.notes.append(f"The intermediates were not compared: {traced.reason}.")
    else:
        analysis.trace = traced.trace
        _mark_rows(analysis)
    if isinstance(baseline, Lost):
        analysis.notes.append(f"No experiments were made: {baseline.reason}.")
    elif experiments:
        call.progress("trying settings")
        rows = analysis.trace.intermediates if analysis.trace else []
        first_ops = rows[analysis.began or 0].ops if len(rows) > _LARGE else None
        analysis.notes += [_ONLY_A_FEW] * (first_ops is not None)
        results |= experiments.on_each_setting([] if isinstance(traced, Lost) else traced.fired, first_ops)
        analysis.error = baseline.error
        analysis.exact_settings = experiments.exact_settings(results, may_combine=first_ops is None)
    analysis.culprits = [describe(call, analysis, results)]
    return Diagnosis(analysis)


def _mark_rows(analysis: Analysis) -> None:
    assert analysis.trace is not None
    rows = analysis.trace.intermediates
    differing = (n for n, row in enumerate(rows) if row.difference)
    analysis.began = next(differing, None)
    most = max(range(len(rows)), key=lambda n: rows[n].growth, default=None)
    analysis.amplified = most if most is not None and rows[most].growth >= _AMPLIFYING else None


def _measure(call: Call, recipe: Recipe | None) -> _Measured:
    comparison = call.compare(recipe)
    references = {each.pair.name: each.reference for each in call.outcome.rulings}
    differences, errors, checksums = [], [], []
    for pair in comparison.pairs:
        eager, compiled = _flat(pair.eager), _flat(pair.compiled)
        differences.append(gap_norm(compiled, eager) if pair.differs else 0.0)
        if (reference := references.get(pair.name)) is not None and reference.shape == pair.eager.shape:
            own = gap_norm(eager, _flat(reference))
            errors.append((gap_norm(compiled, _flat(reference)) if pair.differs else own, own))
        checksums.append(checksum(pair.compiled))
        release_pages()
    compiled_error, eager_error = (math.hypot(*(each[side] for each in errors)) for side in (0, 1))
    return _Measured(
        tuple(checksums),
        not comparison.divergences and not any(pair.differs for pair in comparison.pairs),
        math.hypot(*differences),
        compiled_error / eager_error if eager_error else None,
    )


def _flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value).flatten()


class _Experiments:
    def __init__(self, call: Call, baseline: _Measured) -> None:
        self._call, self._baseline = call, baseline

    def on_each_stage(self) -> dict[Switch, Experiment]:
        found = {}
        if self._call.check.drew_other_numbers:
            effect = Effect.EXACT if self._baseline.is_exact else Effect.CURES
            found[switches.RANDOM] = Experiment(switches.RANDOM.label, effect)
        stops = [] if self._baseline.is_exact else self._call.candidate.stops
        return found | switches.sift([[switches.stopping_after(level)] for level in stops], self._attempts)

    def on_each_setting(self, fired: list[str], first_ops: list[str] | None) -> dict[Switch, Experiment]:
        """With `first_ops`, which are where the difference began, it makes few experiments."""
        if self._baseline.is_exact:
            return {}
        call = self._call
        ops = [name for step in call.check.tape.steps if (name := provenance.op_name(step.op))]
        candidates = switches.that_bear_on(call.graphs[0], ops, call.device, call.has_narrow_floats)
        patterns = [switches.leaving_out(name) for name in fired if name.startswith("pattern")][:_MOST_PATTERNS]
        if first_ops is not None:
            patterns, candidates = [], [each for each in candidates if each.is_likely or each.affects_any(first_ops)]
        solo = [*self._full_precision(), *(switch for switch in candidates if switch.rounds), *patterns]
        groups = [*([switch] for switch in solo), [switch for switch in candidates if switch.often_blamed]]
        return switches.sift(groups, self._attempts)

    def exact_settings(self, results: dict[Switch, Experiment], may_combine: bool) -> list[str] | None:
        settable = [switch for switch in results if switch.recipe.settings and switch is not switches.RANDOM]
        needed = [switch for switch in settable if results[switch].effect is Effect.EXACT][:1]
        if not (needed or self._baseline.is_exact) and may_combine:
            needed = self._exact_together([switch for switch in settable if results[switch].effect is Effect.CHANGES])
        chosen = [switches.RANDOM] * (switches.RANDOM in results and (bool(needed) or self._baseline.is_exact)) + needed
        return [settings.statement(*each) for switch in chosen for each in switch.assignments.items()] or None

    def _exact_together(self, helpful: list[Switch]) -> list[Switch]:
        narrow = [switch for switch in helpful if not switch.broad]
        sets = [each for each in (narrow, helpful if helpful != narrow else []) if len(each) > 1]
        if self._call.candidate.has_kernels and (uncompiled := settings.for_eager_kernels()):
            sets.append([*narrow, *(switches.setting(name, value) for name, value in uncompiled.items())])
        tried = self._attempts([switches.together(each) for each in sets])
        exact = next((each for each, result in zip(sets, tried, strict=True) if result.effect is Effect.EXACT), [])
        for switch in list(exact):
            rest = [other for other in exact if other is not switch]
            if rest and next(self._attempts([switches.together(rest)])).effect is Effect.EXACT:
                exact = rest
        return exact

    def _full_precision(self) -> list[Switch]:
        steps = [step for step in self._call.check.tape.steps if step.reduced_precision]
        if not steps:
            return []
        name = REDUCED[steps[0].reduced_precision or ""].name
        doing = f"the program allows {name}, in which matmuls or convolutions round their float32 inputs"
        recipe = Recipe(settings=settings.full_float32(self._call.device))
        return [Switch(f"{name} turned off", recipe, doing, rounds=True)]

    def _attempts(self, recipes: list[Recipe]) -> Iterator[Experiment]:
        for measured in forks.each(functools.partial(_measure, self._call, recipe) for recipe in recipes):
            if isinstance(measured, Lost):
                yield Experiment("", Effect.UNKNOWN, measured.reason)
                continue
            effect = Effect.NONE if measured.checksums == self._baseline.checksums else Effect.CHANGES
            remaining = measured.difference / self._baseline.difference if self._baseline.difference else None
            yield Experiment("", Effect.EXACT if measured.is_exact else effect, "", remaining, measured.error)


# A setting that leaves less of the difference than this is its main cause.
_MOSTLY_GONE = 0.25


def describe(call: Call, analysis: Analysis, results: dict[Switch, Experiment]) -> Culprit:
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
        causes = _rounding(began, level, results) + _about_autotuning(analysis.error, results)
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
