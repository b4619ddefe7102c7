"""Stops a twin just before it does something that can be seen outside the process, or by another thread.

Python's audit events announce files being opened, processes being started and connections being made. What is done
with a handle that is open already has no such event, so while a twin runs the user's Python its calls are watched too.
"""

import contextlib
import functools
import io
import os
import re
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchverdict.checking.state.holders import attributes_of
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import never_traced, untraced
from torchverdict.errors import NotNow, OutsideEffect
from torchverdict.reasons import Refusal
from torchverdict.user_code import (
    innermost_user_line,
    is_installed_file,
    is_own_file,
    is_standard_library,
    is_user_file,
    module_of,
    programs_frames,
)

_AUDITED = frozenset(
    """open os.chdir os.chflags os.chmod os.chown os.exec os.fork os.forkpty os.kill os.killpg os.link os.lockf os.mkdir
    os.posix_spawn os.putenv os.remove os.removexattr os.rename os.rmdir os.setxattr os.spawn os.symlink os.system
    os.truncate os.unsetenv os.utime fcntl.flock fcntl.lockf subprocess.Popen signal.pthread_kill builtins.input
    socket.bind socket.connect socket.getaddrinfo socket.gethostbyname socket.sendmsg socket.sendto sqlite3.connect
    syslog.syslog _thread.start_new_thread _thread.start_joinable_thread""".split()  # noqa: SIM905
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Functions of the standard library and of torch, by module. Most hand work to a thread, where nothing would stop it.
_KNOWN = {
    "_pickle": "dump",
    "_signal": "alarm raise_signal setitimer signal",
    "_socket": "accept recv recv_into recvfrom recvmsg shutdown",
    "_queue": "get get_nowait put put_nowait",
    "asyncio.base_events": "call_at call_soon call_soon_threadsafe",
    "concurrent.futures.process": "submit",
    "concurrent.futures.thread": "submit",
    "multiprocessing.queues": "get put",
    "multiprocessing.synchronize": "set",
    "posix": "_exit abort mkfifo mknod pwrite pwritev read readv sendfile writev",
    "queue": "get put",
    "threading": "notify release set start",
    "torch.serialization": "_open_zipfile_writer",
}
_KNOWN_NAMES = {name for names in _KNOWN.values() for name in names.split()} | {"readline"}
# What a library does inside cannot be seen, so its functions are judged by the words in their names.
_VERBS = re.compile(
    r"(^|_)((im)?write(lines|rows?)?|send(all)?|save|publish|upload|commit|rollback|execute(many|script)?|truncate"
    r"|serialize_file)($|_)"
)
_ADDING = ("append", "appendleft", "extend")
# These packages only compute, whatever their functions are called.
_COMPUTING = ("builtins", "numpy", "torch")

# By thread, the nesting depth of its twins, and the refusal that its profile function has just raised.
_depths: Counter[int] = Counter()
_raised: dict[int, OutsideEffect] = {}


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Raise OutsideEffect in this thread in place of any action that has an audit event and an effect."""
    _install_audit_hook()
    _depths[thread := threading.get_ident()] += 1
    try:
        yield
    finally:
        _depths[thread] -= 1
        if not _depths[thread]:
            del _depths[thread]
            _raised.pop(thread, None)


@contextlib.contextmanager
def watching_calls() -> Iterator[None]:
    """Within `forbidden`, also stop the calls that write to an open handle or hand work to another thread."""
    profiler: Any = sys.getprofile()
    if not (profiler is None or callable(profiler) or hasattr(profiler, "enable")):
        raise NotNow(Refusal.PROFILER())
    sys.setprofile(functools.partial(_on_call_for_both, profiler) if callable(profiler) else _on_call)
    try:
        yield
    finally:
        _raised.pop(threading.get_ident(), None)
        if profiler is None or callable(profiler):
            sys.setprofile(profiler)
        else:
            profiler.enable()


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook once. Python cannot remove it, so it does next to nothing outside a twin."""
    sys.addaudithook(_on_audit)


@never_traced
def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _depths and event in _AUDITED and threading.get_ident() in _depths:
        _judge_event(event, arguments, sys._getframe(1))
    elif _raised and event == "sys.setprofile" and threading.get_ident() in _raised:
        # Python drops a profile function that raises, unless this fails. The twin's `finally` blocks have yet to run.
        raise _raised.pop(threading.get_ident())


@never_traced
def _on_call(frame: types.FrameType, event: str, function: Any) -> None:
    if event == "c_call":
        name = function.__name__
        if _may_have_effect(name) or (name in _ADDING and _is_library_file(frame.f_code.co_filename)):
            _judge_call(frame, function)
    elif event == "call" and _may_have_effect(frame.f_code.co_name):
        _judge_call(frame, None)


@never_traced
def _on_call_for_both(profiler: Callable[..., object], *event: Any) -> None:
    _on_call(*event)
    profiler(*event)


@functools.cache
@never_traced
def _may_have_effect(name: str) -> bool:
    return name in _KNOWN_NAMES or bool(_VERBS.search(name))


@functools.cache
@untraced
def _is_library_file(file: str) -> bool:
    return (
        is_installed_file(file)
        and not is_own_file(file)
        and not file.startswith(tuple(f"{each}{os.sep}" for each in torch.__path__))
    )


@untraced
def _judge_event(event: str, arguments: tuple[Any, ...], frame: types.FrameType) -> None:
    if event != "open" or (arguments[2] & _WRITING and arguments[0] != os.devnull):
        action = "opens a file for writing" if event == "open" else f"calls {event}"
        if refusal := _refusal(action, frame):
            raise refusal


@untraced
def _judge_call(frame: types.FrameType, builtin: Any) -> None:
    """Raise OutsideEffect if the call that is starting has an effect.

    `frame` is that of the Python function which is starting, or that of the caller of a `builtin` one.
    """
    name = _builtin_with_effect(builtin, frame) if builtin else _function_with_effect(frame)
    caller = frame if builtin else frame.f_back
    if name and caller and (refusal := _refusal(f"calls {name}", caller)):
        _raised[threading.get_ident()] = refusal
        raise refusal


def _builtin_with_effect(function: Any, caller: types.FrameType) -> str | None:
    owner, name = getattr(function, "__self__", None), function.__name__
    if name in _ADDING:
        return f"{name} on a global list of {module_of(caller)}" if _is_global(owner, caller) else None
    kind = type(owner)
    # A method belongs to the module of the class that defines it, and not to that of a subclass.
    defining = next((each for each in kind.__mro__ if name in vars(each)), None)
    module = str(defining.__module__ if defining else function.__module__)
    is_known = name in _KNOWN.get(module, "").split() or (name == "readline" and owner is sys.stdin)
    is_in_memory = issubclass(kind, io.StringIO | io.BytesIO) or module.partition(".")[0] in _COMPUTING
    if is_known or (_VERBS.search(name) and not is_in_memory):
        return f"{kind.__name__ if defining else module}.{name}"
    return None


def _is_global(container: object, frame: types.FrameType) -> bool:
    """Tell whether a library keeps a container in a global or in an attribute of one, like a logger's buffer."""
    receiver = frame.f_locals.get("self")
    is_receivers = any(each is container for each in attributes_of(receiver).values())
    return any(each is container or (is_receivers and each is receiver) for each in list(frame.f_globals.values()))


def _function_with_effect(frame: types.FrameType) -> str | None:
    module, code = module_of(frame), frame.f_code
    if code.co_name in _KNOWN.get(module, "").split():
        if module == "torch.serialization":
            is_file = isinstance(frame.f_locals.get(code.co_varnames[0]), str | os.PathLike)
            return "torch.save" if is_file else None
        return f"{module}.{code.co_name}"
    is_seen_inside = is_user_file(code.co_filename) or is_own_file(code.co_filename) or is_standard_library(frame)
    if _VERBS.search(code.co_name) and not (is_seen_inside or module.partition(".")[0] in _COMPUTING):
        return f"{module}.{code.co_name}"
    return None


def _refusal(action: str, innermost: types.FrameType) -> OutsideEffect | None:
    if dynamo.is_tracing() or (frames := programs_frames(innermost)) is None:
        return None
    source = innermost_user_line(frames)
    return OutsideEffect(Refusal.EFFECT(action=action, source=source and {"file": source.file, "line": source.line}))
