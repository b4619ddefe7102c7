"""Keeps just enough from before a call for a late check: the state that the last checked call was seen to change."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchverdict import policy
from torchverdict.checking.state import holders
from torchverdict.checking.state.holders import Holder
from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.capture.dynamo import FunctionModes
from torchverdict.compat.compiler import generators
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Refusal

_MEGABYTE = 1 << 20
# The function or module, and its arguments.
Invocation = tuple[Any, tuple[Any, ...], dict[str, Any]]


@dataclass
class Changes:
    """The containers and tensors that one call changes, or may change."""

    holders: list[Holder]
    tensors: list[torch.Tensor]


@dataclass
class Footprint:
    """What later calls of a function are expected to change.

    They may have other arguments, so it keeps no argument alive.
    """

    graphs: list[int] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=holders.global_generators)
    tensors: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    changes_arguments: bool = False
    # The positions of the written tensors among those that the arguments lead to.
    positions: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, changes: Changes, call: Invocation, graphs: list[int]) -> "Footprint":
        arguments = Snapshot(None, *call[1:], copying=False)
        given = {id(each.target) for each in arguments.contents if not holders.is_global_generator(each)}
        lasting = [each for each in changes.holders if id(each.target) not in given]
        written = set(map(id, changes.tensors))
        positions = [n for n, each in enumerate(arguments.reached) if id(each) in written]
        others = [weakref.ref(each) for each in changes.tensors if id(each) not in arguments.objects]
        return cls(graphs, lasting, others, bool(positions) or len(lasting) < len(changes.holders), positions)

    def expected(self, call: Invocation) -> Changes:
        changes = Changes(list(self.holders), [tensor for each in self.tensors if (tensor := each()) is not None])
        if self.changes_arguments:
            with contextlib.suppress(CannotRepeat):  # a check of this call would be refused too
                arguments = Snapshot(None, *call[1:], copying=False)
                changes.holders += (each for each in arguments.contents if not isinstance(each.target, np.ndarray))
                changes.tensors += (arguments.reached[n] for n in self.positions if n < len(arguments.reached))
        return changes


class Rewind:
    """The earlier contents of the state that a call is expected to change, from which a late check starts."""

    def __init__(self, footprint: Footprint, call: Invocation, before: Snapshot | None = None) -> None:
        """Save the state just before a call, or take it from the snapshot `before` just after the call."""
        self.graphs, self.call, expected = footprint.graphs, call, footprint.expected(call)
        self._modes = before.modes if before else Modes.current()
        self._function_modes = before.function_modes if before else FunctionModes()
        self.written = expected.tensors
        dense = {tensors.storage_key(each): each for each in self.written if tensors.is_dense(each)}
        self.has_copies = sum(each.untyped_storage().nbytes() for each in dense.values()) <= policy.MOST_KEPT_BYTES
        if before is None:
            self._contents = {holder: holder.read() for holder in expected.holders}
            self._bytes = {key: tensors.storage_bytes(each).clone() for key, each in dense.items() if self.has_copies}
            self._gradients = [(each, each.grad) for each in self.written if each.is_leaf]
        else:
            targets, written = {id(each.target) for each in expected.holders}, set(map(id, self.written))
            reached = [each for key, each in before.tensors.items() if key in written]
            self._contents = {holder: it for holder, it in before.contents.items() if id(holder.target) in targets}
            self._bytes = {it.storage: it.copy.data for it in reached if it.storage and it.copy and self.has_copies}
            self._gradients = [(each.live, each.grad) for each in reached if each.is_leaf]
        self.generator_states: generators.States = before.generator_states if before else []
        # A backward pass has filled `.grad` since. Those values are not the call's, and their copies would take room.
        self.has_later_gradients = False
        # By the id of an argument's copy, where the gradient of the argument goes.
        self.targets: dict[int, autograd.Target] = {}

    def copy_arguments(self, is_wanted: Callable[[torch.Tensor], bool]) -> None:
        """Replace the wanted tensor arguments by copies, also inside tuples, lists and dicts.

        Tensors and containers that the call changed are not replaced.
        """
        changed = {id(each.target) for each in self._contents}
        written = {tensors.storage_key(each) for each in self.written if tensors.is_dense(each)}
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        copies: dict[int, torch.Tensor] = {}

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self.targets or not is_wanted(tensor) or (key := tensors.storage_key(tensor)) in written:
                return tensor
            if id(tensor) not in copies:
                storages[key] = storages[key] if key in storages else tensors.storage_bytes(tensor).clone()
                copies[id(tensor)] = tensors.on_storage(storages[key], tensor).requires_grad_(tensor.requires_grad)
                self.targets[id(copies[id(tensor)])] = autograd.target_of(tensor)
            return copies[id(tensor)]

        self.call = self.call[0], *_with_tensors(copy_of, self.call[1:], changed, policy.MONITOR_DEPTH)

    def snapshot(self) -> Snapshot:
        """Return the snapshot that would have been taken before the call. Raises CannotRepeat."""
        if not self.has_copies:
            raise CannotRepeat(Refusal.WRITES_TOO_MUCH(most=policy.MOST_KEPT_BYTES // _MEGABYTE))
        with self._as_before(), self._modes.restored(), self._function_modes.restored():
            return Snapshot(*self.call, earlier=self._bytes, with_gradients=not self.has_later_gradients)

    def require_kept(self, changes: Changes) -> None:
        """Raise CannotRepeat if the call changes state that was not saved."""
        targets, written = {id(each.target) for each in self._contents}, set(map(id, self.written))
        lost = [each for each in changes.holders if id(each.target) not in targets]
        if lost or any(id(each) not in written for each in changes.tensors):
            raise CannotRepeat(Refusal.STATE_LOST())

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for holder, entries in self._contents.items():
                stack.callback(holder.restore, now := holder.read(), entries)
                holder.restore(entries, now)
            for tensor, gradient in self._gradients:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = gradient
            yield


def _with_tensors(replace: Callable[[torch.Tensor], torch.Tensor], value: Any, kept: set[int], depth: int) -> Any:
    """Apply `replace` to the tensors in nested tuples, lists and dicts, skipping containers whose ids are `kept`."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) not in (tuple, list, dict) or id(value) in kept or not depth:
        return value
    if type(value) is dict:
        return {name: _with_tensors(replace, each, kept, depth - 1) for name, each in value.items()}
    return type(value)(_with_tensors(replace, each, kept, depth - 1) for each in value)
