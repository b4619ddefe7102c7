"""The five outcomes of a trial, and what makes a failure the same bug. Imports no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from torchverdict.results import Difference, Finding, Sign, Verdict

_NEVER_RUN = "CannotRun"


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
    error: str | None = None
    # Any difference counts, and not only a bug.
    strict: bool = False

    @classmethod
    def of(cls, finding: Finding, strict: bool = False) -> Symptom:
        wrong = [each for each in finding.differences if each.verdict is finding.verdict]
        signs = frozenset(map(sign_of, wrong)) or frozenset({Sign.CRASH})
        return cls(finding.phase, signs, error_of(wrong[0]) if Sign.ERROR in signs else None, strict)

    @property
    def ends_the_call(self) -> bool:
        return not self.signs & WRONG_RESULT

    def widened(self, signs: frozenset[Sign] | set[Sign]) -> Symptom:
        """Cut out of its surroundings, a fault can show in another way: a wrong dtype makes wrong values later."""
        return self if self.error else Symptom(self.phase, self.signs | signs, None, self.strict)

    def match(self, finding: Finding | None) -> tuple[Result, Difference | None]:
        """`finding` is the worst of the right phase, if anything differed."""
        if finding is None or (finding.verdict.harmless and not self.strict):
            return Result.PASS, None
        if not finding.differences:
            is_same = Sign.CRASH in self.signs and finding.verdict is Verdict.BUG
            return Result.SAME_BUG if is_same else Result.OTHER_FAILURE, None
        first = finding.differences[0]
        wrong = [each for each in finding.differences if each.verdict is Verdict.BUG or self.strict]
        if not wrong or (error_of(first) or "").startswith(_NEVER_RUN):
            return Result.INVALID, first
        alike = [each for each in wrong if sign_of(each) in self.signs and error_of(each) == self.error]
        alike.sort(key=lambda each: list(Sign).index(sign_of(each)))
        return (Result.SAME_BUG, alike[0]) if alike else (Result.OTHER_FAILURE, first)


def error_of(difference: Difference) -> str | None:
    if difference.sign is not Sign.ERROR:
        return None
    message = difference.reason.removeprefix("raises ").partition(", where eager")[0]
    # Sizes, buffer names and paths change as a program shrinks.
    return " ".join(re.sub(r"\S*[\d/\[(]\S*", "", message).split()[:8])
