"""A process that imports torch once, and forks for each run of the user's program that `rerun.Reruns` asks for."""

from __future__ import annotations

import atexit
import gc
import math
import os
import pickle
import runpy
import select
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from torchverdict.compat import first_use, probes
from torchverdict.errors import TorchVerdictError
from torchverdict.processes import child
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.session import Session

if TYPE_CHECKING:
    from torchverdict.watching.collector import Collector

LOG = "output.log"


# Makes, inside the rerun, the collector that does a command's work. It is pickled, and imports torch only when called.
Task = Callable[[Report, RunDirectory, Callable[[str], None]], "Collector"]
RESULT = "result-{}.pickle"


@dataclass
class Job:
    """One run of a program that the worker is asked for."""

    directory: str
    command: list[str]
    edited: dict[str, str]
    task: Task | None
    # Start from a copy of the user's graph caches, and not from empty ones.
    users_caches: bool
    compiling: bool
    seconds: float | None
    # Called in the fork, just before the program starts.
    prelude: Callable[[], None] | None = None


def serve() -> None:
    """Read jobs from stdin, and answer each with its exit status on stdout. Only a fork returns from the loop."""
    _, scratch, temperature, verbosity = sys.argv
    jobs, answers, progress = (os.fdopen(os.dup(number), mode) for number, mode in enumerate("rww"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _send_output_to(os.path.join(scratch, LOG))
    child.use_huge_pages()
    if temperature == "warm":
        _warm_up()
    for line in jobs:
        job = pickle.loads(bytes.fromhex(line))
        if (process := os.fork()) == 0:
            jobs.close()
            answers.close()
            _run_job(job, progress if verbosity == "loud" else None)
            return
        print(_wait(process, job.seconds, jobs, scratch), file=answers, flush=True)
    _end(scratch)


def stand_by() -> None:
    """Run the script that stdin names, unwatched and as the first program of this process."""
    if sys.argv.pop() == "warm":
        gc.disable()
        from torchverdict.compat.compiler import caches

        caches.prepare()
        gc.freeze()
        gc.enable()
    runpy.run_path(input(), run_name="__main__")


def _send_output_to(path: str) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number in (1, 2):
        os.dup2(log, number)
    os.close(log)


def _warm_up() -> None:
    gc.disable()
    try:
        probes.verify()
    except TorchVerdictError:
        gc.enable()
        return  # The first job meets the same error, and reports it.
    from torchverdict.compat.compiler import caches
    from torchverdict.watching import watcher  # noqa: F401  once, and not in every fork

    caches.warm_up()
    # A garbage collection in a fork would touch, and so copy, every page that holds an object.
    gc.freeze()
    gc.enable()


def _wait(process: int, seconds: float | None, jobs: IO[str], scratch: str) -> int:
    deadline = time.monotonic() + (seconds or math.inf)
    while True:
        if time.monotonic() > deadline:
            os.kill(process, signal.SIGKILL)
        finished, status = os.waitpid(process, os.WNOHANG)
        if finished:
            return os.waitstatus_to_exitcode(status)
        # No job is sent while one runs, so this is the end of the pipe: the command was killed.
        if select.select([jobs], [], [], 0.01)[0]:
            os.kill(process, signal.SIGKILL)
            _end(scratch)


def _end(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _run_job(job: Job, progress: IO[str] | None) -> None:
    def say(text: str) -> None:
        if progress:
            print(f"torchverdict: {text}", file=progress, flush=True)

    def make_session(report: Report, directory: RunDirectory) -> Session:
        probes.verify()
        from torchverdict.compat.compiler import caches
        from torchverdict.compat.training import autograd

        autograd.start_without_threads()
        caches.keep_graphs_in(os.path.join(job.directory, "caches"), job.users_caches)
        return Session(report, directory, say, job.task)

    _send_output_to(os.path.join(job.directory, LOG))
    if not job.compiling:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        # Deterministic mode fills new memory with NaN, so a repro that compares unwritten memory cannot pass by luck.
        first_use.after_import("torch", lambda torch: torch.use_deterministic_algorithms(True, warn_only=True))
    # Runs last, and skips the interpreter's shutdown, which takes a second once torch is loaded.
    atexit.register(_exit_quickly, os.getpid())
    if job.prelude:
        job.prelude()
    child.watch_program(RunDirectory(job.directory), job.command, job.edited, make_session)


def _exit_quickly(process: int) -> None:
    if os.getpid() == process:
        sys.stdout.flush()
        os._exit(0)
