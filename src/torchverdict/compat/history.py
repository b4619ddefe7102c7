"""The versions that a graph goes through under Inductor's passes, which change it in place."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torchverdict.compat import provenance


class Definition(NamedTuple):
    """What a node was at one time. The node itself keeps its place in the source, even after it has been erased."""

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
        """Return a text that is equal for the same call on nodes of the same names."""
        return repr((self.target, self.args, dict(self.kwargs)))


class Match(NamedTuple):
    pattern: str
    nodes: list[Node]


@dataclass
class Version:
    """A graph after one pass."""

    # As in "pass remove_noop_ops". It is empty for the first version, and after work that Inductor gives no name.
    made_by: str
    # By the names of the nodes, in the graph's order.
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


class History:
    """Tells graphs apart by the names of their inputs, which no pass changes."""

    def __init__(self, copy_inputs: Callable[[list[Any]], list[Any]]) -> None:
        self.versions: dict[tuple[str, ...], list[Version]] = {}
        # Of the graphs that were run.
        self.inputs: dict[tuple[str, ...], list[Any]] = {}
        self._copy_inputs = copy_inputs
        self._matches: list[Match] = []

    def add(self, module: GraphModule, made_by: str) -> None:
        """Keep the graph as it is now, unless it has not changed."""
        known, version = self.versions.setdefault(_input_names(module), []), Version.of(module, made_by)
        if not known or list(known[-1].definitions.values()) != list(version.definitions.values()):
            version.matches, self._matches = self._matches, []
            known.append(version)

    def add_match(self, pattern: str, nodes: list[Node]) -> None:
        self._matches.append(Match(pattern, list(nodes)))

    def add_inputs(self, module: GraphModule, inputs: list[Any]) -> None:
        self.inputs.setdefault(_input_names(module), self._copy_inputs(inputs))

    def inputs_for(self, names: tuple[str, ...]) -> list[Any] | None:
        """Return a graph's inputs, if they are known. The joint graph takes those of the forward and backward ones."""
        if names in self.inputs:
            return self.inputs[names]
        known = {
            name: value for own in reversed(self.inputs) for name, value in zip(own, self.inputs[own], strict=True)
        }
        is_joint = any(set(own) < set(names) for own in self.inputs)
        # Without a backward pass there are no cotangents, and what follows from them is left out.
        return [known.get(name, UNKNOWN) for name in names] if is_joint else None


UNKNOWN = object()


def _input_names(module: GraphModule) -> tuple[str, ...]:
    return tuple(node.name for node in module.graph.find_nodes(op="placeholder"))
