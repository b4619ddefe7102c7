"""The five outcomes of a trial, and what makes a failure the same bug. Imports no torch."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from enum import Enum

from torchverdict.results import Difference, Effect, Finding, Sign
from torchverdict.verdict import Verdict


class Result(str, Enum):
    SAME_BUG = "same bug"
    OTHER_FAILURE = "other failure"
    PASS = "pass"
    INVALID = "invalid"
    TIMEOUT = "timeout"


WRONG_RESULT = frozenset({Sign.VALUES, Sign.FORM, Sign.SHARING, Sign.DETACHED})


def sign_of(difference: Difference | None) -> Sign:
    """A crash leaves no difference to look at."""
    return difference.sign if difference else Sign.CRASH


@dataclass(frozen=True)
class Symptom:
    """What makes a failure the one that is being looked into."""

    phase: str
    signs: frozenset[Sign]
    # The start of the message, without its numbers, if the compiled code raises.
    error: str = ""
    # Any difference counts, and not only a bug.
    strict: bool = False

    @classmethod
    def of(cls, finding: Finding, strict: bool = False) -> Symptom:
        wrong = [each for each in finding.differences if each.verdict is finding.verdict]
        signs = frozenset(map(sign_of, wrong)) or frozenset({Sign.CRASH})
        return cls(finding.phase, signs, wrong[0].error if Sign.ERROR in signs else "", strict)

    @property
    def ends_the_call(self) -> bool:
        return not self.signs & WRONG_RESULT

    def widened(self, signs: frozenset[Sign] | set[Sign]) -> Symptom:
        """Cut out of its surroundings, a fault can show in another way: a wrong dtype makes wrong values later."""
        return self if self.error else Symptom(self.phase, self.signs | signs, "", self.strict)

    def match(self, finding: Finding | None) -> tuple[Result, Difference | None]:
        """`finding` is the worst of the right phase, if anything differed."""
        if finding is None or (finding.verdict.harmless and not self.strict):
            return Result.PASS, None
        if not finding.differences:
            is_same = Sign.CRASH in self.signs and finding.verdict is Verdict.BUG
            return Result.SAME_BUG if is_same else Result.OTHER_FAILURE, None
        first = finding.differences[0]
        wrong = [each for each in finding.differences if each.verdict is Verdict.BUG or self.strict]
        if not wrong:
            return Result.INVALID, first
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
