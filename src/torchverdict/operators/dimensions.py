"""Which part of each operand an operator needs for a part of its result."""

import math

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.operators.rule import Arguments, Bounds, Kind
from torchverdict.operators.table import rule_of

aten = torch.ops.aten
Shape = tuple[int, ...]
_RESHAPES = (aten.reshape, aten.view, aten.squeeze, aten.unsqueeze)
_BROADCASTS = (aten.expand, aten.full, aten.clone, aten.alias)


def operand_dims(
    op: dispatch.Operator, arguments: Arguments, operands: list[Shape], result: Shape, dim: int
) -> list[int | None] | None:
    """For a share of the result along `dim`, return the dimension along which the same share of each operand is needed.

    None in the list stands for a whole operand, and in place of the list for an operator that cannot be split so.
    """
    rule, packet = rule_of(op), op.overloadpacket
    is_elementwise = torch.Tag.pointwise in op.tags or dispatch.is_loop(op) or rule.bounds in (Bounds.CAST, Bounds.COPY)
    if is_elementwise or packet in _BROADCASTS or rule.draws_from_seed:
        return [_broadcast(shape, result, dim) for shape in operands]
    if packet is aten.permute:
        return [arguments["dims"][dim] % len(result)]
    if packet in _RESHAPES and "dtype" not in arguments:
        (shape,), before = operands, math.prod(result[:dim])
        own = next((n for n, size in enumerate(shape) if size > 1 and math.prod(shape[:n]) == before), None)
        return None if own is None else [own]
    if rule.kind is Kind.MATMUL and rule.bounds and {len(each) for each in operands[-2:]} == {len(result)}:
        biases = [_broadcast(shape, result, dim) for shape in operands[:-2]]
        return [*biases, None if dim == len(result) - 1 else dim, None if dim == len(result) - 2 else dim]
    return _beside(arguments.get("dim"), operands, result, dim) if rule.bounds and operands else None


def _broadcast(shape: Shape, result: Shape, dim: int) -> int | None:
    own = dim - len(result) + len(shape)
    return own if own >= 0 and shape[own] == result[dim] else None


def _beside(along: int | list[int] | None, operands: list[Shape], result: Shape, dim: int) -> list[int | None] | None:
    """An operator that works along some dimensions treats each position in the others by itself."""
    rank = len(operands[0])
    if along is None or along == [] or any(len(shape) != rank for shape in operands):
        return None
    used = {each % rank for each in ([along] if isinstance(along, int) else along)}
    kept = [each for each in range(rank) if len(result) == rank or each not in used]
    if len(kept) != len(result) or kept[dim] in used or any(shape[kept[dim]] != result[dim] for shape in operands):
        return None
    return [kept[dim]] * len(operands)
