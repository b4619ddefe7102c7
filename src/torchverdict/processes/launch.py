"""The parent's side: starts the program, waits for it, and finishes the report if the program could not."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.census import Census
from torchverdict.processes.child import end_with_parent, main
from torchverdict.processes.commands import other_than_python, steering_variables
from torchverdict.processes.endings import finish_report
from torchverdict.processes.job import report_of_job
from torchverdict.processes.startup.torchverdict_startup import JOB, JOURNAL, joining
from torchverdict.processes.watched import CANNOT_WRITE_REPORT
from torchverdict.results import Report, Schedule, Stop
from torchverdict.rundir.directory import RunDirectory

_CHILD = f"__import__('importlib').import_module({main.__module__!r}).main()"
_SECONDS_TO_STOP, _SECONDS_BETWEEN_LOOKS = 3.0, 0.2


def launch(
    command: list[str], out: str | None, schedule: Schedule, should_stop: Callable[[], bool] | None = None
) -> tuple[RunDirectory, Report]:
    """`command` is what would follow `python`, or any other. `should_stop` is asked now and then whether to end it."""
    words = other_than_python(command)
    directory = RunDirectory.create(out)
    report = Report(cwd=os.getcwd(), schedule=schedule, launched_with=steering_variables(os.environ))
    report.command, report.launcher = ([], command) if words else (command, [])
    directory.write_report(report)
    census = Census(directory)
    child = _start_command(words, directory) if words else _start_script(command, directory)
    with _passing_signals_to(child) as received:
        while child.poll() is None:
            census.look_below(child.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is still running
                child.wait(_SECONDS_BETWEEN_LOOKS)
            if should_stop and should_stop():
                child.kill()
        status = child.wait()
        processes = census.close(child.pid, status, patiently=not received)

    report = directory.read_report()
    if report.ending.kind is Stop.RUNNING and status == CANNOT_WRITE_REPORT:
        raise SystemExit(2)
    finish_report(report, status, interrupted=bool(received))
    directory.remove_unused_inputs(report)
    report = report_of_job(directory, report, child.pid, processes)
    directory.write_report(report)
    if report.ending.kind is Stop.TOOL_ERROR and not report.findings:
        directory.discard()
    return directory, report


def _start_script(command: list[str], directory: RunDirectory) -> subprocess.Popen[bytes]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    words = [sys.executable, *flags, "-c", _CHILD, str(directory.path), *command]
    return subprocess.Popen(words, close_fds=False, env=os.environ | {JOB: ""})


def _start_command(words: list[str], directory: RunDirectory) -> subprocess.Popen[bytes]:
    variables = os.environ | joining(str(directory.path), os.environ)
    try:
        return subprocess.Popen(words, close_fds=False, env=variables, preexec_fn=end_with_parent)
    except OSError as error:
        directory.remove(JOURNAL)
        directory.discard()
        raise TorchVerdictError(f"Cannot run {words[0]}: {error.strerror}.") from error


@contextlib.contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            child.kill()
        elif number != signal.SIGINT:
            child.send_signal(number)
        elif not _shares_our_terminal():
            # A Ctrl-C sent to the whole group has reached the child already, and it should not get two.
            timer = threading.Timer(_SECONDS_TO_STOP, child.send_signal, [number])
            timer.daemon = True
            timer.start()

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _shares_our_terminal() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except (OSError, AttributeError):
        return False
