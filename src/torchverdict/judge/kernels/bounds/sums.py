"""Bounds for the operators that add or multiply many terms. They hold in whatever order a kernel takes those."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.bounds.call import Call
from torchverdict.judge.kernels.intervals import OPERATION_ERROR, TINY, UNIT, Interval, Unbounded, integer_range
from torchverdict.judge.reference.precision import unit
from torchverdict.operators.rule import Kind


def total(call: Call) -> Interval:
    """Bound a sum, a mean or a running sum."""
    return _linear(call, lambda result: _terms_along(call, result))


def window(call: Call) -> Interval:
    """Bound scaled sums of a few neighbours."""

    def terms(result: torch.Tensor) -> int:
        if sides := call.arguments.get("kernel_size"):
            return int(math.prod(sides) if len(sides) > 1 else sides[0] ** 3)
        # The windows of an adaptive pooling follow from the two shapes, and overlap.
        sizes = zip(call.inputs[0].low.shape, result.shape, strict=True)
        return math.prod(before // max(after, 1) + 2 for before, after in sizes if before != after)

    # Each term may be scaled before it is added.
    return _linear(call, lambda result: 2 * terms(result))


def scattered_sum(call: Call) -> Interval:
    """Bound terms that are added to memory one by one, where each partial sum is rounded to the stored dtype."""
    roundings = unit(call.stored_dtype) / UNIT if call.dtype is torch.float32 else 1

    def terms(_: torch.Tensor) -> Any:
        # Adding to zero, or adding zero, rounds nothing.
        counts = call.at(lambda each: (_magnitude(each) != 0).double())
        return counts.masked_fill_(counts == 1, 0) * roundings

    result = _linear(call, terms)
    if not result.is_float or roundings == 1:
        return result
    limits, sizes = torch.finfo(call.stored_dtype), call.at(lambda each: each.size().double())
    underflow = terms(sizes).mul_(UNIT * limits.tiny).to(call.dtype)
    return result.widened(underflow).unknown_at(sizes > limits.max)


def log_of_total(call: Call) -> Interval:
    """Bound the logarithm of a running sum of exponentials. Each step errs by a share of its result, and of 1."""
    call = call.in_registers()
    result = Interval(*(call.at(pick) for pick in (lambda each: each.low.double(), lambda each: each.high.double())))
    # The partial results before an element may be far larger than it is.
    sizes = call.inputs[0].size().amax(call.arguments["dim"], keepdim=True).maximum(result.size())
    return result.widened((sizes + 1) * (_terms_along(call, result.low) * OPERATION_ERROR)).held_in(call.dtype)


def matrix_product(call: Call) -> Interval:
    """Bound a matmul or a convolution. Roundings are assumed to be random, except where all terms have one sign."""
    if not call.dtype.is_floating_point:
        return of_exact_integers(call)
    if not all(each.is_float for each in call.inputs):
        raise Unbounded
    factors = {name: abs(call.arguments[name]) for name in ("alpha", "beta") if name in call.arguments}
    result, sizes, radius = _centre_size_and_radius(call, replace(call, arguments=call.arguments | factors))
    if call.rule.kind is Kind.CONVOLUTION:
        terms = call.arguments["weight"].low.numel() / max(1, result.shape[1])
    else:
        terms = call.inputs[-2].low.shape[-1]
    error = sizes * (OPERATION_ERROR + math.sqrt(terms) * UNIT) + result.abs() * (terms / 2 * UNIT) + TINY
    return _unless_overflowing(call, Interval.exactly(result).widened(error + radius), sizes)


def product(call: Call) -> Interval:
    """Bound the product of all terms, or a running one. A partial product may overflow or underflow."""
    if not call.dtype.is_floating_point:
        return of_exact_integers(call)
    call = call.in_registers(integers_too=True)
    result, sizes, radius = _centre_size_and_radius(call, call)
    largest = call.at(lambda each: _magnitude(each).clamp(min=1))
    error = sizes * (_terms_along(call, result) * UNIT + OPERATION_ERROR) + radius
    may_underflow = call.at(lambda each: each.low.abs().minimum(each.high.abs()).double().clamp(max=1)) < TINY
    error += largest.where(may_underflow, 1) * TINY
    return _unless_overflowing(call, Interval.exactly(result).widened(error), largest)


def variance(call: Call) -> Any:
    """Bound a variance, from two passes or from Welford's updates. Its root moves no more than the values do."""
    has_mean, call = call.rule.averages, replace(call.in_registers(), op=torch.ops.aten.var_mean.correction)
    centre, mean = call.at(lambda each: each.low.double())
    terms, squares = _terms_along(call, mean), centre + mean.square()
    error = squares.sqrt() * (terms * UNIT + OPERATION_ERROR)
    if not call.inputs[0].is_exact:
        variance_of_width, mean_of_width = call.at(lambda each: (each.high - each.low).double())
        error += variance_of_width.sqrt() + mean_of_width
    squared = Interval.exactly(centre.sqrt()).widened(error).map(lambda end: end.clamp(min=0).square())
    bounds = squared.widened(torch.full_like(error, TINY)), Interval.exactly(mean).widened(error)
    reach = (squares + error.square()) * terms * 2
    found = [_unless_overflowing(call, each, reach) for each in bounds]
    return found if has_mean else found[0]


def of_exact_integers(call: Call) -> Interval:
    """Evaluate an operator on integers that are all certain, for which the order of its steps does not matter."""
    if call.dtype.is_floating_point or any(each.is_float or each.uncertain().any() for each in call.inputs):
        raise Unbounded
    return Interval.exactly(call.at(lambda each: each.low))


def _linear(call: Call, count_terms: Callable[[torch.Tensor], Any]) -> Interval:
    """Bound sums with nonnegative weights. `count_terms` takes the result, and counts each sum's roundings."""
    if any(not each.is_exact for each in call.positions):
        raise Unbounded
    if not call.dtype.is_floating_point:
        return _integer_sum(call)
    call = call.in_registers(integers_too=True)
    low = call.at(lambda each: each.low.double())
    high = low if all(each.is_exact for each in call.inputs) else call.at(lambda each: each.high.double())
    terms, sizes = count_terms(low), call.at(lambda each: each.size().double()).abs()
    bounds = Interval(low, high).widened(sizes * (terms * UNIT + OPERATION_ERROR) + TINY)
    # Infinite terms of one sign leave no doubt about the sum. Those of both signs may meet.
    may_be_nan = low.isnan() | high.isnan() | (low.isneginf() & high.isposinf())
    reach = sizes * terms if call.rule.averages else sizes
    return _unless_overflowing(call, bounds, reach.masked_fill(may_be_nan, math.inf))


def _integer_sum(call: Call) -> Interval:
    if all(each.is_exact for each in call.inputs) or call.rule.averages:
        return of_exact_integers(call)
    if any(each.is_float for each in call.inputs):
        raise Unbounded
    result = Interval(call.at(lambda each: each.low), call.at(lambda each: each.high))
    unwrapped = replace(call, arguments={name: each for name, each in call.arguments.items() if name != "dtype"})
    low, high = (unwrapped.at(pick) for pick in (lambda each: each.low.double(), lambda each: each.high.double()))
    lowest, highest = map(float, integer_range(call.dtype))
    return result.unknown_at((low < lowest) | (high >= highest + 1))


def _centre_size_and_radius(call: Call, unsigned: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the products of the inputs' midpoints and of their magnitudes, and how far the widths can move them."""
    centre, sizes = call.at(lambda each: (each.low.double() + each.high) / 2), unsigned.at(_magnitude)
    if all(each.is_exact for each in call.inputs):
        return centre, sizes, torch.zeros_like(sizes)
    return centre, sizes, sizes - unsigned.at(lambda each: (each.low.double() + each.high).abs() / 2)


def _magnitude(interval: Interval) -> torch.Tensor:
    return interval.low.abs().maximum(interval.high.abs()).double()


def _terms_along(call: Call, result: torch.Tensor) -> float:
    terms = call.inputs[0].low
    if call.rule.is_running:
        return terms.shape[int(call.arguments["dim"])] if terms.dim() else 1
    return terms.numel() / max(result.numel(), 1)


def _unless_overflowing(call: Call, bounds: Interval, reach: torch.Tensor) -> Interval:
    """Round float64 bounds to the registers. Where partial results `reach` infinity, the order of terms decides.

    Only a NaN among the terms then settles the result.
    """
    bounds = bounds.held_in(call.dtype)
    if not (at_risk := ~(reach < torch.finfo(call.dtype).max)).any():
        return bounds

    # The last result of a variance is its mean.
    has_nan = dispatch.tree_leaves(call.at(lambda each: each.high.where(each.high.isnan(), 1).double()))[-1].isnan()
    return bounds.unknown_at(at_risk).replaced_at(has_nan, Interval.exactly(bounds.low.new_full((), math.nan)))
