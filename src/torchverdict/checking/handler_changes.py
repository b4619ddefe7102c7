"""Keeps what signal handlers change during a checked call from being taken for the compiled code's doing."""

import contextlib
from collections.abc import Iterator

import numpy as np

from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.state.holders import Entries, Hidden, Holder, same_entries
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.training import autograd
from torchverdict.reasons import Caveat

_ABSENT = object()


class HandlerChanges:
    """Records what signal handlers change in the state that a call can reach."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        # Each container that a handler changed, with its entries before and after.
        self._changes: list[tuple[Holder, Entries, Entries]] = []
        self._has_changed_values = False

    @property
    def are_any(self) -> bool:
        return bool(self._changes) or self._has_changed_values

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Record what changes inside the block, which is one run of a signal handler."""
        before = {holder: holder.read() for holder in self._snapshot.contents if not isinstance(holder, Hidden)}
        marks = self._marks_of_values()
        try:
            yield
        finally:
            now = ((holder, entries, holder.read()) for holder, entries in before.items())
            self._changes += (each for each in now if not same_entries(*each[1:]))
            self._has_changed_values |= marks != self._marks_of_values()

    def take_out_of(self, contents: dict[Holder, Entries]) -> None:
        """Undo the handlers' changes in `contents`, wherever an entry still holds a handler's value.

        `contents` is only a record, so the program's objects are not touched.
        """
        for holder, before, after in reversed(self._changes):
            old, new, now = dict(before), dict(after), dict(contents[holder])
            for key in old.keys() | new.keys():
                if now.get(key, _ABSENT) is new.get(key, _ABSENT):
                    now[key] = old.get(key, _ABSENT)
            contents[holder] = [(key, value) for key, value in now.items() if value is not _ABSENT]

    def excuse(self, outcome: Outcome) -> Outcome:
        """Add a caveat to each fault if a handler changed anything, since the call may have read that."""
        if self.are_any:
            add_caveat(outcome.evidence, Caveat.SIGNAL())
        return outcome

    def _marks_of_values(self) -> list[object]:
        tensors = (each.live for each in self._snapshot.tensors.values())
        arrays = (each.target for each in self._snapshot.contents if isinstance(each.target, np.ndarray))
        marks = [(autograd.version_of(each), each.is_leaf and id(each.grad)) for each in tensors]
        return [*marks, *(hash(each.tobytes()) for each in arrays)]
