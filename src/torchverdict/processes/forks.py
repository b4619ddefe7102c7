"""Runs work in forks of this warm process, so that a crash, a hang or a changed setting costs only that work."""

import contextlib
import ctypes
import functools
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import psutil
import torch

from torchverdict import sentences
from torchverdict.compat.compiler import caches
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat, TorchVerdictError
from torchverdict.user_code import describe_error

Value = TypeVar("Value")

SECONDS, _LONGEST = 900.0, 86400.0


@dataclass(frozen=True)
class Lost:
    """The work gave no result."""

    reason: str
    crashed: bool = False
    timed_out: bool = False


def can_fork() -> bool:
    # These do not survive a fork, and neither do macOS's system libraries.
    return sys.platform == "linux" and not (torch.cuda.is_initialized() or autograd.has_device_threads())


def width() -> int:
    """How much work to run at once. Each piece may run a C++ compiler."""
    return min(4, len(os.sched_getaffinity(0))) if can_fork() else 1


def run(work: Callable[[], Value]) -> Value | Lost:
    return next(each([work]))


def start(work: Callable[[], Value]) -> Callable[[], Value | Lost]:
    """Returns a function that waits for the result, and may be called again."""
    return functools.cache(_Fork(work, _LONGEST).result if can_fork() else functools.partial(_guarded, work))


def each(works: Iterable[Callable[[], Value]], seconds: float = SECONDS, fork: bool = True) -> Iterator[Value | Lost]:
    """Results in order. Later work starts early, and is stopped if the caller stops reading."""
    if not (fork and can_fork()):
        yield from map(_guarded, works)
        return
    running: list[Callable[[], Value | Lost]] = []
    with contextlib.ExitStack() as stack:
        for work in works:
            started = None if isinstance(work, Known) else stack.enter_context(contextlib.closing(_Fork(work, seconds)))
            running.append(started.result if started else work)
            while running and (len(running) == width() or isinstance(running[0], Known)):
                yield running.pop(0)()
        yield from (result() for result in running)


@dataclass
class Known(Generic[Value]):
    """Stands in line for work that need not be done again."""

    value: Value

    def __call__(self) -> Value:
        return self.value


def _guarded(work: Callable[[], Value]) -> Value | Lost:
    try:
        return work()
    except TorchVerdictError:
        raise
    except CannotRepeat as refusal:
        return Lost(sentences.wording(refusal.reason))
    except Exception as error:
        traceback.print_exc(file=sys.__stderr__)
        return Lost(describe_error(error))


class _Fork(Generic[Value]):
    def __init__(self, work: Callable[[], Value], seconds: float) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._deadline = time.monotonic() + seconds
        stop_openmp_threads()
        if (process := os.fork()) == 0:
            try:
                gc.freeze()
                caches.forget_compile_threads()
                self._work(work)
            finally:
                os._exit(0)
        self._process = psutil.Process(process)

    def _work(self, work: Callable[[], Value]) -> None:
        result: Any
        try:
            result = _guarded(work)
        except TorchVerdictError as error:
            result = error
        pickle.dump(result, self._file)
        self._file.flush()

    def result(self) -> Value | Lost:
        with contextlib.closing(self):
            try:
                status = self._process.wait(max(0, self._deadline - time.monotonic()))
            except psutil.TimeoutExpired:
                return Lost("it did not finish in time", timed_out=True)
            self._file.seek(0)
            content = self._file.read()
        if status < 0:
            return Lost(f"the process died of {signal.Signals(-status).name}", crashed=status != -signal.SIGKILL)
        result = pickle.loads(content) if content else Lost("the process exited")
        if isinstance(result, TorchVerdictError):
            raise result
        return result

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended by itself
            self._process.kill()
        self._process.wait()
        self._file.close()


def stop_openmp_threads() -> None:
    """A fork has none of them, and would wait for them for ever. They start again when they are needed."""
    soft_pause = 1
    with contextlib.suppress(AttributeError):  # this torch has no OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(soft_pause)
