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
from torchverdict.processes.endings import signal_name
from torchverdict.user_code import describe_error

Value = TypeVar("Value")

SECONDS, _LONGEST_SECONDS = 900.0, 86400.0


@dataclass(frozen=True)
class Lost:
    """The work gave no result."""

    reason: str
    crashed: bool = False
    timed_out: bool = False


def can_fork() -> bool:
    # CUDA and autograd's device threads do not survive a fork, and neither do macOS's system libraries.
    return sys.platform == "linux" and not (torch.cuda.is_initialized() or autograd.has_device_threads())


def width() -> int:
    """Return how many pieces of work to run at once. Each may run a C++ compiler."""
    return min(4, len(os.sched_getaffinity(0))) if can_fork() else 1


def run(work: Callable[[], Value]) -> Value | Lost:
    return next(each([work]))


def start(work: Callable[[], Value]) -> Callable[[], Value | Lost]:
    """Start the work, and return a function that waits for its result and may be called more than once.

    If this process cannot fork, the work runs in the first call of that function.
    """
    return functools.cache(_Fork(work, _LONGEST_SECONDS).result if can_fork() else functools.partial(_guarded, work))


def each(works: Iterable[Callable[[], Value]], seconds: float = SECONDS, fork: bool = True) -> Iterator[Value | Lost]:
    """Yield the results of the works in order. Later works start early, and are killed if the caller stops reading."""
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
    """A result that is already known, which takes the place of its work in the input of `each`."""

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
            return Lost(f"the process died of {signal_name(-status)}", crashed=status != -signal.SIGKILL)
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
    """Stop OpenMP's threads before a fork, which would lack them and wait for them for ever.

    They start again when they are needed.
    """
    soft_pause = 1
    with contextlib.suppress(AttributeError):  # this torch has no OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(soft_pause)
