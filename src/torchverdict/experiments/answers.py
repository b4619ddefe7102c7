"""What a trial can answer, what makes a failure the same bug, and the answers so far. Imports no torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum

from torchverdict import policy
from torchverdict.results import Difference, Effect, Experiment, Finding, Sign
from torchverdict.rundir import codec
from torchverdict.rundir.directory import JOURNAL, RunDirectory
from torchverdict.verdict import Verdict


class Result(str, Enum):
    """How a trial turned out, compared with the bug that is being investigated."""

    SAME_BUG = "same bug"
    OTHER_FAILURE = "other failure"
    PASS = "pass"
    INVALID = "invalid"
    TIMEOUT = "timeout"


WRONG_RESULT = frozenset({Sign.VALUES, Sign.FORM, Sign.SHARING, Sign.DETACHED})


def sign_of(difference: Difference | None) -> Sign:
    """Return the sign of a difference, or CRASH for None, since a crash leaves no difference."""
    return difference.sign if difference else Sign.CRASH


def _error_of(difference: Difference) -> float:
    """Return the largest error as a share of the tensor's typical size, at most 1, or 0 if nothing was measured."""
    if (measured := difference.measurements) is None:
        return 0.0
    gap, size = measured.largest_absolute.gap, measured.typical_size
    return gap / size if gap < size else 1.0


def least_error_like(difference: Difference | None) -> float:
    return _error_of(difference) * policy.SHARE_OF_ERROR if difference else 0.0


@dataclass(frozen=True)
class Symptom:
    """What a failure must show to count as the bug that is being investigated."""

    phase: str
    signs: frozenset[Sign]
    # The start of the message, without its numbers, if the compiled code raises.
    error: str = ""
    # Any difference counts, and not only a bug.
    strict: bool = False
    # Wrong values that are off by less than this share of their size are another, lesser fault.
    least_error: float = 0.0

    @classmethod
    def of(cls, finding: Finding, strict: bool = False) -> Symptom:
        wrong = [each for each in finding.differences if each.verdict is finding.verdict]
        signs = frozenset(map(sign_of, wrong)) or frozenset({Sign.CRASH})
        least = 0.0 if strict or not wrong else least_error_like(max(wrong, key=_error_of))
        return cls(finding.phase, signs, wrong[0].error if Sign.ERROR in signs else "", strict, least)

    def of_any_size(self) -> Symptom:
        return dataclasses.replace(self, least_error=0.0)

    @property
    def ends_the_call(self) -> bool:
        return not self.signs & WRONG_RESULT

    def widened(self, signs: frozenset[Sign] | set[Sign]) -> Symptom:
        """Return a symptom that also accepts `signs`, unless this one is a particular error message.

        Cut out of its surroundings, a fault can show in another way: a wrong dtype makes wrong values later.
        """
        return self if self.error else dataclasses.replace(self, signs=self.signs | signs)

    def match(self, finding: Finding | None) -> tuple[Result, Difference | None]:
        """Classify a trial's finding against this symptom, and return the difference that shows the result.

        `finding` is the trial's worst finding in this symptom's phase, or None if nothing differed.
        """
        if finding is None or (finding.verdict.harmless and not self.strict):
            return Result.PASS, None
        if not finding.differences:
            is_same = Sign.CRASH in self.signs and finding.verdict is Verdict.BUG
            return Result.SAME_BUG if is_same else Result.OTHER_FAILURE, None
        first = finding.differences[0]
        wrong = [each for each in finding.differences if each.verdict is Verdict.BUG or self.strict]
        if not wrong:
            return Result.INVALID, first
        if all(0 < _error_of(each) < self.least_error for each in wrong):
            return Result.PASS, wrong[0]
        alike = [each for each in wrong if sign_of(each) in self.signs and each.error == self.error]
        alike.sort(key=lambda each: list(Sign).index(sign_of(each)))
        return (Result.SAME_BUG, alike[0]) if alike else (Result.OTHER_FAILURE, first)


@dataclass(frozen=True)
class Tried:
    """The answer of one trial."""

    result: Result
    difference: Difference | None = None
    # The share of the calls that had the bug.
    rate: float = 1.0
    _: KW_ONLY
    # The graph passes and patterns that changed something.
    fired: list[str] = field(default_factory=list)
    # Why there is no difference to show.
    reason: str = ""

    @property
    def fails(self) -> bool:
        return self.result is Result.SAME_BUG

    @property
    def detail(self) -> str:
        return f"{self.difference.name} {self.difference.reason}" if self.difference else self.reason

    @property
    def effect(self) -> Effect:
        return {Result.SAME_BUG: Effect.NONE, Result.PASS: Effect.CURES}.get(self.result, Effect.UNKNOWN)

    def experiment(self, change: str = "") -> Experiment:
        return Experiment(change, self.effect, "" if self.fails else self.detail)


class Journal:
    """The answers of a reduction's trials, kept on disk. Reduction is deterministic, so replaying them resumes it."""

    def __init__(self, directory: RunDirectory | None = None, topic: str = "") -> None:
        """Load the saved answers for `topic`, which identifies the question and the version of torch."""
        self._directory, self._topic = directory, topic
        self._answers: dict[str, Tried] = {}
        # The keys that this reduction has needed, in this process or an earlier one.
        self._used: set[str] = set()
        for entry in directory.logged(JOURNAL, topic) if directory else ():
            with contextlib.suppress(ValueError, TypeError):  # a damaged answer is asked for again
                key, answer = entry
                self._answers[key] = codec.typed(Tried, answer, "answer")

    @property
    def trials(self) -> int:
        return len(self._used)

    def get(self, key: str) -> Tried | None:
        if key in self._answers:
            self._used.add(key)
        return self._answers.get(key)

    def ask(self, key: str, trial: Callable[[], Tried]) -> Tried:
        if self.get(key) is None:
            self.add(key, trial())
        return self._answers[key]

    def add(self, key: str, answer: Tried, is_final: bool = True) -> None:
        self._answers[key] = answer
        self._used.add(key)
        if self._directory and is_final and answer.result is not Result.TIMEOUT:
            self._directory.log(JOURNAL, self._topic, [key, codec.plain(answer)])
