"""One execution of a call, and what it left behind. The user's own call and its twins look alike from here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import torch

from torchverdict.capture.holders import Entries, Holder
from torchverdict.capture.quiet import quiet
from torchverdict.capture.snapshot import Snapshot
from torchverdict.capture.world import World
from torchverdict.internals import autograd, inductor, tensors
from torchverdict.internals.redirect import Call
from torchverdict.tape.draws import DrawLog
from torchverdict.tape.recorder import Recorder


class Role(Enum):
    """What the thread is doing, which decides how a compiled function met on the way behaves."""

    PROGRAM = auto()
    REAL_CALL = auto()
    EAGER_TWIN = auto()
    RECORDED_TWIN = auto()
    ALIGNED_TWIN = auto()


role: ContextVar[Role] = ContextVar("role", default=Role.PROGRAM)
# A dispatch mode around a whole compiled function would stop Dynamo, so it goes around each graph.
around_graphs: ContextVar[DrawLog | None] = ContextVar("around_graphs", default=None)


@contextlib.contextmanager
def acting_as(new_role: Role) -> Iterator[None]:
    token = role.set(new_role)
    try:
        yield
    finally:
        role.reset(token)


class Run:
    """The user's own call."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.result: Any = None
        self.error: Exception | None = None
        self.contents: dict[Holder, Entries] = {}

    def call(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            with acting_as(Role.REAL_CALL):
                self.result = function(*args, **kwargs)
        except Exception as error:
            self.error = error
        self.contents = {holder: holder.read() for holder in self.snapshot.contents}

    def stand_in(self, value: Any) -> Any:
        return value

    def original(self, value: Any) -> Any:
        return value


class Twin(Run):
    """The same call in a world of its own."""

    role = Role.EAGER_TWIN

    def __init__(self, snapshot: Snapshot, strangers: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__(snapshot)
        self.world = World(snapshot)
        # Tensors that the call reaches by a route that the snapshot cannot follow. Twins work on the real ones.
        self._strangers = strangers

    def stand_in(self, value: Any) -> Any:
        return self.world.stand_in(value)

    def original(self, value: Any) -> Any:
        return self.world.original(value)

    def call(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = tuple(map(self.stand_in, args)), {name: self.stand_in(value) for name, value in kwargs.items()}
        with self.isolated():
            try:
                with self._observed():
                    self.result = function(*args, **kwargs)
            except Exception as error:
                self.error = error
        self.contents = self.world.contents

    def differentiate(self, work: Callable[[], Any]) -> Any:
        with self.isolated(), self._observed():
            return work()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        grad_mode = torch.is_grad_enabled()
        current = [live.clone() for live, _ in self._strangers]
        try:
            with acting_as(self.role), self.world.entered(), quiet(), autograd.without_saved_tensor_hooks():
                yield
        finally:
            torch.set_grad_enabled(grad_mode)
            current += [first for _, first in self._strangers[len(current) :]]
            for (live, _), before in zip(self._strangers, current, strict=True):
                if not tensors.same_bytes(live, before):
                    live.copy_(before)

    def _observed(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class RecordedTwin(Twin):
    """Writes the tape. Its own values are not used as eager's, because a dispatch mode can change their bits."""

    role = Role.RECORDED_TWIN

    def __init__(self, snapshot: Snapshot) -> None:
        self.recorder = Recorder()
        super().__init__(snapshot, self.recorder.strangers)
        if snapshot.uses_numpy:
            self.recorder.assume_python_reads()
        for reached in snapshot.tensors.values():
            if reached.copy is not None:
                self.recorder.declare(self.stand_in(reached.live), reached.copy.data)

    def _observed(self) -> contextlib.AbstractContextManager[Any]:
        return self.recorder.recording()


class AlignedTwin(Twin):
    """The user's compiled function, made to draw the random numbers that eager mode draws."""

    role = Role.ALIGNED_TWIN

    def __init__(self, snapshot: Snapshot, strangers: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__(snapshot, strangers)
        self.draws = DrawLog()

    def call(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        token = around_graphs.set(self.draws)
        try:
            with inductor.eager_random_streams():
                super().call(function, args, kwargs)
        finally:
            around_graphs.reset(token)
