"""One session after another, under hooks that are installed once."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from torchverdict.api import watch
from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import Report
from torchverdict.watching.session import Session

if TYPE_CHECKING:
    from torchverdict.watching.collector import Collector


class Watching:
    """Installing the hooks looks at every object in the process. So an idle session keeps them from test to test."""

    def __init__(self) -> None:
        self._idle: Session | None = None
        self._session: Session | None = None

    @property
    def is_hooked(self) -> bool:
        return self._idle is not None

    def begin(self) -> None:
        self._idle = self._idle or Session(Report(), make_collector=_idle_collector).__enter__()
        # The default schedule goes by the clock, which would make a test's outcome depend on the machine.
        self._session = self._session or watch(check_every=1).__enter__()

    def end(self, error: BaseException | None) -> Report | None:
        session, self._session = self._session, None
        return _close(session, error)

    def unhook(self) -> None:
        self.end(None)
        idle, self._idle = self._idle, None
        _close(idle, None)


def _close(session: Session | None, error: BaseException | None) -> Report | None:
    if session is None:
        return None
    # The report's ending has it.
    with contextlib.suppress(TorchVerdictError):
        session.__exit__(None, error, None)
    return session.report


def _idle_collector(*arguments: Any, **keywords: Any) -> Collector:
    from torchverdict.watching.collector import CallSite, Collector

    class Idle(Collector):
        def begin(self, site: CallSite) -> None:
            """A collector that has not counted a call is told no more about it."""

        def wants(self, site: CallSite) -> bool:
            return False

    return Idle(*arguments, **keywords)


def made_compiled_calls(report: Report) -> bool:
    """A call that raises as it does in eager mode is none, and one that Dynamo left to eager mode is."""
    return bool(report.findings) or any(each.calls_checked or each.calls_not_compiled for each in report.regions)
