"""What a pass or a decomposition has to account for, to be named as the cause of a finding."""

from dataclasses import dataclass

from torchverdict import policy
from torchverdict.reasons import Fault, Same
from torchverdict.results import Difference, Finding, Misfit, Sign
from torchverdict.verdict import Verdict, decide


@dataclass(frozen=True)
class Question:
    """The phase, kind and size of the error that a faulty step must explain."""

    is_backward: bool
    is_about_sharing: bool
    # The smallest misfit that could cause the finding's error.
    least: float

    @classmethod
    def of(cls, finding: Finding) -> "Question":
        wrong = [each for each in finding.differences if each.verdict is Verdict.BUG]
        least = max(max(map(_error_of, wrong)) * policy.SHARE_OF_REWRITE, policy.SAME_MATHEMATICS)
        return cls(finding.phase == "backward", any(each.sign is Sign.SHARING for each in wrong), least)

    def row(self, graph: str, name: str, misfit: float, blur: float = 0.0) -> Misfit:
        resolution = max(self.least, blur)
        verdict = decide([Fault.REWRITTEN() if misfit >= resolution else Same.MATHEMATICS()])
        return Misfit(graph, name, [], None, verdict, misfit, resolution)

    @staticmethod
    def is_wrong(row: Misfit) -> bool:
        return row.verdict is Verdict.BUG


def _error_of(difference: Difference) -> float:
    """Return the root mean square of the error that is not rounding, as a share of the values' size and at most 1."""
    if effect := next((each.facts["effect"] for each in difference.reasons if each.is_a(Fault.REWRITTEN)), None):
        return float(effect) if effect < 1 else 1.0
    measured = difference.measurements
    is_finite = measured is not None and measured.compiled_error.rms < measured.typical_size
    return measured.compiled_error.rms / measured.typical_size if measured and is_finite else 1.0
