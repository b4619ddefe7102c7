"""What the self-test found, and its table. Imports no torch."""

import textwrap
from dataclasses import dataclass, field

from torchverdict.reporters.page import Page
from torchverdict.reporters.text import lay_out
from torchverdict.results import Report


@dataclass
class Sensitivity:
    """The smallest planted fault that was caught at one place, and the size that had to be."""

    place: str
    required: float
    # None if not even the required fault was caught.
    smallest: float | None


@dataclass
class Result:
    """The outcome of one program of the self-test."""

    name: str
    # The verdict on the correct program, or what came in its place.
    correct: str
    faults: list[Sensitivity] = field(default_factory=list)
    # All that is needed to look into a failure. Empty if all is right.
    problem: str = ""
    # Eager mode cannot run it on this machine, so it shows nothing.
    is_unavailable: bool = False
    is_false_alarm: bool = False


_LEGEND = (
    "Correct: the verdict with no fault. Smallest caught: the smallest planted relative error that was called a\n"
    "bug. It has to be no larger than Required."
)


def render(results: list[Result], environment: dict[str, str]) -> str:
    problems = [f"{each.name}:\n{textwrap.indent(each.problem.strip(), '    ')}\n" for each in results if each.problem]
    rows = [["Program", "Correct", "Fault in", "Smallest caught", "Required", ""]]
    for result in results:
        mark = "NOT RUN" if result.is_unavailable else "FAILED" if result.problem else "ok"
        faults = [[each.place, _size(each.smallest), _size(each.required)] for each in result.faults] or [["", "", ""]]
        rows += [[result.name, result.correct, *faults[0], mark], *(["", "", *each, ""] for each in faults[1:])]
    versions = ", ".join(f"{name} {version}" for name, version in environment.items())
    page = Page(Report())
    page.table(rows)
    return "\n".join([*problems, lay_out(page), "", _LEGEND, textwrap.fill(versions, 100), _conclusion(results)])


def _size(fault: float | None) -> str:
    return "none" if fault is None else f"{fault:.0e}"


def _conclusion(results: list[Result]) -> str:
    alarms, not_run = sum(each.is_false_alarm for each in results), sum(each.is_unavailable for each in results)
    missed = sum(fault.smallest is None for each in results for fault in each.faults)
    failed = sum(bool(each.problem) for each in results) - not_run
    counts = f"Programs: {len(results)}. False alarms: {alarms}. Faults missed: {missed}."
    if failed:
        return f"FAILED  {counts} Do not rely on verdicts about code like the {failed} marked above."
    if not_run:
        return f"INCOMPLETE  {counts} All that ran is right, but eager mode cannot run {not_run} of them here."
    return f"PASSED  {counts}"
