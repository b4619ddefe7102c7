"""Sees whether the program changes what a returned iterator reads, where Dynamo has worked out its items already."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.state.holders import Entries, Hidden, Holder, same_entries
from torchverdict.checking.state.snapshot import Reached
from torchverdict.reasons import Fault


@dataclass
class _Items:
    name: str
    iterator: Iterator[Any]
    # What eager mode reads when an item is taken.
    tensors: list[Reached]
    contents: dict[Holder, Entries]
    report: Callable[[Outcome], None]

    def first_change(self) -> str | None:
        written = (each.name for each in self.tensors if each.was_written())
        changed = (
            each.name or "a global" for each, then in self.contents.items() if not same_entries(then, each.read())
        )
        return next(written, None) or next(changed, None)


class EarlyItems:
    """Tracks returned iterators whose items Dynamo computed early, until they are used up."""

    def __init__(self) -> None:
        self._waiting: list[_Items] = []

    def clear(self) -> None:
        self._waiting = []

    def add(self, call: CheckedCall, report: Callable[[Outcome], None]) -> None:
        for name, work in call.eager.late_work.items():
            contents = {
                each: it for each, it in call.real.contents.items() if work.reads_state and not isinstance(each, Hidden)
            }
            self._waiting.append(_Items(name, call.real.iterators[name], work.tensors, contents, report))

    def review(self) -> None:
        """Report each iterator whose inputs have changed, and forget those that are used up.

        An iterator that is used up with nothing changed has given what eager mode's would have.
        """
        waiting, self._waiting = self._waiting, []
        for each in waiting:
            if changed := each.first_change():
                each.report(Outcome.of(each.name, Fault.RUN_EARLY(changed=changed)))
            elif operator.length_hint(each.iterator):
                self._waiting.append(each)
