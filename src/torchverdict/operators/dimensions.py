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
    """Return, for a slice of the result along `dim`, the dimension along which each operand needs the same slice.

    None in the list means that the whole operand is needed. None in place of the list means that the operator cannot be
    split this way.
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
    return _independent_dims(arguments.get("dim"), operands, result, dim) if rule.bounds and operands else None


def _broadcast(shape: Shape, result: Shape, dim: int) -> int | None:
    own = dim - len(result) + len(shape)
    return own if own >= 0 and shape[own] == result[dim] else None


def _independent_dims(
    along: int | list[int] | None, operands: list[Shape], result: Shape, dim: int
) -> list[int | None] | None:
    """Return `operand_dims` for an operator that works along the dimensions `along`.

    Such an operator treats each position in the other dimensions independently.
    """
    rank = len(operands[0])
    if along is None or along == [] or any(len(shape) != rank for shape in operands):
        return None
    used = {each % rank for each in ([along] if isinstance(along, int) else along)}
    kept = [each for each in range(rank) if len(result) == rank or each not in used]
    if len(kept) != len(result) or kept[dim] in used or any(shape[kept[dim]] != result[dim] for shape in operands):
        return None
    return [kept[dim]] * len(operands)
