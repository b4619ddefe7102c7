"""Runs a finished run's program again, with its output hidden and with graph caches of its own. Imports no torch."""

from __future__ import annotations

import contextlib
import functools
import getpass
import itertools
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.commands import steering_variables
from torchverdict.processes.consent import Consent, why_it_cannot_run
from torchverdict.processes.endings import finish_report
from torchverdict.processes.startup.torchverdict_startup import JOB
from torchverdict.processes.worker import LOG, RESULT, Job, Task, serve, stand_by
from torchverdict.results import Report, Stop
from torchverdict.rundir import secret_store
from torchverdict.rundir.directory import RunDirectory

# The worker may be another release of Python.
_PROTOCOL = 4
_WORKER = f"__import__('importlib').import_module({serve.__module__!r}).serve()"
_STANDBY = f"__import__('importlib').import_module({stand_by.__module__!r}).stand_by()"
# Trials run side by side, and OpenMP threads that spin while they wait would starve each other.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "20000"}
_AS_THE_ONLY_RANK = {
    "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0", "TORCHELASTIC_USE_AGENT_STORE": "False",
}  # fmt: skip
_REMOTE_CACHES = ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE")


class OutOfTime(Exception):
    """The deadline for all reruns has passed."""


@dataclass
class Rerun:
    """The outcome of one rerun."""

    report: Report
    # What the collector handed in, by the number of the finding in the task.
    results: dict[int, Any]
    seconds: float
    timed_out: bool


class Reruns:
    """A context manager that reruns the program. Its processes end when it exits, or when the command is killed."""

    def __init__(
        self,
        original: Report,
        consent: Consent,
        loud: bool,
        python: str | None = None,
        path: str | None = None,
        deadline: float | None = None,
    ) -> None:
        """Start the worker. With `python`, that interpreter runs the program, and finds torchverdict in `path`."""
        # Without the program, only cases and repros can be run.
        self.has_program = bool(consent.is_given) and not why_it_cannot_run(original)
        secrets = secret_store.secrets_of(original) if self.has_program else {}
        self._secrets = {name: value or "" for name, value in secrets.items()}
        self._original, self._deadline = original, deadline
        self._numbers = itertools.count()
        self._latest: RunDirectory | None = None
        self.scratch = Path(tempfile.mkdtemp(prefix="torchverdict-"))
        # The user has agreed to the command, and not to any variable that the report may name, such as LD_PRELOAD.
        recorded = steering_variables(original.launched_with) if self.has_program else {}
        variables = _SHORT_SPIN | {name: secret_store.filled_in(each, secrets) for name, each in recorded.items()}
        variables |= _variables() | self._secrets
        if original.ranks > 1:
            variables |= _AS_THE_ONLY_RANK
        if path:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, (path, os.environ.get("PYTHONPATH"))))
        # torch reads some variables when it is imported, so a program that sets any must import it itself.
        # And importing the compiler starts CUDA, which does not survive a fork. Nor do macOS's system libraries.
        self._is_warm = sys.platform == "linux" and not (original.variables_set or "cuda" in original.environment)
        self._fresh: tuple[subprocess.Popen[str], Path] | None = None
        temperature = "warm" if self._is_warm else "cold"
        self._worker = subprocess.Popen(
            [python or sys.executable, "-c", _WORKER, self.scratch, temperature, "loud" if loud else "quiet"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=original.cwd if self.has_program else self.scratch,
            env=variables,
            text=True,
            preexec_fn=os.setpgrp,
        )

    def __enter__(self) -> Reruns:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
            os.killpg(self._worker.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):  # it was killed just now
            self._worker.__exit__(None, None, None)
        self._worker.wait()
        if self._fresh:
            self._fresh[0].communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def run(
        self,
        task: Task | None,
        edited: dict[str, str] | None = None,
        *,
        users_caches: bool = False,
        command: list[str] | None = None,
        compiling: bool = True,
        seconds: float | None = None,
        prelude: Callable[[], None] | None = None,
    ) -> Rerun:
        """Run the program, or else `command`, in a fork of the worker, and wait for it to end.

        `edited` maps real paths to the text to run in their place.
        """
        if command is None:
            assert self.has_program
            command = [secret_store.filled_in(word, self._secrets) for word in self._original.command]
        directory = self._latest = RunDirectory.create(self.scratch / str(next(self._numbers)))
        original, start = self._original, time.monotonic()
        directory.write_report(Report(cwd=original.cwd, schedule=original.schedule, cells=original.cells))
        status = self._ask(
            Job(str(directory.path), command, edited or {}, task, users_caches, compiling, seconds, prelude)
        )
        report, elapsed = directory.read_report(), time.monotonic() - start
        finish_report(report, status)
        if os.environ.get("TORCHVERDICT_DEBUG") == "2":
            print(_tail(directory.path / LOG), file=sys.stderr, end="")
        if report.ending.kind is Stop.TOOL_ERROR:
            raise TorchVerdictError(report.ending.detail)
        results = self.results_so_far()
        shutil.rmtree(directory.path, ignore_errors=True)
        return Rerun(report, results, elapsed, timed_out=seconds is not None and elapsed > seconds)

    def results_so_far(self) -> dict[int, Any]:
        """Return the results that the latest `run` has handed in, even if it has not returned."""
        files = self._latest.path.glob(RESULT.format("*")) if self._latest else ()
        return dict(pickle.loads(file.read_bytes()) for file in files)

    def prepare_fresh_process(self) -> None:
        """Start the process for the next `run_freshly`, so that it can import torch while other work goes on."""
        folder = self.scratch / str(next(self._numbers))
        folder.mkdir()
        variables = _variables() | self._secrets | {"TORCHINDUCTOR_CACHE_DIR": _kernels_only(folder / "cache")}
        variables["TORCH_TRACE"] = str(folder / "trace")
        with (folder / LOG).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _STANDBY, "warm" if self._is_warm else "cold"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd=folder,
                env=variables,
                text=True,
                preexec_fn=functools.partial(os.setpgid, 0, self._worker.pid),
            )
        self._fresh = process, folder

    def run_freshly(self, source: Path, script: str) -> tuple[int, str, bytes]:
        """Run a copy of the script in a new, unwatched process. Return its exit status, stderr and TORCH_TRACE log."""
        if self._fresh is None:
            self.prepare_fresh_process()
        assert self._fresh is not None
        process, folder = self._fresh
        shutil.copytree(source, folder, dirs_exist_ok=True)
        try:
            process.communicate(f"{script}\n", self._time_left())
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        self._fresh = None
        return process.returncode, _tail(folder / LOG), b"".join(map(Path.read_bytes, sorted(folder.glob("trace/*"))))

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def _ask(self, job: Job) -> int:
        assert self._worker.stdin is not None and self._worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # reported below
            print(pickle.dumps(job, _PROTOCOL).hex(), file=self._worker.stdin, flush=True)
            if not select.select([self._worker.stdout], [], [], self._time_left())[0]:
                raise OutOfTime
            if answer := self._worker.stdout.readline():
                return int(answer)
        last = "".join(f": {line}" for line in _tail(self.scratch / LOG).splitlines()[-1:])
        raise TorchVerdictError(f"The process that reruns the program has stopped{last}.")


def _variables() -> dict[str, str]:
    """Return the environment for a rerun, which is outside any job and has the remote caches off.

    They are off by default, and setting their variables needlessly would change the keys of the local caches.
    """
    return os.environ | {JOB: ""} | {name: "0" for name in _REMOTE_CACHES if name in os.environ}


def compile_cache() -> Path:
    default = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default)).absolute()


def _kernels_only(folder: Path) -> str:
    """Create a compile cache that shares the user's kernels and has no graphs, and return its path."""
    folder.mkdir()
    with contextlib.suppress(OSError, KeyError):  # without them the kernels are only compiled again
        for entry in compile_cache().iterdir():
            if entry.name not in ("fxgraph", "aotautograd"):
                (folder / entry.name).symlink_to(entry)
    return str(folder)


def _tail(path: Path, size: int = 1 << 16) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:  # a log only adds to a message
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")
    return ""
