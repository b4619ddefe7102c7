"""The report for a terminal or a log: verdict, place, evidence, what was not checked."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator

from torchverdict.reporters import brief, evidence, explanation, files
from torchverdict.reporters.page import Heading, Page, Row, Table
from torchverdict.results import Report
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict

WIDTH, _NARROWEST = 100, 40


def print_report(report: Report, directory: RunDirectory | None, details: bool = False) -> None:
    width, colour = _width_and_colour()
    print_safely(render(report, directory, colour=colour, width=width, details=details))


def print_page(page: Page) -> None:
    print_safely(lay_out(page, *_width_and_colour()))


def _width_and_colour() -> tuple[int, bool]:
    if not sys.stdout.isatty():
        return WIDTH, False
    width = max(_NARROWEST, min(WIDTH, shutil.get_terminal_size().columns))
    return width, not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_safely(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def render(
    report: Report,
    directory: RunDirectory | None = None,
    *,
    colour: bool = False,
    width: int = WIDTH,
    details: bool = False,
    in_python: list[str] | None = None,
) -> str:
    """Return the report as text. With `in_python`, suggest those Python calls in place of the next commands."""
    width = max(width, _NARROWEST)
    if details:
        return lay_out(_in_full(report, directory), width, colour)
    for room in reversed(brief.Room):
        short = brief.Brief(report, directory, room, width - len(_margin("")))
        short.add_commands(in_python)
        if (text := lay_out(short.page, width, colour)).count("\n") < brief.most_lines(report):
            break
    return text


def _in_full(report: Report, directory: RunDirectory | None) -> Page:
    page = Page(report)
    explanation.add_new_with_other_torch(page, report)
    is_told_below = any(each.summary == report.summary for each in report.findings)
    page.heading(report.verdict, evidence.headline(report, with_summary=not is_told_below))
    page.gap()
    if report.drift:
        page.row("Drift", report.drift.summary)
        page.gap()
    for finding in report.findings:
        evidence.add_finding(page, finding, report)
        explanation.add_explanation(page, finding, files.patch_command(report, directory))
        if finding.repro:
            explanation.add_repro(page, finding.repro, directory.given if directory else "")
        explanation.add_details(page, finding)
        page.gap()
    evidence.add_coverage(page, report)
    if directory is not None:
        explanation.add_next_commands(page, report, directory.given)
    return page


_COLOURS = {Verdict.BUG: "1;31", Verdict.INCONCLUSIVE: "1;33"}
_HARMLESS_COLOUR = "1;32"


def lay_out(page: Page, width: int = WIDTH, colour: bool = False) -> str:
    return "\n".join(line for entry in page.entries for line in _lines(entry, width, colour)).rstrip()


def _lines(entry: Heading | Row | Table | None, width: int, colour: bool) -> Iterator[str]:
    match entry:
        case Heading(verdict, text, given):
            label = given or verdict.value.upper()
            first, *rest = _wrapped(text, width, f"{label}  ", "  ")
            if colour:
                first = f"\x1b[{_COLOURS.get(verdict, _HARMLESS_COLOUR)}m{label}\x1b[0m{first[len(label) :]}"
            yield from (first, *rest)
        case Row(label, text, is_code=False):
            yield from _wrapped(text, width, _margin(label), _margin(""))
        case Row(label, text, indent=indent):
            for n, line in enumerate(text.split("\n")):
                yield f"{_margin('' if n else label)}{' ' * indent}{line}".rstrip()
        case Table(rows, marked):
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            for n, row in enumerate(rows, -1):
                yield ("> " if n in marked else "  ") + "  ".join(map(str.ljust, row, widths)).rstrip()
        case None:
            yield ""


def _margin(label: str) -> str:
    return f"  {label:<12}"


def _wrapped(text: str, width: int, first: str, rest: str) -> list[str]:
    return textwrap.TextWrapper(width, first, rest, break_long_words=False, break_on_hyphens=False).wrap(text)
