"""Compiled, eager and float64 side by side on every buffer that the kernels write.

A kernel is judged by the very graph that Inductor lowered, in which each buffer has a counterpart by name. Errors are
accumulated along the graph as it was before the post-grad passes, so that a wrong rewrite shows as a jump.
"""

import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchverdict import policy
from torchverdict.compat import devices, provenance, taps, tensors
from torchverdict.compat.lowered import Kernel, LibraryCall, Lowered
from torchverdict.errors import NoReference
from torchverdict.experiments.cuts import CutTape, Place
from torchverdict.judge.allowance.rounding import RoundingModel, Sample
from torchverdict.judge.allowance.spread import distance, threshold
from torchverdict.judge.end_to_end import rule_end_to_end
from torchverdict.judge.pairs import Pair, as_real, same_bits
from torchverdict.judge.reference.evaluate import evaluate_as_eager
from torchverdict.judge.reference.pieces import PIECE, in_batches
from torchverdict.judge.reference.precision import dtype_name, is_narrow
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Gap, Same
from torchverdict.results import Intermediate, Source
from torchverdict.tape.model import Step, Tape
from torchverdict.tape.recorder import Recorder
from torchverdict.tape.spool import Spool, release_pages
from torchverdict.user_code import describe_error
from torchverdict.verdict import Verdict, decide

_MOST_ORIGINALS = 32
_HUGE = 1 << 24
# One sample of rounding gives a steady root mean square, unless the buffer has fewer elements than this.
_FEW_ELEMENTS, _SAMPLES_FOR_FEW = 32, 6


@dataclass
class GraphRun:
    """One run of a forward or backward graph, with tapped kernels."""

    lowered: Lowered
    # Each input, and for a tensor the bytes that its storage held.
    inputs: list[tuple[Any, torch.Tensor | None]]
    random_state: list[torch.Tensor]
    # A buffer's last contents are the ones that its node stands for.
    buffers: dict[str, tuple[Kernel, torch.Tensor]] = field(default_factory=dict)


class Recording(taps.Sink):
    """A sink that keeps each graph's inputs, and its buffers by name."""

    def __init__(self) -> None:
        self.runs: list[GraphRun] = []
        self._spool = Spool()

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        kept: list[tuple[Any, torch.Tensor | None]] = []
        storages: dict[tensors.StorageKey, torch.Tensor] = {}
        for value in inputs:
            if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
                kept.append((value, None))
                continue
            if (key := tensors.storage_key(value)) not in storages:
                storages[key] = self._spool.keep_storage(value)
            kept.append(((tensors.on_storage(storages[key], value), value.device), storages[key]))
        self.runs.append(GraphRun(graph, kept, devices.random_states()))

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        for name in (name for name, value in buffers.items() if tensors.is_dense(value)):
            self.runs[-1].buffers.pop(name, None)
            self.runs[-1].buffers[name] = kernel, self._spool.keep(buffers[name])


class Checksums(taps.Sink):
    """A sink that keeps only enough to tell whether a second run was the same."""

    def __init__(self) -> None:
        self.runs: list[dict[str, int]] = []

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        self.runs.append({})

    def take(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None = None) -> None:
        self.runs[-1] |= {name: checksum(value) for name, value in buffers.items()}


def checksum(value: torch.Tensor) -> int:
    compact = value.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(tensors.readable_bytes(compact))


@dataclass(eq=False)
class Row:
    shown: Intermediate
    kernel: Kernel
    value: torch.Tensor
    # Those of "compiled", "eager" and "float64" that gave other values in a second run.
    unrepeatable: list[str] = field(default_factory=list)


def compare_run(run: GraphRun, label: str, second: dict[str, int], outermost: Source | None) -> list[Row]:
    """`outermost` stands in for the line of a node that has none. Rows that cannot be compared stay blank."""
    nodes = {node.name: node for node in run.lowered.module.graph.nodes}
    rows, by_node = [], {}
    for buffer, (kernel, value) in run.buffers.items():
        node = None if kernel.graph else nodes.get(kernel.buffers[buffer] or "")
        row = Row(_blank_row(label, buffer, kernel, node, value, outermost), kernel, value)
        if second.get(buffer) != checksum(value):
            row.unrepeatable.append("compiled")
        release_pages()
        rows.append(row)
        if node is not None:
            by_node[node.name] = row
    earlier = run.lowered.earlier or run.lowered.module
    earlier_names = _names_before_passes(run.lowered.module, earlier)
    as_lowered = run.lowered.module, by_node
    before_passes = earlier, {old: by_node[new] for new, old in earlier_names.items() if new in by_node}
    with plain_arithmetic():
        _on_first_that_runs(run, _add_accumulated, before_passes, as_lowered)
        if _on_first_that_runs(run, _add_local, as_lowered, before_passes):
            covered = _covered_by_rulings(run.lowered.module, by_node)
            _add_copies(run, rows)
            for row in rows:
                if row.shown.local_verdict is None and row.kernel.origins:
                    row.shown.is_partial_result = covered.issuperset(row.kernel.origins)
    return rows


def _names_before_passes(module: GraphModule, before_passes: GraphModule) -> dict[str, str]:
    """Most nodes keep their names. One that replaces another is known by a user that both have had."""
    earlier = {node.name: node for node in before_passes.graph.nodes}
    names = {node.name: node.name for node in module.graph.nodes if node.name in earlier}
    replaced = earlier.keys() - names.keys()
    for node in module.graph.nodes:
        inputs, before = node.all_input_nodes, earlier[node.name].all_input_nodes if node.name in earlier else []
        if len(inputs) == len(before):
            for new, old in zip(inputs, before, strict=True):
                if new.name not in names and old.name in replaced:
                    names[new.name] = old.name
                    replaced.remove(old.name)
    return names


def _on_first_that_runs(
    run: GraphRun, add: Callable[[Tape, dict[Place, Row]], None], *graphs: tuple[GraphModule, dict[str, Row]]
) -> bool:
    """Before and after the passes alike, a graph can hold something that eager mode or float64 cannot run."""
    for module, rows in graphs:
        with contextlib.suppress(NoReference):  # if neither runs, the report counts the rows as not checked
            add(*_record(run, module, rows))
            return True
    return False


def _blank_row(
    label: str, buffer: str, kernel: Kernel, node: Node | None, value: torch.Tensor, outermost: Source | None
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
    devices.set_random_states(run.random_state)
    try:
        interpreter.boxed_run(inputs)
    except Exception as error:
        raise NoReference(Gap.RECORDING(error=describe_error(error))) from error
    return interpreter.recorder.tape, interpreter.places


class _AsEager(Variation):
    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        return evaluate_as_eager(step, arguments)


def _in_lockstep(
    cut: CutTape, places: list[Place], *variations: Variation
) -> Iterator[tuple[Place, list[torch.Tensor]]]:
    replay, ordinary = Replay(cut.tape), [place for place in places if place[1].numel <= _HUGE]
    wanted = [cut.asides[place] for place in ordinary]
    for values in zip(*(replay.run(variation, wanted) for variation in variations), strict=True):
        yield ordinary[values[0][0]], [value for _, value in values]
        release_pages()
    # Such as the gradient of an embedding. Only one replay at a time has room for those.
    huge, spool = [place for place in places if place[1].numel > _HUGE], Spool()
    wanted = [cut.asides[place] for place in huge]
    runs = [{n: spool.shelve(value) for n, value in replay.run(variation, wanted)} for variation in variations]
    for n, place in enumerate(huge):
        yield place, [run[n] for run in runs]
        release_pages()


def _add_accumulated(tape: Tape, rows: dict[Place, Row]) -> None:
    cut = CutTape(tape, dict.fromkeys(rows), lambda _: False)
    variations = (_AsEager(), _AsEager(), Variation(), Variation())
    for place, (eager, eager_again, wide, wide_again) in _in_lockstep(cut, list(rows), *variations):
        row, compiled = rows[place], rows[place].value.to(wide.device, place[1].dtype)
        row.shown.size = _size(wide)
        row.shown.eager_error, row.shown.compiled_error = _rms(eager, wide), _rms(compiled, wide)
        row.shown.difference = _rms(compiled, eager)
        repeats = {"eager": same_bits(eager, eager_again), "float64": same_bits(wide, wide_again)}
        row.unrepeatable += [side for side, same in repeats.items() if not same]


def _add_local(tape: Tape, rows: dict[Place, Row]) -> None:
    for (_, ref), row in rows.items():
        row.value = row.value.to(ref.dtype)
    # Within one kernel, a 16-bit value may be used before it is rounded for storing.
    cut = CutTape(tape, {place: row.value for place, row in rows.items()}, lambda ref: is_narrow(ref.dtype))
    for batch in in_batches(rows, lambda place: place[1].numel):
        pairs = dict(_measure_locally(cut, batch, rows))
        for ruling, shown in zip(rule_end_to_end(cut.tape, list(pairs)), pairs.values(), strict=True):
            shown.local_verdict, shown.local_excess = ruling.verdict, ruling.excess
    _add_growth(cut, rows)


def _measure_locally(cut: CutTape, batch: list[Place], rows: dict[Place, Row]) -> Iterator[tuple[Pair, Intermediate]]:
    model, spreads = RoundingModel(), threshold(policy.MOST_SAMPLES, sum(ref.numel for _, ref in batch))
    for are_few, samples in (False, 1), (True, _SAMPLES_FOR_FEW):
        places = [place for place in batch if (place[1].numel < _FEW_ELEMENTS) is are_few]
        variations = (_AsEager(), Variation(), *(Sample(model, seed) for seed in range(samples)))
        for place, (eager, wide, *rounded) in _in_lockstep(cut, places, *variations):
            shown, compiled = rows[place].shown, rows[place].value.to(wide.device)
            if shown.size is None:
                shown.size = _size(wide)
            spread = math.hypot(*(_rms(each, wide, finite_only=True) for each in rounded)) / math.sqrt(samples)
            shown.local_error = _rms(compiled, wide)
            shown.allowance = spreads * spread + _rms(eager, wide, finite_only=True)
            yield Pair(shown.buffer, eager.to(compiled.dtype), compiled, cut.asides[place]), shown


def _covered_by_rulings(module: GraphModule, by_node: dict[str, Row]) -> set[Node]:
    """A ruling covers every node behind its own, as far back as the other buffers that were compared."""
    covered: set[Node] = set()
    for node in reversed(module.graph.nodes):
        verdict = by_node[node.name].shown.local_verdict if node.name in by_node else None
        if verdict is not Verdict.INCONCLUSIVE and (verdict or not covered.isdisjoint(node.users)):
            covered.add(node)
    return covered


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
                shown.size = _size(value)
                errors = (known.eager_error, known.compiled_error, known.difference) if known else (0.0, 0.0, 0.0)
                shown.eager_error, shown.compiled_error, shown.difference = errors
                shown.local_error, shown.local_verdict = 0.0, decide([Same.BITS()])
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
        if shown.difference is None:
            continue
        storage, own = step.outputs[0].storage, relative_difference(shown)
        shown.growth = own / arriving[storage] if arriving.get(storage) and math.isfinite(arriving[storage]) else 0.0
        arriving[storage] = own


def relative_difference(shown: Intermediate) -> float:
    return (shown.difference or 0.0) / shown.size if shown.size else 0.0


def _size(values: torch.Tensor) -> float:
    return _rms(values, values.new_zeros(()).expand_as(values), finite_only=True)


def _rms(values: torch.Tensor, centre: torch.Tensor, finite_only: bool = False) -> float:
    values, centre = (torch.atleast_1d(as_real(each)) for each in (values, centre))
    rows, lengths = max(1, PIECE * len(values) // max(1, values.numel())), []
    for first, second in zip(values.split(rows), centre.split(rows), strict=True):
        gaps = distance(first.double(), second.double())
        lengths.append(float(torch.linalg.vector_norm(gaps.nan_to_num_(0.0, 0.0) if finite_only else gaps)))
    release_pages()
    return math.hypot(*lengths) / math.sqrt(values.numel())
