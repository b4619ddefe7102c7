"""What both commands ask of a rerun. Imports no torch until the rerun takes it up."""

import functools
from typing import TYPE_CHECKING, Any

from torchverdict.candidates.recipes import Level
from torchverdict.processes.worker import Task
from torchverdict.results import Finding

if TYPE_CHECKING:
    from torchverdict.watching.collector import Collector


def verifying(findings: list[Finding], level: Level | None = None) -> Task:
    """Judges the program as `run` does. The results are the timings of those findings' calls that are now harmless."""
    return functools.partial(_verifier, findings, level)


def _verifier(*arguments: Any) -> "Collector":
    from torchverdict.experiments.awaited import Verifier

    return Verifier(*arguments)


def judging(findings: list[Finding]) -> Task:
    """Return the task of judging the whole program as `run` does, those findings' calls included."""
    return functools.partial(_judge, findings)


def _judge(findings: list[Finding], *context: Any) -> "Collector":
    from torchverdict.experiments.awaited import WholeProgram

    return WholeProgram(findings, None, *context)


def confirming(finding: Finding) -> Task:
    """Ends the program at the finding's call. If that call gets the same verdict again, the result is its timing."""
    return functools.partial(_confirmer, finding)


def _confirmer(finding: Finding, *context: Any) -> "Collector":
    from torchverdict.experiments.awaited import confirmer

    return confirmer(finding, *context)
