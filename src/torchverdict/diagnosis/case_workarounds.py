"""Finds a workaround without running the program: each remedy is tried on the saved case, and then made a patch."""

from collections.abc import Callable
from typing import NamedTuple

from torchverdict.cases import manifest
from torchverdict.diagnosis import patches
from torchverdict.diagnosis.patches import Patch, Patcher
from torchverdict.diagnosis.remedies import Diagnosis, Remedy, RemedyKind, narrowest_first
from torchverdict.experiments.tasks import verifying
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Finding, Report, Workaround
from torchverdict.rundir.directory import RunDirectory

_MOST_TRIES = 4
_ONLY_IN_PROGRAM = (RemedyKind.FUNCTION, RemedyKind.DECLARATION)
_NO_PATCH = "No patch was written: the source is not in a file here, has changed since the run, or has no place for it."


class _Option(NamedTuple):
    remedy: Remedy
    # The source changes that apply the remedy. There are none if the source is not available.
    patches: list[Patch]

    @property
    def shown(self) -> list[Patch]:
        return self.patches or [patches.without_source(self.remedy)]

    @property
    def is_awkward(self) -> bool:
        """Whether this option ranks last, because it is broad or the user would have to work it in by hand.

        A setting can be used without a patch, so it does not count as work by hand.
        """
        return self.remedy.is_broad or not (self.patches or self.remedy.kind is RemedyKind.SETTINGS)


class CaseSearch:
    """Searches for a workaround by trying remedies on a finding's saved case."""

    def __init__(
        self, directory: RunDirectory, report: Report, cases: dict[str, manifest.Outline], reruns: Reruns
    ) -> None:
        self._directory, self._report, self._reruns = directory, report, reruns
        # The cases' line numbers are valid only in files that have not changed since the run.
        self._patcher = Patcher(lambda path: any(case.is_unchanged(path) for case in cases.values()))
        self.accepted: list[Patch] = []

    def work_around(self, finding: Finding, diagnosis: Diagnosis, say: Callable[[str], None]) -> None:
        """Give the finding the first workaround that cures its case, or a note that none does."""
        say("trying workarounds on the saved case")
        known = diagnosis.remedies if any(diagnosis.remedies) else [diagnosis.guesses[:_MOST_TRIES]]
        choices = [self._options(remedies, finding) for remedies in known]
        for options in narrowest_first(choices)[:_MOST_TRIES]:
            if result := self._result_with([each.remedy for each in options], finding, diagnosis.part):
                shown = list(dict.fromkeys(patch for each in options for patch in each.shown))
                code, description = patches.as_text(shown)
                finding.workaround = Workaround(code, False, description, result, tested_on_case=True)
                if all(each.patches for each in options):
                    self.accepted += shown
                elif self._report.command:
                    diagnosis.analysis.notes.insert(0, _NO_PATCH)
                return
        diagnosis.analysis.notes.append("No workaround was found on the saved case.")

    def _options(self, remedies: list[Remedy], finding: Finding) -> list[_Option]:
        regions = self._report.regions[finding.region_number :][:1]
        given = regions[0].options if regions else {}
        usable = (each for each in remedies if each.kind not in _ONLY_IN_PROGRAM)
        options = (_Option(each, self._patcher.sure_to_apply(each, finding, given)) for each in usable)
        return sorted(options, key=lambda each: each.is_awkward)

    def _result_with(self, remedies: list[Remedy], finding: Finding, part: int | None) -> str | None:
        """Return a sentence about the case with these remedies, or None if they do not cure it."""
        assert finding.case is not None
        command = manifest.command(self._directory, finding.case, part, _change_for(remedies))
        report = self._reruns.run(verifying([]), command=command).report
        if not report.ending.is_regular or report.doubts or not all(each.verdict.harmless for each in report.findings):
            return None
        if not report.total("calls_checked"):
            left = ", though nothing of it is compiled any more" if part is None else ""
        elif finding.phase == "backward" and not report.total("gradients_checked"):
            return None
        else:
            left = ""
        tested = "the saved call" if part is None else "the faulty operators with their real inputs"
        return f"The fix was verified on {tested}, where the bug is gone{left}. The program itself was not run."


def _change_for(remedies: list[Remedy]) -> manifest.Change:
    change = manifest.Change()
    for remedy in remedies:
        if remedy.kind is RemedyKind.SETTINGS:
            change.settings |= remedy.settings
        elif remedy.kind is RemedyKind.FALLBACK:
            change.fallbacks.append(remedy.name)
        elif remedy.kind is RemedyKind.MODULE:
            change.eager_modules.append(remedy.name)
        elif remedy.source and remedy.conversion:
            change.conversions[manifest.call_key(remedy.source, remedy.words[0])] = remedy.conversion
        elif remedy.source:
            change.eager_calls.append(manifest.call_key(remedy.source, remedy.words[0]))
    return change
