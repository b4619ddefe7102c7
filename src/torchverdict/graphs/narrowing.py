"""Finds a few of a graph's nodes that fail on their own. It only proposes sets of names, and compiles nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict.compat.capture import provenance

Names = list[str]
# Takes candidate sets of nodes, and returns the first that still fails.
FirstFailing = Callable[[list[Names]], Names | None]

_RADII = (0, 1, 2, 4)
# Below this, cutting single chunks is quicker than trying halves.
_SMALL_WINDOW = 6


def around(units: Sequence[Node], seeds: set[str]) -> list[Names]:
    """List ever larger neighbourhoods of the seed nodes."""
    reached = {node for node in units if node.name in seeds}
    found: list[Names] = []
    for radius in range(max(_RADII) + 1):
        names = [node.name for node in units if node in reached]
        if radius in _RADII and names and names not in found:
            found.append(names)
        reached |= {near for node in reached for near in _neighbours(node, units)}
    return found


def unusual_parts(units: Sequence[Node]) -> list[Names]:
    """List the neighbourhoods of the nodes that are unique in the graph, or are the first of their kind.

    A model repeats its layers. A fault is either in a part that is not repeated, or also in the first layer of its
    kind.
    """
    alike: dict[str, list[Node]] = defaultdict(list)
    for node in units:
        constants = map_arg((node.args, node.kwargs), provenance.shape_of)
        alike[repr((node.target, constants))].append(node)
    once = around(units, {nodes[0].name for nodes in alike.values() if len(nodes) == 1})
    first = around(units, {nodes[0].name for nodes in alike.values()})
    return [names for names in (*once[:2], *first[1:2]) if len(names) <= len(units) // 2]


def _neighbours(node: Node, units: Sequence[Node]) -> Iterator[Node]:
    for near in (*node.all_input_nodes, *node.users):
        if near.op.startswith("call"):
            yield near
            if near not in units:  # unpacks a tuple
                yield from (*near.all_input_nodes, *near.users)


def halve(names: Names, first_failing: FirstFailing) -> Names:
    """Narrow the names to their first, last or middle half while that still fails, and return the last such window."""
    while len(names) > _SMALL_WINDOW:
        size = (len(names) + 1) // 2
        starts = (0, len(names) - size, (len(names) - size) // 2)
        if (window := first_failing([names[start : start + size] for start in starts])) is None:
            break
        names = window
    return names


def minimise(names: Names, first_failing: FirstFailing) -> Names:
    """Return a subset of the names that still fails, and from which no single name can be removed."""
    names = halve(names, first_failing)
    size = max(1, len(names) // 2)
    tried: set[tuple[str, ...]] = set()
    while len(names) > 1:
        # The faulty node is usually the last of those needed, so chunks are cut from the start first.
        rests = (names[:start] + names[start + size :] for start in range(0, len(names), size))
        candidates = [rest for rest in rests if rest and tuple(rest) not in tried]
        found = first_failing(candidates) if candidates else None
        passed = candidates[: candidates.index(found)] if found else candidates
        tried.update(map(tuple, passed))
        if found:
            # A chunk that was needed a moment ago most likely still is, so it is not tried again.
            needed = [set(names) - set(rest) for rest in passed]
            names = found
            tried.update(tuple(name for name in names if name not in chunk) for chunk in needed if size > 1)
            size = min(size, max(1, len(names) // 2))
        elif size == 1:
            break
        else:
            size = (size + 1) // 2 if size > 2 else 1
    return names
