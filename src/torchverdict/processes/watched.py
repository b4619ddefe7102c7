"""The session of a whole process, from its first compile to its end."""

import os
import sys
from collections.abc import Callable

from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import shown
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.session import Session, ending_after

MakeSession = Callable[[Report, RunDirectory], Session]

# The exit status that says that the child has printed an error which it could not put in the report.
CANNOT_WRITE_REPORT = 213
_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}


class WatchedProcess:
    def __init__(self, directory: RunDirectory, make: MakeSession, variables: dict[str, str]) -> None:
        """`variables` are those that the process began with."""
        self._directory, self._report, self._make = directory, shown(directory.read_report()), make
        self._variables, self._process = variables, os.getpid()
        self._session: Session | None = None
        self._failure: TorchVerdictError | None = None
        self.error: BaseException | None = None

    @property
    def is_this_one(self) -> bool:
        """Not so in a fork."""
        return os.getpid() == self._process

    def start_watching(self) -> None:
        if not self.is_this_one:
            return
        changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
        self._report.variables_set = sorted(changed - _SET_BY_TORCH)
        try:
            self._session = self._make(self._report, self._directory).__enter__()
        except TorchVerdictError as failure:
            self._failure = failure
            raise

    def finish(self) -> None:
        if not self.is_this_one or self._report.ending.kind is not Stop.RUNNING:
            return
        try:
            if self._session:
                self._session.__exit__(None, self.error, None)
                return
            self._report.ending = ending_after(self._failure or self.error)
            self._directory.write_report(self._report)
        except TorchVerdictError as failure:
            self._give_up(str(failure))

    def _give_up(self, message: str) -> None:
        self._report.ending = Ending(Stop.TOOL_ERROR, message)
        try:
            self._directory.write_report(self._report)
        except TorchVerdictError:
            progress(message)
            sys.stdout.flush()
            os._exit(CANNOT_WRITE_REPORT)


def progress(text: str) -> None:
    # Not sys.stderr, which the program may have replaced in order to capture its own output.
    if sys.__stderr__ and not sys.__stderr__.closed:
        rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
        # In one write, so that the lines of several ranks do not run together.
        print(f"torchverdict: {rank}{text}\n", end="", file=sys.__stderr__, flush=True)
