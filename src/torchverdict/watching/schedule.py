"""Which calls of a long run are checked. A check costs tens of times what the call does. Imports no torch."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field

from torchverdict import policy
from torchverdict.results import Schedule


@dataclass(eq=False)
class Outline:
    """One call, as far as the schedule is concerned."""

    # Calls of one kind usually run the same graphs: they have equal shapes, dtypes and modes.
    kind: Hashable
    # Its plain Python numbers, which a missing guard would leave stale.
    numbers: Hashable = ()
    # What checking it has cost so far. Its backward pass adds to that later.
    seconds: float = 0.0
    is_of_new_kind: bool = False
    paid_by: list[History] = field(default_factory=list)

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        for history in self.paid_by:
            history.spent += seconds


@dataclass
class History:
    """One region's history."""

    kinds: set[int] = field(default_factory=set)
    # Kinds whose next call is checked.
    restless: set[int] = field(default_factory=set)
    checked: deque[Outline] = field(default_factory=lambda: deque(maxlen=4))
    spent: float = 0.0
    numbers: Hashable = ()
    steady_calls: int = 0
    changes: int = 0
    # Graphs that have run only in calls that were left out, each with the last of those calls.
    missed: dict[int, int] = field(default_factory=dict)
    due: set[int] = field(default_factory=set)

    def numbers_jump(self, numbers: Hashable) -> bool:
        """They change after a calm. A step counter never has one, and each calm has to be longer than the last."""
        is_steady, calm = numbers == self.numbers, self.steady_calls
        self.numbers, self.steady_calls = numbers, (calm + 1) * is_steady
        jumps = not is_steady and calm >= 1 << self.changes
        self.changes += jumps
        return jumps


class Planner:
    def __init__(self, schedule: Schedule, clock: Callable[[], float] = time.monotonic) -> None:
        self._schedule, self._clock, self._start = schedule, clock, clock()
        self._histories: dict[str, History] = {}
        self._graphs_checked: set[int] = set()

    def wants(self, region: str, call: int, outline: Outline) -> bool:
        history = self._histories.setdefault(region, History())
        kind = hash(outline.kind)
        outline.is_of_new_kind = kind not in history.kinds
        is_awaited = call in history.due or kind in history.restless
        is_new = history.numbers_jump(outline.numbers) or outline.is_of_new_kind
        history.kinds.add(kind)
        history.restless.discard(kind)
        history.due.discard(call)
        if not (is_new or is_awaited or call <= self._schedule.first):
            if not self._samples(history, call):
                return False
            outline.paid_by.append(history)
        history.checked.append(outline)
        return True

    def checked(self, region: str, outline: Outline, graphs: Set[int]) -> None:
        if not outline.is_of_new_kind and not graphs <= self._graphs_checked and region in self._histories:
            # Recompiles come in runs, as under a learning rate that changes at every step.
            self._histories[region].restless.add(hash(outline.kind))
        self._graphs_checked |= graphs

    def left_out(self, region: str, call: int, outline: Outline, graphs: Set[int], raised: bool = False) -> bool:
        """Whether it should have been checked, which shows only afterwards. Calls that may be like it then are."""
        history, new = self._histories.setdefault(region, History()), graphs - self._graphs_checked
        if not new and not raised:
            return False
        history.restless.add(hash(outline.kind))
        for graph in new:
            if graph in history.missed:
                # It may come at regular intervals, as a branch for every tenth step does.
                history.due.add(2 * call - history.missed[graph])
            history.missed[graph] = call
        return True

    def last_miss(self, region: str) -> int | None:
        """The latest call that ran a graph which no checked call has run."""
        missed = self._histories.get(region, History()).missed
        return max((call for graph, call in missed.items() if graph not in self._graphs_checked), default=None)

    def _samples(self, history: History, call: int) -> bool:
        if self._schedule.every:
            return call % self._schedule.every == 0
        allowed = policy.HEAD_START_SECONDS + policy.SHARE_OF_TIME * (self._clock() - self._start) / len(
            self._histories
        )
        # The least, because some checks also pay for a compile.
        return history.spent + min(outline.seconds for outline in history.checked) <= allowed
