"""What a report says, as labelled rows that a terminal, a browser and an issue each lay out in their own way."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchverdict.results import Report, Source
from torchverdict.verdict import Verdict

_MOST_NAMES = 4


@dataclass
class Heading:
    verdict: Verdict
    text: str
    # The text to show in place of the verdict's name.
    label: str | None = None


@dataclass
class Row:
    label: str
    text: str
    # Code is never wrapped, and may have several lines.
    is_code: bool = False
    indent: int = 0


@dataclass
class Table:
    """A table whose first row holds the headings."""

    rows: list[list[str]]
    # The indices of the rows to highlight, not counting the headings.
    marked: Sequence[int]


class Page:
    """A list of headings, rows and tables.

    All its text is made printable, so that nothing from the user's program can act on a terminal or hide itself.
    """

    def __init__(self, report: Report, scrub: Callable[[str], str] = str) -> None:
        self._cwd, self._cells, self._scrub = report.cwd, report.cells, scrub
        # None is a gap.
        self.entries: list[Heading | Row | Table | None] = []

    def readable(self, text: str) -> str:
        # A sentence names a place by its file, which for a notebook's cell is a number that the user has never seen.
        for file, cell in self._cells.items():
            text = text.replace(f" at {os.path.basename(file)}:", f" at {cell}, line ")
        return printable(self._scrub(text))

    def heading(self, verdict: Verdict, text: str, label: str | None = None) -> None:
        self.entries.append(Heading(verdict, self.readable(text), label))

    def row(self, label: str, text: str, is_code: bool = False) -> None:
        self.entries.append(Row(label, self.readable(text), is_code))

    def rows(self, label: str, texts: list[str], is_code: bool = False) -> None:
        for n, text in enumerate(texts):
            self.row("" if n else label, text, is_code)

    def code(self, label: str, text: str, indent: int = 0) -> None:
        if text:
            self.entries.append(Row(label, printable_code(self._scrub(text)), True, indent))

    def table(self, rows: list[list[str]], marked: Sequence[int] = ()) -> None:
        self.entries.append(Table([[printable(self._scrub(cell)) for cell in row] for row in rows], marked))

    def gap(self) -> None:
        self.entries.append(None)

    def place(self, source: Source) -> str:
        if source.file in self._cells:
            return f"{self._cells[source.file]}, line {source.line}"
        file = source.file.removeprefix(self._cwd + os.sep) if self._cwd else source.file
        return f"{file.rpartition('site-packages' + os.sep)[2]}:{source.line}"

    def place_in_module(self, source: Source) -> str:
        return self.place(source) + (f" in module {source.module}" if source.module else "")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def printable_code(text: str) -> str:
    """Escape the unprintable characters in code, but keep its line breaks."""
    return "\n".join(printable(line.expandtabs().rstrip()) for line in text.rstrip().split("\n"))


def few(ops: list[str]) -> list[str]:
    """Shorten a long list of names to its last few and a count of the rest."""
    return ops if len(ops) <= _MOST_NAMES else [*ops[-_MOST_NAMES:], f"+{len(ops) - _MOST_NAMES} more"]


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
