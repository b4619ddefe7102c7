"""Watches a process that the program has started, or forked. It keeps a run directory of its own inside the job's."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import NoReturn, Protocol

from torchverdict.processes.commands import rank_in, steering_variables
from torchverdict.processes.watched import WatchedProcess
from torchverdict.results import Report
from torchverdict.rundir import secret_store
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.progress import tell
from torchverdict.watching.session import Session


class Member(Protocol):
    """What `startup` recorded when this process began, and its connection to the job's journal."""

    folder: str
    is_fork: bool
    variables: dict[str, str]
    words: list[str]
    arguments: list[str]
    cwd: str
    at_exit: Callable[[], None]

    def note(self, event: str, value: object) -> None: ...

    def start_watching(self) -> None: ...


def reporting_to(member: Member, directory: RunDirectory) -> RunDirectory:
    """Make the directory send the `run` command a copy of each report that is written to it, and return it."""
    directory.on_report = lambda text: member.note("report", {"path": str(directory.path), "text": text})
    return directory


def follow(member: Member) -> None:
    job = RunDirectory(member.folder)
    directory, job_report = reporting_to(member, job.create_for_process()), job.read_report()
    secret_store.secrets_of(job_report)  # learn the secrets, which may not look like secrets in this process
    facts = {"folder": directory.path.name, "rank": rank_in(member.variables)}
    own = multiprocessing.current_process()
    member.note("compiles", facts | {"is_daemon": own.daemon, "title": multiprocessing.parent_process() and own.name})
    report = Report(cwd=member.cwd, schedule=job_report.schedule)
    secret_store.record_command(report, _command_of(member), steering_variables(member.variables))
    make_session = functools.partial(Session, progress=tell, project=job_report.cwd)
    process = WatchedProcess(directory, report, make_session, member.variables)

    def finish() -> None:
        process.error = getattr(sys, "last_value", None)
        process.finish()

    real_exit = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        """Replace `os._exit`, through which forks end without running exit handlers."""
        try:
            finish()
        finally:
            real_exit(status)

    member.at_exit, os._exit = finish, finish_and_exit
    with process.guarded():
        process.start_watching()
        follow_forks(member)


def follow_forks(member: Member) -> None:
    """Watch each fork of this process from its first compiled call on."""
    from torchverdict.compat.compiler import caches
    from torchverdict.processes.forks import stop_openmp_threads
    from torchverdict.watching.watcher import watcher

    def start() -> None:
        caches.forget_compile_threads()
        member.start_watching()

    if watcher.on_call_in_fork is None and sys.platform != "win32":
        # Checks use threads that the program alone may never have started.
        os.register_at_fork(before=stop_openmp_threads)
    watcher.on_call_in_fork = start


def _command_of(member: Member) -> list[str]:
    """Return the arguments after `python` and its options, or [] if they alone would not start this process."""
    first, *rest = member.arguments
    if member.is_fork or first in ("", "-", "-c"):
        return []
    return ["-m", member.words[-len(member.arguments)].removeprefix("-m"), *rest] if first == "-m" else [first, *rest]
