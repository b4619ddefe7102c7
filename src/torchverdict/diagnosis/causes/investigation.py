"""Investigates each awaited call of a rerun, as a bug or as a harmless difference."""

import functools
from typing import Any

from torchverdict.diagnosis.causes import bugs, harmless
from torchverdict.diagnosis.remedies import Diagnosis
from torchverdict.experiments import timing
from torchverdict.experiments.answers import Symptom
from torchverdict.experiments.awaited import Experimenter
from torchverdict.experiments.call import Call
from torchverdict.processes import forks
from torchverdict.results import Analysis, Finding
from torchverdict.tape import free_memory
from torchverdict.verdict import Verdict


def investigator(findings: list[Finding], thorough: bool, is_part: bool, *context: Any) -> Experimenter:
    # A call that raises or crashes would end the program before it could be investigated.
    # A part is deferred too, since its trials compile it anyway, and more quickly.
    defers = is_part or any(Symptom.of(finding).ends_the_call for finding in findings)
    return Experimenter(functools.partial(_in_a_fork, thorough, is_part, defers), defers, findings, *context)


def _in_a_fork(thorough: bool, is_part: bool, defers: bool, call: Call) -> Diagnosis:
    """Diagnose the call in a fork, so that the program goes on to its next call as if nothing had happened."""

    def explain() -> Diagnosis:
        if is_part:
            return bugs.explain_part(call)
        is_bug = call.finding.verdict is Verdict.BUG
        diagnosis = bugs.explain_bug(call, thorough) if is_bug else harmless.explain_harmless(call)
        diagnosis.analysis.notes += call.notes
        if is_bug and not defers:
            diagnosis.timing = timing.time_call(call.check, call.real_pass is not None)
        return diagnosis

    free_memory.give_back()
    found = forks.start(explain)()
    return (
        Diagnosis(Analysis(notes=[f"The analysis failed: {found.reason}."])) if isinstance(found, forks.Lost) else found
    )
