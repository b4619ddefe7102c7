"""The child's side: runs the program as plain Python would, and starts watching when it first compiles something.

torch is left for the program to import, because programs set environment variables that torch reads on import.
"""

import atexit
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable

from torchverdict.compat import first_use, stock_repros
from torchverdict.errors import TorchVerdictError
from torchverdict.processes import program
from torchverdict.reporters.shown import shown
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.session import Session, ending_after

MakeSession = Callable[[Report, RunDirectory], Session]

# The exit status that says that the child has printed an error which it could not put in the report.
CANNOT_WRITE_REPORT = 213
_SET_PARENT_DEATH_SIGNAL = 1
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}


def main() -> None:
    _, path, *command = sys.argv
    _end_with_parent()
    use_huge_pages()
    watch_program(RunDirectory(path), command, {}, functools.partial(Session, progress=progress))


def _end_with_parent() -> None:
    """A parent that is killed can pass nothing on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def use_huge_pages() -> None:
    """Replays allocate and free large float64 tensors all the time, and spend half their time on page faults."""
    if sys.platform == "linux" and _HUGE_PAGES not in os.environ:
        os.putenv(_HUGE_PAGES, "1")


def watch_program(directory: RunDirectory, command: list[str], edited: dict[str, str], make: MakeSession) -> None:
    run = _Run(directory, make)
    # Registered first, so it runs last: threads and exit handlers may still make compiled calls.
    atexit.register(run.finish, os.getpid())
    stock_repros.take_over()
    first_use.on_first_compile(run.start_watching)
    try:
        program.execute(command, edited)
    except BaseException as error:
        run.error = error
        if isinstance(error, SystemExit):
            raise
        if not isinstance(error, TorchVerdictError):
            program.hide_own_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


class _Run:
    def __init__(self, directory: RunDirectory, make: MakeSession) -> None:
        self._directory, self._report, self._make = directory, shown(directory.read_report()), make
        self._variables = dict(os.environ)
        self._session: Session | None = None
        self._failure: TorchVerdictError | None = None
        self.error: BaseException | None = None

    def start_watching(self) -> None:
        changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
        self._report.variables_set = sorted(changed - _SET_BY_TORCH)
        try:
            self._session = self._make(self._report, self._directory).__enter__()
        except TorchVerdictError as failure:
            self._failure = failure
            raise

    def finish(self, process: int) -> None:
        if os.getpid() != process:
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
