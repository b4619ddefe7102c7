"""The lines at the end of a pytest run. Verdicts ride on the test reports, which is how they leave xdist's workers."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import pytest

from torchverdict.reporters.page import count, printable
from torchverdict.verdict import Verdict

TOOL_ERROR = "tool error"
_WORST_FIRST = [TOOL_ERROR, *(verdict.value for verdict in reversed(Verdict)), None]
_LISTED = (TOOL_ERROR, Verdict.BUG.value, Verdict.INCONCLUSIVE.value)
_ATTRIBUTE = "torchverdict"


class _Judged(NamedTuple):
    # None if the test made no compiled call.
    verdict: str | None
    summary: str
    outcome: str


def attach(result: pytest.TestReport, verdict: str | None, summary: str) -> None:
    setattr(result, _ATTRIBUTE, [verdict, summary])


class Summary:
    def __init__(self, is_asked_for: bool) -> None:
        self._is_asked_for = is_asked_for
        self._tests: dict[str, _Judged] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if attached := getattr(report, _ATTRIBUTE, None):
            outcome = ("xfailed" if report.skipped else "xpassed") if hasattr(report, "wasxfail") else report.outcome
            phase = _Judged(attached[0], attached[1], outcome)
            self._tests[report.nodeid] = min(self._tests.get(report.nodeid, phase), phase, key=_rank)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not (self._tests or self._is_asked_for) or config.getoption("collectonly"):
            return
        terminalreporter.section("torchverdict")
        for test, judged in sorted(self._tests.items(), key=lambda item: (_rank(item[1]), item[0])):
            if judged.verdict in _LISTED:
                line = printable(f"{judged.verdict.upper()}  {test} ({judged.outcome}): {judged.summary}")
                is_doubt = judged.verdict == Verdict.INCONCLUSIVE
                terminalreporter.line(line, red=not is_doubt, yellow=is_doubt)
        tally = Counter(judged.verdict for judged in self._tests.values())
        plain = tally.pop(None, 0)
        if not tally:
            terminalreporter.line("No watched test made a compiled call, so nothing was checked.", yellow=True)
            return
        verdicts = ", ".join(f"{tally[verdict]:,} {verdict}" for verdict in _WORST_FIRST if verdict in tally)
        rest = f" {count(plain, 'other')} made no compiled call." if plain else ""
        terminalreporter.line(f"{count(tally.total(), 'test')}: {verdicts}.{rest}")


def _rank(judged: _Judged) -> int:
    return _WORST_FIRST.index(judged.verdict)
