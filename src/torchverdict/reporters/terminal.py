"""Lays a page out as wrapped lines."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from torchverdict.reporters.page import Heading, Page, Row, Table
from torchverdict.verdict import Verdict

WIDTH = 100

_COLOURS = {Verdict.BUG: "1;31", Verdict.INCONCLUSIVE: "1;33"}
_HARMLESS_COLOUR = "1;32"


def lay_out(page: Page, width: int = WIDTH, colour: bool = False) -> str:
    return "\n".join(line for entry in page.entries for line in _lines(entry, max(width, 40), colour)).rstrip()


def _lines(entry: Heading | Row | Table | None, width: int, colour: bool) -> Iterator[str]:
    match entry:
        case Heading(verdict, text):
            label = verdict.value.upper()
            first, *rest = _wrapped(text, width, f"{label}  ", "  ")
            if colour:
                first = f"\x1b[{_COLOURS.get(verdict, _HARMLESS_COLOUR)}m{label}\x1b[0m{first[len(label) :]}"
            yield from (first, *rest)
        case Row(label, text, is_code=False):
            yield from _wrapped(text, width, _margin(label), _margin(""))
        case Row(label, text, indent=indent):
            for n, line in enumerate(text.split("\n")):
                yield f"{_margin('' if n else label)}{' ' * indent}{line}".rstrip()
        case Table(rows):
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        case None:
            yield ""


def _margin(label: str) -> str:
    return f"  {label:<12}"


def _wrapped(text: str, width: int, first: str, rest: str) -> list[str]:
    return textwrap.TextWrapper(width, first, rest, break_long_words=False, break_on_hyphens=False).wrap(text)
