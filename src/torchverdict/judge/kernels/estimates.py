"""Estimates what a kernel should store, with eager mode's operators in float32, and tests how near the kernel is.

This takes a tenth of the time that bounds do, and needs no rule. It clears most kernels, but never shows one wrong.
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
    """Run the operator as eager mode does, with 16-bit results widened to float32.

    Each tensor among the `arguments` is an exact Interval, and so is each result. `dtype` is that of the first result.
    """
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

    One that was cast from a float may be one too large, and a device-side assert ends all work on a GPU. A clamped
    index only gives a wrong estimate.
    """
    target = given.get("weight", given.get("self"))
    if not isinstance(target, torch.Tensor) or target.is_cpu:
        return {}

    def clamped(index: Any, dim: int, wraps: bool = False) -> Any:
        if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int32, torch.int64):
            return index
        size = target.size(dim) if target.dim() else 1
        return index.clamp(-size if wraps else 0, size - 1)

    if isinstance(given.get("indices"), list):
        return {"indices": [clamped(each, dim, wraps=True) for dim, each in enumerate(given["indices"])]}
    if "index" in given and "dim" in given:
        return {"index": clamped(given["index"], given["dim"])}
    return {"indices": clamped(given["indices"], 0)} if given.keys() >= {"weight", "indices"} else {}


def values_of(op: dispatch.Operator, arguments: Arguments) -> Arguments:
    """Return the arguments with a tensor for each Interval. Those that the operator writes to are copies."""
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
    """Return about how many terms the operator adds up for one element of its result."""
    if rule_of(op).kind in PRODUCTS:
        return policy.LONGEST_CHAIN
    first = result[0] if isinstance(result, list) else result
    if not (adds_up(op) and isinstance(first, Interval)):
        return 0
    largest = max((each.low.numel() for each in arguments.values() if isinstance(each, Interval)), default=0)
    return largest // max(1, first.low.numel())


def slack_for(terms: int, dtype: torch.dtype, depth: int = 0) -> float:
    """Return how far a right value may be from its estimate, as a share of its own size plus its neighbours'.

    `depth` is the inner dimension of a product on tensor cores.
    """
    units = policy.ESTIMATE_UNITS + policy.ESTIMATE_CHAIN_UNITS * math.sqrt(terms) + policy.TENSOR_CORE_UNITS * depth
    return units * accumulator_unit(dtype)


def depth_of(op: dispatch.Operator, arguments: Arguments) -> int:
    """Return how many terms a matmul or a forward convolution adds up for one element."""
    if rule_of(op).kind is Kind.CONVOLUTION:
        return math.prod(arguments["weight"].low.shape[1:])
    left = next(arguments[name] for name in ("batch1", "mat1", "mat", "self") if name in arguments)
    return int(left.low.shape[-1])


def size_of_terms(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Return how large each element of a sum would be if its terms had random signs. Its errors scale with that."""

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
    """Tell, without a device sync, whether each stored value is the rounding of one near the estimate.

    `slack` is a share of the element's own size plus that of its row, or plus its entry in `sizes` if those are given.
    """
    if not stored.is_floating_point():
        return (stored == estimated.to(stored.dtype)).all()
    answers = []
    for actual, centre, size, find_around in _in_pieces(stored, estimated, sizes):
        # A CPU needs no sync, and most pieces pass without considering roundings, infinities and NaN.
        excess = _excess(actual, centre, size, slack) if stored.is_cpu and actual.dtype is centre.dtype else None
        if excess is not None and excess.max() <= 0:
            continue
        around = find_around()
        if excess is not None and sizes is None and excess.sub_(around, alpha=slack).max() <= 0:
            continue
        margin = size.add_(around).mul_(slack).nan_to_num_(0.0, 0.0)
        low, high = (centre - margin).to(stored.dtype), margin.add_(centre).to(stored.dtype)
        if stored.element_size() == 1:
            actual, low, high = actual.float(), low.float(), high.float()
        nearest = actual.clamp(low, high)
        if not (stored.is_cpu and (nearest - actual).abs_().max() == 0):
            answers.append(((nearest == actual) | (actual.isnan() & low.isnan())).all())
        most = policy.STRAY_TIES + policy.STRAY_TIE_SHARE * actual.numel()
        if stored.dtype in SIXTEEN_BITS and not (stored.is_cpu and (low != high).count_nonzero() <= most):
            answers.append(_ties_rounded_otherwise(actual, centre) <= most)
    return torch.stack(answers).all() if answers else stored.new_ones((), dtype=torch.bool)


def _ties_rounded_otherwise(actual: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """Count the estimates that lie exactly halfway between two 16-bit values and were stored as the other one.

    A sum of 16-bit values lies on a coarse grid, so a small fault moves only those that lie exactly halfway.
    """
    over, under = actual.float().sub_(centre), centre - centre.to(actual.dtype)
    return ((over == under) & (over != 0)).count_nonzero()


def _excess(actual: torch.Tensor, centre: torch.Tensor, size: torch.Tensor, slack: float) -> torch.Tensor:
    """Return for each row the most by which an element is further off than its own size allows."""
    return (actual - centre).abs_().sub_(size, alpha=slack).amax(-1, keepdim=True)


def rounds_alike(stored: torch.Tensor, repeated: torch.Tensor, slack: float) -> bool:
    """Tell whether two tensors could be the roundings of values that lie within `slack` of each other.

    Two such roundings may be one ulp apart, but no more often than that slack accounts for.
    """
    if not is_narrow(stored.dtype):
        return bool(is_near(stored, repeated, slack))
    moved = 0.0
    for actual, centre, size, find_around in _in_pieces(stored, repeated, None):
        gaps, margin = (
            distance(actual.to(centre.dtype), centre),
            (size + find_around()) * slack + size * 2 * unit(stored.dtype),
        )
        if (gaps > margin.nan_to_num_(0.0, 0.0)).any():
            return False
        moved += gaps.sum().item()
    return moved <= 2 * slack * typical_size(repeated) * stored.numel()


def _in_pieces(
    stored: torch.Tensor, estimated: torch.Tensor, sizes: torch.Tensor | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, Callable[[], torch.Tensor]]]:
    """Yield a few rows at a time: stored values, estimates, their sizes, and a function for the sizes around them."""

    def as_rows(values: torch.Tensor) -> torch.Tensor:
        values = torch.atleast_1d(in_memory_order(values, stored).squeeze())
        return values.reshape(-1, values.shape[-1])

    def around(size: torch.Tensor, given: list[torch.Tensor]) -> torch.Tensor:
        return given[0] if given else size.mean(-1, keepdim=True).nan_to_num_(math.inf).clamp_(max=largest_typical())

    sides = [as_rows(each) for each in (stored, estimated, sizes) if each is not None]
    # The huge values of a mask would excuse their whole row.
    largest_typical = functools.cache(lambda: median_size(sides[1], policy.ROW_PROBES) * policy.ROW_OVER_TYPICAL)
    rows = max(1, piece_on(stored.device) // sides[0].shape[-1])
    for actual, centre, *given in zip(*(each.split(rows) for each in sides), strict=True):
        size = (centre := centre.to(register_dtype(stored.dtype))).abs()
        yield actual, centre, size, functools.partial(around, size, given)
