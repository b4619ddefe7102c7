"""Runs a finished run's program again, out of sight and with graph caches of its own. Imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchverdict.errors import TorchVerdictError
from torchverdict.leads import Brief
from torchverdict.results import Report, Stop
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory
from torchverdict.runner.launch import finish_report, reject_unrunnable
from torchverdict.runner.worker import LOG, Job

_WORKER = "__import__('torchverdict.runner.worker').runner.worker.serve()"
_NO_REMOTE_CACHES = {"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0"}


@dataclass
class Rerun:
    report: Report
    # What the ledger handed in, by the number of the finding in the brief.
    results: dict[int, Any]
    # The end of what the program printed.
    output: str


class Reruns:
    """A context manager. No process outlives it, nor the command if that is killed."""

    def __init__(self, original: Report, loud: bool, python: str | None = None, path: str | None = None) -> None:
        """With `python`, another interpreter runs the program, and finds torchverdict in the folder `path`."""
        _reject_unrepeatable(original)
        self._original = original
        self._numbers = itertools.count()
        self._scratch = Path(tempfile.mkdtemp(prefix="torchverdict-"))
        variables = os.environ | _NO_REMOTE_CACHES
        if path:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, (path, os.environ.get("PYTHONPATH"))))
        # torch reads some variables when it is imported, so a program that sets any must import it itself.
        temperature = "cold" if original.variables_set else "warm"
        self._worker = subprocess.Popen(
            [python or sys.executable, "-c", _WORKER, self._scratch, temperature, "loud" if loud else "quiet"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=original.cwd,
            env=variables,
            text=True,
            start_new_session=True,
        )

    def __enter__(self) -> Reruns:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._worker.__exit__(None, None, None)
        self._worker.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def run(
        self,
        ledger: str,
        brief: Brief,
        edited: dict[str, str] | None = None,
        users_caches: bool = False,
        command: list[str] | None = None,
    ) -> Rerun:
        """`ledger` is the full name of a class in `lab`."""
        directory = RunDirectory.create(self._scratch / str(next(self._numbers)))
        command = command or self._original.command
        directory.write_report(Report(command=command, cwd=self._original.cwd))
        status = self._ask(Job(str(directory.path), command, edited or {}, ledger, codec.plain(brief), users_caches))
        report = directory.read_report()
        finish_report(report, status)
        if report.ending.kind is Stop.TOOL_ERROR:
            raise TorchVerdictError(report.ending.detail)
        files = {number: directory.path / Brief.result_file(number) for number in range(len(brief.findings))}
        results = {number: json.loads(file.read_bytes()) for number, file in files.items() if file.exists()}
        output = _tail(directory.path / LOG)
        if os.environ.get("TORCHVERDICT_DEBUG") == "2":
            print(_tail(directory.path / LOG, 1 << 16), file=sys.stderr)
        shutil.rmtree(directory.path, ignore_errors=True)
        return Rerun(report, results, output)

    def _ask(self, job: Job) -> int:
        assert self._worker.stdin is not None and self._worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(codec.plain(job)), file=self._worker.stdin, flush=True)
            if answer := self._worker.stdout.readline():
                return int(answer)
        last = _tail(self._scratch / LOG).splitlines()[-1:]
        raise TorchVerdictError(f"The process that reruns the program has stopped{''.join(f': {x}' for x in last)}.")


def _reject_unrepeatable(report: Report) -> None:
    if not report.command:
        raise TorchVerdictError(
            "This run comes from watch(), so there is no program to run again. Use `torchverdict run`."
        )
    if not hasattr(os, "fork"):
        raise TorchVerdictError("Running the program again needs Linux or macOS.")
    if not os.path.isdir(report.cwd):
        raise TorchVerdictError(f"The program ran in {report.cwd}, which is no longer there. Run it again.")
    if report.command[0] != "-m":
        reject_unrunnable(os.path.join(report.cwd, report.command[0]))


def _tail(path: Path, size: int = 2000) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace").strip()
    return ""
