"""The report for a terminal or a log: verdict, place, evidence, what was not checked."""

from __future__ import annotations

import os
import shlex
import shutil
import sys

from torchverdict.report import explanation, figures
from torchverdict.report.page import Page, count
from torchverdict.results import Difference, Ending, Finding, Region, Report, Stop, Verdict
from torchverdict.rundir.directory import PATCH, RunDirectory

_MOST_FINDINGS = 6
_WIDTH = 100

_MEANINGS = {
    Verdict.IDENTICAL: "Harmless.",
    Verdict.ROUNDING: "Harmless: floating-point rounding explains every difference.",
    Verdict.UNSPECIFIED: "Harmless: PyTorch allows both results.",
    Verdict.INCONCLUSIVE: "Cannot tell.",
    Verdict.BUG: "The compiled program is wrong.",
}
_ENDINGS = {
    Stop.RUNNING: "The program had not ended when this report was written",
    Stop.ASSERTION: "The program stopped at a failed assertion",
    Stop.EXCEPTION: "The program stopped with an exception",
    Stop.EXIT: "The program exited early",
    Stop.CRASH: "The program was killed",
    Stop.INTERRUPT: "The program was interrupted",
    Stop.TOOL_ERROR: "torchverdict had to stop",
}


def print_report(report: Report, directory: RunDirectory, details: bool = False) -> None:
    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(_WIDTH, shutil.get_terminal_size().columns) if terminal else _WIDTH
    text = render(report, directory, colour=colour, width=width, details=details)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def render(
    report: Report,
    directory: RunDirectory | None = None,
    *,
    colour: bool = False,
    width: int = _WIDTH,
    details: bool = False,
) -> str:
    page = Page(report.cwd, colour, max(width, 40))
    page.heading(report.verdict, f"{_MEANINGS[report.verdict]} {report.summary}")
    for finding in report.findings[:_MOST_FINDINGS]:
        _add_finding(page, finding, report.regions)
        explanation.add_explanation(page, finding, _patch_command(report, directory))
        if finding.repro:
            explanation.add_repro(page, finding.repro, directory.given if directory else "")
        if details:
            explanation.add_details(page, finding)
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        page.gap()
        page.row("More", f"{count(more, 'finding')}, none worse than these. The JSON report has them all.")
    page.gap()
    if report.drift:
        page.row("Drift", report.drift.summary)
    page.rows("Checked", [_coverage(region) for region in report.regions if region.calls_checked])
    if report.ranks > 1:
        page.row("", f"These are the totals of {report.ranks} ranks.")
    page.rows("Not checked", _not_checked(page, report))
    page.rows("Try", _advice(report))
    if report.ending.exit_status is not None:
        page.row("Program", f"Exit status {report.ending.exit_status}.")
    if directory is not None:
        folder, analyzed = shlex.quote(directory.given), any(finding.analysis for finding in report.findings)
        reduced = any(finding.repro for finding in report.findings)
        page.row("Saved", f"torchverdict report {folder}{' --details' if analyzed or reduced else ''}", wrap=False)
        if report.findings and report.command and not analyzed:
            page.row("Why", f"torchverdict analyze {folder}", wrap=False)
        if report.verdict is Verdict.BUG and report.command and not reduced:
            page.row("Reduce", f"torchverdict minify {folder}", wrap=False)
    return "\n".join(page.lines).rstrip()


def _patch_command(report: Report, directory: RunDirectory | None) -> str | None:
    if directory is None or not (directory.path / PATCH).is_file():
        return None
    if os.path.realpath(report.cwd) == os.path.realpath(os.curdir):
        return f"git apply {shlex.quote(os.path.join(directory.given, PATCH))}"
    return f"cd {shlex.quote(report.cwd)} && git apply {shlex.quote(str(directory.path / PATCH))}"


def _add_finding(page: Page, finding: Finding, regions: list[Region]) -> None:
    page.gap()
    source = regions[finding.region_number].source if 0 <= finding.region_number < len(regions) else None
    defined = f" ({page.place(source)})" if source else ""
    called = f" from {page.place(finding.called_from)}" if finding.called_from else ""
    others = f" and {count(finding.calls - 1, 'other call')}" if finding.calls > 1 else ""
    page.heading(finding.verdict, f"{finding.region}{defined}, {finding.phase}, call {finding.call}{called}{others}")
    if finding.ranks:
        page.row("Rank" if len(finding.ranks) == 1 else "Ranks", ", ".join(map(str, finding.ranks)))
    if not finding.differences:
        page.row("Found", finding.summary)
    for n, difference in enumerate(finding.differences):
        page.rows("Found" if n == 0 else "Also", _evidence(difference, in_full=n == 0))
    if finding.differences_omitted:
        page.row("Also", f"{count(finding.differences_omitted, 'more difference')}, none worse.")
    if finding.top1_rows:
        changed = f"changes in {finding.top1_changed} of" if finding.top1_changed else "is the same in all"
        page.row("Top-1", f"The largest entry along the last dimension {changed} {count(finding.top1_rows, 'row')}.")
    if finding.tolerance:
        rtol, atol = finding.tolerance.rtol, finding.tolerance.atol
        page.row("Your test", f"torch.testing.assert_close(compiled, eager, rtol={rtol:g}, atol={atol:g})", wrap=False)
    elif finding.verdict.harmless:
        page.row("Your test", "No rtol and atol suit this: the results may differ by any amount.")
    if finding.torch_same is not None:
        page.row("PyTorch", f"torch._dynamo.utils.same, given the float64 reference, says {finding.torch_same}.")
    if finding.advice and not finding.cause:
        page.row("Next", finding.advice)


def _evidence(difference: Difference, in_full: bool) -> list[str]:
    measured = difference.measurements
    if measured is None or not in_full:
        return [f"{difference.name} {difference.reason}."]
    return [
        f"{difference.name} ({measured.dtype}{measured.shape}) {difference.reason}.",
        figures.largest_difference(measured),
        figures.distances(measured),
        *figures.reassurances(difference),
    ]


def _coverage(region: Region) -> str:
    gradients = f", and the gradients of {region.gradients_checked}" if region.gradients_checked else ""
    return f"{region.name}: {region.calls_checked} of {count(region.calls, 'call')}{gradients}."


def _not_checked(page: Page, report: Report) -> list[str]:
    notes = [_early_stop(page, report.ending)] if report.ending.kind is not Stop.FINISHED else []
    for region in report.regions:
        if region.calls_not_compiled:
            notes.append(
                f"{count(region.calls_not_compiled, 'call')} of {region.name} ran no compiled graph (recompile limit, "
                "suppressed errors, compilation switched off, or no tensor work)."
            )
        if region.calls_left_out:
            notes.append(
                f"{count(region.calls_left_out, 'call')} of {region.name}, left out by the schedule. "
                "--check-every 1 checks them all."
            )
        if missed := region.calls_with_gradients - region.gradients_checked:
            notes.append(f"The gradients of {count(missed, 'call')} of {region.name}: no backward pass was judged.")
    return notes + report.not_checked


def _early_stop(page: Page, ending: Ending) -> str:
    where = f" at {page.place(ending.source)}" if ending.source else ""
    detail = f" ({ending.detail.rstrip('.')})" if ending.detail else ""
    return f"{_ENDINGS[ending.kind]}{where}{detail}. Later code was not checked."


def _advice(report: Report) -> list[str]:
    if report.verdict is not Verdict.INCONCLUSIVE:
        return []
    if report.ending.kind not in (Stop.FINISHED, Stop.ASSERTION):
        return ["Get the program to run to its end, or to its own comparison, and run it again."]
    if report.findings:
        return [] if report.findings[0].advice else ["Check smaller parts of the model with torchverdict.check."]
    if report.regions and not any(region.calls_checked for region in report.regions):
        return ["Dynamo left everything to eager mode. TORCH_LOGS=graph_breaks,recompiles shows why."]
    if not any(region.calls_checked for region in report.regions):
        return ["Make sure that the program calls what torch.compile returns, in its own process and not in a child."]
    return ["See whether the assertion compares runs from different inputs, weights or random states."]
