"""Which calls of a long run are checked. A check costs tens of times what the call does. Imports no torch."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torchverdict.errors import TorchVerdictError

FIRST_CALLS = 2
# What the sample may cost: enough to cover a short script whole, and then a share of the time that passes.
_HEAD_START_SECONDS, _SHARE_OF_TIME = 3.0, 0.02


@dataclass(frozen=True)
class Schedule:
    first: int = FIRST_CALLS
    # Without it, the sample is as dense as its share of the time allows.
    every: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("first", self.first), ("every", 1 if self.every is None else self.every)):
            if type(value) is not int or value < 1:
                raise TorchVerdictError(f"check-{name} must be a whole number of calls, 1 or more, not {value!r}.")


@dataclass(eq=False)
class Visit:
    """One call, as far as the schedule is concerned."""

    # Calls of one kind usually run the same graphs: they have equal shapes, dtypes and modes.
    kind: Hashable
    # Its plain Python numbers, which a missing guard would leave stale.
    numbers: Hashable = ()
    # What checking it has cost so far. Its backward pass adds to that later.
    seconds: float = 0.0
    paid_by: list[Account] = field(default_factory=list)

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        for account in self.paid_by:
            account.spent += seconds


@dataclass
class Account:
    """One region's history."""

    kinds: set[int] = field(default_factory=set)
    checked: deque[Visit] = field(default_factory=lambda: deque(maxlen=4))
    spent: float = 0.0
    numbers: Hashable = ()
    steady_calls: int = 0
    changes: int = 0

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
        self._accounts: dict[str, Account] = {}

    def wants(self, region: str, call: int, visit: Visit) -> bool:
        account = self._accounts.setdefault(region, Account())
        is_new = account.numbers_jump(visit.numbers) or hash(visit.kind) not in account.kinds
        account.kinds.add(hash(visit.kind))
        if not is_new and call > self._schedule.first:
            if not self._samples(account, call):
                return False
            visit.paid_by.append(account)
        account.checked.append(visit)
        return True

    def recompiled(self, region: str, visit: Visit) -> None:
        """That was not known until the call was under way, so the next of its kind is checked."""
        self._accounts.setdefault(region, Account()).kinds.discard(hash(visit.kind))

    def _samples(self, account: Account, call: int) -> bool:
        if self._schedule.every:
            return call % self._schedule.every == 0
        allowed = _HEAD_START_SECONDS + _SHARE_OF_TIME * (self._clock() - self._start) / len(self._accounts)
        # The least, because some checks also pay for a compile.
        return account.spent + min(visit.seconds for visit in account.checked) <= allowed
