"""Decides whether the user's program may be started again, and words what the user is told about that."""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.commands import reject_unrunnable
from torchverdict.reporters.page import printable
from torchverdict.results import Finding, Report
from torchverdict.rundir import secret_store
from torchverdict.rundir.directory import RunDirectory

USE_THE_COMMAND = "Use `torchverdict run --analyze --rerun` on a script, or on `-m pytest --assert=plain TEST`."


class NeedsRerun(TorchVerdictError):
    """The error for when only the program itself can show more, and the user has not agreed to run it."""


@dataclass
class Consent:
    # None if the user has not decided.
    is_given: bool | None = None
    may_ask: bool = False

    def request(self, report: Report, why: str) -> bool:
        """Ask at the terminal, if there is one and the user has not decided yet. Return whether they now agree."""
        if self.is_given is not None or not (self.may_ask and _is_at_a_terminal()) or why_it_cannot_run(report):
            return False
        # The output may be piped to a file, where the question would go unseen.
        with open(os.ttyname(0), "w", errors="backslashreplace") as terminal:
            terminal.write(f"{why} {what_a_rerun_means(report)}\nRun it again? [y/N] ")
            terminal.flush()
            answer = sys.stdin.buffer.readline()
            if not answer.endswith(b"\n"):
                terminal.write("\n")
        self.is_given = answer.strip().lower() in (b"y", b"yes")
        return self.is_given


def what_a_rerun_means(report: Report) -> str:
    command = printable(f"`python {shlex.join(report.command)}` in {report.cwd}")
    return (
        f"A rerun starts {command}, several times and with your present environment. "
        "Whatever that writes, overwrites or sends, it does each time."
    )


def how_to_go_on(report: Report, directory: RunDirectory, command: str) -> str:
    """Return the exact command that runs the program again, or the reason why it cannot be run."""
    if why := why_it_cannot_run(report):
        return why if report.command or report.launcher else f"{why} {USE_THE_COMMAND}"
    again = _rerun_command(directory, command)
    return f"To run the program again, use `{again}`, or rerun=True in Python. {what_a_rerun_means(report)}"


def why_it_cannot_run(report: Report) -> str | None:
    if any(each.in_other_process for each in report.findings[:1]) or (report.launcher and not report.command):
        return "The call was made in a child process, which cannot be started by itself."
    if not report.command:
        return "This run comes from watch(), check(), compare() or pytest, so there is no program to run again."
    if not os.path.isdir(report.cwd):
        return f"The program ran in {printable(report.cwd)}, which is no longer there."
    secrets = secret_store.secrets_of(report)
    if missing := [name for name, value in secrets.items() if value is None]:
        given = [*report.command, *(f"{name}={value}" for name, value in report.launched_with.items() if "${" in value)]
        return (
            f"The program was given secrets, which the run directory does not hold: {printable(' '.join(given))}. "
            f"To run it again, set {' and '.join(dict.fromkeys(missing))}."
        )
    try:
        if report.command[0] != "-m":
            reject_unrunnable(os.path.join(report.cwd, secret_store.filled_in(report.command[0], secrets)))
    except TorchVerdictError as error:
        return printable(str(error))
    return None


def require_fork() -> None:
    if not hasattr(os, "fork"):
        raise TorchVerdictError("analyze and minify need to fork, which Windows cannot do: use Linux, WSL or macOS.")


def require_case_or_program(
    report: Report, findings: list[Finding], consent: Consent, directory: RunDirectory, command: str
) -> None:
    """Raise an error if `command` has neither a saved case nor a program that it may run."""
    require_fork()
    if any(finding.case for finding in findings):
        return
    lacking = next((each.no_case for each in findings if each.no_case), "only a bug that a graph holds gets one")
    no_case = f"No case was saved: {printable(lacking)}."
    if why := why_it_cannot_run(report):
        hint = "" if report.command else USE_THE_COMMAND
        if report.verdict.harmless and not report.command:
            hint = f"The verdict is `{report.verdict}`, so nothing needs a fix. To see where it begins: {hint}"
        hint = "Make the call in a script of its own." if any(each.in_other_process for each in findings) else hint
        raise TorchVerdictError(f"{why} {no_case} {hint}".strip())
    was_open = consent.is_given is None
    if not (consent.is_given or consent.request(report, no_case)):
        if was_open and consent.is_given is False:
            raise NeedsRerun(f"The program was not run. To run it later: {_rerun_command(directory, command)}")
        raise NeedsRerun(f"{no_case} {how_to_go_on(report, directory, command)}")


def _rerun_command(directory: RunDirectory, command: str) -> str:
    return f"torchverdict {command} {shlex.quote(directory.given)} --rerun"


def _is_at_a_terminal() -> bool:
    if not os.isatty(0):
        return False
    with contextlib.suppress(OSError):  # it is not this process's own terminal, so there is no job control
        # A job in the background would be stopped if it read.
        return os.tcgetpgrp(0) == os.getpgrp()
    return True
