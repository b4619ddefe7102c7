"""Asks whether a program, built from a recipe, still has the bug."""

import dataclasses
import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torchverdict.candidates.recipes import Recipe
from torchverdict.checking.single_call import SingleCall
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.compiler import builds, inductor, passes
from torchverdict.experiments.answers import Journal, Result, Symptom, Tried
from torchverdict.graphs.program import Program
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost
from torchverdict.results import Ending, Report, Schedule, Sign, Stop
from torchverdict.verdict import Verdict
from torchverdict.watching.collector import Collector
from torchverdict.watching.session import require_no_tool_error
from torchverdict.watching.watcher import watcher

# A trial has hung once it takes this many times as long as the slowest that ended, and at least this long.
_TIMEOUT_FACTOR, _FEWEST_SECONDS = 10, 60.0


def answer_from(result: Tried | Lost, symptom: Symptom, unanswered: list[str]) -> Tried:
    """Return a trial's answer, also if it crashed or gave no result.

    A trial that gave no result is noted in `unanswered`, since a search may go another way for the lack of it.
    """
    if not isinstance(result, Lost):
        return result
    if result.crashed:
        return Tried(Result.SAME_BUG if Sign.CRASH in symptom.signs else Result.OTHER_FAILURE, reason=result.reason)
    unanswered.append(result.reason)
    return Tried(Result.TIMEOUT if result.timed_out else Result.INVALID, reason=result.reason)


@dataclass(frozen=True)
class Job:
    """One trial to run: a program, and the recipe to build it from."""

    program: Program
    recipe: Recipe
    # The trial fails if any of this many calls does.
    calls: int = 1
    # Go on after a call that has the bug, to measure how often it shows.
    counts_all: bool = False
    from_sum: bool = False

    def fingerprint(self) -> str:
        recipe = self.recipe
        how = recipe.level, sorted(map(repr, recipe.settings)), sorted(recipe.skipped), sorted(recipe.fallbacks)
        return repr((self.program.fingerprint, how, self.calls, self.from_sum))


class _InTrial(Collector):
    keeps_cases = False


class Trials:
    """Runs trials, usually in forks, and classifies each against a symptom."""

    def __init__(
        self, symptom: Symptom, unanswered: list[str], journal: Journal | None = None, fork: bool = True
    ) -> None:
        self.symptom, self.calls, self.may_be_quick = symptom, 1, True
        self._unanswered, self._journal, self._fork = unanswered, journal, fork
        self._slowest: float | None = None
        # A trial passed only because its error was too small to be the user's.
        self.saw_lesser_fault = False
        # Added to every recipe, to make trials quicker.
        self.shortcut = Recipe()

    def shows(self, program: Program) -> bool:
        """Return whether the program has the bug. If the candidate's quick build has it too, later trials use that."""
        quick = program.origin.candidate.quick
        if (
            not program.is_on_cpu
            or self.symptom.strict
            or all(each in self.shortcut.settings for each in quick.settings)
        ):
            return self.attempt(program, Recipe()).fails
        tried = self.attempts([(program, quick), (program, Recipe())])
        if next(tried).fails and self.may_be_quick:
            self.shortcut |= quick
            return True
        return next(tried).fails

    def attempt(self, program: Program, recipe: Recipe) -> Tried:
        return next(self.attempts([(program, recipe)]))

    def attempts(self, trials: Iterable[tuple[Program, Recipe]]) -> Iterator[Tried]:
        return self.run(Job(program, recipe, self.calls) for program, recipe in trials)

    def run(self, jobs: Iterable[Job]) -> Iterator[Tried]:
        keys: list[str] = []

        def works() -> Iterator[Callable[[], Tried]]:
            for job in jobs:
                job = dataclasses.replace(job, recipe=job.recipe | self.shortcut)
                keys.append(self._key(job))
                known = self._journal and self._journal.get(keys[-1])
                yield forks.Known(known) if known else functools.partial(self._judge, job)

        seconds = max(_FEWEST_SECONDS, _TIMEOUT_FACTOR * self._slowest) if self._slowest else forks.SECONDS
        start = time.monotonic()
        for result in forks.each(works(), seconds, self._fork):
            tried, key = answer_from(result, self.symptom, self._unanswered), keys.pop(0)
            if tried.result is not Result.TIMEOUT:
                self._slowest = max(self._slowest or 0.0, time.monotonic() - start)
            if self._journal and self._journal.get(key) is None:
                self._journal.add(key, tried, is_final=tried is result or tried.result is not Result.INVALID)
            self.saw_lesser_fault |= tried.result is Result.PASS and tried.difference is not None
            yield tried
            start = time.monotonic()

    def _key(self, job: Job) -> str:
        question = (job.fingerprint(), sorted(self.symptom.signs), self.symptom.least_error) if self._journal else None
        return hashlib.sha256(repr(question).encode()).hexdigest()[:32]

    def _judge(self, job: Job) -> Tried:
        program, results = job.program, []
        with (
            passes.noting() as fired,
            quiet(),
            program.modes.restored(),
            inductor.building(job.recipe),
            builds.other_settings(job.recipe),
        ):
            trial = SingleCall(program.function(), program.arguments(), None, program.origin.compile_options)
            for _ in range(job.calls):
                results.append(self._call_once(trial, job, fired))
                if results[-1].result is not Result.PASS and not (job.counts_all and results[-1].fails):
                    break
        failing = [each for each in results if each.fails]
        if not failing:
            return results[-1]
        return Tried(Result.SAME_BUG, failing[0].difference, len(failing) / len(results), fired=fired)

    def _call_once(self, trial: SingleCall, job: Job, fired: list[str]) -> Tried:
        report, phase = Report(ending=Ending(Stop.FINISHED), schedule=Schedule(every=1)), self.symptom.phase
        cotangents = job.program.cotangents if job.program.uses_cotangents else None
        with watcher.reporting_only_to(_InTrial(report, None, lambda _: None)):
            trial.run(phase == "backward", job.from_sum, job.program.unused, cotangents)
        require_no_tool_error(report)
        if trial.error is not None and not report.findings:
            return Tried(Result.INVALID, reason="it raises in eager mode too")
        if any(each.phase != phase and each.verdict is Verdict.BUG for each in report.findings):
            return Tried(Result.OTHER_FAILURE, report.findings[0].differences[0], fired=fired)
        finding = next((each for each in report.findings if each.phase == phase), None)
        # A check that failed earlier may have kept this phase from being checked.
        is_unseen = phase == "backward" and not any(each.gradients_checked for each in report.regions)
        if finding is None and (report.doubts or (is_unseen and report.findings and not report.verdict.harmless)):
            return Tried(Result.INVALID, reason=report.summary)
        return Tried(*self.symptom.match(finding), fired=fired)
