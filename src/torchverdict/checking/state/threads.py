"""Tells whether twins can run without touching what the program's other threads work on.

A twin swaps the contents of the objects that the call reaches, and the states of the global random generators.
"""

import contextlib
import dis
import random
import re
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchverdict import policy
from torchverdict.checking.state import holders, reach
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Reason, Refusal
from torchverdict.tape import draws
from torchverdict.user_code import is_user_file

Frames = dict[threading.Thread, types.FrameType]
_GENERATORS = "the global random generators"
_STORES = ("STORE_GLOBAL", "STORE_NAME", "STORE_ATTR")


class Threads:
    """Serializes compiled calls across threads, and finds threads that share state with a call."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._timed_out_waits = 0
        self._queueing: set[threading.Thread] = set()
        # Threads that never went idle, and whether random numbers were drawn meanwhile. They are not waited for again.
        self._restless: weakref.WeakKeyDictionary[threading.Thread, bool] = weakref.WeakKeyDictionary()

    def forget(self) -> None:
        self._timed_out_waits = 0
        self._restless.clear()

    @contextlib.contextmanager
    def turn(self, waiting: bool = True) -> Iterator[bool]:
        """Take the lock that lets one thread at a time make compiled calls, and yield whether this thread got it."""
        self._queueing.add(me := threading.current_thread())
        try:
            is_mine = self._lock.acquire(blocking=waiting)
        finally:
            self._queueing.discard(me)
        try:
            yield is_mine
        finally:
            if is_mine:
                self._lock.release()

    def in_the_way(self, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reason | None:
        """Return a refusal that names a busy thread and what it shares with this call, or None if there is none."""
        if not (awake := self._wait_for_rest()):
            return None
        try:
            call = Snapshot(subject, args, kwargs, copying=False)
        except CannotRepeat:
            return None  # no twin will run
        # Idle threads count too, since a busy one may wake them.
        for thread, frame in self._others().items():
            shared = _GENERATORS if thread in awake and self._restless.get(thread) else _shared(call, thread, frame)
            if shared:
                return Refusal.BUSY_THREAD(thread=thread.name, shared=shared)
        return None

    def _wait_for_rest(self) -> set[threading.Thread]:
        """Wait briefly for other threads to go idle, as a prefetcher soon does, and return those still busy."""
        if not (awake := self._awake()) - set(self._restless):
            return awake
        before, deadline = (
            _generator_states(),
            time.monotonic() + policy.THREAD_WAIT_SECONDS / (1 + self._timed_out_waits) ** 2,
        )
        while (awake := self._awake()) and time.monotonic() < deadline:
            time.sleep(policy.THREAD_POLL_SECONDS)
        self._timed_out_waits += bool(awake)
        self._restless.update(dict.fromkeys(awake, _generator_states() != before))
        return awake

    def _awake(self) -> set[threading.Thread]:
        return {thread for thread, frame in self._others().items() if not _waits_to_be_woken(frame)}

    def _others(self) -> Frames:
        """Return the other threads that run the program's own code. Library threads keep to their own objects."""
        frames = sys._current_frames()
        others = set(threading.enumerate()) - self._queueing - {threading.current_thread()}
        return {each: top for each in others if (top := frames.get(each.ident or 0)) and _user_frames(top)}


def _user_frames(innermost: types.FrameType) -> list[types.FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost) if is_user_file(frame.f_code.co_filename)]


def _waits_to_be_woken(frame: types.FrameType) -> bool:
    """Tell whether a thread is blocked on a queue, an event, a future or a join, with no timeout."""
    if autograd.is_waiting_for_this_thread(frame):
        return True
    if frame.f_globals is not vars(threading) or frame.f_locals.get("timeout") not in (None, -1):
        return False
    owner = frame.f_locals.get("self")
    if isinstance(owner, threading.Condition):
        # A thread that has been notified stays in this frame until it is scheduled.
        return frame.f_locals.get("waiter") in vars(owner)["_waiters"]
    is_joining = frame.f_code.co_name in ("join", "_wait_for_tstate_lock")
    return is_joining and owner is not threading.main_thread() and owner in threading.enumerate()


def _generator_states() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), random.getstate(), [np.asarray(x).tolist() for x in np.random.get_state()]


def _shared(call: Snapshot, thread: threading.Thread, innermost: types.FrameType) -> str | None:
    roots, steps = [vars(thread).get("_target")], []
    for frame in _user_frames(innermost):
        steps += (ahead := _steps_ahead(frame))
        roots += [frame.f_globals.get(step.argval) for step in ahead if step.opcode in dis.hasname]
        roots += frame.f_locals.values() if frame.f_locals is not frame.f_globals else ()
    try:
        theirs = Snapshot(None, tuple(roots), {}, copying=False).objects
    except CannotRepeat:
        return "objects that cannot be told apart from the call's"
    always = Snapshot(None, (), {}, copying=False).objects
    for key, (name, value) in call.objects.items():
        if key in theirs and key not in always and _has_state(value):
            return f"`{name}`"
    for _, value in theirs.values():
        if isinstance(value, types.FunctionType) and is_user_file(value.__code__.co_filename):
            steps += _all_steps(value.__code__)
    stored = {step.argval for step in steps if step.opname in _STORES}
    for holder, entries in call.contents.items():
        if isinstance(holder, holders.Globals | holders.ClassAttributes) and (both := stored & dict(entries).keys()):
            return f"`{holder.name_of(min(both))}`"
    may_draw = any(_sounds_random(step.argval) for step in steps if step.opcode in dis.hasname)
    reached = (getattr(each, "__self__", None) for each in (random.random, np.random.get_state))
    return _GENERATORS if may_draw or any(id(each) in theirs for each in reached) else None


def _has_state(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type | types.ModuleType | types.FunctionType | types.MethodType | threading.local):
        return False
    if issubclass(kind, torch.Tensor | types.CellType) or reach.hidden_state(value, ""):
        return True
    return not (reach.is_plumbing(kind) or reach.is_handle(value)) and bool(holders.containers_of(value, ""))


def _steps_ahead(frame: types.FrameType) -> list[dis.Instruction]:
    """Return the instructions that a frame can still reach.

    A script that has come to its last line, as a server does, no longer uses what it set up.
    """
    steps = list(dis.get_instructions(frame.f_code))
    start = frame.f_lasti
    for step in reversed(steps):
        if step.offset >= start and step.opcode in (*dis.hasjrel, *dis.hasjabs):
            start = min(start, step.argval)
    return _with_inner([step for step in steps if step.offset >= start])


def _all_steps(code: types.CodeType) -> list[dis.Instruction]:
    return _with_inner(list(dis.get_instructions(code)))


def _with_inner(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    return steps + [
        inner for step in steps if isinstance(step.argval, types.CodeType) for inner in _all_steps(step.argval)
    ]


def _sounds_random(name: str) -> bool:
    return bool(re.search("rand|seed", name)) or draws.is_name_of_a_draw(name)
