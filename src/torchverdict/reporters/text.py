"""The report for a terminal or a log: verdict, place, evidence, what was not checked."""

from __future__ import annotations

import os
import shlex
import shutil
import sys

from torchverdict.reporters import evidence, explanation, files
from torchverdict.reporters.page import Page
from torchverdict.reporters.terminal import WIDTH, lay_out
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory

_MOST_FINDINGS = 6


def print_report(report: Report, directory: RunDirectory, details: bool = False) -> None:
    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(WIDTH, shutil.get_terminal_size().columns) if terminal else WIDTH
    print_safely(render(report, directory, colour=colour, width=width, details=details))


def print_safely(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def render(
    report: Report,
    directory: RunDirectory | None = None,
    *,
    colour: bool = False,
    width: int = WIDTH,
    details: bool = False,
) -> str:
    page = Page(report.cwd)
    page.heading(report.verdict, evidence.headline(report))
    page.gap()
    if report.drift:
        page.row("Drift", report.drift.summary)
        page.gap()
    for finding in report.findings[:_MOST_FINDINGS]:
        evidence.add_finding(page, finding, report)
        explanation.add_explanation(page, finding, files.patch_command(report, directory))
        if finding.repro:
            explanation.add_repro(page, finding.repro, directory.given if directory else "")
        if details:
            explanation.add_details(page, finding)
        page.gap()
    evidence.add_omitted(page, report, _MOST_FINDINGS)
    evidence.add_coverage(page, report)
    if directory is not None:
        flag = " --details" if any(finding.analysis or finding.repro for finding in report.findings) else ""
        page.row("Saved", f"torchverdict report {shlex.quote(directory.given)}{flag}", is_code=True)
        explanation.add_next_commands(page, report, directory.given)
    return lay_out(page, width, colour)
