"""One session after another, under hooks that are installed once."""

import contextlib

from torchverdict.api import watch
from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import Report
from torchverdict.watching.session import Session


class Watching:
    """Installing the hooks looks at every object in the process, so they are kept from test to test."""

    def __init__(self) -> None:
        self.is_hooked = False
        self._hooks = contextlib.ExitStack()
        self._session: Session | None = None

    def begin(self) -> None:
        # The default schedule goes by the clock, which would make a test's outcome depend on the machine.
        self._session = self._session or watch(check_every=1).__enter__()
        if not self.is_hooked:
            from torchverdict.watching.watcher import watcher

            watcher.open()
            self._hooks.callback(watcher.close)
            self.is_hooked = True

    def end(self, error: BaseException | None) -> Report | None:
        session, self._session = self._session, None
        if session is not None:
            with contextlib.suppress(TorchVerdictError):  # the report's ending has it
                session.__exit__(None, error, None)
        return session.report if session else None

    def unhook(self) -> None:
        self.end(None)
        self._hooks.close()
        self.is_hooked = False


def made_compiled_calls(report: Report) -> bool:
    """A call that raises as it does in eager mode is none, and one that Dynamo left to eager mode is."""
    return bool(report.findings) or any(each.calls_checked or each.calls_not_compiled for each in report.regions)
