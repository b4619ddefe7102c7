"""The summary at the end of a pytest run. Verdicts are attached to test reports, so they can leave xdist's workers."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pytest

from torchverdict.reporters.page import count, printable
from torchverdict.results import Report
from torchverdict.verdict import Verdict

TOOL_ERROR, KNOWN = "tool error", "known"
_LISTED = (TOOL_ERROR, Verdict.BUG.value, Verdict.INCONCLUSIVE.value, KNOWN)
_WORST_FIRST = [*_LISTED, *(verdict.value for verdict in reversed(Verdict) if verdict.harmless), None]
_ATTRIBUTE = "torchverdict"


@dataclass
class Judged:
    """The result of one phase of a test."""

    # None if the phase made no compiled call.
    verdict: str | None
    # For each finding that is not harmless: its verdict, or KNOWN, and a sentence with its id.
    lines: list[list[str]] = field(default_factory=list)
    # The ids of those findings, the known ones among them, and all ids that the test's markers list.
    ids: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    marked: list[str] = field(default_factory=list)
    # The name of its folder inside the run directory of all tests.
    folder: str | None = None
    stopped_early: bool = False

    @classmethod
    def of(cls, report: Report) -> Judged:
        verdict, findings = report.verdict_apart_from_known, [it for it in report.findings if not it.verdict.harmless]
        shown = (each for each in findings if not report.follows_from_forward(each))
        lines = [[KNOWN if each.known else each.verdict.value, f"{each.summary} Id {each.id}."] for each in shown]
        if not verdict.harmless and all(label == KNOWN for label, _ in lines):
            lines.insert(0, [verdict.value, report.apart_from_known().summary])
        known = [each.id for each in findings if each.known]
        label = KNOWN if known and verdict.harmless else verdict.value
        return cls(label, lines, [each.id for each in findings], known, stopped_early=not report.ending.is_regular)

    @property
    def rank(self) -> int:
        return _WORST_FIRST.index(self.verdict)


def attach(result: pytest.TestReport, judged: Judged) -> None:
    setattr(result, _ATTRIBUTE, dataclasses.asdict(judged))


def attached_to(result: pytest.TestReport) -> Judged | None:
    return Judged(**attached) if (attached := getattr(result, _ATTRIBUTE, None)) else None


class Summary:
    def __init__(self, is_asked_for: bool, known: tuple[str, ...]) -> None:
        self._is_asked_for, self._known = is_asked_for, known
        # For each test, the result and the pytest outcome of each phase.
        self._tests: dict[str, list[tuple[Judged, str]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if judged := attached_to(report):
            outcome = ("xfailed" if report.skipped else "xpassed") if hasattr(report, "wasxfail") else report.outcome
            self._tests.setdefault(report.nodeid, []).append((judged, outcome))

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not (self._tests or self._is_asked_for) or config.getoption("collectonly"):
            return
        terminalreporter.section("torchverdict")
        for label, test, outcome, text in sorted(self._lines(), key=lambda each: (_LISTED.index(each[0]), each[1])):
            is_failure = label in (TOOL_ERROR, Verdict.BUG.value)
            # A known bug is never the reason for a failure.
            shown = "" if (label, outcome) == (KNOWN, "failed") else f" ({outcome})"
            line = printable(f"{label.upper()}  {test}{shown}: {text}")
            terminalreporter.line(line, red=is_failure, yellow=not is_failure)
        worst = (min((judged for judged, _ in phases), key=lambda each: each.rank) for phases in self._tests.values())
        tally = Counter(judged.verdict for judged in worst)
        plain = tally.pop(None, 0)
        for line in self._about_gone(has_checked=bool(tally)):
            terminalreporter.line(printable(line), yellow=True)
        if not tally:
            terminalreporter.line("No watched test made a compiled call, so nothing was checked.", yellow=True)
            return
        verdicts = ", ".join(f"{tally[verdict]:,} {verdict}" for verdict in _WORST_FIRST if verdict in tally)
        rest = f" {count(plain, 'other')} made no compiled call." if plain else ""
        terminalreporter.line(f"{count(tally.total(), 'test')}: {verdicts}.{rest}")

    def _lines(self) -> list[tuple[str, str, str, str]]:
        return [
            (label, test, outcome, text)
            for test, phases in self._tests.items()
            for judged, outcome in phases
            for label, text in judged.lines
        ]

    def _about_gone(self, has_checked: bool) -> list[str]:
        phases = [(test, judged) for test, each in self._tests.items() for judged, _ in each]
        if any(judged.stopped_early for _, judged in phases):
            return []
        seen = {it for _, judged in phases for it in judged.ids}
        places = dict.fromkeys(self._known if has_checked else (), "pyproject.toml")
        places |= {it: f"the marker of {test}" for test, judged in phases for it in judged.marked}
        return [
            f"GONE  {each} is listed as known in {place}, and no test of this run had it. Remove it if it is fixed."
            for each, place in places.items()
            if each not in seen
        ]
