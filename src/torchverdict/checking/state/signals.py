"""Lets the program's signal handlers run only where they see the program's own state.

While a twin runs, the program's objects hold other contents, and what a handler did to them would be undone. So outside
the program's own call a signal is held back until the check is over. A check that takes too long for that is given up.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each answer in an enum, which is slow
import _thread
import contextlib
import functools
import signal
import threading
import types
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from torchverdict.compat.redirect import Call, Redirects
from torchverdict.errors import NotNow
from torchverdict.reasons import Refusal
from torchverdict.user_code import is_own_file

# Job schedulers leave half a minute or more between their warning signal and the kill.
SECONDS_OF_PATIENCE = 3.0
_SECONDS_FOR_ANOTHER_THREAD = 20.0
_NUMBERS = [int(each) for each in signal.valid_signals()]
_URGENT = {getattr(signal, f"SIG{name}", 0) for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")}
# A context that is entered around each handler that runs.
Observer = Callable[[], contextlib.AbstractContextManager[None]]


class _Doing(Enum):
    PROGRAM = auto()
    CHECK = auto()
    TWIN = auto()


class Signals:
    """Holds back the program's signal handlers during a check.

    Python runs handlers on the main thread, so only that thread holds them back. While a twin runs on another thread, a
    handler waits for it.
    """

    def __init__(self) -> None:
        self._doing = _Doing.PROGRAM
        self._redirects, self._users, self._lock = Redirects(), 0, threading.RLock()
        self._twin_lock = threading.RLock()
        self._observers: list[Observer] = []
        self._waiting: dict[int, Callable[[], Any]] = {}
        self._errors: list[Exception] = []
        self._timer: threading.Timer | None = None
        # The signal that the timer has sent again, to break into a twin.
        self._reminder: int | None = None
        self._is_overdue = False
        # How many of the program's handlers have run. torch has one of its own, which only raises.
        self.handled = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold signals back in the block. Their handlers run at its end, and what they raise reaches the program."""
        with self._intercepting():
            first = len(self._errors)
            try:
                with self._while(_Doing.CHECK):
                    yield
            finally:
                if self._doing is _Doing.PROGRAM:
                    self.run_waiting()
            if _is_main_thread() and (lost := next(filter(_was_caught_by_us, self._errors[first:]), None)):
                raise lost

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let handlers run at once in the block, as they do unwatched. Use it around the program's own work."""
        with self._while(_Doing.PROGRAM):
            self.run_waiting()
            yield

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Postpone handlers until after the block, which is work of ours in the middle of the program's own."""
        with self._while(_Doing.CHECK):
            yield
        if self._doing is _Doing.PROGRAM:
            self.run_waiting()

    @contextlib.contextmanager
    def kept_from_twin(self) -> Iterator[None]:
        """Keep the main thread's handlers waiting while this thread swaps the program's state."""
        with self._twin_lock, self._while(_Doing.CHECK):
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Allow NotNow to be raised anywhere in the block, once an urgent signal has waited too long."""
        with self._while(_Doing.TWIN):
            if self._is_overdue and _is_main_thread():
                raise NotNow(Refusal.SIGNAL())
            yield

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def raised(self, error: BaseException | None) -> bool:
        """Tell whether a signal handler raised this error, or one that it came from."""
        seen: list[BaseException] = []
        while error is not None and not any(error is each for each in seen):
            seen.append(error)
            error = error.__cause__ or error.__context__
        return any(each is own for each in seen for own in self._errors)

    @contextlib.contextmanager
    def _while(self, doing: _Doing) -> Iterator[None]:
        if not _is_main_thread():
            yield
            return
        before, self._doing = self._doing, doing
        try:
            yield
        finally:
            self._doing = before

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Redirect the installed handlers by swapping their code, since only the main thread could install others."""
        with self._lock:
            if not self._users:
                self._errors.clear()
            self._users += 1
            for function in filter(None, map(_function_of, filter(callable, map(_signal.getsignal, _NUMBERS)))):
                self._redirects.add(function, functools.partial(self._on_handler, function))
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._redirects.undo()

    def _on_handler(self, function: Call, original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        number, frame = (None, None, *args)[-2:]
        if not (type(number) is int and isinstance(frame, types.FrameType) and _is_main_thread()):
            return original(*args, **kwargs)  # an ordinary call of that function
        handle = functools.partial(self._run, function, functools.partial(original, *args, **kwargs))
        if number == self._reminder:
            self._reminder = None
            if self._doing is _Doing.TWIN:
                raise NotNow(Refusal.SIGNAL())
        elif self._doing is _Doing.PROGRAM:
            handle()
        else:
            self._waiting[number] = handle
            if number in _URGENT and self._timer is None:
                self._timer = threading.Timer(SECONDS_OF_PATIENCE, self._remind, [number])
                self._timer.start()
        return None

    def _remind(self, number: int) -> None:
        self._is_overdue, self._reminder = True, number
        # Only a real signal ends a blocking call, and Windows cannot send one to a thread.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            _thread.interrupt_main(signal.Signals(number))

    def run_waiting(self) -> None:
        """Run the handlers that were held back. Call this only where the program's own state is in place."""
        if not _is_main_thread():
            return
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
            timer.join()
        self._is_overdue = False
        if self._waiting:
            try:
                self._waiting.pop(next(iter(self._waiting)))()
            finally:
                self.run_waiting()

    def _run(self, function: Call, handler: Callable[[], Any]) -> None:
        with contextlib.ExitStack() as stack:
            # The wait is limited, since a twin on another thread may itself be waiting for this handler.
            if self._twin_lock.acquire(timeout=_SECONDS_FOR_ANOTHER_THREAD):
                stack.callback(self._twin_lock.release)
            for observer in list(self._observers):
                stack.enter_context(observer())
            self.handled += not str(function.__module__).startswith("torch.")
            try:
                handler()
            except Exception as error:
                self._errors.append(error)
                raise


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _function_of(handler: Any) -> types.FunctionType | None:
    """Return the Python function that a handler runs, or None for asyncio's, which leaves the work to its loop."""
    if isinstance(handler, functools.partial | types.MethodType):
        return _function_of(handler.func if isinstance(handler, functools.partial) else handler.__func__)
    function = handler if isinstance(handler, types.FunctionType) else type(handler).__call__
    if isinstance(function, types.FunctionType) and not str(function.__module__).startswith("asyncio."):
        return function
    return None


def _was_caught_by_us(error: Exception) -> bool:
    """Tell whether torchverdict's code caught an error. Its traceback begins at the frame that caught it."""
    return error.__traceback__ is not None and is_own_file(error.__traceback__.tb_frame.f_code.co_filename)


signals = Signals()
