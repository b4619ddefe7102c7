"""Works out how a process ended if it could not record that itself."""

import signal
from collections.abc import Collection

from torchverdict.results import Ending, Report, Stop
from torchverdict.verdict import Verdict

# The program's own code causes these signals. Any other signal was sent from outside, and proves nothing.
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP")
# A shell adds this to the number of the signal that ended its command.
_SHELL_SIGNAL_OFFSET = 128


def finish_report(report: Report, status: int, received: Collection[int] = ()) -> None:
    """Add the exit status to a report, and also the ending if the program could not record one.

    `received` holds the signals that the program was sent.
    """
    if report.ending.kind is not Stop.RUNNING:
        report.ending.exit_status = status
        return
    pending, report.if_crashed = report.if_crashed, None
    where = pending.called_from if pending else None
    if stopping := [number for number in received if _ended_by(number, status)]:
        report.ending = Ending(Stop.INTERRUPT, signal_name(stopping[-1]), where, status)
    elif status >= 0:
        kind = Stop.FINISHED if status == 0 and not pending else Stop.EXIT
        report.ending = Ending(kind, f"exit status {status}" if status else "", where, status)
    else:
        name = signal_name(-status)
        report.ending = Ending(Stop.CRASH, name, where, status)
        # Wrong code that has been found already may well be what crashed.
        accused = {each.region_number for each in report.findings if each.verdict is Verdict.BUG}
        if pending and pending.region_number not in accused and (name in _FAULTS or pending.verdict is not Verdict.BUG):
            pending.summary = f"{pending.summary.removesuffix('.')} ({name})."
            report.add(pending)


def _ended_by(number: int, status: int) -> bool:
    """Return whether a signal ended the process. A program may save a checkpoint on SIGUSR1, say, and keep running."""
    asks_to_stop = number in (signal.SIGINT, signal.SIGTERM) and (status >= 0 or signal_name(-status) not in _FAULTS)
    return asks_to_stop or status in (-number, _SHELL_SIGNAL_OFFSET + number)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
