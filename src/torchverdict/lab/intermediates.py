"""Compiled, eager and float64 side by side on every buffer that the kernels write.

Eager and float64 run the very graph that Inductor lowered, so that each buffer has a counterpart by name.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchverdict.capture import reach
from torchverdict.internals import dispatch, provenance, taps, tensors
from torchverdict.judge.cuts import CutTape, Place, in_batches
from torchverdict.judge.evaluate import Arguments, evaluate_as_eager
from torchverdict.judge.ladder import rule_end_to_end
from torchverdict.judge.pairs import Pair, as_real, same_bits
from torchverdict.judge.precision import dtype_name, is_narrow
from torchverdict.judge.replay import NoReference, Replay, Variation, plain_arithmetic
from torchverdict.judge.spread import distance
from torchverdict.results import Intermediate, Source, Verdict
from torchverdict.tape.model import Step, Tape
from torchverdict.tape.recorder import Recorder
from torchverdict.tape.spool import Spool, release_pages

_MOST_ORIGINALS = 32


@dataclass
class GraphRun:
    lowered: taps.Lowered
    # Each input, and for a tensor the bytes that its storage held.
    inputs: list[tuple[Any, torch.Tensor | None]]
    random_state: list[torch.Tensor]
    # A buffer's last contents are the ones that its node stands for.
    buffers: dict[str, tuple[taps.Kernel, torch.Tensor]] = field(default_factory=dict)


class Recording:
    """A sink that spools everything."""

    def __init__(self) -> None:
        self.runs: list[GraphRun] = []
        self._spool = Spool()

    def start(self, lowered: taps.Lowered, inputs: list[Any]) -> None:
        kept: list[tuple[Any, torch.Tensor | None]] = []
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        with dispatch.without_modes():
            for value in inputs:
                if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
                    kept.append((value, None))
                    continue
                if (key := tensors.storage_key(value)) not in storages:
                    storages[key] = self._spool.keep_storage(value)
                kept.append(((tensors.on_storage(storages[key], value), value.device), storages[key]))
            self.runs.append(GraphRun(lowered, kept, reach.torch_random_state()))

    def take(self, kernel: taps.Kernel, buffer: str, value: torch.Tensor) -> None:
        with dispatch.without_modes():
            self.runs[-1].buffers.pop(buffer, None)
            self.runs[-1].buffers[buffer] = kernel, self._spool.keep(value)


class Checksums:
    """A sink that keeps only enough to tell whether a second run was the same."""

    def __init__(self) -> None:
        self.runs: list[dict[str, int]] = []

    def start(self, lowered: taps.Lowered, inputs: list[Any]) -> None:
        self.runs.append({})

    def take(self, kernel: taps.Kernel, buffer: str, value: torch.Tensor) -> None:
        with dispatch.without_modes():
            self.runs[-1][buffer] = checksum(value)


def checksum(value: torch.Tensor) -> int:
    compact = value.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(tensors.readable_bytes(compact))


@dataclass(eq=False)
class Row:
    shown: Intermediate
    kernel: taps.Kernel
    value: torch.Tensor
    # Those of "compiled", "eager" and "float64" that gave other values in a second run.
    unrepeatable: list[str] = field(default_factory=list)


def compare_run(run: GraphRun, label: str, second: dict[str, int], outermost: Source | None) -> list[Row]:
    """`outermost` stands in for the line of a node that has none. Rows that cannot be compared stay blank."""
    nodes = {node.name: node for node in run.lowered.module.graph.nodes}
    rows, by_node = [], {}
    for buffer, (kernel, value) in run.buffers.items():
        node = nodes.get(kernel.buffers[buffer] or "")
        row = Row(_blank_row(label, buffer, kernel, node, value, outermost), kernel, value)
        if second.get(buffer) != checksum(value):
            row.unrepeatable.append("compiled")
        release_pages()
        rows.append(row)
        if node is not None:
            by_node[node.name] = row
    with plain_arithmetic(), contextlib.suppress(NoReference):
        try:
            tape, places = _record(run, run.lowered.module, by_node)
        except NoReference:
            tape, places = _record(run, run.lowered.earlier, by_node)
        _add_accumulated(tape, places)
        _add_local(tape, places)
        _add_copies(run, rows)
    return rows


def _blank_row(
    label: str, buffer: str, kernel: taps.Kernel, node: Node | None, value: torch.Tensor, outermost: Source | None
) -> Intermediate:
    work = [origin for origin in kernel.origins if not provenance.is_view(origin)] or kernel.origins
    ops = list(dict.fromkeys(filter(None, map(provenance.original_op, work))))
    placed = [each for each in (*work, node) if each is not None and provenance.frames_of(each)] or work
    source = provenance.source_of(placed[-1], outermost) if placed else None
    return Intermediate(label, buffer, kernel.name, ops, source, dtype_name(value.dtype), list(value.shape))


class _Recording(Interpreter):
    def __init__(self, module: GraphModule, rows: dict[str, Row]) -> None:
        super().__init__(module)
        self.recorder = Recorder()
        self.places: dict[Place, Row] = {}
        self._rows = rows
        self._writers: dict[int, Step] = {}

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return provenance.as_eager_function(target)(*args, **kwargs)

    def run_node(self, node: Node) -> Any:
        steps = self.recorder.tape.steps
        before = len(steps)
        with self.recorder.recording():
            value = super().run_node(node)
        self._writers.update({ref.storage: step for step in steps[before:] for ref in step.outputs})
        row = self._rows.get(node.name)
        if row and isinstance(value, torch.Tensor) and tensors.is_dense(value) and value.shape == row.value.shape:
            ref = self.recorder.ref(value)
            if ref.storage in self._writers and ref.numel:
                self.places[self._writers[ref.storage], ref] = row
                row.value = row.value.to(ref.dtype)
        return value


def _record(run: GraphRun, module: GraphModule, rows: dict[str, Row]) -> tuple[Tape, dict[Place, Row]]:
    interpreter = _Recording(module, rows)
    inputs, copies = [], {}
    for value, initial in run.inputs:
        if initial is not None:
            like, device = value
            is_new = id(initial) not in copies
            if is_new:
                copies[id(initial)] = initial.to(device, copy=True)
            value = tensors.on_storage(copies[id(initial)], like)
            if is_new:
                interpreter.recorder.declare(value, initial)
        inputs.append(value)
    copies.clear()
    reach.set_torch_random_state(run.random_state)
    try:
        interpreter.boxed_run(inputs)
    except Exception as error:
        raise NoReference(str(error)) from error
    return interpreter.recorder.tape, interpreter.places


class _AsEager(Variation):
    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        return evaluate_as_eager(step, arguments)


def _in_lockstep(
    cut: CutTape, places: list[Place], *variations: Variation
) -> Iterator[tuple[Place, list[torch.Tensor]]]:
    replay, wanted = Replay(cut.tape), [cut.asides[place] for place in places]
    for values in zip(*(replay.run(variation, wanted) for variation in variations), strict=True):
        yield places[values[0][0]], [value for _, value in values]
        release_pages()


def _add_accumulated(tape: Tape, rows: dict[Place, Row]) -> None:
    cut = CutTape(tape, dict.fromkeys(rows), lambda _: False)
    variations = (_AsEager(), _AsEager(), Variation(), Variation())
    for place, (eager, eager_again, wide, wide_again) in _in_lockstep(cut, list(rows), *variations):
        row, compiled = rows[place], rows[place].value.to(wide.device)
        row.shown.size = _rms(wide, torch.zeros_like(wide), finite_only=True)
        row.shown.eager_error, row.shown.compiled_error = _rms(eager, wide), _rms(compiled, wide)
        row.shown.difference = _rms(compiled, eager)
        repeats = {"eager": same_bits(eager, eager_again), "float64": same_bits(wide, wide_again)}
        row.unrepeatable += [side for side, same in repeats.items() if not same]


def _add_local(tape: Tape, rows: dict[Place, Row]) -> None:
    # Within one kernel, a 16-bit value may be used before it is rounded for storing.
    cut = CutTape(tape, {place: row.value for place, row in rows.items()}, lambda ref: is_narrow(ref.dtype))
    for batch in in_batches(rows, lambda place: place[1].numel):
        pairs = {}
        for place, (eager, wide) in _in_lockstep(cut, batch, _AsEager(), Variation()):
            shown, compiled = rows[place].shown, rows[place].value.to(wide.device)
            shown.local_error, shown.local_verdict = _rms(compiled, wide), Verdict.IDENTICAL
            pairs[Pair(shown.buffer, eager.to(compiled.dtype), compiled, cut.asides[place])] = shown
        for ruling in rule_end_to_end(cut.tape, list(pairs)):
            pairs[ruling.pair].local_verdict, pairs[ruling.pair].local_excess = ruling.verdict, ruling.excess
    _add_growth(cut, rows)


def _add_copies(run: GraphRun, rows: list[Row]) -> None:
    """A change of layout is no node of the graph, but has the values of an input or of another buffer."""
    originals: dict[torch.Size, list[tuple[torch.Tensor, Intermediate | None]]] = defaultdict(list)
    for (value, _), _ in (each for each in run.inputs if each[1] is not None):
        originals[value.shape].append((value, None))
    for row in rows:
        if row.shown.local_verdict is not None:
            originals[row.value.shape].append((row.value, row.shown))
            continue
        alike = (each for each in originals[row.value.shape][-_MOST_ORIGINALS:] if each[0].dtype is row.value.dtype)
        for value, known in alike:
            if row.value.numel() and same_bits(value.cpu(), row.value.cpu()):
                shown = row.shown
                shown.size = _rms(value, torch.zeros_like(value), finite_only=True)
                errors = (known.eager_error, known.compiled_error, known.difference) if known else (0.0, 0.0, 0.0)
                shown.eager_error, shown.compiled_error, shown.difference = errors
                shown.local_error, shown.local_verdict = 0.0, Verdict.IDENTICAL
                break
        release_pages()


def _add_growth(cut: CutTape, rows: dict[Place, Row]) -> None:
    """Follows the largest relative difference that flows into each storage."""
    spliced = {step: rows[place].shown for place, step in cut.splices.items()}
    arriving: dict[int, float] = {}
    for step in cut.tape.steps:
        shown = spliced.get(step)
        if shown is None:
            inherited = max((arriving.get(ref.storage, 0.0) for ref in step.sources), default=0.0)
            arriving.update({ref.storage: inherited for ref in step.outputs})
            continue
        storage, own = step.outputs[0].storage, relative_difference(shown)
        shown.growth = own / arriving[storage] if arriving.get(storage) and math.isfinite(arriving[storage]) else 0.0
        arriving[storage] = own


def relative_difference(shown: Intermediate) -> float:
    return (shown.difference or 0.0) / shown.size if shown.size else 0.0


def _rms(values: torch.Tensor, centre: torch.Tensor, finite_only: bool = False) -> float:
    gaps = distance(as_real(values).double(), as_real(centre).double())
    gaps = gaps.nan_to_num_(0.0, 0.0) if finite_only else gaps
    return float(torch.linalg.vector_norm(gaps)) / math.sqrt(gaps.numel())
