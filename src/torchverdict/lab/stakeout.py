"""Ledgers that wait, inside a rerun of the user's program, for the calls that findings are about."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

import torch

from torchverdict.capture.backward_tap import Heard
from torchverdict.capture.call_check import CallCheck
from torchverdict.capture.ledger import CallSite, Ledger
from torchverdict.capture.outcome import Outcome
from torchverdict.internals import inductor
from torchverdict.internals.recipes import Level, Recipe
from torchverdict.internals.redirect import Redirects
from torchverdict.judge import noise
from torchverdict.lab import bugs, harmless, isolation, timing
from torchverdict.lab.call import Call
from torchverdict.leads import Brief, Lead
from torchverdict.results import Analysis, Finding, Report, Verdict
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory
from torchverdict.tape import room
from torchverdict.trials import Symptom


class Briefed(Ledger):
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
        self, site: CallSite, phase: str, outcome: Outcome, check: CallCheck | None = None, heard: Heard | None = None
    ) -> None:
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and check and (self._deferred or outcome.verdict is finding.verdict):
                self.hand_in(number, self.look_into(Call(finding, check, heard, outcome, self.say)))
        if not self._waiting:
            os._exit(0)

    def look_into(self, call: Call) -> Any:
        room.give_back()
        # In a fork, so that the program goes on to its next call as if nothing had happened.
        lead = isolation.start(lambda: self._explain(call))()
        return lead if isinstance(lead, Lead) else Lead(Analysis(notes=[f"The analysis failed: {lead.reason}."]))

    def _explain(self, call: Call) -> Lead:
        if call.finding.verdict is not Verdict.BUG:
            return harmless.explain_harmless(call)
        lead = bugs.explain_bug(call, self.brief.thorough)
        lead.timing = None if self._deferred else timing.time_call(call.check, call.heard is not None)
        return lead


class Stopwatch(Briefed):
    """Judges calls as `run` does, and times the awaited ones. If none is awaited, it judges all up to a bug."""

    def wants(self, site: CallSite) -> bool:
        if not self.brief.findings:
            return self.report.verdict is not Verdict.BUG
        return super().wants(site) or bool(self.awaited(site))

    def record(
        self, site: CallSite, phase: str, outcome: Outcome, check: CallCheck | None = None, heard: Heard | None = None
    ) -> None:
        super().record(site, phase, outcome, check, heard)
        for number, finding in self.awaited(site).items():
            if finding.phase == phase and check and outcome.verdict.harmless:
                self.hand_in(number, timing.time_call(check, heard is not None))
