"""Tests what passes propose, keeps the best, and never asks the same question twice. It knows nothing of torch."""

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchverdict.experiments.journal import Journal
from torchverdict.experiments.symptom import Result, Tried

Case = TypeVar("Case")


@dataclass(frozen=True)
class Proposal(Generic[Case]):
    """A strictly simpler case."""

    case: Case
    # Names the change, so that one that was refused is not proposed again after every unrelated success.
    change: str
    # What the bug depends on if this case passes, and how near that case is to the failing one: lower is nearer.
    needs: str = ""
    distance: float = 1.0


Pass = Callable[[Case], Iterable[Proposal[Case]]]


class Reducer(Generic[Case]):
    def __init__(
        self,
        best: Case,
        fingerprint: Callable[[Case], str],
        test: Callable[[Iterable[Case]], Iterator[Tried]],
        journal: Journal,
        on_improvement: Callable[[Case, Tried], None] = lambda *_: None,
    ) -> None:
        """`test` answers in order, and may read ahead."""
        self.best = best
        self.successes: Counter[str] = Counter()
        # The proposals from the present best that pass.
        self.near_misses: list[Proposal[Case]] = []
        self._fingerprint, self._test, self._journal, self._on_improvement = fingerprint, test, journal, on_improvement
        self._refused: set[str] = set()

    def run(self, passes: Mapping[str, Pass[Case]], to_fixed_point: bool = True) -> Case:
        """With `to_fixed_point`, no proposal from the result has the bug, including those refused earlier."""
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
        answers = self.answers(each.case for each in asked)
        for answer, proposal in zip(answers, again, strict=False):
            if answer.result is Result.SAME_BUG:
                answers.close()
                self.best, self.near_misses = proposal.case, []
                self._on_improvement(self.best, answer)
                return True
            self._refused.add(proposal.change)
            if answer.result is Result.PASS and proposal.needs:
                self.near_misses.append(proposal)
        return False

    def answers(self, cases: Iterable[Case]) -> Generator[Tried, None, None]:
        """In order. Nothing is tested beyond a case that is known to have the bug."""
        waiting: list[str] = []
        remaining = iter(cases)

        def unknown() -> Iterator[Case]:
            for case in remaining:
                waiting.append(key := self._fingerprint(case))
                if (known := self._journal.get(key)) is None:
                    if waiting.count(key) == 1:
                        yield case
                elif known.result is Result.SAME_BUG:
                    return

        while True:
            for answer in self._test(unknown()):
                yield from self._known(waiting)
                self._journal.add(waiting[0], answer)
                yield from self._known(waiting)
            yield from self._known(waiting)
            if (following := next(remaining, None)) is None:
                return
            remaining = itertools.chain([following], remaining)

    def _known(self, waiting: list[str]) -> Iterator[Tried]:
        while waiting and (answer := self._journal.get(waiting[0])) is not None:
            waiting.pop(0)
            yield answer
