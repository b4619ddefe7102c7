"""The `report` command: which form to show, and where it goes."""

from __future__ import annotations

import sys

from torchverdict.report.text import print_report
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory, report_json

FORMS = {"json": "print the report as JSON", "details": "add the generated code and every intermediate"}


def show(report: Report, directory: RunDirectory, form: str | None, output: str | None) -> None:
    if form == "json":
        sys.stdout.write(report_json(report))
    else:
        print_report(report, directory, form == "details")
