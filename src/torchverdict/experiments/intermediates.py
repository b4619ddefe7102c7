"""Compares compiled, eager and float64 values for every buffer that the kernels write.

Errors are accumulated along the graph as it was before the post-grad passes, where that is known, so that changes made
by those passes show too. Whether a kernel is right on its own inputs is what the kernel judge said while it ran.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Kernel
from torchverdict.compat.runtime import devices, tensors
from torchverdict.errors import NoReference
from torchverdict.experiments.recording import GraphRun, checksum
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.kernels.stored_values import Outside, Right, Status
from torchverdict.judge.pairs import as_real, same_bits
from torchverdict.judge.reference.evaluate import evaluate_as_eager
from torchverdict.judge.reference.pieces import PIECE
from torchverdict.judge.reference.precision import dtype_name
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Gap, Rounding, Same
from torchverdict.results import Intermediate, Source
from torchverdict.tape.disk_store import DiskStore, release_pages
from torchverdict.tape.model import Ref, Step, Storage, Tape
from torchverdict.tape.recorder import Recorder
from torchverdict.user_code import describe_error
from torchverdict.verdict import decide

# A view of a storage, just after a step.
Place = tuple[Step, Ref]

_CLONE = torch.ops.aten.clone.default
_HUGE = 1 << 24


@dataclass(eq=False)
class Row:
    """One buffer's row in the table of intermediates, with the kernel, node and value that it comes from."""

    shown: Intermediate
    kernel: Kernel
    node: Node | None
    value: torch.Tensor
    # Which of "compiled", "eager" and "float64" gave other values in a second run.
    unrepeatable: list[str] = field(default_factory=list)


def compare_run(run: GraphRun, label: str, second: dict[str, int], outermost: Source | None) -> list[Row]:
    """Return a row for each buffer of a graph run. Rows that cannot be compared stay blank.

    `second` holds the checksums of a second run. `outermost` stands in for the source line of a node that has none.
    """
    nodes = {node.name: node for node in run.lowered.module.graph.nodes}
    rows, by_node = [], {}
    for buffer, (kernel, value) in run.buffers.items():
        node = None if kernel.graph else nodes.get(kernel.buffers[buffer] or "")
        row = Row(_blank_row(label, buffer, kernel, node, value, outermost), kernel, node, value)
        if second.get(buffer) != checksum(value):
            row.unrepeatable.append("compiled")
        release_pages()
        rows.append(row)
        if node is not None:
            by_node[node.name] = row
    earlier = run.lowered.earlier or run.lowered.module
    earlier_names = _names_before_passes(run.lowered.module, earlier)
    before_passes = {old: by_node[new] for new, old in earlier_names.items() if new in by_node}
    # Before and after the passes alike, a graph can hold something that eager mode or float64 cannot run.
    for module, named in ((earlier, before_passes), (run.lowered.module, by_node)):
        with plain_arithmetic(), contextlib.suppress(NoReference):  # if neither runs, the figures stay blank
            _add_accumulated(*_record(run, module, named))
            break
    covered = {node for each in run.statuses.values() if isinstance(each, Right) for node in each.computed}
    # A write to an input has no buffer, so its status goes to the kernel that made the write.
    loose = {node: status for node, status in run.statuses.items() if node.name not in by_node}
    for row in rows:
        own = [run.statuses[row.node]] if row.node in run.statuses else []
        _add_status(row, own + [loose[node] for node in row.kernel.origins if node in loose], covered)
    return rows


def _add_status(row: Row, own: list[Status], covered: set[Node]) -> None:
    """Add the kernel judge's verdict to a row. `covered` holds the nodes that went into a buffer that is right."""
    shown, size = row.shown, row.shown.size or _size(row.value)
    if against := next((each.reason for each in own if isinstance(each, Outside)), None):
        shown.local_verdict, shown.local_excess = decide([against]), against.facts.get("effect", 0.0)
        shown.size, shown.local_error = size, shown.local_excess * size
    elif row.node and own and isinstance(own[0], Right):
        shown.local_verdict = decide([Same.BITS() if shown.difference == 0 else Rounding.KERNEL_BY_KERNEL()])
        shown.size, shown.local_error, shown.allowance = size, 0.0, own[0].width * size
    else:
        work = (each for each in row.kernel.origins if each.op == "call_function" and not provenance.is_view(each))
        shown.is_partial_result = covered.issuperset(work)


def _names_before_passes(module: GraphModule, before_passes: GraphModule) -> dict[str, str]:
    """Map each node's name to the name that it had before the passes.

    Most nodes keep their names. A node that replaces another is recognised by a user that both have had.
    """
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


def _with_copies(tape: Tape, places: list[Place]) -> tuple[Tape, dict[Place, Ref]]:
    """Return a tape that also copies the value at each place, which a later step may overwrite, and the copies."""
    longer, copies, after = Tape(list(tape.storages), gap=tape.gap), {}, defaultdict(list)
    for step, ref in places:
        after[step].append(ref)
    for step in tape.steps:
        longer.steps.append(step)
        for ref in after.get(step, ()):
            strides = torch.empty(ref.shape, device="meta").stride()
            copies[step, ref] = Ref(len(longer.storages), ref.dtype, ref.shape, strides, 0)
            longer.storages.append(
                Storage(ref.numel * ref.dtype.itemsize, ref.dtype, tape.storages[ref.storage].device)
            )
            longer.steps.append(Step(_CLONE, {"self": ref}, results=(copies[step, ref],)))
    return longer, copies


def _in_lockstep(tape: Tape, places: list[Place], *variations: Variation) -> Iterator[tuple[Place, list[torch.Tensor]]]:
    longer, copies = _with_copies(tape, places)
    replay, ordinary = Replay(longer), [place for place in places if place[1].numel <= _HUGE]
    wanted = [copies[place] for place in ordinary]
    for values in zip(*(replay.run(variation, wanted) for variation in variations), strict=True):
        yield ordinary[values[0][0]], [value for _, value in values]
        release_pages()
    # Huge values, such as the gradient of an embedding, fit in memory for only one replay at a time.
    huge, disk = [place for place in places if place[1].numel > _HUGE], DiskStore()
    wanted = [copies[place] for place in huge]
    runs = [{n: disk.offload(value) for n, value in replay.run(variation, wanted)} for variation in variations]
    for n, place in enumerate(huge):
        yield place, [run[n] for run in runs]
        release_pages()


def _add_accumulated(tape: Tape, rows: dict[Place, Row]) -> None:
    variations = (_AsEager(), _AsEager(), Variation(), Variation())
    for place, (eager, eager_again, wide, wide_again) in _in_lockstep(tape, list(rows), *variations):
        row, compiled = rows[place], rows[place].value.to(wide.device, place[1].dtype)
        row.shown.size = _size(wide)
        row.shown.eager_error, row.shown.compiled_error = _rms(eager, wide), _rms(compiled, wide)
        row.shown.difference = _rms(compiled, eager)
        repeats = {"eager": same_bits(eager, eager_again), "float64": same_bits(wide, wide_again)}
        row.unrepeatable += [side for side, same in repeats.items() if not same]
    _add_growth(tape, rows)


def _add_growth(tape: Tape, rows: dict[Place, Row]) -> None:
    """Follow the largest relative difference that flows into each storage."""
    stored = defaultdict(list)
    for (step, ref), row in rows.items():
        stored[step].append((ref.storage, row.shown))
    arriving: dict[int, float] = {}
    for step in tape.steps:
        inherited = max((arriving.get(ref.storage, 0.0) for ref in step.sources), default=0.0)
        arriving.update({ref.storage: inherited for ref in step.outputs})
        for storage, shown in stored.get(step, ()):
            arriving[storage] = _relative_difference(shown)
            shown.growth = arriving[storage] / inherited if 0 < inherited < math.inf else 0.0


def _relative_difference(shown: Intermediate) -> float:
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
