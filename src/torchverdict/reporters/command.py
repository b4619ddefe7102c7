"""The `report` command: which form to show, and where it goes."""

import os

from torchverdict.reporters import files, html, issue, text
from torchverdict.reporters.page import printable
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory, report_json

FORMS = {
    "json": "print the report as JSON",
    "details": "add the generated code and every intermediate",
    "html": "write DIR/report.html, with plots; it needs no network",
    "issue": "print a draft of a PyTorch issue, in Markdown; nothing is sent",
}
_PAGE = "report.html"


def show(report: Report, directory: RunDirectory, form: str | None, output: str | None) -> None:
    if output is None:
        output = os.path.join(directory.given, _PAGE) if form == "html" else "-"
    if output != "-":
        files.write(output, _render(report, directory, form) + "\n", directory)
        text.print_safely(printable(output))
    elif form in (None, "details"):
        text.print_report(report, directory, form == "details")
    else:
        text.print_safely(_render(report, directory, form))


def _render(report: Report, directory: RunDirectory, form: str | None) -> str:
    if form == "json":
        return report_json(report).rstrip()
    if form == "html":
        return html.render(report, directory)
    if form == "issue":
        return issue.render(report, directory)
    return text.render(report, directory, details=form == "details")
