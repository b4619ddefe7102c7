"""Turns the kernel check's findings into a table, and finds the one wrong operator within a fused kernel."""

import torch
from torch.fx import Node

from torchverdict.candidates.candidate import DEFAULT
from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe
from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import taps
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.graphs.cotangents import ready_to_cut
from torchverdict.graphs.program import Program
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.judge.kernels.plan import plan_of
from torchverdict.judge.kernels.stored_values import Outside, Right, Status
from torchverdict.locating.search_result import FaultyStep, SearchResult, unless_it_fails
from torchverdict.reasons import Cause, Rounding
from torchverdict.results import Misfit
from torchverdict.verdict import decide

_UNFUSED = Recipe(settings=tuple((INDUCTOR + name, value) for name, value in taps.SETTINGS_UNFUSED.items()))


def among_kernels(
    findings: KernelFindings, is_backward: bool, programs: list[Program], snapshot: Snapshot
) -> SearchResult:
    wrong = findings.wrong_buffer()
    with_backward = wrong[0].is_backward if wrong else is_backward
    graphs = [each for each in findings.statuses if with_backward or not each.is_backward]
    # A graph that has run before may be the last to have been judged.
    graphs.sort(key=lambda each: bool(wrong and each is wrong[0]))
    found = SearchResult([row for graph in graphs for row in _rows(graph, findings)])
    if wrong is None:
        return found
    graph, stored, status = wrong
    work = status.work[::-1]
    program = next((each for each in programs if each.nodes_behind(work)), None)
    if program and len(set(map(provenance.origin_call_of, work))) > 1:
        work = unless_it_fails(lambda: _wrong_when_unfused(program, work, graph.is_backward, snapshot)) or work
    ops = list(dict.fromkeys(map(provenance.op_of, reversed(work))))
    language = "C++" if getattr(provenance.first_result(stored), "is_cpu", True) else "Triton"
    cause = Cause.KERNEL(language=language, ops=ops, doing="")
    is_placed = len(set(map(provenance.source_of, work))) == 1
    found.faulty = FaultyStep(
        DEFAULT.stage_at(Level.KERNELS), [cause], work, ops, program, _code(graph, stored), is_placed
    )
    found.faulty.may_follow_from_pass = bool(provenance.written_by(stored))
    return found


def _rows(graph: Lowered, findings: KernelFindings) -> list[Misfit]:
    alike = [each for each in findings.statuses if each.is_backward == graph.is_backward]
    label = ("backward" if graph.is_backward else "forward") + (f" {alike.index(graph) + 1}" if alike[1:] else "")
    buffers = {each.write or each.node: each.name for own in plan_of(graph).layout.buffers.values() for each in own}
    statuses = findings.statuses[graph].items()
    covered = {node for _, status in statuses if isinstance(status, Right) for node in status.computed}
    # A partial result, such as the sum behind a variance, is judged as part of the buffers that are made from it.
    own = ((node, status) for node, status in statuses if status or provenance.producer_of(node) not in covered)
    return [_row(label, buffers.get(node, node.name), node, status) for node, status in own]


def _row(graph: str, name: str, node: Node, status: Status) -> Misfit:
    nodes = status.work if isinstance(status, Outside) else sorted(status.computed) if status else []
    work = [each for each in nodes if not provenance.is_view(each)] or [node]
    row = Misfit(graph, name, list(dict.fromkeys(map(provenance.op_of, work))), provenance.source_of(work[-1]), None)
    if isinstance(status, Right):
        row.verdict, row.misfit, row.resolution = decide([Rounding.KERNEL_BY_KERNEL()]), 0.0, status.width
    elif status:
        row.verdict, row.misfit = decide([status.reason]), status.reason.facts.get("effect")
    return row


def _wrong_when_unfused(program: Program, work: list[Node], is_backward: bool, snapshot: Snapshot) -> list[Node]:
    """Compile the kernel's operators alone, each with its own buffer, and list the wrong ones, the last first."""
    part = ready_to_cut(program, is_backward).keeping([node.name for node in program.nodes_behind(work)])
    with taps.storing_every_node():
        wrong = kernel_findings(part, _UNFUSED, is_backward, snapshot).wrong_buffer()
    return wrong[2].work[::-1] if wrong else []


def kernel_findings(part: Program, recipe: Recipe, is_backward: bool, snapshot: Snapshot) -> KernelFindings:
    """Compile a part of a graph alone, run it, and judge its kernels."""
    judge = KernelJudge(snapshot)
    with part.modes.restored():
        arguments = part.arguments()
        built = part.origin.built_alone(arguments, recipe, part.module)
        with taps.collecting(judge), torch.random.fork_rng():
            results = built(*arguments)
            if is_backward:
                part.backward(results)
    return judge.findings


def _code(graph: Lowered, stored: Node) -> str:
    """Return the code that stores a node. Several C++ loops share one function, which is kept with the first."""
    graph.add_code()
    layout = plan_of(graph).layout
    own = (kernel for kernel, buffers in layout.buffers.items() if any(stored in (b.node, b.write) for b in buffers))
    kernel = next(own, None) or next((each for each in reversed(graph.kernels) if stored in each.origins), None)
    earlier = graph.kernels[: graph.kernels.index(kernel) + 1] if kernel else []
    return next((each.code for each in reversed(earlier) if each.name), "")
