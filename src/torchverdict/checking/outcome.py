"""All the evidence about one phase of one call."""

from dataclasses import dataclass, field

from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.judge.pairs import Ruling
from torchverdict.reasons import WRONG_KERNELS, Detail, Reason
from torchverdict.verdict import Evidence, Verdict, decide


@dataclass
class Outcome:
    """The evidence about one phase of a call, with the advice and the findings on its kernels."""

    evidence: list[Evidence]
    # Codes of Advice, and of what a custom operator misdeclares.
    advice: list[Reason] = field(default_factory=list)
    kernels: KernelFindings = field(default_factory=KernelFindings)
    # False where no eager twin ran, so that there are no figures for the differences.
    is_measured: bool = True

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


def add_caveat(evidence: list[Evidence], caveat: Reason | None) -> None:
    """Add a caveat to each fault that was found against eager mode.

    A wrong kernel gets none, because a kernel is judged from its own inputs.
    """
    for each in evidence:
        has_wrong_kernel = any(reason.is_a(*WRONG_KERNELS, Detail.FIRST_KERNEL) for reason in each.reasons)
        if caveat and each.verdict is Verdict.BUG and not has_wrong_kernel:
            each.reasons.append(caveat)
