"""The lines that `analyze` and `minify` add to a finding: place, cause, experiments, workaround and repro."""

from __future__ import annotations

import math
import os
import shlex

from torchverdict.report.figures import describe_size, number
from torchverdict.report.page import Page, count
from torchverdict.results import (
    Analysis,
    Culprit,
    Effect,
    Experiment,
    Finding,
    Intermediate,
    Repro,
    Source,
    Timing,
    Trace,
    Verdict,
    Workaround,
)
from torchverdict.rundir.directory import REPRO

_FATES = {True: "Gone", False: "Still there", None: "Cannot tell"}
_MOST_OPS = 4


def add_explanation(page: Page, finding: Finding, patch_command: str | None) -> None:
    if analysis := finding.analysis:
        if len(analysis.culprits) > 1:
            page.row("Faults", f"This call has {len(analysis.culprits)} separate faults.")
        for culprit in analysis.culprits:
            _add_culprit(page, finding, analysis, culprit)
        if analysis.trace:
            page.rows("Kernels", _about_trace(page, analysis.trace))
        page.rows("Note", analysis.notes)
    if finding.workaround:
        _add_workaround(page, finding.workaround, patch_command)
    others = (f"{_FATES[each.gone]} with torch {each.torch}. {each.summary}" for each in finding.other_torches)
    page.rows("Other torch", list(others))


def add_repro(page: Page, repro: Repro, folder: str) -> None:
    if repro.replayed:
        state = "In a fresh process it fails, and passes with compilation off."
    else:
        state = (
            "It was not confirmed in a fresh process." if repro.finished else "Unfinished: run minify again to go on."
        )
    data = f" Its inputs are in {', '.join(repro.data)}, and are your real values." if repro.data else ""
    page.row("Repro", f"python {shlex.quote(os.path.join(folder, REPRO))}", wrap=False)
    page.row("", f"{describe_size(repro)}, after {count(repro.trials, 'trial')}. {state}{data}")
    page.rows("", [f"The bug comes and goes: {repro.rate:.0%} of calls had it."] * (repro.rate < 1) + repro.notes)
    page.rows("Depends on", ["; ".join(repro.depends_on) + "."] * bool(repro.depends_on))


def add_details(page: Page, finding: Finding) -> None:
    """Too long for the report itself."""
    if finding.repro and finding.repro.nearest_passing:
        page.gap()
        page.rows("But passes", finding.repro.nearest_passing.splitlines(), wrap=False)
    if finding.analysis is None:
        return
    for culprit in finding.analysis.culprits:
        if culprit.generated_code:
            page.gap()
            page.rows("Generated", culprit.generated_code.expandtabs().splitlines(), wrap=False)
    if finding.analysis.trace:
        page.gap()
        page.table([_HEADINGS, *(_cells(page, row) for row in finding.analysis.trace.intermediates)])
        page.row("", _LEGEND)


def _add_culprit(page: Page, finding: Finding, analysis: Analysis, culprit: Culprit) -> None:
    is_bug = finding.verdict is Verdict.BUG
    if culprit.source:
        page.row("Place" if is_bug else "Began", _located(page, culprit.source, culprit.ops))
        page.rows("", [culprit.source_text] if culprit.source_text else [], wrap=False)
    page.row("Cause", culprit.cause + (f" (Stage: {culprit.stage}.)" if culprit.stage else ""))
    if not is_bug and analysis.trace:
        page.rows("Growth", _about_growth(page, analysis, analysis.trace.intermediates))
    by_effect = {effect: [each for each in culprit.experiments if each.effect is effect] for effect in Effect}
    if is_bug:
        page.rows("Cured by", _changes(by_effect[Effect.CURES]))
    else:
        changing = by_effect[Effect.EXACT] + by_effect[Effect.CURES] + by_effect[Effect.CHANGES]
        own = [f"As compiled, the error against float64 is {_times_eagers(analysis.error)}."] if analysis.error else []
        page.rows("Tried", [*own, *map(_about_experiment, changing)])
    page.rows("Ruled out", _changes(by_effect[Effect.NONE]))
    page.rows("Not settled", _changes(by_effect[Effect.UNKNOWN]))
    if analysis.exact_settings:
        page.rows("Bit for bit", analysis.exact_settings, wrap=False)
    elif not is_bug and culprit.experiments:
        page.row("Bit for bit", "None of the settings tried, alone or together, makes the two sides equal.")


def _changes(experiments: list[Experiment]) -> list[str]:
    return ["; ".join(each.change for each in experiments) + "."] if experiments else []


def _about_experiment(experiment: Experiment) -> str:
    if experiment.effect is Effect.EXACT:
        return f"{experiment.change}: equal to eager, bit for bit."
    if experiment.effect is Effect.CURES:
        return f"{experiment.change}: the same random numbers as eager."
    left = "" if experiment.remaining is None else f"the difference is {_percent(experiment.remaining)} of what it was"
    error = "" if experiment.error is None else f"error {_times_eagers(experiment.error)}"
    return f"{experiment.change}: {', '.join(filter(None, (left, error))) or 'other values'}."


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _times_eagers(ratio: float) -> str:
    return f"{ratio:.2f} times eager's" if ratio < 100 else f"{ratio:,.0f} times eager's"


def _about_growth(page: Page, analysis: Analysis, rows: list[Intermediate]) -> list[str]:
    differing = [row for row in rows if row.difference and row.size and math.isfinite(row.difference)]
    if len(differing) < 2:
        return []
    ends = (
        f"{number(row.difference or 0)} on values of {number(row.size or 0)}" for row in (differing[0], differing[-1])
    )
    sentence = "The difference (RMS) goes from {} to {}.".format(*ends)
    most = _row_at(rows, analysis.amplified)
    if most is None:
        return [f"{sentence} No step amplifies it: it follows the size of the values."]
    return [f"{sentence} It grows most, {most.growth:,.0f} times, at {_row_located(page, most)}."]


def _about_trace(page: Page, trace: Trace) -> list[str]:
    if not (rows := trace.intermediates):
        return []
    compared = [row for row in rows if row.local_verdict is not None]
    wrong = [row for row in compared if row.local_verdict is Verdict.BUG]
    unclear = sum(row.local_verdict is Verdict.INCONCLUSIVE for row in compared)
    sentences = [f"Compared {len(compared):,} of {count(len(rows), 'intermediate')} with eager and float64."]
    if compared and len(compared) < len(rows):
        sentences.append("The rest are partial results, checked as part of the kernels that use them.")
    if wrong:
        worst = max(wrong, key=lambda row: row.local_excess)
        sentences.append(
            f"Outside the allowance on their own inputs: {len(wrong)}, the worst ending at {_row_located(page, worst)}."
        )
    elif compared:
        doubt = f", but {unclear} could not be judged" if unclear else ""
        sentences.append(f"No kernel is shown to be wrong about the rewritten graph that it was given{doubt}.")
    if trace.matches_real_run:
        sentences.append("Watching them did not change the result.")
    else:
        sentences.append("The watched run gave other bits than the real one, so these may not be the real values.")
    changed = [
        f"Two {side} runs first differ at {_row_located(page, row)}."
        for side, position in trace.first_unrepeatable.items()
        if (row := _row_at(rows, position))
    ]
    return [" ".join(sentences), *(changed or ["A second run repeats them all."])]


def _row_at(rows: list[Intermediate], position: int | None) -> Intermediate | None:
    return rows[position] if position is not None and 0 <= position < len(rows) else None


def _row_located(page: Page, row: Intermediate) -> str:
    return f"{_located(page, row.source, row.ops)} ({row.graph}, {row.buffer})"


def _located(page: Page, source: Source | None, ops: list[str]) -> str:
    module = f" in module {source.module}" if source and source.module else ""
    return ", ".join([*([page.place(source) + module] if source else []), *_few(ops)])


def _few(ops: list[str]) -> list[str]:
    return ops if len(ops) <= _MOST_OPS else [*ops[-_MOST_OPS:], f"+{len(ops) - _MOST_OPS} more"]


def _add_workaround(page: Page, workaround: Workaround, patch_command: str | None) -> None:
    page.row("Fix", workaround.description)
    page.rows("", [f"    {line}".rstrip() for line in workaround.code.expandtabs().splitlines()], wrap=False)
    page.row("Verified" if workaround.verified else "Unverified", workaround.result)
    page.rows("Cost", _cost(workaround.before, workaround.after))
    if patch_command:
        page.row("Patch", patch_command, wrap=False)


def _cost(before: Timing | None, after: Timing | None) -> list[str]:
    if after:
        without = f"{_duration(before.compiled)} without it, " if before else ""
        return [
            f"A call takes {_duration(after.compiled)} with it, {without}and {_duration(after.eager)} in eager mode."
        ]
    if before:
        return [f"A call takes {_duration(before.compiled)} compiled, and {_duration(before.eager)} in eager mode."]
    return []


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


_HEADINGS = ["graph", "buffer", "shape", "size", "eager", "compiled", "local", "local ruling", "place", "operators"]
_LEGEND = (
    "Eager and float64 run the graph as Inductor has rewritten it, so only faults of kernels show here. "
    "Root mean squares. size: the float64 value. eager, compiled: error against float64, accumulated from the graph's "
    "inputs. local: the kernel's error on its own inputs. A dash: no node of the graph has this buffer's value."
)


def _cells(page: Page, row: Intermediate) -> list[str]:
    figures = (row.size, row.eager_error, row.compiled_error, row.local_error)
    place = _located(page, row.source, []).replace(" in module ", " ")
    ops = ",".join(op.removeprefix("aten.") for op in _few(row.ops))
    shown = ["-" if each is None else number(each) for each in figures]
    return [row.graph, row.buffer, f"{row.dtype}{row.shape}", *shown, str(row.local_verdict or "-"), place, ops]
