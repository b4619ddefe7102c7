"""Which buffer holds which node of a graph, and which loops compute it. That is the same in every run."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Kernel, Lowered
from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS
from torchverdict.operators.rule import SUMS, Kind, Rule
from torchverdict.operators.table import rule_of


@dataclass(frozen=True)
class Buffer:
    """A variable of the wrapper, just after a kernel has given it the value of a node."""

    name: str
    kernel: Kernel
    node: Node
    # The last node that has mutated it by then, if any has.
    write: Node | None = None
    # On a GPU, a convolution's buffer lacks the bias, which the next kernel adds.
    is_without_bias: bool = False


class Layout:
    """The mapping between a lowered graph's nodes and its buffers, loops and in-place writes."""

    def __init__(self, graph: Lowered) -> None:
        provenance.pick_written_items(graph.module.graph)
        self.order = {node: n for n, node in enumerate(graph.module.graph.nodes)}
        self.inputs: list[Node] = list(graph.module.graph.find_nodes(op="placeholder"))
        self.library_calls = {
            node: each for each in reversed(graph.own_kernels) if each.is_library_call for node in each.origins
        }
        # The nodes that round, where a fault can be small. A fault in one that only moves or picks values is large.
        self.rounding = {n for n in self.order if provenance.works_on_floats(n) and rule_at(n).kind is not Kind.EXACT}
        self.rounding -= _unused(list(self.order))
        self._loops: dict[Node, set[tuple[Kernel, int]]] = defaultdict(set)
        for kernel in graph.own_kernels:
            for number, loop in enumerate(kernel.loops):
                for node in loop:
                    self._loops[node].add((kernel, number))
        # For each node that made a storage, the nodes that write to it, in order.
        self._writes: dict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for base in filter(
                functools.partial(self._may_write, node), map(provenance.base_of, provenance.written_by(node))
            ):
                self._writes[base].append(node)
        self.buffers: dict[Kernel, list[Buffer]] = {}
        for buffer in (buffers := list(self._named_buffers(graph.own_kernels))):
            self.buffers.setdefault(buffer.kernel, []).append(buffer)
            # Kernels that only read it may name it among their origins too.
            self._loops[buffer.node] = {each for each in self._loops[buffer.node] if each[0] is buffer.kernel}
        # Convolutions whose buffer is a kernel's copy of the library's result, in another layout.
        convolutions = {node for node in self.library_calls if rule_at(node).kind is Kind.CONVOLUTION}
        convolutions -= {each.node for each in buffers if each.is_without_bias}
        copies = (each.node for each in buffers if not each.kernel.is_library_call)
        self.rearranged = {node for node in copies if provenance.producer_of(node) in convolutions}
        # Nodes whose values show only when the graph has run, with their positions among its inputs or outputs.
        last_writes = [(self._writes[node][-1], n) for n, node in enumerate(self.inputs) if node in self._writes]
        self.written_inputs = {
            node if provenance.aliased_by(node) is self.inputs[n] else self.inputs[n]: n
            for node, n in last_writes
            if provenance.base_of(node) is self.inputs[n]
        }
        known = {*self.inputs, *(each.node for each in buffers)}
        leaves = dispatch.tree_leaves(graph.module.graph.output_node().args)
        outputs = {node: n for n, node in enumerate(leaves) if _is_tensor(node)}
        # A wrong view of a right buffer would show in no float, if the program only takes its argmax.
        visible = set() if graph.is_backward else {leaves[n] for n in provenance.visible_outputs(graph.module.graph)}
        self.loose_outputs = {
            node: n for node, n in outputs.items() if known.isdisjoint([node] if node in visible else _view_chain(node))
        }
        # Integers that leave the graph must be judged, since a few wrong ones look like near-ties.
        self.discrete_results = set(
            filter(_is_discrete, {*visible, *(node for node, _ in last_writes)} - {*self.inputs})
        )
        # Nodes whose results are rounded to their dtype before anything uses them.
        self.always_rounded = {node for node in self.order if self._is_always_rounded(node, graph)}

    def share_loop(self, first: Node, second: Node) -> bool:
        return not self._loops[first].isdisjoint(self._loops[second])

    def share_kernel(self, first: Node, second: Node) -> bool:
        return not {kernel for kernel, _ in self._loops[first]}.isdisjoint(kernel for kernel, _ in self._loops[second])

    def last_write(self, node: Node, reader: Node | None = None) -> Node | None:
        """Return the last node that writes to the storage of `node` after it, and before the reader if one is given."""
        end = self.order[reader] if reader else len(self.order)
        writes = self._writes.get(provenance.base_of(node), ()) if self._writes else ()
        return next((each for each in reversed(writes) if self.order[node] < self.order[each] < end), None)

    def _may_write(self, node: Node, base: Node) -> bool:
        """Tell whether the node may write to `base`. Inductor knows which buffers a user's Triton kernel writes."""
        kernel = self.library_calls.get(node) if isinstance(node.target, dispatch.HigherOrderOperator) else None
        return kernel is None or base.op == "placeholder" or base.name in kernel.buffers.values()

    def writes_to_inputs(self, kernel: Kernel) -> Iterator[tuple[Node, Node]]:
        """Yield each node of a library call that writes to an input of the graph, with that input."""
        for node in kernel.origins if kernel.is_library_call and self._writes else ():
            bases = map(provenance.base_of, provenance.written_by(node))
            yield from ((node, base) for base in bases if base.op == "placeholder")

    def _is_always_rounded(self, node: Node, graph: Lowered) -> bool:
        if node in graph.rounded or provenance.rounds_like_eager(node) or rule_at(node).kind in SUMS:
            return True
        return all(read in graph.loads and not self.share_kernel(node, read[0]) for read in _reads_of(node))

    def _operands_of_library_calls(self) -> Iterator[tuple[str, Node]]:
        for call, kernel in self.library_calls.items():
            sources = list(filter(_is_tensor, provenance.sources_of(call)))
            if len(sources) == len(kernel.operands) and call.target is not operator.getitem:
                yield from (
                    (each.buffer, node) for each, node in zip(kernel.operands, sources, strict=True) if each.buffer
                )

    def _named_buffers(self, kernels: list[Kernel]) -> Iterator[Buffer]:
        # A copy of an input in another layout is named after that input.
        nodes = {node.name: node for node in self.order if node.op == "call_function"}
        writers: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            for name in kernel.buffers:
                writers[name].append(kernel)
        named = {name: nodes.get(kernel.buffers[name] or "") for name, (*_, kernel) in writers.items()}
        has_buffer = set(named.values())
        for name, given in self._operands_of_library_calls():
            # A lowering has computed it straight into the layout that the library needs, and not noted what it is.
            is_made_once = name in writers and all(each.is_library_call for each in writers[name][1:])
            is_unnamed = is_made_once and named[name] is None and given not in has_buffer
            if is_unnamed and provenance.base_of(given) in writers[name][0].origins and given.op == "call_function":
                has_buffer.add(given)
                named[name] = given
        for name, (*earlier, kernel) in writers.items():
            node = named[name]
            if node is None and _leaves_out_bias(kernel):
                yield Buffer(name, kernel, kernel.origins[-1], is_without_bias=True)
            if node is None:
                continue
            write = self.last_write(node)
            # A generated kernel that writes to it next may run before the tap of the one that made it.
            if write and earlier and [*earlier, kernel][1].is_library_call and node in earlier[0].origins:
                yield Buffer(name, earlier[0], node)
            if write in (None, *kernel.origins):
                yield Buffer(name, kernel, node, write)


_NO_RULE = Rule()


def rule_at(node: Node) -> Rule:
    return rule_of(op) if isinstance(op := provenance.operator_of(node), dispatch.Operator) else _NO_RULE


def adds_by_index(node: Node) -> bool:
    """Tell whether the node adds to 16-bit values by index. Each term is then rounded, in an unspecified order."""
    accumulates, example = rule_at(node).accumulates, provenance.first_result(node)
    if accumulates is None or example is None or example.dtype not in SIXTEEN_BITS:
        return False
    return accumulates(provenance.arguments_of(node))


def _unused(nodes: list[Node]) -> set[Node]:
    """Return those of PyTorch's operators whose results nothing uses, or have no elements. They get no kernel."""
    unused: set[Node] = set()
    for node in reversed(nodes):
        is_plain = isinstance(node.target, dispatch.Operator) and dispatch.is_pytorchs(node.target)
        if is_plain and unused.issuperset(node.users) and not provenance.written_by(node):
            unused.add(node)
    return unused | {node for node in nodes if provenance.real_sizes(node, {}) == {0}}


def _is_tensor(item: object) -> bool:
    return isinstance(item, Node) and provenance.first_result(item) is not None


def _is_discrete(item: object) -> bool:
    example = provenance.first_result(item) if isinstance(item, Node) else None
    return example is not None and not (example.is_floating_point() or example.is_complex())


def _view_chain(node: Node) -> list[Node]:
    """List the node, and the chain of nodes that it is a view of."""
    return [node, *_view_chain(node.all_input_nodes[0])] if provenance.is_view(node) else [node]


def _reads_of(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each node that computes with this one, together with the view through which it reads it."""
    for user in node.users:
        if provenance.is_view(user) or user.target is operator.getitem:
            yield from _reads_of(user)
        elif user.op != "output":
            yield user, node


def _leaves_out_bias(kernel: Kernel) -> bool:
    """Tell whether the kernel is a convolution with a bias, whose library call gets only the input and the weight."""
    forward = (n for n in kernel.origins if rule_at(n).kind is Kind.CONVOLUTION and not rule_at(n).is_backward)
    return len(kernel.operands) == 2 and any(provenance.arguments_of(node).get("bias") for node in forward)
