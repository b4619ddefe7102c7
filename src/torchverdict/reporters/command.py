"""The `report` command: which form to show, and where it goes."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from torchverdict.reporters import files, html, issue, text
from torchverdict.reporters.page import printable
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory, report_json


class Form(NamedTuple):
    help: str
    render: Callable[[Report, RunDirectory], str]
    # The file to write in the run directory, unless -o names another. None means standard output.
    file: str | None = None


# Each key is a flag of the command.
FORMS = {
    "json": Form("print the report as JSON", lambda report, _: report_json(report).rstrip()),
    "details": Form("print everything, the generated code too", functools.partial(text.render, details=True)),
    "html": Form("write DIR/report.html, with plots; it needs no network", html.render, "report.html"),
    "issue": Form("print a draft of a PyTorch issue, in Markdown; nothing is sent", issue.render),
}


def show(report: Report, directory: RunDirectory, name: str | None, output: str | None) -> None:
    form = FORMS[name] if name else Form("", text.render)
    if output is None:
        output = os.path.join(directory.given, form.file) if form.file else "-"
    if output != "-":
        files.write(output, form.render(report, directory) + "\n", directory)
        text.print_safely(printable(output))
    elif name in (None, "details"):
        text.print_report(report, directory, name == "details")
    else:
        text.print_safely(form.render(report, directory))
