"""Judges the kernels of one graph while it runs, and adds up what is found for a whole phase of a call."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Kernel, LibraryCall, Lowered
from torchverdict.compat.runtime import devices
from torchverdict.judge.kernels.draws import Draw, DrawSite, GraphDraws, copies_of, may_draw
from torchverdict.judge.kernels.intervals import Unbounded
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.memory import KeepStorage, RunMemory, Stored
from torchverdict.judge.kernels.registers import EstimatedRegisters
from torchverdict.judge.kernels.stored_values import Attempt, BufferJudge, Outside, Right, Status
from torchverdict.judge.reference.precision import is_narrow, unit
from torchverdict.reasons import Fault, Reason
from torchverdict.results import KernelCheck

# On a GPU, buffers and their inputs are held until this many bytes await an answer, and then the host syncs.
_MOST_UNANSWERED_BYTES = 256 << 20
# Keyed by the node that made a buffer or last wrote to it.
Statuses = dict[Node, Status]


@dataclass
class KernelFindings:
    """The kernel check's findings on the graphs that ran in one phase of a call."""

    # The reason against the first wrong kernel. Those after it are not judged.
    fault: Reason | None = None
    # The reason against the first kernel that fits none of the roundings tried, while others remain untried.
    doubt: Reason | None = None
    # Why some graphs ran without being judged, as one of the terms in `sentences`.
    unseen: str | None = None
    right: set[Node] = field(default_factory=set)
    not_judged: set[Node] = field(default_factory=set)
    # Not shown right, and nothing could show it: eager mode has no such operator, or it may round in any order.
    vague: set[Node] = field(default_factory=set)
    # Nodes that are right only if they flushed a subnormal argument to zero.
    flushed: set[Node] = field(default_factory=set)
    # Keyed by whether a library call stored the tensor. Those repeat exactly, and would mask the generated kernels'.
    resolutions: dict[bool, list[float]] = field(default_factory=dict)
    # The random numbers of each run of a graph, in order, for each device on which it may draw.
    draws: list[list[GraphDraws]] = field(default_factory=list)
    # The status of each buffer of each graph, in its latest run.
    statuses: dict[Lowered, Statuses] = field(default_factory=dict)
    # Whether the check continues after a wrong buffer, which then shows in `statuses` but not as `fault`.
    goes_on: bool = False

    @property
    def are_all_right(self) -> bool:
        return not (self.fault or self.doubt or self.unseen or self.not_judged or self.vague)

    def wrong_buffer(self) -> tuple[Lowered, Node, Outside] | None:
        """Return the graph, the node and the status of the buffer that `fault` is about."""
        found = ((graph, node, status) for graph, own in self.statuses.items() for node, status in own.items())
        return next(((g, n, it) for g, n, it in found if isinstance(it, Outside) and it.reason is self.fault), None)

    def summary(self) -> KernelCheck | None:
        if self.fault or self.unseen or not (self.right and self.resolutions):
            return None
        resolution = max(map(statistics.median, self.resolutions.values()))
        left = self.not_judged | self.vague
        return KernelCheck(len(self.right - left), len(self.right | left), resolution)

    def after(self, forward: "KernelFindings", is_fault_known: bool) -> "KernelFindings":
        """Return these findings of a backward pass, with what stands against the forward pass that fed it."""
        return dataclasses.replace(
            self,
            fault=self.fault if is_fault_known else forward.fault or self.fault,
            doubt=forward.doubt or self.doubt,
            unseen=forward.unseen or self.unseen,
            not_judged=forward.not_judged | self.not_judged,
            vague=forward.vague | self.vague,
            flushed=forward.flushed | self.flushed,
            statuses=forward.statuses | self.statuses,
        )


def names_of(nodes: set[Node]) -> list[str]:
    return sorted(set(map(provenance.op_of, nodes)))


class GraphCheck:
    """Judges each kernel of one run just after it ran, without changing the program's memory or generators."""

    def __init__(self, graph: Lowered, inputs: list[Any], findings: KernelFindings, keep_storage: KeepStorage) -> None:
        self._memory = RunMemory(graph, inputs, keep_storage)
        self._plan, self._findings = self._memory.plan, findings
        self._statuses = findings.statuses.setdefault(graph, {})
        if not findings.fault:
            self._statuses.clear()
        self._reports_draws = not (graph.is_backward or graph.name)
        self._judge = BufferJudge(self._memory, graph.computes_plainly)
        self._unanswered: list[tuple[Stored, Attempt | None]] = []
        self._unanswered_bytes = 0
        self._right: set[Node] = set(self._plan.trusted)
        self._uncleared: set[Node] = set()
        self._seen: set[Node | None] = set()
        self._draws = {device: _unused_generator(device) for device in self._plan.random_devices}

    def after_kernel(self, kernel: Kernel, buffers: dict[str, torch.Tensor], call: LibraryCall | None) -> None:
        if self._draws and kernel.is_library_call and any(map(may_draw, kernel.origins)):
            self._note_state(provenance.producer_of(kernel.origins[-1]))
        self._start_judging(self._memory.add(kernel, buffers), call)
        if all(each.value.is_cpu for each, _ in self._unanswered) or self._unanswered_bytes > _MOST_UNANSWERED_BYTES:
            self._finish_judging()
            self._memory.release_through(self._plan.numbers[kernel])

    def before_reuse(self, buffer: torch.Tensor) -> None:
        self._memory.copy_before_reuse(buffer)

    def finish(self, outputs: list[Any]) -> None:
        self._start_judging(self._memory.at_end(outputs))
        self._finish_judging()
        layout, findings = self._plan.layout, self._findings
        findings.right |= layout.rounding & self._right
        # The kernels after a wrong one were skipped on purpose, and do not count as unjudged.
        left = (
            set()
            if findings.fault
            else self._uncleared | (layout.rounding | layout.discrete_results - self._seen) - self._right
        )
        findings.vague |= left & self._plan.vague
        findings.not_judged |= left - self._plan.vague
        if self._reports_draws:
            findings.draws.append(self._drawn())

    def _start_judging(self, buffers: list[Stored], call: LibraryCall | None = None) -> None:
        for stored in buffers:
            self._seen |= {stored.node, stored.write}
            if rule_at(stored.node).is_seed:
                self._draws[stored.value.device].seeds[stored.node.name] = stored.value.clone()
            if (
                stored.value.numel()
                and not self._findings.fault
                and (stored.write or stored.node) not in self._plan.trusted
            ):
                if call and (right := self._judge.by_arguments(stored, call)):
                    self._record(stored, right)
                    continue
                self._unanswered.append((stored, self._judge.attempt(stored)))
                self._unanswered_bytes += stored.value.nbytes

    def _finish_judging(self) -> None:
        unanswered, self._unanswered, self._unanswered_bytes = self._unanswered, [], 0
        answers = iter(devices.read_all([attempt[0] for _, attempt in unanswered if attempt]))
        for stored, attempt in unanswered:
            if not self._findings.fault:
                self._record(stored, attempt[1] if attempt and next(answers) else self._judge.judge(stored))

    def _record(self, stored: Stored, status: Status) -> None:
        findings, value = self._findings, stored.value
        self._statuses[stored.write or stored.node] = status
        if isinstance(status, Right):
            self._right |= status.computed
            findings.flushed |= status.flushed
            if value.is_floating_point():
                # On top of the width, a fault must be this large to move one element across a rounding boundary.
                resolution = status.width + 2 * unit(value.dtype) / value.numel()
                findings.resolutions.setdefault(stored.is_from_library, []).append(resolution)
        elif status and status.reason.is_a(Fault) and not findings.goes_on:
            findings.fault = status.reason
        else:
            findings.doubt = findings.doubt or (status.reason if status else None)
            self._uncleared.add(provenance.producer_of(stored.write or stored.node))

    def _note_state(self, call: Node) -> None:
        if (source := provenance.random_state_of(call)) in self._memory.generators:
            generator, before = self._memory.generators[source], self._memory.values[source]
            # Each result of the call is reported as a separate kernel.
            is_new = all(each.node is not call for draws in self._draws.values() for each in draws.draws)
            if is_new and generator.device in self._draws and not torch.equal(generator.get_state(), before):
                sizes = provenance.real_sizes(call, self._memory.symbols)
                self._draws[generator.device].draws.append(Draw(call, state=before, sizes=sizes))
        for device, draws in self._draws.items():
            if not torch.equal(state := devices.default_generator(device).get_state(), draws.end):
                self._memory.random_states[call], draws.end = draws.end, state
                if not rule_at(call).is_seed and all(site.source is not call for site in self._plan.draws):
                    sizes = provenance.real_sizes(call, self._memory.symbols)
                    draws.draws.append(Draw(call, state=self._memory.random_states[call], sizes=sizes))

    def _drawn(self) -> list[GraphDraws]:
        for site in self._plan.draws:
            if (draw := self._draw_at(site)) and draw.values is not None and draw.values.device in self._draws:
                self._draws[draw.values.device].draws.append(draw)
        for device, draws in self._draws.items():
            draws.end = devices.default_generator(device).get_state()
        return [each for each in self._draws.values() if each.draws or not torch.equal(each.start, each.end)]

    def _draw_at(self, site: DrawSite) -> Draw | None:
        memory, example = self._memory, provenance.first_result(site.node)
        assert example is not None
        registers, stored = EstimatedRegisters(memory, site.node), memory.values.get(site.node)
        try:
            values = registers.compute(site.node, site.node).low if stored is None else stored
            seed = None if site.seed is None else int(registers.compute(site.seed, site.seed).low)
        except Unbounded:
            return None
        are_stored = not (is_narrow(example.dtype) and self._seen.isdisjoint(copies_of(site.node)))
        return Draw(site.node, values.to(example.dtype, copy=True), site.is_whole, seed, are_stored=are_stored)


def _unused_generator(device: torch.device) -> GraphDraws:
    state = devices.default_generator(device).get_state()
    return GraphDraws(device, state, state)
