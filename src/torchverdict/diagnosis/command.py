"""The order of events in `analyze`. The report is saved after each step, so an interrupt loses little."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchverdict.cases import manifest
from torchverdict.diagnosis import patches
from torchverdict.diagnosis.case_workarounds import CaseSearch
from torchverdict.diagnosis.drift import measure_drift
from torchverdict.diagnosis.other_torch import OtherPython
from torchverdict.diagnosis.remedies import Diagnosis
from torchverdict.diagnosis.workarounds import Attempt, Search
from torchverdict.errors import TorchVerdictError
from torchverdict.experiments.tasks import confirming
from torchverdict.processes.consent import (
    Consent,
    how_to_go_on,
    require_case_or_program,
    require_fork,
    what_a_rerun_means,
    why_it_cannot_run,
)
from torchverdict.processes.job import read_whole_report
from torchverdict.processes.rerun import Rerun, Reruns, compile_cache
from torchverdict.processes.worker import Task
from torchverdict.reasons import Cause
from torchverdict.reporters.page import Page
from torchverdict.results import Analysis, Culprit, Excerpt, Finding, Report, Source, Workaround
from torchverdict.rundir.directory import PATCH, RunDirectory
from torchverdict.user_code import excerpt_at
from torchverdict.verdict import Verdict

_MOST_BUGS, _MOST_OTHERS = 4, 2
_CASES_FALL_SHORT = "The saved cases did not lead to a fix for every finding."
_NOT_AGAIN = (
    "This did not happen again when the program was rerun. The program, its data or its environment may have changed, "
    "or it sets no seed."
)


def analyze(
    directory: RunDirectory,
    pythons: list[str],
    progress: Callable[[str], None] | None,
    consent: Consent,
    drift: bool = False,
) -> Report:
    """Explain the findings of a run, and save the results in its directory. Without consent, use only saved cases."""
    report, others = read_whole_report(directory), list(map(OtherPython, pythons))
    findings, say = chosen_findings(report), progress or (lambda _: None)
    if consent.is_given is None and (others or drift):
        consent = Consent(is_given=True)
    if drift:
        require_fork()
        if why_it_cannot_run(report) or not consent.is_given:
            raise TorchVerdictError(why_it_cannot_run(report) or "--drift runs the program. Leave out --no-rerun.")
        say(what_a_rerun_means(report))
        with directory.locked(), Reruns(report, consent, loud=progress is not None) as reruns:
            report.drift = measure_drift(report, reruns, say)
            directory.write_report(report)
    elif findings:
        require_case_or_program(report, findings, consent, directory, "analyze")
        cases = {each.case: manifest.read(directory, each.case).case for each in findings if each.case}

        def explain() -> None:
            with directory.locked(), Reruns(report, consent, loud=progress is not None) as reruns:
                _Analyst(directory, report, cases, reruns, say).analyze(findings)

        # With --python, an earlier analysis is kept.
        if not (others and all(finding.analysis for finding in findings)):
            explain()
            if not all(each.workaround for each in findings) and consent.request(report, _CASES_FALL_SHORT):
                explain()
    elif any(each.reference for each in report.findings):
        say("`compare` has already given the place and the cause, so there is nothing to analyze")
    elif report.findings:
        say("these calls could not be checked, so there is nothing to analyze")
    if others and (why_not := why_it_cannot_run(report) or (None if consent.is_given else "You gave --no-rerun.")):
        if not any(each.case for each in findings):
            raise TorchVerdictError(f"--python runs the program again. {why_not} Use `torchverdict diff` on two runs.")
        say(f"only the saved cases can be tried, so a new bug would not be seen. {why_not}")
    for other in others:
        say(f"trying torch {other.torch}")
        other.replay(directory, report, findings, consent)
        directory.write_report(report)
    return report


def chosen_findings(report: Report) -> list[Finding]:
    """Return the findings to analyze: the bugs, or if there are none the worst of the rest.

    Bugs in the gradients of wrong results are left out, because they say nothing new.
    """
    compiled = [each for each in report.findings if not each.reference]
    bugs = [finding for finding in compiled if finding.verdict is Verdict.BUG]
    own = [each for each in bugs if not report.follows_from_forward(each)]
    return own[:_MOST_BUGS] or [each for each in compiled if not each.was_refused][:_MOST_OTHERS]


def _gradients_of(finding: Finding, findings: list[Finding]) -> Finding | None:
    """Return the finding on the same call's gradients, if both are rounding. Its analysis covers the results too."""
    key = finding.region_number, finding.call, finding.verdict
    alike = (each for each in findings if (each.region_number, each.call, each.verdict) == key)
    is_covered = finding.phase == "forward" and finding.verdict is Verdict.ROUNDING
    return next((each for each in alike if each.phase == "backward"), None) if is_covered else None


class _Analyst:
    def __init__(
        self,
        directory: RunDirectory,
        report: Report,
        cases: dict[str, manifest.Outline],
        reruns: Reruns,
        say: Callable[[str], None],
    ) -> None:
        self._directory, self._report, self._reruns, self._say = directory, report, reruns, say
        self._cases, self._case_search = cases, CaseSearch(directory, report, cases, reruns)
        # After an interrupt, a partial result that has only a place must not replace an earlier analysis.
        self._has_earlier_analysis = any(each.analysis for each in report.findings)

    def analyze(self, findings: list[Finding]) -> None:
        for finding in (each for each in self._report.findings if not each.reference):
            finding.source = (finding.suspect.source if finding.suspect else None) or self._definition(finding)
            finding.workaround = finding.analysis = None
        self._directory.remove(PATCH)
        covered = [(each, later) for each in findings if (later := _gradients_of(each, findings))]
        findings = [each for each in findings if not _gradients_of(each, findings)]
        found = {number: each for number, finding in enumerate(findings) if (each := self._from_case(finding))}
        if rest := [number for number in range(len(findings)) if number not in found]:
            for number, diagnosis in zip(rest, self._from_program([findings[n] for n in rest]), strict=True):
                self._publish(findings[number], found.setdefault(number, diagnosis))
        for later in self._report.findings:
            if later.verdict is Verdict.BUG and self._report.follows_from_forward(later):
                later.analysis = Analysis(notes=["These are the gradients of a call whose results are already wrong."])
        for results, gradients in covered:
            self._adopt(results, Diagnosis(gradients.analysis or Analysis()))
            gradients.analysis = Analysis(notes=["The analysis of this call's results covers its gradients too."])
        diagnoses = [found[number] for number in range(len(findings))]
        if self._reruns.has_program:
            self._patch_program(findings, diagnoses)
        else:
            self._work_around_cases(findings, diagnoses)
            self._write_patch(self._case_search.accepted, [each for each in findings if each.workaround])
        self._directory.write_report(self._report)

    def _publish(self, finding: Finding, diagnosis: Diagnosis) -> None:
        """Save the diagnosis and print its causes now, since the search for a workaround is slow and may be stopped."""
        self._adopt(finding, diagnosis)
        self._directory.write_report(self._report)
        for culprit in diagnosis.analysis.culprits if finding.verdict is Verdict.BUG else ():
            self._say(Page(self._report).readable(f"cause: {culprit.cause}"))

    @contextlib.contextmanager
    def _keeping_places(self, findings: list[Finding]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self._has_earlier_analysis:
                for number, diagnosis in self._reruns.results_so_far().items():
                    self._adopt(findings[number], diagnosis)
                self._directory.write_report(self._report)
            raise

    def _adopt(self, finding: Finding, diagnosis: Diagnosis) -> None:
        """Copy the diagnosis into the finding. Without the program, take the source lines from the saved case.

        A source file may have changed since the run, or be another one on this machine.
        """
        case = None if self._reruns.has_program else self._cases.get(finding.case or "")
        _adopt(finding, diagnosis, case.excerpt_at if case else excerpt_at)

    def _from_case(self, finding: Finding) -> Diagnosis | None:
        if finding.case is None:
            return None
        case = self._cases[finding.case]
        # A small call is searched whole, for all its faults.
        for part in case.scopes(parts_first=case.is_large):
            self._say("running the saved case" if part is None else "running the faulty operators of the saved case")
            task = investigating([manifest.as_replayed(finding)], is_part=part is not None)
            with self._keeping_places([finding]):
                rerun = self._reruns.run(task, command=manifest.command(self._directory, finding.case, part))
            diagnosis: Diagnosis | None = rerun.results.get(0)
            # Where no part of a graph fails alone, the call's surroundings matter, and only the program has those.
            is_last_try = part is None and not self._reruns.has_program
            if diagnosis and (is_last_try or any(each.nodes for each in diagnosis.analysis.culprits)):
                diagnosis.is_from_case, diagnosis.part = True, part
                self._publish(finding, diagnosis)
                return diagnosis
        return None

    def _work_around_cases(self, findings: list[Finding], diagnoses: list[Diagnosis]) -> None:
        for finding, diagnosis in zip(findings, diagnoses, strict=True):
            if finding.case and diagnosis.needs_patch:
                self._case_search.work_around(finding, diagnosis, self._say)
                if finding.workaround is None and not self._reruns.has_program:
                    diagnosis.analysis.notes.append(how_to_go_on(self._report, self._directory, "analyze"))

    def _write_patch(self, accepted: list[patches.Patch], cured: list[Finding]) -> None:
        try:
            if accepted:
                self._directory.write(PATCH, patches.unified_diff(accepted, self._report.cwd))
        except patches.NoDiff as why:
            for analysis in filter(None, (finding.analysis for finding in cured)):
                analysis.notes.insert(0, f"No patch was written: {why}.")

    def _patch_program(self, findings: list[Finding], diagnoses: list[Diagnosis]) -> None:
        search = Search(self._report, self._reruns, self._say)
        for finding, diagnosis in zip(findings, diagnoses, strict=True):
            if finding.in_other_process:
                self._work_around_cases([finding], [diagnosis])
                diagnosis.needs_patch = False
            if finding.verdict is not Verdict.BUG or not diagnosis.needs_patch or search.is_cured_already(finding):
                continue
            if diagnosis.is_from_case and not self._recurs(finding, diagnosis):
                diagnosis.analysis.notes.append(f"No patch could be verified. {_NOT_AGAIN}")
                self._work_around_cases([finding], [diagnosis])
                diagnosis.needs_patch = False
            else:
                self._work_around(finding, diagnosis, search)
        if search.last:
            unseen = [finding for finding, each in zip(findings, diagnoses, strict=True) if not each.needs_patch]
            self._conclude(search, search.last, unseen)
        for diagnosis in diagnoses if self._report.ranks > 1 else ():
            diagnosis.analysis.notes.append("Where the job was run again, it had a single rank.")
        for diagnosis in diagnoses if self._report.ranks == 1 and self._report.processes > 1 else ():
            diagnosis.analysis.notes.append("Where the program was run again, only one of its processes was checked.")

    def _recurs(self, finding: Finding, diagnosis: Diagnosis) -> bool:
        """Tell whether a rerun of the program still has the bug. If it does not, any patch would seem to cure it."""
        self._say("running the program again, to see that it still has the bug")
        results = self._reruns.run(confirming(finding), users_caches=True).results
        diagnosis.timing = results.get(0)
        return bool(results)

    def _definition(self, finding: Finding) -> Source | None:
        regions = self._report.regions
        return regions[finding.region_number].source if finding.region_number < len(regions) else finding.source

    def _from_program(self, findings: list[Finding]) -> list[Diagnosis]:
        if not self._reruns.has_program:
            why = how_to_go_on(self._report, self._directory, "analyze")
            return [Diagnosis(Analysis(notes=[_not_analyzed(each, why)]), needs_patch=False) for each in findings]
        self._say("running the program again, up to the calls that differ")
        # The graphs that `run` left in the cache spare a compile, and are the very ones that it judged.
        with self._keeping_places(findings):
            rerun = self._reruns.run(investigating(findings), users_caches=True)
        diagnoses: dict[int, Diagnosis] = rerun.results
        if cached := [number for number, diagnosis in diagnoses.items() if diagnosis.blames_a_cache]:
            self._say("running it again with empty graph caches")
            fresh = self._reruns.run(investigating([findings[number] for number in cached]))
            for n, number in enumerate(cached):
                if n in fresh.results:
                    diagnoses[number] = fresh.results[n]
                elif _was_right(findings[number], fresh):
                    diagnoses[number] = _from_stale_cache(diagnoses[number])
        ending = rerun.report.ending
        stop = f" It stopped with {ending.detail}." if ending.detail else ""
        note = f"It was not analyzed. {_NOT_AGAIN}{stop}"
        return [
            diagnoses.get(number) or Diagnosis(Analysis(notes=[note]), needs_patch=False)
            for number in range(len(findings))
        ]

    def _work_around(self, finding: Finding, diagnosis: Diagnosis, search: Search) -> None:
        # Patches need to know where the compiled function is defined.
        placed = dataclasses.replace(finding, source=self._definition(finding))
        attempt = search.by_remedies(placed, diagnosis)
        if attempt is None and finding.ops:
            self._say("looking for further faults in the same call")
            again = self._reruns.run(investigating([placed], thorough=True), users_caches=True).results
            if again and (further := again[0]).analysis.culprits:
                self._adopt(finding, diagnosis := further)
                attempt = search.by_remedies(placed, diagnosis)
        attempt = attempt or search.by_bisection(placed, diagnosis)
        if attempt is None and finding.stage == "dynamo":
            attempt = search.by_not_compiling(placed)
        if attempt is None:
            diagnosis.analysis.notes += ["No workaround was found.", *search.take_failures()]
            return
        search.accept(attempt)
        _place_by_patch(finding, diagnosis, attempt)
        code, description = patches.as_text(attempt.patches)
        finding.workaround = Workaround(code, False, description, before=diagnosis.timing, after=attempt.timing)

    def _conclude(self, search: Search, last: Attempt, unseen: list[Finding]) -> None:
        """Record which findings the `last` rerun, with all the patches, has cured, and write the patch file.

        The `unseen` findings do not show in reruns, patched or not.
        """
        calls = [(each.region_number, each.call) for each in unseen]
        cured = []
        patched = (each for each in self._report.findings if all(each is not other for other in unseen))
        shared = next(each.workaround for each in patched if each.workaround)
        for finding in self._report.findings:
            is_patched = finding.workaround and all(finding is not other for other in unseen)
            recurs = is_patched or not (finding.in_other_process or (finding.region_number, finding.call) in calls)
            if finding.verdict is Verdict.BUG and recurs and search.is_cured_already(finding):
                if finding.workaround is None:
                    finding.workaround = dataclasses.replace(shared, before=None, after=None)
                    finding.analysis = finding.analysis or Analysis()
                    finding.analysis.notes.append("The fix for an earlier finding cures this one too.")
                finding.workaround.verified, finding.workaround.result = last.is_clean, _outcome(last)
                cured.append(finding)
        self._write_patch(search.accepted, cured)


def investigating(findings: list[Finding], thorough: bool = False, is_part: bool = False) -> Task:
    """Return the task of finding the causes of these findings.

    With `thorough`, it looks for every fault in a large graph, and not only the first.

    With `is_part`, the program is a part of a case, in which only a graph's fault of the finding's size counts.
    """
    return functools.partial(_investigator, findings, thorough, is_part)


def _investigator(*arguments: Any) -> Any:
    from torchverdict.diagnosis.causes.investigation import investigator

    return investigator(*arguments)


def _not_analyzed(finding: Finding, no_program: str) -> str:
    passes = "Its case did not show the bug, which may need Dynamo, a setting, or the calls before it."
    opening = "No workaround was looked for." if finding.suspect else "It was not analyzed."
    return f"{opening} {passes if finding.case else 'It has no case.'} {no_program}"


def _adopt(finding: Finding, diagnosis: Diagnosis, excerpt_at: Callable[[Source], Excerpt | None]) -> None:
    finding.analysis = diagnosis.analysis
    first = next(iter(finding.culprits), Culprit(None, ""))
    finding.stage, finding.ops, finding.cause = first.stage, first.ops, first.cause or None
    finding.source = first.source or finding.source
    finding.excerpt = excerpt_at(first.source) if first.source else finding.excerpt
    for culprit in diagnosis.analysis.culprits:
        if culprit.source and (excerpt := excerpt_at(culprit.source)):
            culprit.source_text = excerpt.line_of(culprit.source)


def _was_right(finding: Finding, rerun: Rerun) -> bool:
    """Tell whether a rerun with no result judged the finding's region and ended regularly, and did not just die."""
    regions = rerun.report.regions[finding.region_number :][:1]
    judged = any(each.calls_checked if finding.phase == "forward" else each.gradients_checked for each in regions)
    return judged and rerun.report.ending.is_regular


def _from_stale_cache(diagnosis: Diagnosis) -> Diagnosis:
    diagnosis.analysis.culprits = [Culprit.of("aot_autograd", Cause.STALE_CACHE(folder=str(compile_cache())))]
    return Diagnosis(diagnosis.analysis, needs_patch=False)


def _place_by_patch(finding: Finding, diagnosis: Diagnosis, attempt: Attempt) -> None:
    """Give a culprit that has no source line the line of the expression that the patch leaves to eager mode."""
    culprit, source = next(iter(diagnosis.analysis.culprits), None), attempt.patches[0].source
    if culprit and culprit.source is None and source is not None:
        culprit.source = source
        _adopt(finding, diagnosis, excerpt_at)


def _outcome(attempt: Attempt) -> str:
    report = attempt.report
    if not attempt.compiles_something:
        return "With it the program runs to its end, and nothing is compiled any more."
    if not attempt.is_clean:
        return f"It cures this finding, but the whole program is then {report.verdict}. {report.summary}"
    own = "" if attempt.reached_the_end else " Its own assertion still fails, so later code was not checked."
    return f"The whole program was run with it, and the bug is gone: the verdict is now {report.verdict}.{own}"
