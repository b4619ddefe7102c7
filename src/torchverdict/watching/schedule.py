"""Which calls of a long run are checked. It goes by counts, so two runs check the same calls. Imports no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Set
from dataclasses import dataclass, field

from torchverdict import policy
from torchverdict.results import Schedule


@dataclass(eq=False)
class Outline:
    """One call, as far as the schedule is concerned."""

    # Calls of one form have equal dtypes, modes and structure.
    form: Hashable
    # Its plain Python numbers, which a missing guard would leave stale.
    numbers: Hashable = ()
    # With their strides.
    shapes: Hashable = ()
    is_of_new_kind: bool = False

    @property
    def kind(self) -> int:
        """Calls of one kind usually run the same graphs."""
        return hash((self.form, self.shapes))


@dataclass
class History:
    """One region's history."""

    kinds: set[int] = field(default_factory=set)
    # By form, how many calls have had a new shape since one last brought a new graph.
    new_shapes: Counter[int] = field(default_factory=Counter)
    # Kinds whose next call is checked.
    restless: set[int] = field(default_factory=set)
    last_checked: int = 0
    work: float = 0.0
    is_small: bool = False
    numbers: Hashable = ()
    steady_calls: int = 0
    changes: int = 0
    # Graphs that have run only in calls that were left out, each with the last of those calls.
    missed: dict[int, int] = field(default_factory=dict)

    def numbers_jump(self, numbers: Hashable) -> bool:
        """They change after a calm. A step counter never has one, and each calm has to be longer than the last."""
        is_steady, calm = numbers == self.numbers, self.steady_calls
        self.numbers, self.steady_calls = numbers, (calm + 1) * is_steady
        jumps = not is_steady and calm >= 1 << self.changes
        self.changes += jumps
        return jumps

    def wants_new_shape(self, form: int) -> bool:
        """A growing KV cache gives a new one at every step, all for one graph."""
        self.new_shapes[form] += 1
        return self.new_shapes[form] <= policy.FIRST_SHAPES or self.new_shapes[form].bit_count() == 1


class Planner:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._histories: dict[str, History] = {}
        self._graphs_checked: set[int] = set()

    def wants(self, region: str, call: int, outline: Outline, is_surprising: bool = False) -> bool:
        history, kind = self._histories.setdefault(region, History()), outline.kind
        outline.is_of_new_kind = kind not in history.kinds
        is_awaited = kind in history.restless
        is_new = history.numbers_jump(outline.numbers)
        is_new |= outline.is_of_new_kind and history.wants_new_shape(hash(outline.form))
        history.restless.discard(kind)
        if not (is_new or is_awaited or is_surprising or self._samples(history, call)):
            return False
        history.kinds.add(kind)
        history.last_checked = call
        return True

    def checked(self, region: str, outline: Outline, graphs: Set[int], work: float = 0.0) -> None:
        history = self._histories.setdefault(region, History())
        history.work += policy.WORK_OF_A_CHECK + work
        history.is_small = work <= policy.SMALL_WORK
        if not graphs <= self._graphs_checked:
            history.new_shapes[hash(outline.form)] = 0
            if not outline.is_of_new_kind:
                # Recompiles come in runs, as under a learning rate that changes at every step.
                history.restless.add(outline.kind)
        self._graphs_checked |= graphs

    def has_checked(self, graphs: Set[int]) -> bool:
        return graphs <= self._graphs_checked

    def missed(self, region: str, call: int, outline: Outline, graphs: Set[int]) -> None:
        """It should have been checked, and could not be afterwards. The next call like it then is."""
        history = self._histories.setdefault(region, History())
        history.restless.add(outline.kind)
        history.missed |= dict.fromkeys(graphs - self._graphs_checked, call)

    def last_miss(self, region: str) -> int | None:
        """The latest call that ran a graph which no checked call has run."""
        missed = self._histories.get(region, History()).missed
        return max((call for graph, call in missed.items() if graph not in self._graphs_checked), default=None)

    def _samples(self, history: History, call: int) -> bool:
        if call <= self._schedule.first:
            return True
        if self._schedule.every:
            return call % self._schedule.every == 0
        share = policy.SMALL_GAPS if history.is_small else 1
        # Odd, so that it meets both of two kinds of step that take turns.
        gap = min(int(history.last_checked * share), policy.LONGEST_GAP) | 1
        return history.work < policy.HEAD_START_WORK or call - history.last_checked >= gap
