"""One legal value of what a kernel stores, from eager mode's operators in float32, and whether its own is that near.

This takes a tenth of the time that bounds do, and needs no rule. It clears most kernels, and accuses none.
"""

import math
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import dispatch, settings
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS, Interval, Unbounded, register_dtype
from torchverdict.judge.reference.pieces import PIECE, in_memory_order, some_of
from torchverdict.judge.reference.precision import accumulator_unit, is_narrow, unit
from torchverdict.operators.rule import PRODUCTS, Arguments, Bounds
from torchverdict.operators.table import adds_terms, rule_of
from torchverdict.tape import draws
from torchverdict.tape.model import map_nested


def may_be_estimated(op: dispatch.Operator) -> bool:
    rule, is_random = rule_of(op), torch.Tag.nondeterministic_seeded in op.tags
    return not (is_random or rule.plain or rule.needs_own_dtype or rule.tells_python or dispatch.is_loop(op))


def estimate(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Each tensor among the `arguments` is an exact Interval, and so is each result. `dtype` is the first result's."""
    rule, given = rule_of(op), values_of(op, arguments)
    if op.is_view and "dtype" in arguments:
        raise Unbounded  # it reads bits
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

    return map_nested(held, dispatch.call(op, given))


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


def is_near(stored: torch.Tensor, estimated: torch.Tensor, slack: float, is_rounded: bool = False) -> bool:
    """Whether each stored value is the rounding of one within `slack` of the estimate.

    If the estimate `is_rounded` too, the two may lie a step apart, but no more often than that slack makes them.
    """
    if not stored.is_floating_point():
        return torch.equal(stored, estimated.to(stored.dtype))
    stored, estimated = (torch.atleast_1d(in_memory_order(each, stored)) for each in (stored, estimated))
    stored, estimated = (each.reshape(-1, each.shape[-1]) for each in (stored, estimated))
    sizes = some_of(estimated).abs().to(register_dtype(stored.dtype))
    # The huge values of a mask would excuse their whole row.
    largest_typical = sizes[sizes > 0].median().nan_to_num(0.0, 0.0) * policy.ROW_OVER_TYPICAL
    rows, excess = max(1, PIECE // stored.shape[-1]), 0.0
    for real, centre in zip(stored.split(rows), estimated.split(rows), strict=True):
        real, centre = real.to(sizes), centre.to(sizes)
        size = centre.abs()
        room = size.add_(size.mean(-1, keepdim=True).fmin(largest_typical)).mul_(slack)
        if is_rounded:
            excess += float((real - centre).abs_().sub_(room).nan_to_num_(0.0, 0.0, 0.0).sum())
            room.add_(centre.abs(), alpha=2 * unit(stored.dtype))
        low, high = centre - room, room.add_(centre)
        if is_narrow(stored.dtype):
            low, high = (end.to(stored.dtype).to(sizes) for end in (low, high))
        if not torch.equal(real.clamp(low, high), real):
            is_inside = ((low <= real) & (real <= high)) | (real == centre) | (real.isnan() & centre.isnan())
            if not is_inside.all():
                return False
    return excess <= 0
