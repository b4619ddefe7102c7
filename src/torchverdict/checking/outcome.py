"""Turns the judge's rulings on one phase of one call into a finding."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from torchverdict.experiments.symptom import error_of, sign_of
from torchverdict.judge.figures import measure
from torchverdict.judge.pairs import Ruling
from torchverdict.results import Difference, Finding, Sign, Tolerance, Verdict

_MOST_SHOWN = 4


@dataclass
class Outcome:
    rulings: list[Ruling] = field(default_factory=list)
    # Differences that were established without the judge.
    differences: list[Difference] = field(default_factory=list)
    advice: str | None = None

    @classmethod
    def plain(cls, name: str, verdict: Verdict, reason: str, advice: str | None = None) -> Outcome:
        return cls(differences=[Difference(name, verdict, reason)], advice=advice)

    @property
    def verdict(self) -> Verdict:
        verdicts = [each.verdict for each in self.rulings] + [each.verdict for each in self.differences]
        return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.IDENTICAL)

    @property
    def excess(self) -> float:
        return max((ruling.excess for ruling in self.rulings), default=0.0)

    @property
    def cause(self) -> frozenset[str]:
        """Equal for calls that seem to have gone wrong in the same way."""
        if self.verdict.harmless:
            return frozenset()
        worst = [each for each in self.differences if each.verdict is self.verdict]
        causes = {re.sub(r"[\d,.]+", "", each.reason) for each in worst if self.verdict is Verdict.INCONCLUSIVE}
        return frozenset(causes or {error_of(each) or sign_of(each).value for each in worst} or {Sign.VALUES.value})

    def tolerance(self) -> Tolerance | None:
        if self.verdict is not Verdict.ROUNDING or self.differences:
            return None
        tolerances = [measure.tolerance(ruling) for ruling in self.rulings]
        widest = tolerances[0]
        for tolerance in tolerances:
            widest = wider(widest, tolerance)
        return widest

    def top1_changes(self) -> tuple[int, int]:
        """For the first output that has rows, which by convention is the prediction."""
        outputs = (ruling for ruling in self.rulings if ruling.pair.name.startswith("output"))
        counts = (measure.top1_changes(ruling) for ruling in outputs)
        return next((count for count in counts if count[0]), (0, 0))

    def finding(self, region: str) -> Finding:
        rulings = sorted(self.rulings, key=lambda ruling: (-ruling.verdict.severity, -ruling.excess))
        measured = [
            Difference(ruling.pair.name, ruling.verdict, ruling.reason, measure.measure(ruling))
            for ruling in rulings[:_MOST_SHOWN]
        ]
        differences = sorted(self.differences + measured, key=lambda each: -each.verdict.severity)[:_MOST_SHOWN]
        worst = differences[0]
        return Finding(
            verdict=self.verdict,
            summary=f"In compiled {region}, {worst.name} {worst.reason}.",
            differences=differences,
            differences_omitted=len(self.differences) + len(rulings) - len(differences),
            excess=self.excess,
            torch_same=measure.torch_same(rulings),
            advice=self.advice,
        )


def wider(first: Tolerance | None, second: Tolerance | None) -> Tolerance | None:
    """None means that no tolerance would do."""
    if first is None or second is None:
        return None
    return Tolerance(max(first.rtol, second.rtol), max(first.atol, second.atol))
