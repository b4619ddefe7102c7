"""The file that describes a case. It may come from a stranger, so reading it checks every part. Imports no torch."""

import dataclasses
import json
import linecache
import os
import re
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from torchverdict import policy, redaction
from torchverdict.candidates.recipes import Conversion
from torchverdict.errors import TorchVerdictError
from torchverdict.results import Excerpt, Finding, Source
from torchverdict.rundir import codec
from torchverdict.rundir.directory import INPUTS, MOST_TENSOR_BYTES, PROCESSES, RANKS, TENSORS, RunDirectory

_MOST_BYTES, _LONGEST_LINE = 64 << 20, 300
_NAME = re.compile(rf"({RANKS}/\d+/)?({PROCESSES}/\d+/)?{INPUTS}/\w+\.json", re.A)
_TENSOR_FILE = re.compile(rf"{TENSORS}/\w+\.bin", re.A)


class NotInACase(Exception):
    """Raised when a call cannot be saved as a case. The message says what stands in the way."""


@dataclass
class SavedNode:
    """One FX node as plain data."""

    name: str
    # "input", "function", "method", "graph" or "output".
    kind: str
    target: str
    args: Any
    kwargs: Any
    # The node's stack frames, outermost first, and the submodule that was running.
    frames: list[Source]
    module: str | None
    graph: list[Any]


@dataclass
class SavedRun:
    """One run of a graph."""

    nodes: list[SavedNode]
    # For each input, its key in `Manifest.tensors` and its dynamic dimensions.
    inputs: list[str]
    varying: list[list[int]]
    # The positions of the results that the backward pass did not go through.
    unused: list[int]
    grad: bool
    autocast: dict[str, str]
    backend: str
    options: dict[str, Any]
    # For each of the other results, the key in `Manifest.tensors` of its incoming gradient, if that is known.
    cotangents: list[str | None] = field(default_factory=list)


@dataclass
class SavedTensor:
    """The file that holds a tensor's storage, and how the tensor views that storage."""

    file: str
    storage: int
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int
    device: str
    requires_grad: bool


@dataclass
class Outline:
    """Everything in a case except its tensors."""

    phase: str
    runs: list[SavedRun]
    settings: dict[str, Any]
    threads: int
    # The source text around the lines that the nodes came from, by file and line number.
    lines: dict[str, dict[str, str]]
    _: KW_ONLY
    # Subgraphs around the suspect, smallest first, each of which runs alone. If there is room for their tensors but not
    # for those of `runs`, then `runs` is empty.
    parts: list[SavedRun] = field(default_factory=list)

    def scopes(self, parts_first: bool) -> list[int | None]:
        """List what can be run, in the order in which to try it: the numbers of parts, and None for the whole call."""
        parts: list[int | None] = list(range(len(self.parts)))
        return parts if not self.runs else [*parts, None] if parts_first else [None]

    @property
    def is_large(self) -> bool:
        return sum(node.kind in ("function", "method") for run in self.runs for node in run.nodes) > policy.SMALL_GRAPH

    def excerpt_at(self, source: Source) -> Excerpt | None:
        lines, first, last = self.lines.get(source.file, {}), source.line, source.line
        while str(first - 1) in lines and source.line - first < Excerpt.LINES_AROUND:
            first -= 1
        while str(last + 1) in lines and last - source.line < Excerpt.LINES_AROUND:
            last += 1
        return Excerpt(first, [lines[str(n)] for n in range(first, last + 1)]) if str(source.line) in lines else None

    def is_unchanged(self, real_path: str) -> bool:
        """Tell whether lines of this file were saved, and the file still has them in the same places."""
        saved = [
            each for file, own in self.lines.items() if os.path.realpath(file) == real_path for each in own.items()
        ]
        linecache.checkcache(real_path)
        return bool(saved) and all(n.isdecimal() and line_to_save(real_path, int(n)) == text for n, text in saved)


@dataclass
class Change:
    """A workaround, as the program of a case applies it."""

    # Each value is the text of a Python literal.
    settings: dict[str, str] = field(default_factory=dict)
    # Operators for which Inductor runs eager mode's kernel.
    fallbacks: list[str] = field(default_factory=list)
    # What is left to eager mode: submodules by name, and calls by `call_key`.
    eager_modules: list[str] = field(default_factory=list)
    eager_calls: list[str] = field(default_factory=list)
    conversions: dict[str, Conversion] = field(default_factory=dict)


def call_key(source: Source, name: str) -> str:
    """Return a key that is the same for all nodes that one call in the source made."""
    return f"{source.file}:{source.line}:{name}"


def line_to_save(file: str, number: int) -> str | None:
    text = linecache.getline(file, number)
    return redaction.redacted(text.rstrip())[:_LONGEST_LINE] if text else None


@dataclass
class Manifest:
    """The contents of a case's JSON file."""

    case: Outline
    tensors: dict[str, SavedTensor]


def damaged(name: str, why: object) -> TorchVerdictError:
    return TorchVerdictError(f"The case {name} is damaged: {why}. Run the program again.")


def read(directory: RunDirectory, name: str) -> Manifest:
    """Read and validate a case's manifest, and make the paths of its tensor files absolute."""
    try:
        file = _inside(directory, directory.path / name if _NAME.fullmatch(name) else None)
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        manifest: Manifest = codec.typed(Manifest, json.loads(file.read_bytes()), "case")
        for each in manifest.tensors.values():
            path = file.parent.parent / each.file if _TENSOR_FILE.fullmatch(each.file) else None
            each.file = str(_inside(directory, path))
        storages = {(each.file, each.storage) for each in manifest.tensors.values()}
        if sum(Path(path).stat().st_size for path, _ in storages) > MOST_TENSOR_BYTES:
            raise ValueError(f"its tensors are larger than {MOST_TENSOR_BYTES >> 30} GiB")
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(name, error) from error
    return manifest


def _inside(directory: RunDirectory, path: Path | None) -> Path:
    if path is None or not path.resolve().is_relative_to(directory.path.resolve()):
        raise ValueError("it names a file outside the folder")
    if not path.is_file():
        raise ValueError(f"{path.name} is missing")
    return path


def as_replayed(finding: Finding) -> Finding:
    """Return the finding as it is reported when its saved case is run."""
    return dataclasses.replace(finding, region="case", region_number=0, call=1)


def command(directory: RunDirectory, name: str, part: int | None, change: Change | None = None) -> list[str]:
    """Return what follows `python` to run a case, or only one of its parts."""
    return ["-m", str(__package__), str(directory.path), name, json.dumps([part, codec.plain(change or Change())])]
