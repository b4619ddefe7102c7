"""Runs each case in a process of its own, so that a crash or a hang hides no other."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torchverdict.errors import TorchVerdictError
from torchverdict.selftest import worker
from torchverdict.selftest.results import Result

_SECONDS = 420
# Each worker takes about a gigabyte of memory, and as much on a GPU.
_MOST_WORKERS = 8
_LAST_LINES = 60


class NoAnswer(TorchVerdictError):
    """A worker ended without an answer. The message has the end of what it printed."""


def selftest(device: str, progress: Callable[[str], None]) -> tuple[list[Result], dict[str, str]]:
    """Run every case on the device, and return the results and the versions that they are for."""
    names, environment = _ask(device)

    def attempt(name: str) -> Result:
        try:
            result: Result = _ask(device, name)
        except NoAnswer as error:
            result = Result(name, "no answer", problem=str(error))
        progress(f"{name}: {'not run' if result.is_unavailable else 'failed' if result.problem else 'ok'}")
        return result

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS))
    try:
        return list(pool.map(attempt, names)), environment
    finally:
        pool.shutdown(cancel_futures=True)


def _ask(device: str, *name: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer")
        done = subprocess.run(
            [sys.executable, "-c", f"import {worker.__name__} as w; w.main()", device, file, str(_SECONDS), *name],
            # Each worker would otherwise start a compile process for each core.
            env={"TORCHINDUCTOR_COMPILE_THREADS": "1"} | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if not file.exists():
            output = "\n".join(done.stdout.splitlines()[-_LAST_LINES:])
            raise NoAnswer(f"The process ended with status {done.returncode}:\n{output}")
        answer = pickle.loads(file.read_bytes())
    if isinstance(answer, TorchVerdictError):
        raise answer
    return answer
