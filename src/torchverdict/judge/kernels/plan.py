"""When each buffer of a graph is judged, what that reads, and so how long each value is kept. It is made once."""

import operator
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.draws import DrawSite, draw_sites, may_draw
from torchverdict.judge.kernels.layout import Layout, adds_by_index, rule_at
from torchverdict.judge.kernels.node_facts import NodeFacts
from torchverdict.judge.kernels.slabs import Slab


@dataclass
class Needs:
    """The nodes that take part in judging one stored tensor."""

    read: set[Node] = field(default_factory=set)
    computed: set[Node] = field(default_factory=set)


class Plan:
    """What is needed to judge each buffer of a graph, and how long each value must be kept for that."""

    def __init__(self, graph: Lowered) -> None:
        self.layout, self._loads = Layout(graph), graph.loads
        self.facts = {node: NodeFacts(node) for node in self.layout.order}
        self.numbers = {kernel: n for n, kernel in enumerate(graph.own_kernels)}
        # What is judged once the graph has run counts as stored by a kernel with this number.
        self.end = len(self.numbers)
        self._stored_by = {
            each.node: each for buffers in self.layout.buffers.values() for each in buffers if not each.write
        }
        self.draws: list[DrawSite] = draw_sites(graph)
        # A wrapper that saves a generator's state gives that first, on the CPU.
        drawing = (each for node in self.layout.order if may_draw(node) for each in (node, *node.all_input_nodes[:1]))
        examples = map(provenance.first_result, drawing)
        self.random_devices = {example.device for example in examples if example is not None}
        self.generators = {n: graph.generator_at(n) for n in self.layout.order if rule_at(n).draws_from_seed}
        # Calls that run the same code as in eager mode, and must not be made twice. Only their operands count.
        self.trusted = {node for node in self.layout.order if _is_trusted(node, self.layout, graph)}
        self.needs: dict[Node, Needs] = {}
        # For each node, the number of the last kernel that needs its value to be judged.
        self.last_reader: dict[Node, int] = defaultdict(int)
        for kernel, buffers in self.layout.buffers.items():
            for buffer in buffers:
                self._add(buffer.node, self.numbers[kernel])
        for node in (*self.layout.loose_outputs, *self.layout.written_inputs):
            self._add(node, self.end)
        for site in () if graph.is_backward else self.draws:
            self.last_reader[site.node] = self.end
            for node in filter(None, (site.node, site.seed)):
                self._add(node, self.end)
        # Nodes for which there can be no sharp bounds, and those that are judged together with one.
        vague = set(filter(_is_vague, self.layout.order))
        self.vague = vague.union(
            *(each.computed for each in self.needs.values() if not vague.isdisjoint(each.computed))
        )
        # Cached by a run's sizes, a node and its target. Finding slabs takes longer than judging a small tensor.
        self.slabs: dict[tuple[object, Node, Node], list[Slab]] = {}

    def _add(self, target: Node, number: int) -> None:
        needs = self.needs.setdefault(target, Needs())
        waiting = [target]
        if write := self.layout.last_write(target):
            waiting.append(write)
            self._follow(needs, waiting, number, write, provenance.base_of(target), is_loaded=True)
        while waiting:
            if (node := waiting.pop()) not in needs.computed:
                needs.computed.add(node)
                reader = provenance.call_of(node)
                for source in provenance.sources_of(node):
                    self._follow(needs, waiting, number, reader, source, (reader, source) in self._loads)
        for node in needs.read:
            self.last_reader[node] = max(self.last_reader[node], number)

    def _follow(
        self, needs: Needs, waiting: list[Node], number: int, reader: Node, node: Node, is_loaded: bool
    ) -> None:
        """Add to `needs` every path that `Registers` may take to an operand."""
        needs.read.add(node)
        buffer = self._stored_by.get(node)
        is_there = buffer is not None and self.numbers[buffer.kernel] < number and not buffer.is_without_bias
        # A kernel that reuses a value it has stored may still have it in a register.
        may_be_computed = not is_loaded or (buffer and not needs.computed.isdisjoint(buffer.kernel.origins))
        if write := self.layout.last_write(node, reader):
            needs.read.add(write)
            waiting.append(write)
            self._follow(needs, waiting, number, write, provenance.base_of(node), is_loaded=True)
        elif buffer and is_there and (buffer.kernel.is_library_call or not may_be_computed):
            pass
        elif provenance.picks_view(node):
            needs.computed.add(node)
            for source in node.all_input_nodes:
                self._follow(needs, waiting, number, reader, source, is_loaded)
        else:
            waiting.append(node)


def _is_vague(node: Node) -> bool:
    """Tell whether the node may stay unjudged even if it is right, as flex attention does on very few rows."""
    has_own_order = adds_by_index(node) or provenance.is_flex_attention(node) or rule_at(node).has_short_sums
    return has_own_order or provenance.is_only_lowered(node)


def _is_trusted(node: Node, layout: Layout, graph: Lowered) -> bool:
    if node.target is operator.getitem:
        is_state = provenance.saves_random_state(source := node.all_input_nodes[0]) and node.args[1] == 0
        return bool(is_state) or _is_trusted(source, layout, graph)
    if provenance.is_random_wrapper(node):
        return not dispatch.is_pytorchs(provenance.unwrapped(node)[0])
    if isinstance(op := provenance.operator_of(node), dispatch.Operator):
        return rule_at(node).is_seed or (node in layout.library_calls and not dispatch.is_pytorchs(op))
    # The kernels of a nested graph are judged by themselves.
    is_followed = not provenance.runs_graph(node) or graph.calls_nested_graphs
    return isinstance(op, dispatch.HigherOrderOperator) and node in layout.library_calls and is_followed


_plans: weakref.WeakKeyDictionary[Lowered, Plan] = weakref.WeakKeyDictionary()


def plan_of(graph: Lowered) -> Plan:
    if graph not in _plans:
        _plans[graph] = Plan(graph)
    return _plans[graph]
