"""The report that the Python API returns: the data, its text and HTML forms, and its run directory."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from torchverdict import results
from torchverdict.reporters.explanation import next_steps
from torchverdict.reporters.text import render
from torchverdict.rundir.directory import RunDirectory, holds_real_values
from torchverdict.user_code import is_interactive


class Report(results.Report):
    """The result of watching a program. `str(report)` is the text that the command prints."""

    # Its run directory. None until something has been saved.
    directory: Path | None = None
    # Functions that each write a case that is so far only in memory.
    _unsaved: Sequence[Callable[[RunDirectory], None]] = ()

    @property
    def details(self) -> str:
        """Return the text of `torchverdict report --details`."""
        return render(self, RunDirectory(self.directory) if self.directory else None, details=True)

    def __str__(self) -> str:
        directory = RunDirectory(self.directory) if self.directory else None
        if directory and not is_interactive():
            return render(self, directory)
        steps = next_steps(self) if directory else [(step, False) for step in ("analyze", "minify") if self._unsaved]
        calls = [f"torchverdict.{step}(report{', rerun=True' if needs_rerun else ''})" for step, needs_rerun in steps]
        return render(self, directory, in_python=calls)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return the text and the HTML that a notebook shows."""
        from torchverdict.reporters.html import render_fragment

        return {"text/plain": str(self), "text/html": render_fragment(self)}


def shown(report: results.Report, directory: RunDirectory | None = None) -> Report:
    report = report if isinstance(report, Report) else Report(**vars(report))
    if directory:
        report.directory = directory.path
    return report


def saved(report: Report, inside: RunDirectory | None = None) -> RunDirectory:
    """Return the report's run directory. If it has none, make one now: a new one, or a part of the one `inside`."""
    if report.directory is not None:
        return RunDirectory(report.directory)
    directory = inside.create_for_process() if inside else RunDirectory.create(None)
    for save in report._unsaved:
        save(directory)
    directory.write_report(report)
    if any(finding.case for finding in report.findings):
        print(f"torchverdict: {holds_real_values(directory)}", file=sys.stderr)
    report.directory, report._unsaved = directory.path, ()
    return directory
