"""Where a graph draws random numbers, and what one run of it drew. Any numbers are right, so they count as inputs."""

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.operators.rule import Kind


@dataclass(frozen=True)
class DrawSite:
    """One call of a random operator in the program, up to the last node that depends only on its random numbers."""

    # The node that draws, and the last one that its operator computes from that alone, such as dropout's mask.
    source: Node
    node: Node
    # Whether the operator ends at `node`, so that `node` is its result.
    is_whole: bool

    @property
    def seed(self) -> Node | None:
        """Return the node that gives a generated kernel its seed."""
        return provenance.arguments_of(self.source)["seed"] if rule_at(self.source).draws_from_seed else None


@dataclass(eq=False)
class Draw:
    """The random numbers that one node drew in one run of a graph."""

    node: Node
    # None if they depend on other tensors, as a multinomial's do.
    values: torch.Tensor | None = None
    is_whole: bool = True
    # What determines them: the seed of a generated kernel, or the generator's state before a library call.
    seed: int | None = None
    state: torch.Tensor | None = None
    # If `values` is None, the element counts of the call's results.
    sizes: set[int] = field(default_factory=set)
    # Whether they were stored as they are. If not, a kernel may have used them before rounding them to 16 bits.
    are_stored: bool = True


@dataclass
class GraphDraws:
    """All that one run of a graph drew from the generator of one device."""

    device: torch.device
    # The generator's state before the run, and after it.
    start: torch.Tensor
    end: torch.Tensor
    draws: list[Draw] = field(default_factory=list)
    seeds: dict[str, torch.Tensor] = field(default_factory=dict)


def may_draw(node: Node) -> bool:
    op = provenance.operator_of(node)
    if not isinstance(op, dispatch.Operator):
        return isinstance(op, dispatch.HigherOrderOperator)
    return torch.Tag.nondeterministic_seeded in op.tags or rule_at(node).is_seed or not dispatch.is_builtin(op)


def draw_sites(graph: Lowered) -> list[DrawSite]:
    """List the graph's draw sites in program order, as far as seed numbers tell. A pass may have moved the nodes."""
    sites = [_site_at(node) for node in graph.module.graph.nodes if _draws_alone(node)]
    seeded = iter(sorted((each for each in sites if each.seed), key=lambda each: provenance.seed_number(each.seed)))
    return [next(seeded) if each.seed else each for each in sites]


def copies_of(node: Node) -> set[Node]:
    """Return the node, and those that only move or pick its values."""
    dtype = getattr(provenance.first_result(node), "dtype", None)
    users = (each for each in node.users if getattr(provenance.first_result(each), "dtype", None) is dtype)
    moving = (
        each
        for each in users
        if provenance.is_view(each) or (rule_at(each).kind is Kind.EXACT and not rule_at(each).jump)
    )
    return {node}.union(*map(copies_of, moving))


def _draws_alone(node: Node) -> bool:
    rule, op = rule_at(node), provenance.operator_of(node)
    if rule.draws_from_seed or rule.is_seed or not isinstance(op, dispatch.Operator):
        return rule.draws_from_seed
    tensors = [each for each in node.all_input_nodes if provenance.first_result(each) is not None]
    # Without `p`, bernoulli reads its probabilities from `self`.
    ignores_self = rule.takes_only_shapes or (rule.overwrites and (len(node.args) > 1 or not rule.draws_mask))
    is_random = torch.Tag.nondeterministic_seeded in op.tags and dispatch.is_builtin(op)
    return is_random and tensors in ([], list(node.args[:1]) if ignores_self else [])


def _site_at(source: Node) -> DrawSite:
    origin, drawn = provenance.origin_of(source), {source}

    def has_same_origin(node: Node) -> bool:
        return origin[0] is not None and provenance.origin_of(node) == origin and not may_draw(node)

    def is_constant(node: Node) -> bool:
        is_size = provenance.first_result(node) is None
        return is_size or (node.op == "call_function" and not node.all_input_nodes and not may_draw(node))

    while following := [
        user
        for user in sorted({user for node in drawn for user in node.users} - drawn)
        if has_same_origin(user) and all(each in drawn or is_constant(each) for each in user.all_input_nodes)
    ]:
        drawn.update(following)
    # A mask that is used outside these nodes, as by a backward graph, is preferred to the last of them.
    masks = (node for node in sorted(drawn) if getattr(provenance.first_result(node), "dtype", None) is torch.bool)
    last = next((node for node in masks if not drawn.issuperset(node.users)), max(drawn))
    return DrawSite(source, last, is_whole=not any(map(has_same_origin, last.users)))
