"""The child's side: runs a script as plain Python would, and starts watching when it first compiles something.

torch is left for the program to import, because programs set environment variables that torch reads on import.
"""

import atexit
import ctypes
import functools
import os
import signal
import sys
from types import ModuleType

from torchverdict.compat import first_use, probes
from torchverdict.compat.capture import stock_repros
from torchverdict.errors import TorchVerdictError
from torchverdict.processes import follower, program
from torchverdict.processes.startup.torchverdict_startup import Member
from torchverdict.processes.watched import MakeSession, WatchedProcess
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.progress import tell
from torchverdict.watching.session import Session

_SET_PARENT_DEATH_SIGNAL = 1
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


def main() -> None:
    _, path, *command = sys.argv
    end_with_parent()
    use_huge_pages()
    member = Member(path)
    directory = follower.reporting_to(member, RunDirectory(path))
    watch_program(directory, command, {}, functools.partial(Session, progress=tell), member)


def end_with_parent() -> None:
    """Have Linux kill this process when its parent dies, since a killed parent cannot forward a signal."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def use_huge_pages() -> None:
    """Have torch allocate with transparent huge pages on Linux, unless the user has set that variable.

    Replays allocate and free large float64 tensors all the time, and would spend half their time on page faults.
    """
    if sys.platform == "linux" and _HUGE_PAGES not in os.environ:
        os.putenv(_HUGE_PAGES, "1")


def watch_program(
    directory: RunDirectory, command: list[str], edited: dict[str, str], make: MakeSession, member: Member | None = None
) -> None:
    """Run a program and watch its compiled calls.

    If this process is a `member` of a job, its forks are watched too. Without a `member`, this is a rerun.
    """
    process = WatchedProcess(directory, directory.read_report(), make, dict(os.environ))

    def verify(torch: ModuleType) -> None:
        with process.guarded():
            probes.verify_version(torch.__version__)

    def start() -> None:
        if member and not process.is_this_one:
            member.start_watching()
            return
        with process.guarded():
            process.start_watching()
            if member:
                follower.follow_forks(member)
        if process.has_failed and not member:
            os._exit(0)  # the rest of a rerun is useless if it is not watched

    # Registered first, so it runs last: threads and exit handlers may still make compiled calls.
    atexit.register(process.finish)
    stock_repros.take_over()
    first_use.after_import("torch", verify)
    first_use.on_first_compile(start)
    try:
        program.execute(command, edited)
    except BaseException as error:
        process.error = error
        if isinstance(error, SystemExit):
            raise
        if not isinstance(error, TorchVerdictError):
            program.hide_own_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
