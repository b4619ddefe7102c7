"""The five verdicts, and the one function that gives them: to a tensor, to a call and to a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from torchverdict.reasons import Caveat, Doubt, Fault, Free, Gap, Reason, Refusal, Rounding, Same


class Verdict(str, Enum):
    """The verdicts, declared from best to worst."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    UNSPECIFIED = "unspecified"
    INCONCLUSIVE = "inconclusive"
    BUG = "bug"

    def __str__(self) -> str:
        return self.value

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def harmless(self) -> bool:
        return self.severity < Verdict.INCONCLUSIVE.severity


def decide(reasons: Iterable[Reason], parts: Iterable[Verdict] = ()) -> Verdict:
    """Return the worst verdict among the reasons and the `parts`. With no evidence at all, return `inconclusive`."""
    reasons = list(reasons)
    is_proof = not any(reason.is_a(Caveat) for reason in reasons)
    shows = {
        Same: Verdict.IDENTICAL,
        Rounding: Verdict.ROUNDING,
        Free: Verdict.UNSPECIFIED,
        Fault: Verdict.BUG if is_proof else Verdict.INCONCLUSIVE,
        **dict.fromkeys((Caveat, Doubt, Gap, Refusal), Verdict.INCONCLUSIVE),
    }
    shown = [verdict for reason in reasons for kind, verdict in shows.items() if reason.is_a(kind)]
    return max([*shown, *parts], key=lambda verdict: verdict.severity, default=Verdict.INCONCLUSIVE)


@dataclass
class Evidence:
    """The reasons behind the verdict on one thing that a caller can observe, such as a result or a gradient."""

    name: str
    reasons: list[Reason]

    @property
    def verdict(self) -> Verdict:
        return decide(self.reasons)
