"""Bounds for the operators that make, move or pick values, and for the positions that they report."""

import math
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.bounds import sums
from torchverdict.judge.kernels.bounds.call import Call, ends
from torchverdict.judge.kernels.intervals import Interval, Unbounded, register_dtype
from torchverdict.operators.rule import Kind


def rising(call: Call) -> Any:
    """Bound an operator for which no element of the result falls when an input rises."""
    call = call.in_registers()
    if not call.inputs and call.dtype.is_floating_point:
        # The compiler may use a constant as Python has it, without rounding it to the graph's dtype.
        call.arguments["dtype"] = call.dtype
    unsure = _moved_by_positions(call)
    low = call.at(lambda each: each.low)
    high = low if all(each.is_exact for each in call.inputs) else call.at(lambda each: each.high)
    if not isinstance(low, torch.Tensor):
        return list(map(Interval, low, high))
    result = Interval(low, high).held_in(call.dtype)
    return result if unsure is None else result.unknown_at(unsure)


def unwritten(call: Call) -> Interval:
    garbage = call.at(lambda each: each.low).to(call.dtype)
    return Interval.exactly(garbage).unknown_at(torch.ones_like(garbage, dtype=torch.bool))


def reinterpreted(value: Interval, source: torch.dtype, dtype: torch.dtype) -> Interval:
    """Bound the bits of `source` values read as another dtype. Which bits a NaN has is not specified."""
    if source.itemsize != dtype.itemsize:
        raise Unbounded
    stored = value.map(lambda end: end.to(source))
    result = stored.map(lambda end: end.view(dtype).to(register_dtype(dtype)))
    unknown = value.low.isnan() | stored.uncertain() | (value.low.signbit() != value.high.signbit())
    return result.unknown_at(unknown)


def scatter(call: Call) -> Interval:
    """Bound writes by index. Any of several writes to one position may win, unless they are combined."""
    given, rule = call.arguments, call.rule
    combination = given.get("reduce")
    if any(each.uncertain().any() for each in call.positions):
        raise Unbounded
    if rule.accumulates and rule.accumulates(given):
        if "value" in given:
            raise Unbounded  # a number would count among the terms as itself
        return sums.scattered_sum(call)
    if combination not in (None, "amax", "amin"):
        raise Unbounded
    result: Interval = rising(call)
    if combination or rule.writes is None or "value" in given:
        return result
    return _with_every_write(call.in_registers(), result)


def search(call: Call) -> Interval:
    """Bound the places of values among sorted boundaries. Where those are not sorted, any search is legal."""
    values = call.arguments["self"]
    boundaries = call.arguments.get("boundaries") or call.arguments["sorted_sequence"]
    if (order := call.arguments.get("sorter")) is not None:
        boundaries = boundaries.map(lambda end: end.gather(-1, order.low))
    if not all((end[..., 1:] >= end[..., :-1]).all() and not end.isnan().any() for end in ends(boundaries)):
        raise Unbounded
    result = call.in_registers().at_corners(ends)
    return result.unknown_at(values.low.isnan()) if isinstance(values, Interval) else result


def ranking(call: Call) -> Any:
    """Bound the values that are picked by their rank along a dimension, and their indices."""
    if "other" in call.arguments:
        return rising(call)
    (scores,), given = call.inputs, call.arguments
    if given.get("sorted") is False:
        raise Unbounded
    low, high = (dispatch.tree_leaves(call.at(pick)) for pick in (lambda each: each.low, lambda each: each.high))
    values = Interval(low[0], low[0] if scores.is_exact else high[0])
    if not (scores.is_exact or call.rule.is_extreme):
        # A NaN ranks last, and so moves every other value.
        values = values.unknown_at(scores.low.isnan().any())
    if len(low) == 1 and call.rule.kind is Kind.EXACT:
        return values
    indices = Interval.exactly(low[-1])
    has_free_ties = call.rule.freedom is not None and not given.get("stable")
    if scores.low.dim() and (has_free_ties or not scores.is_exact):
        dim = given.get("dim", -1 if call.rule.freedom else None)
        rows, dim = (scores.map(torch.flatten), 0) if dim is None else (scores, dim)
        shape = list(rows.low.shape)
        last, shape[dim] = shape[dim] - 1, -1
        unsure = _may_change_rank(rows, dim).gather(dim, low[-1].reshape(shape)).view_as(low[-1])
        indices = Interval(low[-1].masked_fill(unsure, 0), low[-1].masked_fill(unsure, last))
    return indices if len(low) == 1 else [values, indices]


def pooling(call: Call) -> list[Interval]:
    """Bound the maxima of windows, and where they lie. Any of equal maxima may be picked."""
    (scores,) = call.inputs
    (low, places), (high, _) = call.at(lambda each: each.low), call.at(lambda each: each.high)
    numbers, unsure = scores.numbers().map(torch.Tensor.double), low.isnan()
    above = numbers.high.nextafter(numbers.high.new_tensor(math.inf))
    # Any two elements differ in some bit of their number, so in one of these trials a rival is high and the winner low.
    count = scores.low.shape[-3:].numel()
    numbering = torch.arange(scores.low.numel(), device=low.device).view(scores.low.shape) % count
    for bit in range(count.bit_length()):
        for side in (0, 1):
            trial = above.where((numbering >> bit) & 1 == side, numbers.low)
            unsure |= call.at({scores: trial}.__getitem__)[1] != places
    return [Interval(low, low if scores.is_exact else high), Interval.exactly(places).unknown_at(unsure)]


def _moved_by_positions(call: Call) -> torch.Tensor | None:
    """Mark the elements of the result that uncertain indices could take from more than one place."""
    if not any(each.uncertain().any() for each in call.positions if not each.is_exact):
        return None
    if len(call.inputs) != 1:
        raise Unbounded
    source = call.inputs[0].low
    # The offset of pi keeps these numbers distinct from any fill value.
    places = torch.arange(source.numel(), dtype=torch.float64).add_(math.pi).view(source.shape)
    moved: torch.Tensor = call.at(lambda _: places) != call.at(lambda _: places, lambda each: each.high)
    return moved


def _with_every_write(call: Call, result: Interval) -> Interval:
    places = torch.arange(result.low.numel(), device=result.low.device).view(result.low.shape)

    def extreme(end: str, combination: str) -> torch.Tensor:
        assert call.rule.writes is not None
        targets, values = call.rule.writes(places, call.tensors(lambda each: getattr(each, end)))
        written: torch.Tensor = getattr(result, end).flatten()
        return written.scatter_reduce(0, targets.flatten(), values.flatten().to(written), combination).view_as(places)

    low, high = extreme("low", "amin"), extreme("high", "amax")
    # A NaN among the writes has reached both ends, although another write may win.
    return Interval(low, high).unknown_at(low.isnan())


def _may_change_rank(rows: Interval, dim: int) -> torch.Tensor:
    """Mark the elements whose bounds meet those of another in their row, and all of a row that may hold NaN."""
    low, order = rows.low.movedim(dim, -1).sort(-1)
    high = rows.high.movedim(dim, -1).gather(-1, order)
    meets_earlier, meets_later = (torch.zeros_like(low, dtype=torch.bool) for _ in range(2))
    meets_earlier[..., 1:] = high.cummax(-1).values[..., :-1] >= low[..., 1:]
    meets_later[..., :-1] = high[..., :-1] >= low[..., 1:]
    meets = meets_earlier | meets_later | low.isnan().any(-1, keepdim=True)
    return torch.empty_like(meets).scatter_(-1, order, meets).movedim(-1, dim)
