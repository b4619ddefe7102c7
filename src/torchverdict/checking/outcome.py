"""All the evidence about one phase of one call."""

from dataclasses import dataclass, field

from torchverdict.judge.pairs import Ruling
from torchverdict.reasons import Reason
from torchverdict.results import KernelCheck
from torchverdict.verdict import Evidence, Verdict, decide


@dataclass
class Outcome:
    evidence: list[Evidence]
    # Codes of Advice, and of what a custom operator misdeclares.
    advice: list[Reason] = field(default_factory=list)
    kernels: KernelCheck | None = None

    @classmethod
    def of(cls, name: str, reason: Reason, *advice: Reason) -> "Outcome":
        return cls([Evidence(name, [reason])], list(advice))

    @property
    def verdict(self) -> Verdict:
        return decide((), (each.verdict for each in self.evidence))

    @property
    def differences(self) -> list[Evidence]:
        return [each for each in self.evidence if each.verdict is not Verdict.IDENTICAL]

    @property
    def rulings(self) -> list[Ruling]:
        """The differences that went to the judge."""
        return [each for each in self.differences if isinstance(each, Ruling)]
