"""One legal value of what a kernel stores, from eager mode's operators in float32, and whether its own is that near.

This takes a tenth of the time that bounds do, and needs no rule. It clears most kernels, and accuses none.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat.runtime import dispatch, settings
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS, Interval, Unbounded, register_dtype
from torchverdict.judge.reference.pieces import in_memory_order, median_size, piece_on, typical_size
from torchverdict.judge.reference.precision import accumulator_unit, is_narrow, unit
from torchverdict.operators.rule import PRODUCTS, Arguments, Kind
from torchverdict.operators.table import adds_terms, rule_of
from torchverdict.tape import draws
from torchverdict.tape.model import map_nested


@functools.cache
def may_be_estimated(op: dispatch.Operator) -> bool:
    rule, is_random = rule_of(op), torch.Tag.nondeterministic_seeded in op.tags
    return not (is_random or rule.plain or rule.needs_own_dtype or rule.tells_python)


def estimate(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Each tensor among the `arguments` is an exact Interval, and so is each result. `dtype` is the first result's."""
    rule, given = rule_of(op), values_of(op, arguments)
    given |= _within_range(op, given)
    if isinstance(given.get("dtype"), torch.dtype) and given["dtype"] in SIXTEEN_BITS:
        given["dtype"] = torch.float32
    if rule.precision_setting and settings.reduced_float32(rule.precision_setting, draws.device_of(given)):
        given = {name: each.double() if isinstance(each, torch.Tensor) else each for name, each in given.items()}

    def held(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        wide = register_dtype(dtype if rule.kind in PRODUCTS else result.dtype)
        return Interval.exactly(result if result.dtype is wide else result.to(wide))

    result = dispatch.call(op, given)
    return map_nested(held, result[0] if dispatch.is_loop(op) else result)


def _within_range(op: dispatch.Operator, given: Arguments) -> Arguments:
    """Return the indices that an operator on a GPU is given, clamped to the tensor that they index.

    One that was cast from a float may be one too large, which there ends all work. A clamped one only misleads.
    """
    target = given.get("weight", given.get("self"))
    if not isinstance(target, torch.Tensor) or target.is_cpu:
        return {}

    def clamped(index: Any, dim: int, wraps: bool = False) -> Any:
        if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int32, torch.int64):
            return index
        size = target.size(dim) if target.dim() else 1
        return index.clamp(-size * wraps, size - 1)

    if isinstance(given.get("indices"), list):
        return {"indices": [clamped(each, dim, wraps=True) for dim, each in enumerate(given["indices"])]}
    if "index" in given and "dim" in given:
        return {"index": clamped(given["index"], given["dim"])}
    return {"indices": clamped(given["indices"], 0)} if given.keys() >= {"weight", "indices"} else {}


def values_of(op: dispatch.Operator, arguments: Arguments) -> Arguments:
    """With copies of those that it writes to."""
    written = dispatch.declared_writes(op)
    values = {name: _value_of(each) for name, each in arguments.items()}
    return values | {name: map_nested(torch.clone, values[name]) for name in written if values.get(name) is not None}


def _value_of(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [each.low if isinstance(each, Interval) else each for each in item]
    return item.low if isinstance(item, Interval) else item


@functools.cache
def adds_up(op: dispatch.Operator) -> bool:
    return adds_terms(str(op.overloadpacket))


def terms_in(op: dispatch.Operator, arguments: Arguments, result: Any) -> int:
    """About how many it adds up for one element."""
    if rule_of(op).kind in PRODUCTS:
        return policy.LONGEST_CHAIN
    first = result[0] if isinstance(result, list) else result
    if not (adds_up(op) and isinstance(first, Interval)):
        return 0
    largest = max((each.low.numel() for each in arguments.values() if isinstance(each, Interval)), default=0)
    return largest // max(1, first.low.numel())


def slack_for(terms: int, dtype: torch.dtype, depth: int = 0) -> float:
    """Return it as a share of an element's size and its neighbours'. `depth` is that of a product on tensor cores."""
    units = policy.ESTIMATE_UNITS + policy.ESTIMATE_CHAIN_UNITS * math.sqrt(terms) + policy.TENSOR_CORE_UNITS * depth
    return units * accumulator_unit(dtype)


def depth_of(op: dispatch.Operator, arguments: Arguments) -> int:
    """Return how many terms a matmul or a forward convolution adds up for one element."""
    if rule_of(op).kind is Kind.CONVOLUTION:
        return math.prod(arguments["weight"].low.shape[1:])
    left = next(arguments[name] for name in ("batch1", "mat1", "mat", "self") if name in arguments)
    return int(left.low.shape[-1])


def size_of_terms(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """How large each element of a sum would be if its terms had signs at random. Its errors follow that size."""

    def squared(item: Any) -> Any:
        return item.map(torch.square) if isinstance(item, Interval) and item.is_float else item

    squares = estimate(op, {name: map_nested(squared, each) for name, each in arguments.items()}, dtype)
    if not isinstance(squares, Interval):
        raise Unbounded
    divisor = terms_in(op, arguments, squares) if rule_of(op).averages else 1
    return Interval.exactly((squares.low / max(divisor, 1)).sqrt())


def is_near(
    stored: torch.Tensor, estimated: torch.Tensor, slack: float, sizes: torch.Tensor | None = None
) -> torch.Tensor:
    """Tell, without waiting for the device, whether each stored value is the rounding of one near the estimate.

    The `slack` is a share of its own size, and of its row's or, if they are given, of its one among the `sizes`.
    """
    if not stored.is_floating_point():
        return (stored == estimated.to(stored.dtype)).all()
    answers = []
    for real, centre, size, find_around in _in_pieces(stored, estimated, sizes):
        # On a CPU it costs nothing to wait, and most pieces need no look at roundings, infinities and NaN.
        excess = _excess(real, centre, size, slack) if stored.is_cpu and real.dtype is centre.dtype else None
        if excess is not None and excess.max() <= 0:
            continue
        around = find_around()
        if excess is not None and sizes is None and excess.sub_(around, alpha=slack).max() <= 0:
            continue
        room = size.add_(around).mul_(slack).nan_to_num_(0.0, 0.0)
        low, high = (centre - room).to(stored.dtype), room.add_(centre).to(stored.dtype)
        if stored.element_size() == 1:
            real, low, high = real.float(), low.float(), high.float()
        nearest = real.clamp(low, high)
        if not (stored.is_cpu and (nearest - real).abs_().max() == 0):
            answers.append(((nearest == real) | (real.isnan() & low.isnan())).all())
        most = policy.STRAY_TIES + policy.STRAY_TIE_SHARE * real.numel()
        if stored.dtype in SIXTEEN_BITS and not (stored.is_cpu and (low != high).count_nonzero() <= most):
            answers.append(_ties_rounded_otherwise(real, centre) <= most)
    return torch.stack(answers).all() if answers else stored.new_ones((), dtype=torch.bool)


def _ties_rounded_otherwise(real: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """A sum of 16-bit values lies on a coarse grid, so that a small fault moves only those that lie exactly halfway."""
    over, under = real.float().sub_(centre), centre - centre.to(real.dtype)
    return ((over == under) & (over != 0)).count_nonzero()


def _excess(real: torch.Tensor, centre: torch.Tensor, size: torch.Tensor, slack: float) -> torch.Tensor:
    """Return for each row the most by which an element is further off than its own size allows."""
    return (real - centre).abs_().sub_(size, alpha=slack).amax(-1, keepdim=True)


def rounds_alike(stored: torch.Tensor, repeated: torch.Tensor, slack: float) -> bool:
    """Two roundings of values within `slack` may lie a step apart, but no more often than that slack makes them."""
    if not is_narrow(stored.dtype):
        return bool(is_near(stored, repeated, slack))
    moved = 0.0
    for real, centre, size, find_around in _in_pieces(stored, repeated, None):
        gaps, room = (
            distance(real.to(centre.dtype), centre),
            (size + find_around()) * slack + size * 2 * unit(stored.dtype),
        )
        if (gaps > room.nan_to_num_(0.0, 0.0)).any():
            return False
        moved += gaps.sum().item()
    return moved <= 2 * slack * typical_size(repeated) * stored.numel()


def _in_pieces(
    stored: torch.Tensor, estimated: torch.Tensor, sizes: torch.Tensor | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, Callable[[], torch.Tensor]]]:
    """Yield some rows of each at a time, with the estimates' own sizes and a way to find those around them."""

    def as_rows(values: torch.Tensor) -> torch.Tensor:
        values = torch.atleast_1d(in_memory_order(values, stored).squeeze())
        return values.reshape(-1, values.shape[-1])

    def around(size: torch.Tensor, given: list[torch.Tensor]) -> torch.Tensor:
        return given[0] if given else size.mean(-1, keepdim=True).nan_to_num_(math.inf).clamp_(max=largest_typical())

    sides = [as_rows(each) for each in (stored, estimated, sizes) if each is not None]
    # The huge values of a mask would excuse their whole row.
    largest_typical = functools.cache(lambda: median_size(sides[1], policy.ROW_PROBES) * policy.ROW_OVER_TYPICAL)
    rows = max(1, piece_on(stored.device) // sides[0].shape[-1])
    for real, centre, *given in zip(*(each.split(rows) for each in sides), strict=True):
        size = (centre := centre.to(register_dtype(stored.dtype))).abs()
        yield real, centre, size, functools.partial(around, size, given)
