"""The lines that `analyze` and `minify` add to a finding: place, cause, experiments, workaround and repro."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator

from torchverdict.reporters import misfits
from torchverdict.reporters.evidence import describe_size, digits_of, number
from torchverdict.reporters.page import Page, count, few
from torchverdict.results import (
    Analysis,
    Culprit,
    Difference,
    Effect,
    Experiment,
    Finding,
    Intermediate,
    Report,
    Repro,
    Source,
    Trace,
    Workaround,
)
from torchverdict.rundir.directory import REPRO
from torchverdict.verdict import Verdict

_FATES = {True: "Gone", False: "Still there", None: "Cannot tell"}


def add_explanation(page: Page, finding: Finding, patch_command: str | None) -> None:
    add_causes(page, finding, with_experiments=True)
    page.rows("Evidence", misfits.summary(finding.misfits))
    if analysis := finding.analysis:
        add_trace(page, analysis)
        page.rows("Note", analysis.notes)
    add_workaround(page, finding, patch_command)
    add_other_torches(page, finding)


def add_causes(page: Page, finding: Finding, with_experiments: bool) -> None:
    analysis = finding.analysis or Analysis()
    if len(analysis.culprits) > 1:
        page.row("Faults", f"This call has {len(analysis.culprits)} separate faults.")
    for culprit in finding.culprits:
        _add_cause(page, finding, analysis, culprit)
        if with_experiments:
            add_experiments(page, finding, culprit)


def add_trace(page: Page, analysis: Analysis) -> None:
    if analysis.trace:
        page.rows("Kernels", _about_trace(page, analysis.trace))


def add_other_torches(page: Page, finding: Finding, with_summaries: bool = True) -> None:
    others = [
        f"{_FATES[each.gone]} with torch {each.torch}."
        + (f" {each.summary}" if with_summaries or each.gone is None else "")
        for each in finding.other_torches
    ]
    others += _turning_points(finding)
    page.rows("Other torch", others if with_summaries or not others else [" ".join(others)])


def add_new_with_other_torch(page: Page, report: Report) -> None:
    """Add a heading for each bug or doubt that only another torch has. They go before the run's own verdict."""
    for each in report.new_with_other_torch:
        page.heading(
            each.verdict, f"New with torch {each.torch}. {each.summary}", label="KNOWN" if each.known else None
        )
        page.rows("Place", [page.place_in_module(each.source)] if each.source else [])
        page.rows("Id", [each.id] if each.id else [])


def _turning_points(finding: Finding) -> Iterator[str]:
    """Yield a sentence wherever the finding begins or ends between two consecutive torch releases that were tried."""
    known = [each for each in finding.other_torches if each.gone is not None]
    known.sort(key=lambda each: list(map(int, re.findall(r"\d+", each.torch)[:3])))
    for older, newer in itertools.pairwise(known):
        if older.gone != newer.gone:
            yield f"So it {'ends' if newer.gone else 'begins'} after torch {older.torch}, by {newer.torch}."


def add_next_commands(page: Page, report: Report, folder: str) -> None:
    for label, command in next_commands(report, folder):
        page.row(label, command, is_code=True)


def next_steps(report: Report) -> Iterator[tuple[str, bool]]:
    """Yield each command that can come next, and whether it has to run the program again."""
    # An analysis without a culprit has found that the case does not hold the bug.
    has_case = any(each.case for each in report.findings if each.analysis is None or each.analysis.culprits)
    if not (report.findings and (report.command or has_case)):
        return
    if all(each.was_refused or each.reference for each in report.findings):
        return
    if not any(finding.analysis for finding in report.findings):
        yield "analyze", not has_case
    if report.verdict is Verdict.BUG and not any(finding.repro for finding in report.findings):
        yield "minify", not has_case


def next_commands(report: Report, folder: str) -> Iterator[tuple[str, str]]:
    labels = {"analyze": "Why", "minify": "Reduce"}
    for step, needs_rerun in next_steps(report):
        rerun = " --rerun  # starts your program again" if needs_rerun else ""
        yield labels[step], f"torchverdict {step} {shlex.quote(folder)}{rerun}"


def add_repro(page: Page, repro: Repro, folder: str) -> None:
    page.row("Repro", f"python {shlex.quote(os.path.join(folder, REPRO))}", is_code=True)
    add_repro_facts(page, repro, "")


def state_of(repro: Repro, with_trials: bool = False) -> str:
    if repro.replayed:
        state = "In a fresh process it fails, and passes with compilation off."
    else:
        state = (
            "It was not confirmed in a fresh process." if repro.finished else "Unfinished: run minify again to go on."
        )
    trials = f", after {count(repro.trials, 'trial')}" if with_trials else ""
    data = f" Its inputs are in {', '.join(repro.data)}, and are your real values." if repro.data else ""
    return f"{describe_size(repro)}{trials}. {state}{data}"


def add_repro_facts(page: Page, repro: Repro, label: str) -> None:
    page.row(label, state_of(repro, with_trials=True))
    flaky = [f"The bug comes and goes: {repro.rate:.0%} of calls had it."] if repro.rate < 1 else []
    page.rows("", flaky + repro.notes)
    if difference := repro.difference:
        page.row("Its values", _expected_and_actual(difference))
    page.rows("Depends on", ["; ".join(repro.depends_on) + "."] if repro.depends_on else [])


def _expected_and_actual(difference: Difference) -> str:
    if (measured := difference.measurements) is None:
        return f"Its result {difference.reason}."
    worst = measured.largest_absolute
    expected, actual = (number(each, digits_of(measured)) for each in (worst.eager, worst.compiled))
    where = f" at {worst.index}" if worst.index else ""
    return f"Expected {expected}{where}, as eager mode gives. The compiled function gives {actual}."


def add_details(page: Page, finding: Finding) -> None:
    """Add what is too long for the brief report: the passing variant, the generated code and the tables."""
    if finding.repro and finding.repro.nearest_passing:
        page.gap()
        page.code("But passes", finding.repro.nearest_passing)
    for culprit in finding.culprits:
        if culprit.generated_code:
            page.gap()
            page.code("Generated", culprit.generated_code)
    if finding.misfits:
        page.gap()
        misfits.add_table(page, finding.misfits)
    if finding.analysis and finding.analysis.trace:
        page.gap()
        add_table(page, finding.analysis.trace)


def add_table(page: Page, trace: Trace) -> None:
    wrong = [n for n, row in enumerate(trace.intermediates) if row.local_verdict is Verdict.BUG]
    page.table([_HEADINGS, *(_cells(page, row) for row in trace.intermediates)], wrong)
    page.row("", _LEGEND)


def _add_cause(page: Page, finding: Finding, analysis: Analysis, culprit: Culprit) -> None:
    is_bug = finding.verdict is Verdict.BUG
    if culprit.source:
        page.row("Place" if is_bug else "Began", located(page, culprit.source, culprit.ops))
        page.rows("", [culprit.source_text] if culprit.source_text else [], is_code=True)
    if culprit.cause:
        page.row("Cause", culprit.cause + (f" (Stage: {culprit.stage}.)" if culprit.stage else ""))
    if not is_bug and analysis.trace:
        page.rows("Growth", about_growth(page, analysis, analysis.trace.intermediates))


def add_experiments(page: Page, finding: Finding, culprit: Culprit) -> None:
    analysis, is_bug = finding.analysis or Analysis(), finding.verdict is Verdict.BUG
    by_effect = {effect: [each for each in culprit.experiments if each.effect is effect] for effect in Effect}
    if is_bug:
        page.rows("Cured by", _changes(by_effect[Effect.CURES]))
    else:
        changing = by_effect[Effect.EXACT] + by_effect[Effect.CURES] + by_effect[Effect.CHANGES]
        own = [f"As compiled, the error against float64 is {_times_eagers(analysis.error)}."] if analysis.error else []
        page.rows("Tried", [*own, *map(_about_experiment, changing)])
    page.rows("Ruled out", _changes(by_effect[Effect.NONE]))
    page.rows("Not settled", _changes(by_effect[Effect.UNKNOWN]))
    if not (is_bug or analysis.exact_settings) and culprit.experiments:
        page.row("Bit for bit", "None of the settings that were tried makes the two sides equal.")
    add_settings(page, analysis)


def add_settings(page: Page, analysis: Analysis, shortest_timed: float = 0.0) -> None:
    """Add the settings that give eager mode's bits or come closest, and their cost if a call is long enough to time."""
    page.rows("Bit for bit", analysis.exact_settings or [], is_code=True)
    if analysis.closest_settings:
        page.rows("Closest", analysis.closest_settings, is_code=True)
        page.row("", f"That leaves {_percent(analysis.remaining or 0.0)} of the difference.")
    if analysis.before and analysis.before.compiled > shortest_timed:
        page.rows("Cost", cost_of(analysis))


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


def about_growth(page: Page, analysis: Analysis, rows: list[Intermediate]) -> list[str]:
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
    sentences = [f"Judged {len(compared):,} of {count(len(rows), 'intermediate')} on their own inputs."]
    partial = sum(row.is_partial_result for row in rows if row.local_verdict is None)
    if partial:
        sentences.append(f"Partial results, checked as part of the kernels that use them: {partial:,}.")
    if unchecked := len(rows) - len(compared) - partial:
        sentences.append(f"Not checked: {unchecked:,}.")
    if wrong:
        worst = max(wrong, key=lambda row: row.local_excess)
        sentences.append(f"Wrong: {len(wrong)}, the worst ending at {_row_located(page, worst)}.")
    elif compared:
        doubt = f", though {unclear} could not be judged" if unclear else ""
        sentences.append(f"Each is right{doubt}.")
    if trace.matches_real_run:
        sentences.append("Watching them did not change the result.")
    else:
        sentences.append("The watched run gave other bits than the real one, so these may not be the real values.")
    changed = [
        f"Two {side} runs first differ at {_row_located(page, row)}."
        for side, position in trace.first_unrepeatable.items()
        if (row := _row_at(rows, position))
    ]
    return [" ".join(sentences), *(changed or ["A second run gives the same values."])]


def _row_at(rows: list[Intermediate], position: int | None) -> Intermediate | None:
    return rows[position] if position is not None and 0 <= position < len(rows) else None


def _row_located(page: Page, row: Intermediate) -> str:
    return f"{located(page, row.source, row.ops)} ({row.graph}, {row.buffer})"


def located(page: Page, source: Source | None, ops: list[str]) -> str:
    return ", ".join([*([page.place_in_module(source)] if source else []), *few(ops)])


def add_workaround(page: Page, finding: Finding, patch_command: str | None) -> None:
    if (workaround := finding.workaround) is None:
        return
    page.row("Fix", workaround.description)
    page.code("", workaround.code, indent=4)
    add_verification(page, workaround)
    page.rows("Cost", cost_of(workaround))
    if patch_command:
        page.row("Patch", patch_command, is_code=True)


def add_verification(page: Page, workaround: Workaround) -> None:
    is_tested = "Tested" if workaround.tested_on_case else "Unverified"
    page.row("Verified" if workaround.verified else is_tested, workaround.result)


def cost_of(change: Workaround | Analysis) -> list[str]:
    before, after = change.before, change.after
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


_FIGURES = ["size", "eager", "compiled", "misfit", "resolution"]
_HEADINGS = ["graph", "buffer", "shape", *_FIGURES, "local ruling", "place", "operators"]
_LEGEND = (
    "Root mean squares. size: the float64 value. eager, compiled: error against float64, accumulated from the graph's "
    "inputs. A fault of a kernel shows there; one of an earlier stage may be on all three sides. "
    "misfit: how far the kernel is from any value that its own inputs can give. resolution: the least misfit that "
    "would show. A dash: no node of the graph has this buffer's value, or it could not be computed."
)


def _cells(page: Page, row: Intermediate) -> list[str]:
    figures = (row.size, row.eager_error, row.compiled_error, row.local_error, row.allowance)
    place = located(page, row.source, []).replace(" in module ", " ")
    ops = ",".join(op.removeprefix("aten.") for op in few(row.ops))
    shown = ["-" if each is None else number(each) for each in figures]
    return [row.graph, row.buffer, f"{row.dtype}{row.shape}", *shown, str(row.local_verdict or "-"), place, ops]
