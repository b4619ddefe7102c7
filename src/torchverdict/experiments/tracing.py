"""Runs a call, or a cut-down program, with its kernels tapped, and boils that down to plain data."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.candidates.recipes import Level, Recipe, Variant
from torchverdict.checking.runs.twins import Role, role
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat import autograd, dynamo, inductor, passes, provenance, taps
from torchverdict.compat.lowered import Kernel, Lowered
from torchverdict.context import holding
from torchverdict.experiments import intermediates
from torchverdict.experiments.call import Call
from torchverdict.experiments.recording import Checksums, Recording
from torchverdict.graphs.program import Program
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost
from torchverdict.results import Trace
from torchverdict.tape import free_memory
from torchverdict.verdict import Verdict


@dataclass
class Suspect:
    """A kernel that is wrong on its own inputs."""

    # Its position in the trace, and its graph's among those of the call.
    row: int
    graph: int
    # Names in Dynamo's graph.
    nodes: set[str]
    code: str


@dataclass
class Traced:
    trace: Trace
    suspects: list[Suspect] = field(default_factory=list)
    fired: list[str] = field(default_factory=list)


class Tracing:
    """It compiles the whole call again, so it waits until it is needed, or no longer holds up the place."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._wait: Callable[[], Traced | Lost] | None = None

    def start(self) -> Callable[[], Traced | Lost]:
        """It goes on in the background."""
        if not any(graph.candidate.has_kernels for graph in self._call.graphs):
            return lambda: Lost("no graph went through Inductor")
        if self._wait is None:
            self._call.progress("comparing every intermediate")
            self._wait = forks.start(lambda: _trace(self._call))
        return self._wait

    def result(self) -> Traced | Lost:
        return self.start()()

    def suspects_in(self, program: Program) -> list[set[str]]:
        """The nodes of its kernels that are wrong on their own inputs, the worst first."""
        if isinstance(result := self.result(), Lost):
            return []
        worst = sorted(result.suspects, key=lambda each: -result.trace.intermediates[each.row].local_excess)
        return [each.nodes for each in worst if self._call.graphs[each.graph] is program.origin]


def _trace(call: Call) -> Traced:
    first, second = Recording(call.check.snapshot), Checksums()
    with contextlib.ExitStack() as stack:
        # Noting costs time, and a bug's passes are found on a small part of the graph.
        fired = [] if call.finding.verdict is Verdict.BUG else stack.enter_context(passes.noting())
        comparison = call.compare(Recipe(), first)
    real = {ruling.pair.name: ruling.pair.compiled for ruling in call.outcome.rulings}
    # With other random numbers it is not meant to.
    matches = call.check.drew_other_numbers or not any(
        dataclasses.replace(pair, eager=real.get(pair.name, pair.eager)).differs for pair in comparison.pairs
    )
    del comparison
    call.compare(Recipe(), second)
    free_memory.give_back()
    traced = Traced(Trace(matches_real_run=matches), fired=fired)
    counts: Counter[bool] = Counter()
    for run, checksums in zip(first.graph_runs, second.runs, strict=False):
        counts[run.lowered.is_backward] += 1
        label = f"{'backward' if run.lowered.is_backward else 'forward'} {counts[run.lowered.is_backward]}"
        with quiet():
            rows = intermediates.compare_run(run, label, checksums, call.finding.called_from)
        for row in rows:
            _add_row(traced, row, call.graphs.index(run.lowered.owner))  # type: ignore[arg-type]
    return traced


def _add_row(traced: Traced, row: intermediates.Row, graph: int) -> None:
    position = len(traced.trace.intermediates)
    traced.trace.intermediates.append(row.shown)
    for side in row.unrepeatable:
        traced.trace.first_unrepeatable.setdefault(side, position)
    if row.shown.local_verdict is Verdict.BUG:
        nodes = set(filter(None, map(provenance.dynamo_node_of, row.kernel.origins)))
        traced.suspects.append(Suspect(position, graph, nodes, row.kernel.code))


@dataclass
class KernelOutline:
    is_backward: bool
    is_library_call: bool
    # As eager mode knows them, and as they are after decompositions and passes.
    ops: list[str]
    code: str


def outline_kernels(program: Program, recipe: Recipe, backward: bool) -> list[KernelOutline]:
    """Empty if they cannot be generated. They only refine a cause, and the report then shows no code."""
    outlines = forks.run(lambda: _outline(program, recipe, backward)) if program.origin.candidate.has_kernels else []
    return [] if isinstance(outlines, Lost) else outlines


class _Graphs(taps.Sink):
    def __init__(self) -> None:
        self.lowered: list[Lowered] = []

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        self.lowered.append(graph)


def _outline(program: Program, recipe: Recipe, backward: bool) -> list[KernelOutline]:
    graphs = _Graphs()
    compiled = dynamo.compile_apart(program.function(), program.origin.compile_options)
    with quiet(), holding(role, Role.COMPILED_TWIN), program.modes.restored():
        with inductor.building(Recipe(Level.DYNAMO)):
            compiled(*program.arguments())
        with inductor.running(Variant(tapped=True, recipe=recipe)), taps.collecting(graphs), autograd.on_this_thread():
            results = compiled(*program.arguments())
            outputs = [each for each in results if getattr(each, "grad_fn", None) is not None]
            if backward and outputs:
                torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    return [
        KernelOutline(lowered.is_backward, kernel.is_library_call, _ops_of(kernel), kernel.code)
        for lowered in graphs.lowered
        for kernel in lowered.kernels
    ]


def _ops_of(kernel: Kernel) -> list[str]:
    work = [node for node in kernel.origins if not provenance.is_view(node)]
    names = [*map(provenance.original_op, work), *(provenance.op_name(node.target) for node in work)]
    return list(dict.fromkeys(filter(None, names)))
