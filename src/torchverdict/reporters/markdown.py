"""Markdown in which the user's text is always code, where it cannot link, mention, embed or format."""

import re

from torchverdict.reporters.page import printable, printable_code


def span(text: str) -> str:
    text = printable(text).strip() or " "
    ticks, padding = _longer_than_any_in(text, 1), " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def block(text: str, language: str = "text") -> str:
    fence = _longer_than_any_in(text, 3)
    return f"{fence}{language}\n{printable_code(text)}\n{fence}"


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{content}\n\n</details>"


def _longer_than_any_in(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
