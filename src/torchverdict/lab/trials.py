"""Asks whether a program, built from a recipe, still has the bug."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from torchverdict.capture.ledger import Ledger
from torchverdict.capture.quiet import quiet
from torchverdict.capture.trial import Trial
from torchverdict.capture.watcher import watcher
from torchverdict.internals import builds, inductor, passes
from torchverdict.internals.recipes import Recipe
from torchverdict.lab import isolation
from torchverdict.lab.isolation import Lost
from torchverdict.lab.program import Program
from torchverdict.results import Difference, Effect, Finding, Report, Verdict

_RAISES = re.compile(r"raises (\w+)")


class Result(Enum):
    SAME_BUG = auto()
    OTHER_FAILURE = auto()
    PASS = auto()
    INVALID = auto()
    TIMEOUT = auto()


@dataclass(frozen=True)
class Tried:
    result: Result
    # What went wrong, as the rest of a sentence.
    detail: str = ""
    # The graph passes and patterns that changed something.
    fired: list[str] = field(default_factory=list)

    @property
    def fails(self) -> bool:
        return self.result is Result.SAME_BUG

    @property
    def effect(self) -> Effect:
        return {Result.SAME_BUG: Effect.NONE, Result.PASS: Effect.CURES}.get(self.result, Effect.UNKNOWN)


@dataclass(frozen=True)
class Symptom:
    """What makes a failure the one that is being looked into."""

    phase: str
    # The exception's type, if the compiled code raises.
    error: str | None
    crashes: bool

    @classmethod
    def of(cls, finding: Finding) -> Symptom:
        first = finding.differences[0] if finding.differences else None
        return cls(finding.phase, _error_in(first) if first else None, first is None)

    def match(self, verdict: Verdict, first: Difference | None, fired: list[str]) -> Tried:
        detail = f"{first.name} {first.reason}" if first else ""
        if verdict.harmless:
            return Tried(Result.PASS, "", fired)
        if verdict is not Verdict.BUG or first is None or _error_in(first) == builds.CannotRun.__name__:
            return Tried(Result.INVALID, detail, fired)
        same = _error_in(first) == self.error
        return Tried(Result.SAME_BUG if same else Result.OTHER_FAILURE, detail, fired)

    def match_lost(self, tried: Tried | Lost) -> Tried:
        if not isinstance(tried, Lost):
            return tried
        if tried.crashed:
            # Memory that one run only makes wrong, another may damage fatally.
            return Tried(Result.OTHER_FAILURE if self.error else Result.SAME_BUG, tried.reason)
        return Tried(Result.TIMEOUT if tried.timed_out else Result.INVALID, tried.reason)


class Bench:
    def __init__(self, symptom: Symptom) -> None:
        self.symptom = symptom
        self.trials = 0

    def attempt(self, program: Program, recipe: Recipe) -> Tried:
        return next(self.attempts([(program, recipe)]))

    def attempts(self, trials: Iterable[tuple[Program, Recipe]]) -> Iterator[Tried]:
        for tried in isolation.each(functools.partial(self._judge, *trial) for trial in trials):
            self.trials += 1
            yield self.symptom.match_lost(tried)

    def _judge(self, program: Program, recipe: Recipe) -> Tried:
        with passes.noting() as fired:
            report = judge_program(program, recipe, backward=self.symptom.phase == "backward")
        if report is None:
            return Tried(Result.INVALID, "it raises in eager mode too")
        worst = next((each for each in report.findings if each.phase == self.symptom.phase), None)
        if worst is not None:
            return self.symptom.match(worst.verdict, worst.differences[0], fired)
        if report.verdict is Verdict.BUG:
            return Tried(Result.OTHER_FAILURE, report.summary, fired)
        return Tried(Result.PASS, "", fired)


def judge_program(program: Program, recipe: Recipe, backward: bool) -> Report | None:
    """None if the program is not valid."""
    report = Report()
    with quiet(), program.modes.restored(), inductor.building(recipe), builds.other_settings(recipe):
        trial = Trial(program.function(), program.arguments(), None, program.origin.compile_options)
        with watcher.reporting_only_to(Ledger(report, None, lambda _: None)):
            trial.run(backward)
    return None if trial.error is not None and not report.findings else report


def _error_in(difference: Difference) -> str | None:
    found = _RAISES.match(difference.reason)
    return found[1] if found else None
