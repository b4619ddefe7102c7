"""Splits the work on a large tensor into slabs, so that its working memory is bounded."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch
from torchverdict.operators.dimensions import Shape, operand_dims

# In elements. On a GPU it is the number of launches that takes the time.
_SLAB, _SLAB_ON_GPU = 1 << 19, 1 << 24

ShapeOf = Callable[[Node], Shape | None]


@dataclass
class Split:
    """One axis that runs through a node and the nodes behind it."""

    # Which dimension the axis is in each of those nodes, and their shapes.
    dims: dict[Node, int] = field(default_factory=dict)
    shapes: dict[Node, Shape] = field(default_factory=dict)
    # For the nodes that can be computed from slabs of their operands, those operands. The others are needed whole.
    operands: dict[Node, set[Node]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """Return the number of thinnest slabs. A view may have merged the axis with the dimensions after it."""
        return math.gcd(*(self.shapes[node][dim] for node, dim in self.dims.items()))

    def slabs(self, most: int) -> Iterator["Slab"]:
        """Yield slabs that have up to `most` elements of each node, if the axis is long enough for that."""
        length = self.length
        step = max(1, length * most // max(map(math.prod, self.shapes.values())))
        return (Slab(self, start, min(step, length - start), length) for start in range(0, length, step))


@dataclass(frozen=True)
class Slab:
    """A range along the axis of a split, counted in that axis's thinnest slabs."""

    split: Split
    start: int
    thickness: int
    length: int

    def of(self, node: Node, whole: torch.Tensor) -> torch.Tensor:
        dim = self.split.dims[node]
        scale = self.split.shapes[node][dim] // self.length
        return whole.narrow(dim, self.start * scale, self.thickness * scale)

    def shape_of(self, node: Node) -> list[int]:
        shape = list(self.split.shapes[node])
        shape[self.split.dims[node]] = shape[self.split.dims[node]] // self.length * self.thickness
        return shape


def slabs_of(node: Node, computed: Set[Node], shape_of: ShapeOf) -> list[Slab]:
    """Return the slabs in which to compute the node. Only the `computed` nodes are followed.

    The list is empty unless the node or one of its operands is large, and can be split.
    """
    shape, example = shape_of(node), provenance.first_result(node)
    if not shape or example is None:
        return []
    most = _SLAB if example.device.type == "cpu" else _SLAB_ON_GPU
    if max(math.prod(shape_of(each) or ()) for each in (node, *provenance.sources_of(node))) <= most:
        return []
    best: list[Slab] = []
    for dim in (dim for dim, size in enumerate(shape) if size > 1):
        split = Split()
        if _follow(split, node, dim, computed, shape_of) and node in split.operands:
            best = max(best, list(split.slabs(most)), key=len)
        # Outer dimensions come first, since their slabs lie together in memory.
        if best and best[0].thickness > 1:
            break
    return best if len(best) > 1 else []


def _follow(split: Split, node: Node, dim: int, computed: Set[Node], shape_of: ShapeOf) -> bool:
    """Extend the split through the node's operands. Return False if it meets a node on two dims, as in `x + x.T`."""
    if node in split.dims:
        return split.dims[node] == dim
    shape = shape_of(node)
    assert shape is not None
    split.dims[node], split.shapes[node] = dim, shape
    sources = [each for each in provenance.sources_of(node) if provenance.first_result(each) is not None]
    shapes, op = [shape_of(each) for each in sources], provenance.operator_of(call := provenance.call_of(node))
    known = [each for each in shapes if each is not None]
    if node not in computed or len(known) < len(sources):
        return True
    if isinstance(op, dispatch.Operator):
        dims = operand_dims(op, dispatch.by_name(op, call.args, call.kwargs), known, shape, dim)
    else:
        picks_result = provenance.producer_of(node) is not node and len(known[0]) == len(shape)
        dims = [dim] if picks_result and known[0][dim] == shape[dim] else None
    if dims is None or len(set(zip(sources, dims, strict=True))) > len(set(sources)):
        return True
    followed = {source: each for source, each in zip(sources, dims, strict=True) if each is not None}
    split.operands[node] = set(followed)
    return all(_follow(split, source, each, computed, shape_of) for source, each in followed.items())
