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
    # The call's plain Python numbers, which a missing guard would leave stale.
    numbers: Hashable = ()
    # The shapes of the call's tensors, with their strides.
    shapes: Hashable = ()
    is_of_new_kind: bool = False

    @property
    def kind(self) -> int:
        """A hash of the form and the shapes. Calls of one kind usually run the same graphs."""
        return hash((self.form, self.shapes))


@dataclass
class History:
    """What the schedule remembers about the calls of one region."""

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
        """Note a call's numbers, and tell whether they have changed after a steady run of calls.

        A step counter never has such a run, and each change doubles the length that the next run needs.
        """
        is_steady, steady_calls_before = numbers == self.numbers, self.steady_calls
        self.numbers, self.steady_calls = numbers, (steady_calls_before + 1 if is_steady else 0)
        jumps = not is_steady and steady_calls_before >= 1 << self.changes
        self.changes += jumps
        return jumps

    def wants_new_shape(self, form: int) -> bool:
        """Count a new shape, and tell whether to check it: the first few are checked, then ever fewer.

        A growing KV cache gives a new shape at every step, all for one graph.
        """
        self.new_shapes[form] += 1
        return self.new_shapes[form] <= policy.FIRST_SHAPES or self.new_shapes[form].bit_count() == 1


class Planner:
    """Decides which calls of each region are checked."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._histories: dict[str, History] = {}
        self._graphs_checked: set[int] = set()

    def wants(self, region: str, call: int, outline: Outline, has_anomaly: bool = False) -> bool:
        history, kind = self._histories.setdefault(region, History()), outline.kind
        outline.is_of_new_kind = kind not in history.kinds
        is_awaited = kind in history.restless
        is_new = history.numbers_jump(outline.numbers)
        is_new |= outline.is_of_new_kind and history.wants_new_shape(hash(outline.form))
        history.restless.discard(kind)
        if not (is_new or is_awaited or has_anomaly or self._samples(history, call)):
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
        """Note a call that needed a check and could not get a late one, so that the next call like it is checked."""
        history = self._histories.setdefault(region, History())
        history.restless.add(outline.kind)
        history.missed |= dict.fromkeys(graphs - self._graphs_checked, call)

    def last_miss(self, region: str) -> int | None:
        """Return the latest call that ran a graph which no checked call has run, or None."""
        missed = self._histories.get(region, History()).missed
        return max((call for graph, call in missed.items() if graph not in self._graphs_checked), default=None)

    def _samples(self, history: History, call: int) -> bool:
        if call <= self._schedule.first:
            return True
        if self._schedule.every:
            return call % self._schedule.every == 0
        share = policy.SMALL_GAPS if history.is_small else 1
        # The gap is odd, so that two kinds of step that alternate are both checked.
        gap = min(int(history.last_checked * share), policy.LONGEST_GAP) | 1
        return history.work < policy.HEAD_START_WORK or call - history.last_checked >= gap
