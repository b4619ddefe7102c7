"""Tests what passes propose, and keeps the best. It knows nothing of torch."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchverdict.experiments.answers import Result, Tried

Case = TypeVar("Case")


@dataclass(frozen=True)
class Proposal(Generic[Case]):
    """A strictly simpler case that a pass proposes."""

    case: Case
    # Names the change, so that one that was refused is not proposed again after every unrelated success.
    change: str
    # What the bug depends on if this case passes, and how near that case is to the failing one: lower is nearer.
    needs: str = ""
    distance: float = 1.0


# A test answers in order, and may read ahead. It gets some cases more than once, so it should keep a journal.
Test = Callable[[Iterable[Case]], Iterator[Tried]]
Pass = Callable[[Case], Iterable[Proposal[Case]]]


class Reducer(Generic[Case]):
    """Greedily reduces a failing case, by taking each proposal that still has the bug."""

    def __init__(
        self, best: Case, test: Test[Case], on_improvement: Callable[[Case, Tried], None] = lambda *_: None
    ) -> None:
        self.best = best
        self.successes: Counter[str] = Counter()
        # The proposals made from the current best case that do not have the bug.
        self.near_misses: list[Proposal[Case]] = []
        self._test, self._on_improvement = test, on_improvement
        self._refused: set[str] = set()

    def run(self, passes: Mapping[str, Pass[Case]], to_fixed_point: bool = True) -> Case:
        """Apply the passes until none makes progress, and return the best case.

        With `to_fixed_point`, no proposal from the result has the bug, including those refused earlier.
        """
        while True:
            was_fresh = not self._refused
            if any([self._exhaust(name, propose) for name, propose in passes.items()]):  # noqa: C419
                continue
            if was_fresh or not to_fixed_point:
                return self.best
            self._refused.clear()

    def _exhaust(self, name: str, propose: Pass[Case]) -> bool:
        before = self.successes[name]
        while self._take_first(each for each in propose(self.best) if each.change not in self._refused):
            self.successes[name] += 1
        return self.successes[name] > before

    def _take_first(self, proposals: Iterable[Proposal[Case]]) -> bool:
        asked, again = itertools.tee(proposals)
        for answer, proposal in zip(self._test(each.case for each in asked), again, strict=False):
            if answer.result is Result.SAME_BUG:
                self.best, self.near_misses = proposal.case, []
                self._on_improvement(self.best, answer)
                return True
            self._refused.add(proposal.change)
            if answer.result is Result.PASS and proposal.needs:
                self.near_misses.append(proposal)
        return False
