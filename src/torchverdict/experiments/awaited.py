"""Collectors that wait, inside a rerun of the user's program, for the calls that findings are about."""

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch

from torchverdict.candidates.recipes import Level, Recipe
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.compat.compiler import inductor
from torchverdict.experiments import timing
from torchverdict.experiments.answers import Symptom
from torchverdict.experiments.call import Call
from torchverdict.judge.allowance import noise
from torchverdict.processes.worker import RESULT
from torchverdict.reporters.page import Page
from torchverdict.results import Finding, Report, Timing
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collector import Collector


class InRerun(Collector):
    keeps_inputs = keeps_cases = False

    def __init__(
        self,
        findings: list[Finding],
        level: Level | None,
        report: Report,
        out: RunDirectory,
        say: Callable[[str], None],
    ) -> None:
        """Wait for the calls of these findings. With `level`, compile every graph only up to that stage."""
        super().__init__(report, out, lambda _: None)
        self.findings, self.say, self._out = findings, say, out
        self._waiting = dict(enumerate(findings))
        if level is not None:
            self.build_from(Recipe(level))

    def fail(self, message: str) -> None:
        if not self.has_failed:
            super().fail(message)
            os._exit(0)  # nobody wants the rest of an unwatched rerun

    def build_from(self, recipe: Recipe) -> None:
        """Build every graph by this recipe for the rest of the program."""
        self._building = inductor.building(recipe)
        self._building.__enter__()

    def awaited(self, site: CallSite) -> dict[int, Finding]:
        call = site.region.name, site.numbers[self]
        return {number: each for number, each in self._waiting.items() if (each.region, each.call) == call}

    def hand_in(self, number: int, result: Any) -> None:
        self._waiting.pop(number, None)
        self.keep(number, result)

    def keep(self, number: int, result: Any) -> None:
        self._out.write(RESULT.format(number), pickle.dumps((number, result)))


class Experimenter(InRerun):
    """A collector that checks only the awaited calls, saves `work`'s result for each, and exits after the last."""

    monitors = False

    def __init__(self, work: Callable[[Call], Any], defers: bool, findings: list[Finding], *context: Any) -> None:
        """Set up the collector. With `defers`, Dynamo's graphs run in eager mode, and only experiments compile them."""
        super().__init__(findings, Level.DYNAMO if defers else None, *context)
        self._work, self._defers = work, defers
        noise.pool_on(torch.device("cpu"))  # once, and not in every fork
        self._keeping = inductor.keeping_every_backend()
        self._keeping.__enter__()

    def awaited(self, site: CallSite) -> dict[int, Finding]:
        found = super().awaited(site)
        return {number: each for number, each in found.items() if each.region_number == self.region_number(site)}

    def wants(self, site: CallSite) -> bool:
        return bool(self.awaited(site))

    def judged(
        self, site: CallSite, phase: str, outcome: Outcome, check: CheckedCall, real: BackwardPass | None
    ) -> None:
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and (self._defers or outcome.verdict is finding.verdict):
                keep, place = functools.partial(self.keep, number), Page(self.report).place
                call = Call(finding, check, real, outcome, self.say, keep, place)
                self.hand_in(number, self._work(call))
        if not self._waiting:
            os._exit(0)


def confirmer(finding: Finding, *context: Any) -> Experimenter:
    def timed(call: Call) -> Timing | None:
        return None if Symptom.of(finding).ends_the_call else timing.time_call(call.check, call.real_pass is not None)

    return Experimenter(timed, False, [finding], *context)


class WholeProgram(InRerun):
    """A collector that judges the calls that `run` would and the awaited ones, and locates each bug to get its id."""

    keeps_cases = True

    def wants(self, site: CallSite) -> bool:
        return super().wants(site) or bool(self.awaited(site))


class Verifier(InRerun):
    """A collector that judges calls as `run` does, and times the awaited ones.

    If no call is awaited, it judges every call up to the first bug.
    """

    def wants(self, site: CallSite) -> bool:
        if not self.findings:
            return self.report.verdict is not Verdict.BUG
        return super().wants(site) or bool(self.awaited(site))

    def judged(
        self, site: CallSite, phase: str, outcome: Outcome, check: CheckedCall, real: BackwardPass | None
    ) -> None:
        super().judged(site, phase, outcome, check, real)
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and outcome.verdict.harmless:
                self.hand_in(number, timing.time_call(check, real is not None))
