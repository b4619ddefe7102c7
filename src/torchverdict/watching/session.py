"""A stretch of a program during which compiled calls are checked."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from torchverdict import results
from torchverdict.compat import probes
from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import shown
from torchverdict.results import Ending, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.user_code import describe_error, notebook_cells, raising_line
from torchverdict.verdict import Verdict

if TYPE_CHECKING:
    from torchverdict.watching.collector import Collector


class Session:
    """The context manager that `watch()` returns. `report` is complete once the `with` block has ended."""

    def __init__(
        self,
        report: results.Report,
        directory: RunDirectory | None = None,
        progress: Callable[[str], None] = lambda _: None,
        make_collector: Callable[..., Collector] | None = None,
        project: str | None = None,
    ) -> None:
        self.report, self._project = shown(report), project
        self._directory, self._progress, self._make_collector = directory, progress, make_collector
        self._collector: Collector | None = None

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    def __str__(self) -> str:
        return str(self.report)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return self.report._repr_mimebundle_(**options)

    def __enter__(self) -> Session:
        if self._collector is not None:
            raise TorchVerdictError("A session can be entered only once. Call watch() again.")
        # Nothing may import torch's private modules before the probes have passed.
        probes.verify()
        from torchverdict.watching.collector import Collector
        from torchverdict.watching.watcher import watcher

        self.report.cwd = self.report.cwd or os.getcwd()
        self._collector = (self._make_collector or Collector)(self.report, self._directory, self._progress)
        self._collector.project = Path(self._project or self.report.cwd)
        self.report.directory = self._directory.path if self._directory else None
        self.report._unsaved = self._collector.unsaved
        self._collector.save()
        watcher.open(self._collector)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        from torchverdict.watching.watcher import watcher

        assert self._collector is not None
        watcher.close(self._collector)
        if not self._collector.has_failed:
            self.report.ending = ending_after(error)
        self.report.cells |= notebook_cells()
        self._collector.finish()


def require_no_tool_error(report: results.Report) -> None:
    """Raise the tool error that ended the watching, if any. This is for calls that torchverdict itself makes."""
    if report.ending.kind is Stop.TOOL_ERROR:
        raise TorchVerdictError(report.ending.detail)


def ending_after(error: BaseException | None) -> Ending:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return Ending(Stop.FINISHED)
    source = raising_line(error)
    if isinstance(error, TorchVerdictError):
        return Ending(Stop.TOOL_ERROR, str(error))
    if isinstance(error, SystemExit):
        return Ending(Stop.EXIT, f"sys.exit({error.code!r})", source)
    if isinstance(error, KeyboardInterrupt):
        return Ending(Stop.INTERRUPT, "KeyboardInterrupt", source)
    kind = Stop.ASSERTION if isinstance(error, AssertionError) else Stop.EXCEPTION
    return Ending(kind, describe_error(error), source)
