"""One of the user's Python files: its syntax tree, and changes to its text that leave every other byte alone."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import os
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BOM = "\ufeff"


@dataclass(frozen=True)
class Edit:
    """A replacement of a file's characters from `start` up to `end`."""

    file: SourceFile
    start: int
    end: int
    text: str


class SourceFile:
    """A parsed Python file, which makes edits to its text and diffs of them."""

    def __init__(self, path: str) -> None:
        """Read and parse the file. Raises OSError, SyntaxError or ValueError unless it is readable Python."""
        self.path = os.path.realpath(path)
        with open(self.path, "rb") as file:
            content = file.read()
        self.encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0].removesuffix("-sig")
        self.text = content.decode(self.encoding)
        skipped = len(_BOM) if self.text.startswith(_BOM) else 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(self.text[skipped:])
        self._lines = _LINE.findall(self.text[skipped:])
        self._starts = list(itertools.accumulate(map(len, self._lines), initial=skipped))
        self._newline = "\r\n" if self._lines and self._lines[0].endswith("\r\n") else "\n"

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        return self.text[slice(*self.span(node))]

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Edit:
        return Edit(self, *self.span(node), text)

    def wrap(self, node: ast.expr, before: str, after: str) -> list[Edit]:
        start, end = self.span(node)
        return [Edit(self, start, start, before), Edit(self, end, end, after)]

    def insert_before(self, statement: ast.stmt, text: str) -> Edit:
        """Return an edit that inserts whole lines above a statement and its decorators, at its indentation."""
        line = first_line(statement)
        indentation = re.match(r"[ \t]*", self._lines[line - 1])
        assert indentation is not None
        lines = (indentation[0] + each if each else "" for each in text.split("\n"))
        start = self._starts[line - 1]
        return Edit(self, start, start, "".join(each + self._newline for each in lines))

    def insert_after(self, statement: ast.stmt, line: str) -> Edit:
        """Return an edit that inserts a line after a top-level statement, which must not be the file's last."""
        start = self._starts[statement.end_lineno or statement.lineno]
        return Edit(self, start, start, line + self._newline)

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Return the statements that span the line, from the top level inwards."""
        found = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]
        return [node for node in found if first_line(node) <= line <= (node.end_lineno or 0)]

    def edited(self, edits: Iterable[Edit]) -> str:
        pieces, position = [], 0
        for edit in sorted(dict.fromkeys(each for each in edits if each.file is self), key=lambda each: each.start):
            pieces += [self.text[position : edit.start], edit.text]
            position = max(position, edit.end)
        return "".join([*pieces, self.text[position:]])

    def diff(self, edits: Iterable[Edit], name: str, context: int = 3) -> bytes:
        """Return the edits as a unified diff in the file's own encoding, as `git apply` needs it."""
        before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (self.text, self.edited(edits)))
        ending = b"\t\n" if " " in name else b"\n"
        hunks = itertools.islice(difflib.unified_diff(before, after, n=context), 2, None)
        lines = (line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in hunks)
        header = b"".join(mark + os.fsencode(name) + ending for mark in (b"--- a/", b"+++ b/"))
        return header + "".join(lines).encode(self.encoding)

    def _offset(self, line: int, utf8_column: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:utf8_column].decode())


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def own_statements(function: Function | ast.Module) -> Iterator[ast.stmt]:
    """Yield the statements of a body in order, without the functions and classes that it defines."""

    def walk(node: ast.AST) -> Iterator[ast.stmt]:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, Function | ast.ClassDef | ast.expr):
                yield from [child] if isinstance(child, ast.stmt) else []
                yield from walk(child)

    return walk(function)


def value_of(statement: ast.stmt) -> ast.expr | None:
    """Return the one expression that does a statement's work, or None if it has none."""
    value = statement.test if isinstance(statement, ast.If | ast.While) else getattr(statement, "value", None)
    return value if isinstance(value, ast.expr) else None


def called_name(node: ast.AST) -> str | None:
    """Return the last name of what is called: `f` for f(x) and for a.b.f(x)."""
    target = node.func if isinstance(node, ast.Call) else node
    return getattr(target, "attr", None) or getattr(target, "id", None)
