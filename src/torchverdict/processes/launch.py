"""The parent's side: starts the program, waits for it, and finishes the report if the program could not."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.child import CANNOT_WRITE_REPORT, main
from torchverdict.results import Ending, Report, Schedule, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict

_CHILD = f"__import__('importlib').import_module({main.__module__!r}).main()"
# The program brought these on itself. Any other signal was sent to it, and proves nothing.
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP")
_SECONDS_TO_STOP = 3.0

_STEERING = re.compile(r"(ACCELERATE|ATEN|CUBLAS|FSDP|MKL|OMP|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR)_|PYTHONHASHSEED")
_PRIVATE = re.compile("AUTH|CREDENTIAL|KEY|PASS|SECRET|TOKEN|DIR|FILE|HOST|PATH|URL|ADDR|_IP")


def launch(
    command: list[str], out: str | None, schedule: Schedule, should_stop: Callable[[], bool] | None = None
) -> tuple[RunDirectory, Report]:
    """`command` is what would follow `python`. `should_stop` is asked every second whether to end it."""
    if command[0] != "-m":
        reject_unrunnable(command[0])
    directory = RunDirectory.create(out)
    directory.write_report(
        Report(command=command, cwd=os.getcwd(), schedule=schedule, launched_with=steering_variables())
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    child = subprocess.Popen([sys.executable, *flags, "-c", _CHILD, str(directory.path), *command], close_fds=False)
    with _passing_signals_to(child) as received:
        while should_stop and child.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is still running
                child.wait(1)
            if should_stop():
                child.kill()
        status = child.wait()

    report = directory.read_report()
    if report.ending.kind is Stop.RUNNING and status == CANNOT_WRITE_REPORT:
        raise SystemExit(2)
    finish_report(report, status, interrupted=bool(received))
    directory.write_report(report)
    directory.remove_unused_inputs(report)
    if report.ending.kind is Stop.TOOL_ERROR and not report.findings:
        directory.discard()
    return directory, report


def steering_variables() -> dict[str, str]:
    """A run directory may be sent to others, so it gets only those of known kinds, and none that may be a secret."""
    return {name: value for name, value in os.environ.items() if _STEERING.match(name) and not _PRIVATE.search(name)}


def reject_unrunnable(script: str) -> None:
    if os.path.isdir(script):
        if not os.path.exists(os.path.join(script, "__main__.py")):
            raise TorchVerdictError(f"{script} is a folder with no __main__.py. Name a Python script.")
    elif not os.path.exists(script):
        raise TorchVerdictError(f"Cannot find the script {script}.")
    elif os.path.isfile(script) and not zipfile.is_zipfile(script):
        try:
            with open(script, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(file.read(), script, "exec", dont_inherit=True)
        except OSError as error:
            raise TorchVerdictError(f"Cannot read {script}: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
            raise TorchVerdictError(f"{script}{line} has a syntax error: {getattr(error, 'msg', error)}.") from error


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


def finish_report(report: Report, status: int, interrupted: bool = False) -> None:
    """Adds the exit status, and says how the program ended if it died before it could."""
    if report.ending.kind is not Stop.RUNNING:
        report.ending.exit_status = status
        return
    pending, report.if_crashed = report.if_crashed, None
    where = pending.called_from if pending else None
    if interrupted:
        report.ending = Ending(Stop.INTERRUPT, "a signal", where, status)
    elif status >= 0:
        kind = Stop.FINISHED if status == 0 and not pending else Stop.EXIT
        report.ending = Ending(kind, f"os._exit({status})", where, status)
    else:
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        report.ending = Ending(Stop.CRASH, name, where, status)
        if pending and report.verdict is not Verdict.BUG and (name in _FAULTS or pending.verdict is not Verdict.BUG):
            pending.summary = f"{pending.summary.removesuffix('.')} ({name})."
            report.add(pending)
