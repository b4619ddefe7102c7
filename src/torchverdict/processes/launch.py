"""The parent's side: starts the program, waits for it, and finishes the report if the program could not."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable

import psutil

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.census import Census
from torchverdict.processes.child import end_with_parent, main
from torchverdict.processes.commands import other_than_python, steering_variables
from torchverdict.processes.endings import finish_report
from torchverdict.processes.job import latest_report, report_of_job, save
from torchverdict.processes.journal import Journal
from torchverdict.processes.relay import Relay
from torchverdict.processes.startup.torchverdict_startup import JOB, JOURNAL, PSUTIL, joining
from torchverdict.reasons import Doubt
from torchverdict.results import Report, Schedule, Stop
from torchverdict.rundir import secret_store
from torchverdict.rundir.directory import RunDirectory
from torchverdict.user_code import describe_error

_CHILD = f"__import__('importlib').import_module({main.__module__!r}).main()"
_POLL_SECONDS = 0.2
Program = subprocess.Popen[bytes]


def launch(
    command: list[str], out: str | None, schedule: Schedule, meanwhile: Callable[[Program], None] = lambda _: None
) -> tuple[RunDirectory, Report]:
    """Run what would follow `python`, or any other command, to its end. `meanwhile` is called at every poll."""
    words = other_than_python(command)
    with Journal() as journal, Relay(command) as relay:
        directory, first = RunDirectory.create(out), Report(cwd=os.getcwd(), schedule=schedule)
        secret_store.record_command(first, command, steering_variables(os.environ), is_launcher=bool(words))
        directory.write_report(first)
        census, failure, job = Census(journal), None, {JOURNAL: journal.address, PSUTIL: psutil.__file__}
        program = _start_command(words, directory, job) if words else _start_script(command, directory, job)
        relay.listen()
        while program.poll() is None:
            try:
                relay.pass_on(program)
                census.look_below(program.pid)
                meanwhile(program)
            except Exception as error:
                # Raising here would end this process, and the program with it.
                failure = failure or error
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is still running
                program.wait(_POLL_SECONDS)
        processes = census.close(program.pid, program.returncode, patiently=not relay.received)

        report = latest_report(directory, journal.reports) or first
        finish_report(report, program.returncode, relay.received)
        save(directory, report)
        report = report_of_job(directory, report, program.pid, processes, journal.reports)
        if failure:
            report.add_doubt(Doubt.FAILED(error=describe_error(failure)))
        save(directory, report, tidy=False)
    if report.ending.kind is Stop.TOOL_ERROR and not (report.findings or report.total("calls_checked")):
        directory.discard()
    return directory, report


def _start_script(command: list[str], directory: RunDirectory, job: dict[str, str]) -> Program:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    words = [sys.executable, *flags, "-c", _CHILD, str(directory.path), *command]
    return subprocess.Popen(words, close_fds=False, env=os.environ | job | {JOB: ""})


def _start_command(words: list[str], directory: RunDirectory, job: dict[str, str]) -> Program:
    variables = os.environ | joining(job | {JOB: str(directory.path)}, os.environ)
    try:
        before_exec = None if sys.platform == "win32" else end_with_parent
        return subprocess.Popen(words, close_fds=False, env=variables, preexec_fn=before_exec)
    except OSError as error:
        directory.discard()
        raise TorchVerdictError(f"Cannot run {words[0]}: {error.strerror}.") from error
