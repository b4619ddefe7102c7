"""Lines of labelled, wrapped text, in which nothing from the user's program can act on a terminal."""

from __future__ import annotations

import os
import textwrap

from torchverdict.results import Source, Verdict

_COLOURS = {Verdict.BUG: "1;31", Verdict.INCONCLUSIVE: "1;33"}
_HARMLESS_COLOUR = "1;32"


class Page:
    def __init__(self, cwd: str, colour: bool, width: int) -> None:
        self._cwd, self._colour, self._width = cwd, colour, width
        self.lines: list[str] = []

    def heading(self, verdict: Verdict, text: str) -> None:
        label = verdict.value.upper()
        first, *rest = self._wrapped(f"{label}  ", "  ", text)
        if self._colour:
            first = f"\x1b[{_COLOURS.get(verdict, _HARMLESS_COLOUR)}m{label}\x1b[0m{first[len(label) :]}"
        self.lines += [first, *rest]

    def row(self, label: str, text: str, wrap: bool = True) -> None:
        indent = f"  {label:<12}"
        self.lines += self._wrapped(indent, " " * len(indent), text) if wrap else [(indent + _printable(text)).rstrip()]

    def rows(self, label: str, texts: list[str], wrap: bool = True) -> None:
        for n, text in enumerate(texts):
            self.row("" if n else label, text, wrap)

    def table(self, rows: list[list[str]]) -> None:
        rows = [list(map(_printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        self.lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def gap(self) -> None:
        self.lines.append("")

    def place(self, source: Source) -> str:
        file = source.file.removeprefix(self._cwd + os.sep) if self._cwd else source.file
        return f"{file.rpartition('site-packages' + os.sep)[2]}:{source.line}"

    def _wrapped(self, first: str, rest: str, text: str) -> list[str]:
        wrapper = textwrap.TextWrapper(self._width, first, rest, break_long_words=False, break_on_hyphens=False)
        return wrapper.wrap(_printable(text))


def _printable(text: str) -> str:
    """Names and messages come from the user's program, and must not act on the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
