"""One legal value of what a kernel stores, from eager mode's operators in float32, and whether its own is that near.

This takes a tenth of the time that bounds do, and needs no rule. It clears most kernels, and accuses none.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import dispatch, settings, tensors
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS, Interval, Unbounded, register_dtype
from torchverdict.judge.reference.pieces import in_memory_order, piece_on, typical_size
from torchverdict.judge.reference.precision import accumulator_unit, is_narrow, unit
from torchverdict.operators.rule import PRODUCTS, Arguments, Bounds
from torchverdict.operators.table import adds_terms, rule_of
from torchverdict.tape import draws
from torchverdict.tape.model import map_nested


def may_be_estimated(op: dispatch.Operator) -> bool:
    rule, is_random = rule_of(op), torch.Tag.nondeterministic_seeded in op.tags
    return not (is_random or rule.plain or rule.needs_own_dtype or rule.tells_python)


def estimate(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Each tensor among the `arguments` is an exact Interval, and so is each result. `dtype` is the first result's."""
    rule, given = rule_of(op), values_of(op, arguments)
    if rule.bounds is Bounds.CAST and not (dtype.is_floating_point or dtype is torch.bool):
        (source,) = (each for each in given.values() if isinstance(each, torch.Tensor))
        if source.is_floating_point() and not source.is_cpu:
            raise Unbounded  # it may be an index that is one too large, which on a GPU ends all work there
    if isinstance(given.get("dtype"), torch.dtype) and given["dtype"] in SIXTEEN_BITS:
        given["dtype"] = torch.float32
    if rule.precision_setting and settings.reduced_float32(rule.precision_setting, draws.device_of(given)):
        given = {name: each.double() if isinstance(each, torch.Tensor) else each for name, each in given.items()}

    def held(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        return Interval.exactly(result.to(register_dtype(dtype if rule.kind in PRODUCTS else result.dtype)))

    result = dispatch.call(op, given)
    return map_nested(held, result[0] if dispatch.is_loop(op) else result)


def values_of(op: dispatch.Operator, arguments: Arguments) -> Arguments:
    """With copies of those that it writes to."""
    written = dispatch.declared_writes(op)

    def value(item: Any, is_written: bool) -> Any:
        return (item.low.clone() if is_written else item.low) if isinstance(item, Interval) else item

    return {name: map_nested(lambda item: value(item, name in written), each) for name, each in arguments.items()}  # noqa: B023


def terms_in(op: dispatch.Operator, arguments: Arguments, result: Any) -> int:
    """About how many it adds up for one element."""
    if rule_of(op).kind in PRODUCTS:
        return policy.LONGEST_CHAIN
    first = result[0] if isinstance(result, list) else result
    if not (adds_terms(str(op.overloadpacket)) and isinstance(first, Interval)):
        return 0
    largest = max((each.low.numel() for each in arguments.values() if isinstance(each, Interval)), default=0)
    return largest // max(1, first.low.numel())


def slack_for(terms: int, dtype: torch.dtype) -> float:
    """As a share of an element's size and its neighbours'."""
    return (policy.ESTIMATE_UNITS + policy.ESTIMATE_CHAIN_UNITS * math.sqrt(terms)) * accumulator_unit(dtype)


def size_of_terms(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """How large each element of a sum would be if its terms had signs at random. Its errors follow that size."""

    def squared(item: Any) -> Any:
        return item.map(torch.square) if isinstance(item, Interval) and item.is_float else item

    squares = estimate(op, {name: map_nested(squared, each) for name, each in arguments.items()}, dtype)
    if not isinstance(squares, Interval):
        raise Unbounded
    divisor = terms_in(op, arguments, squares) if rule_of(op).averages else 1
    return Interval.exactly((squares.low / max(divisor, 1)).sqrt())


def is_near(stored: torch.Tensor, estimated: torch.Tensor, slack: float, sizes: torch.Tensor | None = None) -> bool:
    """Whether each stored value is the rounding of one within `slack` of the estimate.

    That is a share of its own size, and of its row's or, if they are given, of its one among the `sizes`.
    """
    if not stored.is_floating_point():
        return torch.equal(stored, estimated.to(stored.dtype))
    for real, centre, room in _unlike(stored, estimated, slack, sizes):
        low, high = ((centre + sign * room).to(stored.dtype).to(centre.dtype) for sign in (-1, 1))
        if not (((low <= real) & (real <= high)) | (real.isnan() & centre.isnan())).all():
            return False
    return True


def rounds_alike(stored: torch.Tensor, repeated: torch.Tensor, slack: float) -> bool:
    """Two roundings of values within `slack` may lie a step apart, but no more often than that slack makes them."""
    if not is_narrow(stored.dtype):
        return is_near(stored, repeated, slack)
    moved = 0.0
    for real, centre, room in _unlike(stored, repeated, slack, None):
        gaps = distance(real, centre)
        if (gaps > room.add(centre.abs(), alpha=2 * unit(stored.dtype)).nan_to_num_(0.0, 0.0)).any():
            return False
        moved += gaps.sum().item()
    return moved <= 2 * slack * typical_size(repeated) * stored.numel()


def _unlike(
    stored: torch.Tensor, estimated: torch.Tensor, slack: float, sizes: torch.Tensor | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """In pieces, the elements that a quick look does not clear: their two values, and how far apart they may be."""

    def as_rows(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = torch.atleast_1d(in_memory_order(values, stored).squeeze())
        return torch.split(values.reshape(-1, values.shape[-1]), max(1, piece_on(values.device) // values.shape[-1]))

    wide = register_dtype(stored.dtype)
    # The huge values of a mask would excuse their whole row.
    largest_typical = functools.cache(lambda: typical_size(in_memory_order(estimated)) * policy.ROW_OVER_TYPICAL)
    sides = (as_rows(each) for each in (stored, estimated, sizes) if each is not None)
    for real, centre, *given in zip(*sides, strict=True):
        if tensors.same_values(real, rounded := centre.to(stored.dtype)):
            continue
        size = centre.to(wide).abs()
        around = given[0] if given else size.mean(-1, keepdim=True).nan_to_num_(math.inf).clamp_(max=largest_typical())
        if is_narrow(stored.dtype):
            unlike = real != rounded
        elif (excess := (real - centre).abs_().sub_(size, alpha=slack).sub_(around, alpha=slack)).max() <= 0:
            continue
        else:
            unlike = ~(excess <= 0) & (real != centre)
        where = unlike.nonzero(as_tuple=True)
        room = (size[where] + around.expand_as(size)[where]).mul_(slack).nan_to_num_(0.0, 0.0)
        yield real[where].to(wide), centre[where].to(wide), room
