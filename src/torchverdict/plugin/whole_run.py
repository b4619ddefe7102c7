"""One run directory for a whole pytest run. Each test is saved inside it, and the main process merges their reports."""

import os

import pytest

from torchverdict.plugin.summary import attached_to
from torchverdict.processes.merging import Part, combined
from torchverdict.reasons import Doubt
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import PROCESSES, RunDirectory


class WholeRun:
    def __init__(self, directory: RunDirectory, known: tuple[str, ...]) -> None:
        self._directory, self._known = directory, list(known)
        self._parts: list[tuple[str, str]] = []
        self._stopped: list[str] = []
        directory.write_report(Report(cwd=os.getcwd()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        judged = attached_to(report)
        if judged and judged.folder:
            self._parts.append((report.nodeid, judged.folder))
            self._known += judged.known
        # xdist makes a report with no phase for a test whose worker has crashed.
        if report.when not in ("setup", "call", "teardown") or (judged and judged.stopped_early):
            self._stopped.append(report.nodeid)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        parts = [
            Part(self._directory.of_process(folder).read_report(), f"{PROCESSES}/{folder}", test=test)
            for test, folder in sorted(self._parts)
        ]
        whole = combined([Part(Report(cwd=os.getcwd())), *parts])
        for test in dict.fromkeys(self._stopped):
            whole.add_doubt(Doubt.TEST_STOPPED(test=test))
        is_whole = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
        whole.ending = Ending(Stop.FINISHED if is_whole else Stop.INTERRUPT, exit_status=int(exitstatus))
        whole.mark_known(list(dict.fromkeys(self._known)))
        self._directory.write_report(whole)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.line(f"The run directory of all tests is {self._directory.given}.")
