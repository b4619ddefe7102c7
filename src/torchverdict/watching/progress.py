"""The progress messages of a run. Only these depend on the clock."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from torchverdict.results import Region, Report
from torchverdict.verdict import Verdict

_SECONDS_OF_SILENCE = 15.0


def tell(text: str) -> None:
    """Print a line on the process's own stderr. The program may have replaced `sys.stderr` to capture its output."""
    rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
    with contextlib.suppress(OSError, ValueError):  # the terminal has hung up, or the log's disk is full
        if sys.__stderr__:
            # In one write, so that the lines of several ranks do not run together.
            print(f"torchverdict: {rank}{text}\n", end="", file=sys.__stderr__, flush=True)


def tell_of_failure(message: str) -> None:
    tell(f"{message} The program goes on, but is no longer watched.")


class Progress:
    """Prints progress lines: each new region, some of the verdicts, and the counts after a silence."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write, self._last_said = write, time.monotonic()
        # By region and phase, the latest call that was shown, and the severity of the worst.
        self._last_shown: dict[tuple[str, str], tuple[int, int]] = {}

    def say(self, text: str) -> None:
        self._write(text)
        self._last_said = time.monotonic()

    def calling(self, region: Region, report: Report) -> bool:
        """Announce a region's first call, and print the counts after a silence. Return whether they were printed."""
        if region.calls == 1:
            self.say(f"checking {region.name}")
        if time.monotonic() - self._last_said < _SECONDS_OF_SILENCE:
            return False
        worst = "".join(f", {each.verdict} so far" for each in report.findings[:1])
        self.say(f"{report.total('calls'):,} calls, {report.total('calls_checked'):,} checked{worst}")
        return True

    def judged(self, region: Region, call: int, phase: str, verdict: Verdict) -> None:
        last_call, worst = self._last_shown.get((region.key, phase), (0, 0))
        if call >= 2 * last_call or verdict.severity > worst:
            self._last_shown[region.key, phase] = call, max(worst, verdict.severity)
            self.say(f"{region.name}, call {call}, {phase}: {verdict}")
