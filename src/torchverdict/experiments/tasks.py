"""The tasks that `analyze` and `minify` give to a rerun. Imports no torch until the rerun starts a task."""

import functools
from typing import TYPE_CHECKING, Any

from torchverdict.candidates.recipes import Level
from torchverdict.processes.worker import Task
from torchverdict.results import Finding

if TYPE_CHECKING:
    from torchverdict.watching.collector import Collector


def verifying(findings: list[Finding], level: Level | None = None) -> Task:
    """Return the task of judging the program as `run` does, and timing those findings' calls that are now harmless."""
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
    """Return the task of running the program up to the finding's call, and timing it if it gets the same verdict."""
    return functools.partial(_confirmer, finding)


def _confirmer(finding: Finding, *context: Any) -> "Collector":
    from torchverdict.experiments.awaited import confirmer

    return confirmer(finding, *context)
