"""Ledgers that wait, inside a rerun of the user's program, for the calls that findings are about."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

import torch

from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_tap import BackwardPass
from torchverdict.compat import inductor
from torchverdict.compat.recipes import Level, Recipe
from torchverdict.compat.redirect import Redirects
from torchverdict.diagnosis.causes import bugs, harmless
from torchverdict.diagnosis.remedies import Brief, Diagnosis
from torchverdict.experiments import timing
from torchverdict.experiments.call import Call
from torchverdict.experiments.symptom import Symptom
from torchverdict.judge.allowance import noise
from torchverdict.processes import forks
from torchverdict.results import Analysis, Finding, Report, Verdict
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory
from torchverdict.tape import free_memory
from torchverdict.watching.collector import CallSite, Collector


class Briefed(Collector):
    def __init__(
        self, brief: dict[str, Any], report: Report, directory: RunDirectory, progress: Callable[[str], None]
    ) -> None:
        super().__init__(report, directory, lambda _: None, keeps_inputs=False)
        self.brief: Brief = codec.typed(Brief, brief, "brief")
        self.say, self.results = progress, directory
        self._waiting = dict(enumerate(self.brief.findings))
        if self.brief.level is not None:
            self.build_from(Recipe(self.brief.level))

    def build_from(self, recipe: Recipe) -> None:
        """For the rest of the program."""
        self._building = inductor.building(recipe)
        self._building.__enter__()

    def awaited(self, site: CallSite) -> dict[int, Finding]:
        call = site.region.name, site.numbers[self]
        return {number: each for number, each in self._waiting.items() if (each.region, each.call) == call}

    def hand_in(self, number: int, result: Any) -> None:
        self._waiting.pop(number, None)
        self.results.write(Brief.result_file(number), json.dumps(codec.plain(result)).encode())


class Stakeout(Briefed):
    """Checks only the awaited calls, looks into each, and ends the program after the last."""

    always_defers = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        noise.pool_on(torch.device("cpu"))  # once, and not in every fork
        inductor.keep_foreign_graphs(Redirects())
        symptoms = [Symptom.of(finding) for finding in self.brief.findings]
        # Such a call would end the program before it could be looked into, so eager mode runs its graphs for now.
        self._deferred = self.always_defers or any(symptom.ends_the_call for symptom in symptoms)
        if self._deferred:
            self.build_from(Recipe(Level.DYNAMO))

    def awaited(self, site: CallSite) -> dict[int, Finding]:
        found = super().awaited(site)
        return {number: each for number, each in found.items() if each.region_number == self.region_number(site)}

    def wants(self, site: CallSite) -> bool:
        return bool(self.awaited(site))

    def record(
        self,
        site: CallSite,
        phase: str,
        outcome: Outcome,
        check: CallCheck | None = None,
        backward_pass: BackwardPass | None = None,
    ) -> None:
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and check and (self._deferred or outcome.verdict is finding.verdict):
                self.hand_in(number, self.look_into(Call(finding, check, backward_pass, outcome, self.say)))
        if not self._waiting:
            os._exit(0)

    def look_into(self, call: Call) -> Any:
        free_memory.give_back()
        # In a fork, so that the program goes on to its next call as if nothing had happened.
        diagnosis = forks.start(lambda: self._explain(call))()
        return (
            diagnosis
            if isinstance(diagnosis, Diagnosis)
            else Diagnosis(Analysis(notes=[f"The analysis failed: {diagnosis.reason}."]))
        )

    def _explain(self, call: Call) -> Diagnosis:
        if call.finding.verdict is not Verdict.BUG:
            return harmless.explain_harmless(call)
        diagnosis = bugs.explain_bug(call, self.brief.thorough)
        diagnosis.timing = None if self._deferred else timing.time_call(call.check, call.backward_pass is not None)
        return diagnosis


class Stopwatch(Briefed):
    """Judges calls as `run` does, and times the awaited ones. If none is awaited, it judges all up to a bug."""

    def wants(self, site: CallSite) -> bool:
        if not self.brief.findings:
            return self.report.verdict is not Verdict.BUG
        return super().wants(site) or bool(self.awaited(site))

    def record(
        self,
        site: CallSite,
        phase: str,
        outcome: Outcome,
        check: CallCheck | None = None,
        backward_pass: BackwardPass | None = None,
    ) -> None:
        super().record(site, phase, outcome, check, backward_pass)
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and check and outcome.verdict.harmless:
                self.hand_in(number, timing.time_call(check, backward_pass is not None))
