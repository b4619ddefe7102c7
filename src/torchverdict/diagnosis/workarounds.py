"""Tries patches on the whole program, the narrowest first, until a rerun is judged to be free of the bug."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from torchverdict.diagnosis import patches
from torchverdict.diagnosis.patches import Patch, Patcher
from torchverdict.diagnosis.remedies import Diagnosis, narrowest_first
from torchverdict.experiments.tasks import verifying
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Finding, Report, Stop, Timing
from torchverdict.verdict import Verdict

_MOST_TRIES = 8
# How many more patches to try after a cure that leaves the program's own assertion failing, as harmless rounding can.
_MOST_TRIES_AFTER_A_CURE = 2
_MOST_INNER_CALLS = 3


@dataclass
class Attempt:
    """One rerun of the program with patches applied."""

    patches: list[Patch]
    report: Report
    timing: Timing | None

    @property
    def compiles_something(self) -> bool:
        return self.report.total("calls_checked") > 0

    @property
    def reached_the_end(self) -> bool:
        return self.report.ending.kind is Stop.FINISHED

    @property
    def is_clean(self) -> bool:
        """Whether nothing anywhere in the program is a bug or in doubt."""
        report = self.report
        return report.verdict.harmless or (self.reached_the_end and not report.findings and not report.doubts)


class Search:
    """Searches for patches that cure findings. Each finding is tried with the patches accepted for earlier ones."""

    def __init__(self, original: Report, reruns: Reruns, progress: Callable[[str], None]) -> None:
        self._original, self._reruns, self._progress = original, reruns, progress
        self._patcher = Patcher()
        self._attempts: dict[str, Attempt] = {}
        self._unreported: list[Attempt] = []
        self.accepted: list[Patch] = []
        self.last: Attempt | None = None

    def is_cured_already(self, finding: Finding) -> bool:
        return self.last is not None and self._cures(self.last, finding, may_compile_nothing=True)

    def by_remedies(self, finding: Finding, diagnosis: Diagnosis) -> Attempt | None:
        best: Attempt | None = None
        tries_left = _MOST_TRIES
        for candidate in self._candidates(finding, diagnosis):
            attempt = self._attempt(candidate, finding)
            if self._cures(attempt, finding, may_compile_nothing=finding.stage == "dynamo"):
                if attempt.reached_the_end:
                    return attempt
                best, tries_left = best or attempt, min(tries_left, _MOST_TRIES_AFTER_A_CURE + 1)
            if not (tries_left := tries_left - 1):
                break
        return best

    def by_bisection(self, finding: Finding, diagnosis: Diagnosis) -> Attempt | None:
        """With no node to blame, bisect for a statement that cures the bug in eager mode, then for a call in it."""

        def attempt(expressions: list[patches.Expression]) -> Attempt | None:
            tried = self._attempt([patches.leave_to_eager(expressions)], finding)
            lenient = finding.stage == "dynamo" or len(expressions) > 1
            return tried if self._cures(tried, finding, may_compile_nothing=lenient) else None

        suspects = self._patcher.statement_values(diagnosis.functions)
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if attempt(first) else second
        if not suspects:
            return None
        whole = self._attempt([patches.leave_to_eager(suspects)], finding)
        if not self._cures(whole, finding, may_compile_nothing=True):
            return None
        inner = (attempt([each]) for each in patches.inner_calls(suspects[0])[:_MOST_INNER_CALLS])
        return next(filter(None, inner), None) or attempt(suspects)

    def by_not_compiling(self, finding: Finding) -> Attempt | None:
        attempts = (self._attempt([patch], finding) for patch in self._patcher.without_compiling(finding))
        return next((each for each in attempts if self._cures(each, finding, may_compile_nothing=True)), None)

    def take_failures(self) -> list[str]:
        """Return what each patch tried since the last call gave instead of a cure."""
        attempts, self._unreported = self._unreported, []
        return list(dict.fromkeys(f"{each.patches[0].description}: {each.report.summary}" for each in attempts))

    def accept(self, attempt: Attempt) -> None:
        self.accepted += attempt.patches
        self.last, self._unreported = attempt, []

    def _candidates(self, finding: Finding, diagnosis: Diagnosis) -> list[list[Patch]]:
        """Return the combinations of one patch for each culprit, the narrowest first."""
        patches_for = functools.partial(self._patcher.patches_for, finding=finding, functions=diagnosis.functions)
        choices = (dict.fromkeys(itertools.chain(*map(patches_for, remedies))) for remedies in diagnosis.remedies)
        return [list(dict.fromkeys(each)) for each in narrowest_first(choices)]

    def _attempt(self, candidate: list[Patch], finding: Finding) -> Attempt:
        candidate = self._patcher.allowing_breaks(candidate, finding)
        edited = patches.edited_texts([*self.accepted, *candidate])
        if (key := repr(edited)) not in self._attempts:
            changes = "; ".join(each.description for each in candidate)
            self._progress(f"running the program with a workaround: {changes}")
            rerun = self._reruns.run(verifying([finding]), edited)
            self._attempts[key] = Attempt(candidate, rerun.report, rerun.results.get(0))
            self._unreported.append(self._attempts[key])
        return self._attempts[key]

    def _cures(self, attempt: Attempt, finding: Finding, may_compile_nothing: bool) -> bool:
        report = attempt.report
        for each in report.findings:
            if each.region == finding.region and not each.verdict.harmless and not self._is_another(each, finding):
                return False
        if not attempt.compiles_something:
            return may_compile_nothing and attempt.reached_the_end
        calls = sum(region.calls for region in report.regions if region.name == finding.region)
        got_as_far = calls >= finding.call or attempt.reached_the_end
        return got_as_far and report.ending.kind in (Stop.FINISHED, Stop.ASSERTION, self._original.ending.kind)

    def _is_another(self, seen: Finding, finding: Finding) -> bool:
        """Return whether `seen` is a different finding of the first run: another bug, or one that was not a bug."""
        others = self._original.findings
        key = seen.region_number, seen.phase, seen.verdict
        return key != (finding.region_number, finding.phase, Verdict.BUG) and any(
            (each.region_number, each.phase, each.verdict) == key for each in others
        )
