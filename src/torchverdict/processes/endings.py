"""How a process ended, if it could not say so itself."""

import signal

from torchverdict.results import Ending, Report, Stop
from torchverdict.verdict import Verdict

# The program brought these on itself. Any other signal was sent to it, and proves nothing.
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP")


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
        report.ending = Ending(kind, f"exit status {status}" if status else "", where, status)
    else:
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        report.ending = Ending(Stop.CRASH, name, where, status)
        if pending and report.verdict is not Verdict.BUG and (name in _FAULTS or pending.verdict is not Verdict.BUG):
            pending.summary = f"{pending.summary.removesuffix('.')} ({name})."
            report.add(pending)
