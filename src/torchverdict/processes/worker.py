"""A process that imports torch once, and forks for each run of the user's program that `rerun.Reruns` asks for."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import json
import math
import os
import pkgutil
import select
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from typing import IO, Any

from torchverdict.compat import probes
from torchverdict.errors import TorchVerdictError
from torchverdict.processes import child
from torchverdict.results import Report
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.session import Session

LOG = "output.log"


@dataclass
class Job:
    directory: str
    command: list[str]
    edited: dict[str, str]
    # The full name of a Collector class, and the first argument to make it with.
    collector: str | None
    brief: Any
    # Start from a copy of the user's graph caches, and not from empty ones.
    users_caches: bool
    compiling: bool
    seconds: float | None


def serve() -> None:
    """Reads jobs from stdin and answers each with a line on stdout. Only a fork returns from the loop."""
    _, scratch, temperature, voice = sys.argv
    jobs, answers, progress = (os.fdopen(os.dup(number), mode) for number, mode in enumerate("rww"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _send_output_to(os.path.join(scratch, LOG))
    child.use_huge_pages()
    if temperature == "warm":
        _warm_up()
    for line in jobs:
        job = codec.typed(Job, json.loads(line), "job")
        if (process := os.fork()) == 0:
            jobs.close()
            answers.close()
            _do(job, progress if voice == "loud" else None)
            return
        print(_wait(process, job.seconds, jobs, scratch), file=answers, flush=True)
    _end(scratch)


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
    importlib.import_module("torchverdict.reduction.graph.search")
    importlib.import_module("torchverdict.compat.caches").warm_up()
    # A collection in a fork would touch, and so copy, every page that holds an object.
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


def _do(job: Job, progress: IO[str] | None) -> None:
    def say(text: str) -> None:
        if progress:
            print(f"torchverdict: {text}", file=progress, flush=True)

    def make_session(report: Report, directory: RunDirectory) -> Session:
        probes.verify()
        importlib.import_module("torchverdict.compat.autograd").start_without_threads()
        caches = importlib.import_module("torchverdict.compat.caches")
        caches.keep_graphs_in(os.path.join(job.directory, "caches"), job.users_caches)
        collector = pkgutil.resolve_name(job.collector) if job.collector else None
        return Session(report, directory, say, collector and functools.partial(collector, job.brief))

    _send_output_to(os.path.join(job.directory, LOG))
    if not job.compiling:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # Runs last. Taking torch apart takes a second, and nobody is waiting for that.
    atexit.register(_exit_quickly, os.getpid())
    child.watch_program(RunDirectory(job.directory), job.command, job.edited, make_session)


def _exit_quickly(process: int) -> None:
    if os.getpid() == process:
        sys.stdout.flush()
        os._exit(0)
