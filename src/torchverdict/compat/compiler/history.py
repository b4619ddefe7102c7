"""The versions that a graph goes through under Inductor's passes, which change it in place."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torchverdict.compat.capture import provenance


class Definition(NamedTuple):
    """A node's target and arguments at one time. The node keeps its source location, even after it has been erased."""

    node: Node
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def sources(self) -> list[str]:
        """List the names of the nodes among its arguments, in order."""
        found: list[str] = []
        map_arg((self.args, self.kwargs), lambda each: found.append(each.name))
        return found

    @property
    def text(self) -> str:
        """Return a string that is equal for the same call on nodes of the same names."""
        return repr((self.target, self.args, dict(self.kwargs)))


class Match(NamedTuple):
    """One application of a pattern, with the nodes that it matched."""

    pattern: str
    nodes: list[Node]


@dataclass
class Version:
    """A graph after one pass."""

    # The pass, as in "pass remove_noop_ops". Empty for the first version, and after changes outside a named pass.
    made_by: str
    # Keyed by node name, in the graph's order.
    definitions: dict[str, Definition]
    constants: dict[str, Any]
    # The patterns that were applied since the version before.
    matches: list[Match] = field(default_factory=list)

    @classmethod
    def of(cls, module: GraphModule, made_by: str = "") -> "Version":
        nodes = list(module.graph.nodes)
        definitions = {node.name: Definition(node, node.target, node.args, node.kwargs) for node in nodes}
        named = (node for node in nodes if node.op in ("get_attr", "call_module"))
        return cls(made_by, definitions, {node.name: provenance.constant_of(node) for node in named})


# A graph's placeholders, which identify it because no pass replaces them. Another graph may use the same names.
Inputs = tuple[Node, ...]
# Stands for the cotangents where no backward pass was run.
UNKNOWN = object()


class History:
    """The versions of each graph in one build, and the inputs that the graphs were run on."""

    def __init__(self, copy_inputs: Callable[[list[Any]], list[Any]]) -> None:
        self.versions: dict[Inputs, list[Version]] = {}
        # Copies of the inputs of the graphs that were run, in the order of the runs.
        self.inputs: dict[Inputs, list[Any]] = {}
        self._copy_inputs = copy_inputs
        self._matches: list[Match] = []

    def add(self, module: GraphModule, made_by: str) -> None:
        """Keep the graph as it is now, unless it has not changed."""
        known, version = self.versions.setdefault(_inputs_of(module), []), Version.of(module, made_by)
        if not known or list(known[-1].definitions.values()) != list(version.definitions.values()):
            version.matches, self._matches = self._matches, []
            known.append(version)

    def add_match(self, pattern: str, nodes: list[Node]) -> None:
        self._matches.append(Match(pattern, list(nodes)))

    def add_inputs(self, module: GraphModule, inputs: list[Any]) -> None:
        self.inputs.setdefault(_inputs_of(module), self._copy_inputs(inputs))

    def inputs_for(self, graph: Inputs) -> list[Any] | None:
        """Return a graph's inputs, if they are known.

        A graph that was not run takes them by name from those that were.
        """
        if graph in self.inputs:
            return self.inputs[graph]
        if not any({node.name for node in own} <= {node.name for node in graph} for own in self.inputs):
            return None
        given = (pair for own in reversed(self.inputs) for pair in zip(own, self.inputs[own], strict=True))
        by_name = {node.name: value for node, value in given}
        return [by_name.get(node.name, UNKNOWN) for node in graph]


def _inputs_of(module: GraphModule) -> Inputs:
    return tuple(module.graph.find_nodes(op="placeholder"))
