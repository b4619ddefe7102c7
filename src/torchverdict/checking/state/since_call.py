"""What the program does to a call's Python state between the call and a backward pass, for a twin to do the same."""

import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.state.holders import Entries, Hidden, Holder, is_atom, same_entries
from torchverdict.checking.state.snapshot import Snapshot

# Each container with its entries. One that the call made is known by its name, since each run makes its own.
Contents = dict[Holder | str, tuple[Holder, Entries]]


def place_of(key: Any) -> Any:
    """Return a value that identifies a container's key, and can be compared without running the program's code."""
    return key if is_atom(key) else ("object", id(key))


def read_all(known: Iterable[Holder], made: Iterable[Holder]) -> Contents:
    contents: Contents = {each: (each, each.read()) for each in known if not isinstance(each, Hidden)}
    return contents | {each.name: (each, each.read()) for each in made}


class _Mark:
    """Recognises a value without keeping it alive, since a tensor would keep its whole graph."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        # An atom is kept alive, so that its id is not reused.
        self._atom = value if is_atom(value) else None
        self._tensor = weakref.ref(value) if isinstance(value, torch.Tensor) else None

    def stands_for(self, value: Any) -> bool:
        return id(value) == self._id and (self._tensor is None or self._tensor() is value)


@dataclass
class LaterState:
    """The program's state when a backward pass came to a call, as far as it has changed since that call."""

    names: list[str]
    # The entries of each changed container, and the places of those that are new.
    changes: dict[Holder | str, tuple[Entries, set[Any]]]
    # A snapshot of the objects and tensors that the call's own snapshot does not have.
    snapshot: Snapshot


class SinceCall:
    """Tracks how the program changes a call's Python state between the call and its backward passes."""

    def __init__(self, snapshot: Snapshot, left: dict[Holder, Entries], made: list[Holder]) -> None:
        """Start from `left`, the contents just after the call, and `made`, the containers that the call made."""
        self._snapshot = snapshot
        # FSDP swaps a module's weights in the backward pass too, and is no part of a twin.
        self._known = [each for each in snapshot.contents if not (snapshot.aliases and _holds_weights(left[each]))]
        self._made = [each for each in made if all(is_atom(it) or _is_plain_tensor(it) for _, it in each.read())]
        changed = {it: left[it] for it, before in snapshot.contents.items() if not same_entries(before, left[it])}
        after = [*changed.items(), *((each.name, each.read()) for each in self._made)]
        self._marks: dict[object, dict[Any, _Mark]] = {
            where: {place_of(key): _Mark(value) for key, value in entries}
            for where, entries in after
            if not isinstance(where, Hidden)
        }
        # An entry that is changed and then put back has still been changed in the twins, for an earlier pass.
        self._changed: dict[Holder | str, set[Any]] = {}

    def read(self) -> Contents:
        return read_all(self._known, self._made)

    def read_frozen(self, before: Contents) -> Contents:
        """Read the state, copying new tensors and containers, which the rest of the pass may go on to change."""
        now, known = self.read(), self._snapshot.objects
        for where, (holder, entries) in now.items():
            if not same_entries(earlier := before[where][1], entries):
                old = {id(value) for _, value in earlier}
                now[where] = holder, [(key, it if id(it) in old else _frozen(it, known)) for key, it in entries]
        return now

    def later_state(self, now: Contents) -> LaterState:
        """Return what has changed between the end of the call and `now`. Raises CannotRepeat."""
        for where, (holder, entries) in now.items():
            if where in self._marks or not same_entries(self._snapshot.contents[holder], entries):
                self._note_changes(where, holder, entries)
        changes = {where: (now[where][1], set(places)) for where, places in self._changed.items()}
        new = [each for entries, places in changes.values() for each in entries if place_of(each[0]) in places]
        names = [
            now[where][0].name_of(key)
            for where, (entries, places) in changes.items()
            for key, _ in entries
            if place_of(key) in places and is_atom(key)
        ]
        hidden = (each for each in self._snapshot.contents if isinstance(each, Hidden))
        changes |= {each: (each.read(), {0}) for each in hidden}
        return LaterState(names, changes, Snapshot(None, tuple(new), {}, beyond=self._snapshot))

    def _note_changes(self, where: Holder | str, holder: Holder, entries: Entries) -> None:
        if (marks := self._marks.get(where)) is None:
            marks = {place_of(key): _Mark(value) for key, value in self._snapshot.contents[holder]}
        now = {place_of(key): value for key, value in entries}
        places = {place for place, value in now.items() if place not in marks or not marks[place].stands_for(value)}
        if places or now.keys() != marks.keys():
            self._changed[where] = self._changed.get(where, set()) | places


def _frozen(value: Any, known: Container[int]) -> Any:
    if id(value) in known:
        return value
    if type(value) in (list, tuple):
        return type(value)(_frozen(each, known) for each in value)
    if type(value) is dict:
        return {key: _frozen(each, known) for key, each in value.items()}
    return value.detach().clone() if type(value) is torch.Tensor else value


def _holds_weights(entries: Entries) -> bool:
    return any(isinstance(value, torch.nn.Parameter) for _, value in entries)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is None
