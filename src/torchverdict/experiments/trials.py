"""Asks whether a program, built from a recipe, still has the bug."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torchverdict.checking.runs.quiet import quiet
from torchverdict.checking.single_call import SingleCall
from torchverdict.compat import builds, inductor, passes
from torchverdict.compat.recipes import INDUCTOR, Recipe
from torchverdict.experiments.journal import Answer, Journal
from torchverdict.experiments.program import Program
from torchverdict.experiments.symptom import Result, Symptom
from torchverdict.processes import forks
from torchverdict.processes.forks import Known, Lost
from torchverdict.results import Difference, Effect, Finding, Report, Sign, Verdict
from torchverdict.watching.collector import Collector
from torchverdict.watching.schedule import Schedule
from torchverdict.watching.watcher import watcher

SCALAR = Recipe(settings=((f"{INDUCTOR}cpp.simdlen", 1),))
# A trial has hung once it takes this many times as long as the slowest that ended, and at least this long.
_PATIENCE, _FEWEST_SECONDS = 10, 60.0


@dataclass(frozen=True)
class Tried:
    result: Result
    difference: Difference | None = None
    # The graph passes and patterns that changed something.
    fired: list[str] = field(default_factory=list)
    # Why there is no difference to show.
    reason: str = ""
    # The share of the calls that had the bug.
    rate: float = 1.0

    @classmethod
    def of(cls, symptom: Symptom, finding: Finding | None, fired: list[str]) -> Tried:
        return cls(*symptom.match(finding), fired)

    @classmethod
    def of_lost(cls, symptom: Symptom, tried: Tried | Lost) -> Tried:
        if not isinstance(tried, Lost):
            return tried
        if tried.crashed:
            return cls(Result.SAME_BUG if Sign.CRASH in symptom.signs else Result.OTHER_FAILURE, reason=tried.reason)
        return cls(Result.TIMEOUT if tried.timed_out else Result.INVALID, reason=tried.reason)

    @property
    def fails(self) -> bool:
        return self.result is Result.SAME_BUG

    @property
    def detail(self) -> str:
        return f"{self.difference.name} {self.difference.reason}" if self.difference else self.reason

    @property
    def effect(self) -> Effect:
        return {Result.SAME_BUG: Effect.NONE, Result.PASS: Effect.CURES}.get(self.result, Effect.UNKNOWN)


@dataclass(frozen=True)
class Job:
    program: Program
    recipe: Recipe
    # It fails if any of this many calls does.
    calls: int = 1
    counts_all: bool = False
    from_sum: bool = False

    def fingerprint(self) -> str:
        recipe = self.recipe
        how = recipe.level, sorted(map(repr, recipe.settings)), sorted(recipe.skipped), sorted(recipe.fallbacks)
        return repr((self.program.fingerprint, how, self.calls, self.from_sum))


class Trials:
    def __init__(self, symptom: Symptom, journal: Journal | None = None, fork: bool = True) -> None:
        self.symptom, self.calls, self.may_go_scalar = symptom, 1, True
        self._journal, self._fork = journal, fork
        self._slowest: float | None = None
        # Part of every recipe.
        self.shortcut = Recipe()

    def shows(self, program: Program) -> bool:
        """Whether it has the bug. If scalar code has it too, trials use that: it can be ten times quicker to make."""
        if program.origin.backend != "inductor" or not program.is_on_cpu or self.symptom.strict or self.is_scalar:
            return self.attempt(program, Recipe()).fails
        tried = self.attempts([(program, SCALAR), (program, Recipe())])
        if next(tried).fails and self.may_go_scalar:
            self.shortcut |= SCALAR
            return True
        return next(tried).fails

    @property
    def is_scalar(self) -> bool:
        return SCALAR.settings[0] in self.shortcut.settings

    def attempt(self, program: Program, recipe: Recipe) -> Tried:
        return next(self.attempts([(program, recipe)]))

    def attempts(self, trials: Iterable[tuple[Program, Recipe]]) -> Iterator[Tried]:
        return self.run(Job(program, recipe, self.calls) for program, recipe in trials)

    def run(self, jobs: Iterable[Job]) -> Iterator[Tried]:
        keys: list[str] = []

        def works() -> Iterator[Known[Tried] | Callable[[], Tried]]:
            for job in jobs:
                job = dataclasses.replace(job, recipe=job.recipe | self.shortcut)
                keys.append(self._key(job))
                if self._journal and (known := self._journal.get(keys[-1])):
                    yield Known(Tried(known.result, known.difference, rate=known.rate))
                else:
                    yield functools.partial(self._judge, job)

        seconds = max(_FEWEST_SECONDS, _PATIENCE * self._slowest) if self._slowest else forks.SECONDS
        start = time.monotonic()
        for result in forks.each(works(), seconds, self._fork):
            tried, key = Tried.of_lost(self.symptom, result), keys.pop(0)
            if tried.result is not Result.TIMEOUT:
                self._slowest = max(self._slowest or 0.0, time.monotonic() - start)
            if self._journal and self._journal.get(key) is None:
                self._journal.add(key, Answer(tried.result, tried.difference, tried.rate))
            yield tried
            start = time.monotonic()

    def _key(self, job: Job) -> str:
        question = (job.fingerprint(), sorted(self.symptom.signs)) if self._journal else None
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
        return Tried(Result.SAME_BUG, failing[0].difference, fired, rate=len(failing) / len(results))

    def _call_once(self, trial: SingleCall, job: Job, fired: list[str]) -> Tried:
        report, phase = Report(schedule=Schedule(every=1)), self.symptom.phase
        with watcher.reporting_only_to(Collector(report, None, lambda _: None)):
            trial.run(backward=phase == "backward", from_sum=job.from_sum)
        if trial.error is not None and not report.findings:
            return Tried(Result.INVALID, reason="it raises in eager mode too")
        if any(each.phase != phase and each.verdict is Verdict.BUG for each in report.findings):
            return Tried(Result.OTHER_FAILURE, report.findings[0].differences[0], fired)
        return Tried.of(self.symptom, next((each for each in report.findings if each.phase == phase), None), fired)
