"""The session of a whole process, from its first compile to its end. No failure of it reaches the program."""

import contextlib
import os
from collections.abc import Callable, Iterator

from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import shown
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.user_code import describe_error
from torchverdict.watching.progress import tell_of_failure
from torchverdict.watching.session import Session, ending_after

MakeSession = Callable[[Report, RunDirectory], Session]

_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}


class WatchedProcess:
    """Starts and ends the session of one process, and keeps torchverdict's failures away from the program."""

    def __init__(self, directory: RunDirectory, report: Report, make: MakeSession, variables: dict[str, str]) -> None:
        """`variables` is the environment that the process began with."""
        self._directory, self._report, self._make = directory, shown(report), make
        self._variables, self._process = variables, os.getpid()
        self._session: Session | None = None
        self.error: BaseException | None = None

    @property
    def is_this_one(self) -> bool:
        """Whether this is the process that made the object, and not a fork of it."""
        return os.getpid() == self._process

    @property
    def has_failed(self) -> bool:
        return self._report.ending.kind is Stop.TOOL_ERROR

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Catch any exception in the block, and end the report with it as a tool error."""
        try:
            yield
        except Exception as error:
            if self.is_this_one and not self.has_failed:
                is_explained = isinstance(error, TorchVerdictError)
                message = str(error) if is_explained else f"Watching failed with {describe_error(error).rstrip('.')}."
                tell_of_failure(message)
                self._end(Ending(Stop.TOOL_ERROR, message))

    def start_watching(self) -> None:
        if self.is_this_one and not self.has_failed:
            changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
            self._report.variables_set = sorted(changed - _SET_BY_TORCH)
            self._session = self._make(self._report, self._directory).__enter__()

    def finish(self) -> None:
        if not self.is_this_one:
            return
        session, self._session = self._session, None
        with self.guarded():
            if session:
                session.__exit__(None, self.error, None)
            elif self._report.ending.kind is Stop.RUNNING:
                self._end(ending_after(self.error))

    def _end(self, ending: Ending) -> None:
        self._report.ending = ending
        with contextlib.suppress(TorchVerdictError):  # the command has its copy, and will fail to save that too
            self._directory.write_report(self._report)
