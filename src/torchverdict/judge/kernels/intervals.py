"""Bounds on what a correct kernel has in its registers after one operator, given bounds on that operator's inputs.

They are in float32, as the registers are, unless the graph itself is in float64.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import dispatch
from torchverdict.judge.reference.precision import underflow_floor, unit, wide_dtype
from torchverdict.operators.rule import Arguments, Bounds, Kind, Rule
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import map_nested

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_UNIT, _TINY = unit(torch.float32), underflow_floor(torch.float32)
_OPERATION, _FUNCTION = policy.OPERATION_UNITS * _UNIT, policy.KERNEL_FUNCTION_UNITS * _UNIT


class Unbounded(Exception):
    """Nothing is known about the result."""


@dataclass(frozen=True, eq=False)
class Interval:
    low: torch.Tensor
    high: torch.Tensor

    @classmethod
    def exactly(cls, value: torch.Tensor) -> "Interval":
        return cls(value, value)

    @property
    def dtype(self) -> torch.dtype:
        return self.low.dtype

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def is_float(self) -> bool:
        return self.low.is_floating_point()

    def map(self, rising: Callable[[torch.Tensor], torch.Tensor]) -> "Interval":
        low = rising(self.low)
        return Interval(low, low if self.is_exact else rising(self.high))

    def rounded(self, dtype: torch.dtype) -> "Interval":
        return self.map(lambda end: end.to(dtype).to(end.dtype))

    def size(self) -> torch.Tensor:
        """0 at an infinity, which no error moves."""
        size = self.low.abs() if self.is_exact else torch.maximum(self.low.abs(), self.high.abs())
        return size.nan_to_num_(0.0, 0.0)

    def widened(self, error: torch.Tensor) -> "Interval":
        """An end that is not a number becomes no limit at all."""
        low, high = self.low - error, self.high + error
        return Interval(
            low.nan_to_num_(-math.inf, math.inf, -math.inf), high.nan_to_num_(math.inf, math.inf, -math.inf)
        )

    def held_in(self, dtype: torch.dtype) -> "Interval":
        held = self.map(lambda end: end.to(dtype))
        if self.dtype in (dtype, torch.bool):
            return held
        if not self.is_exact:
            return held.widened(held.size() * _OPERATION)
        is_rounded = held.low.double() != self.low.double()
        return held.widened(held.size().mul_(_OPERATION).mul_(is_rounded)) if is_rounded.any() else held


def register_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        raise Unbounded
    return torch.float32 if dtype.is_floating_point and dtype is not torch.float64 else dtype


def may_be_bounded(op: dispatch.Operator) -> bool:
    bounds = rule_of(op).bounds
    is_known = (bounds is not None or torch.Tag.pointwise in op.tags) and not dispatch.is_loop(op)
    return is_known and (bounds is Bounds.COPY or not dispatch.declared_writes(op))


def bound(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Each tensor among the `arguments` is an Interval, and so is each result. `dtype` is that of the first result."""
    rule, call = rule_of(op), _Call(op, arguments, register_dtype(dtype))
    # How an 8-bit float overflows is up to the kernel.
    is_tiny_float = dtype.is_floating_point and dtype.itemsize == 1
    reads_bits = op.is_view and "dtype" in arguments
    if is_tiny_float or reads_bits:
        raise Unbounded
    if torch.Tag.pointwise in op.tags and not (dtype.is_floating_point or any(each.is_float for each in call.inputs)):
        return _of_integers(call)
    if rule.bounds is None:
        raise Unbounded
    return _BY_RULE[rule.bounds](call)


def product(value: Interval, number: float) -> Interval:
    return _elementwise(_Call(torch.ops.aten.mul.Tensor, {"self": value, "other": number}, torch.float32))


@dataclass
class _Call:
    op: dispatch.Operator
    arguments: Arguments
    dtype: torch.dtype

    @property
    def rule(self) -> Rule:
        return rule_of(self.op)

    @property
    def inputs(self) -> list[Interval]:
        return [each for each in dispatch.tree_leaves(self.arguments) if isinstance(each, Interval)]

    def with_inputs(self, change: Callable[[Interval], Interval]) -> "_Call":
        def changed(item: Any) -> Any:
            return change(item) if isinstance(item, Interval) else item

        return _Call(self.op, {name: map_nested(changed, value) for name, value in self.arguments.items()}, self.dtype)

    def in_registers(self, integers_too: bool = False) -> "_Call":
        """Also gives each argument an Interval of its own, even where the two are one tensor."""

        def held(each: Interval) -> Interval:
            is_converted = self.dtype.is_floating_point and (each.is_float or integers_too)
            return each.held_in(self.dtype if is_converted else each.dtype)

        return self.with_inputs(held)

    def at(self, pick: Callable[[Interval], torch.Tensor]) -> Any:
        def picked(item: Any) -> Any:
            if isinstance(item, torch.dtype):
                return wide_dtype(item)
            return pick(item) if isinstance(item, Interval) else item

        return dispatch.call(self.op, {name: map_nested(picked, value) for name, value in self.arguments.items()})

    def at_corners(self) -> Interval:
        inputs, found = self.inputs, None
        ends = (_ends(each, self.rule.bounds is Bounds.TURNS_AT_ZERO) for each in inputs)
        for corner in itertools.product(*ends):
            value = self.at(dict(zip(inputs, corner, strict=True)).__getitem__)
            found = Interval(found.low.minimum(value), found.high.maximum(value)) if found else Interval.exactly(value)
        assert found is not None
        return found


def _ends(interval: Interval, with_zeros: bool) -> list[torch.Tensor]:
    if interval.is_exact:
        return [interval.low]
    ends = [interval.low, interval.high]
    if with_zeros and (has_zero := (interval.low <= 0) & (interval.high >= 0)).any():
        ends += [interval.low.masked_fill(has_zero, zero) for zero in (0.0, -0.0)]
    return ends


def _of_integers(call: _Call) -> Interval:
    """A truth value has nothing between its two ends."""
    if any(not each.is_exact and each.dtype is not torch.bool for each in call.inputs):
        raise Unbounded
    return call.in_registers().at_corners()


def _rising(call: _Call) -> Any:
    call = call.in_registers()
    for each in call.inputs:
        is_data = each.dtype is call.dtype
        if not is_data and (each.is_float or not each.is_exact):
            raise Unbounded
    if not call.inputs and call.dtype.is_floating_point:
        # The compiler may go on with a constant as Python has it.
        call.arguments["dtype"] = call.dtype
    low = call.at(lambda each: each.low)
    high = low if all(each.is_exact for each in call.inputs) else call.at(lambda each: each.high)
    if isinstance(low, torch.Tensor):
        return Interval(low, high).held_in(call.dtype)
    return list(map(Interval, low, high))


def _elementwise(call: _Call) -> Interval:
    rule = call.rule
    kind = None if rule.unless and rule.unless[0](call.arguments) else rule.kind
    if kind is Kind.EXACT or call.dtype is torch.bool:
        return call.in_registers().at_corners()
    if not call.dtype.is_floating_point:
        raise Unbounded
    call = call.in_registers(integers_too=True)
    if kind is Kind.ARITHMETIC:
        return _arithmetic(call)
    # A function may reduce or scale its argument first.
    result = call.with_inputs(lambda each: each.widened(each.size().mul_(_OPERATION))).at_corners()
    return result.widened(result.size().mul_(_FUNCTION).add_(_TINY if rule.is_relative else _FUNCTION))


def _arithmetic(call: _Call) -> Interval:
    operation, result = call.rule.operation, call.at_corners()
    size = result.size()
    if operation == "+":
        # One of the terms may be a rounded constant, or be scaled by `alpha`.
        size += call.inputs[0].size()
    error = size.sign().mul_(_TINY).add_(size, alpha=_OPERATION)
    if result.is_exact and operation in ("+", "*") and call.dtype is torch.float32:
        # Masks are made by arithmetic on 0 and 1, and then scaled by the largest number there is.
        is_rounded = call.at(lambda each: each.low.double()) != result.low.double()
        return result.widened(error.mul_(is_rounded)) if is_rounded.any() else result
    return result.widened(error)


def _gentle(call: _Call) -> Interval:
    call = call.in_registers(integers_too=True)
    (angle,) = call.inputs
    error = (angle.high - angle.low).add_(angle.size(), alpha=_OPERATION).add_(_FUNCTION)
    return Interval.exactly(call.at(lambda each: each.low)).widened(error)


def _equality(call: _Call) -> Interval:
    first, second = (call.arguments[name] for name in ("self", "other"))
    low, high = (second.low, second.high) if isinstance(second, Interval) else (second, second)
    may_be_equal, must_be_equal = (first.low <= high) & (first.high >= low), (first.low >= high) & (first.high <= low)
    is_eq = call.at(lambda _: torch.zeros(())) if isinstance(second, Interval) else call.op(torch.zeros(()), 0)
    return Interval(must_be_equal, may_be_equal) if is_eq else Interval(~may_be_equal, ~must_be_equal)


def _cast(call: _Call) -> Interval:
    """One to 16 bits is no rounding here. Whether the kernel keeps it is for the caller to find out."""
    (value,) = call.inputs
    if call.dtype.is_floating_point:
        return value.held_in(call.dtype)
    if value.is_float or not (value.is_exact or value.dtype is torch.bool):
        raise Unbounded
    return value.map(lambda end: end.to(call.dtype))


def _copy(call: _Call) -> Interval:
    shape = call.arguments["self"].low.shape
    return _cast(replace(call, arguments={"src": call.arguments["src"]})).map(lambda end: end.expand(shape))


def _product(call: _Call) -> Interval:
    """Terms may be added in any order. Roundings are taken to be at random, except where all terms have one sign."""
    if not call.dtype.is_floating_point or not all(each.is_float for each in call.inputs):
        raise Unbounded
    factors = {name: abs(call.arguments[name]) for name in ("alpha", "beta") if name in call.arguments}
    unsigned = replace(call, arguments=call.arguments | factors)
    result = call.at(lambda each: (each.low.double() + each.high) / 2)
    sizes = unsigned.at(lambda each: each.size().double())
    if call.rule.kind is Kind.CONVOLUTION:
        terms = call.arguments["weight"].low.numel() / max(1, result.shape[1])
    else:
        terms = call.inputs[-2].low.shape[-1]
    error = sizes * (_OPERATION + math.sqrt(terms) * _UNIT) + result.abs() * (terms / 2 * _UNIT) + _TINY
    if not all(each.is_exact for each in call.inputs):
        error += unsigned.at(lambda each: each.size().double() + (each.high - each.low) / 2) - sizes
    return Interval.exactly(result).widened(error).held_in(call.dtype)


def _sum(call: _Call) -> Interval:
    """In whatever order the terms are added."""
    if not call.dtype.is_floating_point:
        raise Unbounded
    call = call.in_registers(integers_too=True)
    low = call.at(lambda each: each.low.double())
    high = low if call.inputs[0].is_exact else call.at(lambda each: each.high.double())
    error = call.at(lambda each: each.size().double()) * _error_of_adding(call, low) + _TINY
    return Interval(low, high).widened(error).held_in(call.dtype)


def _window(call: _Call) -> Interval:
    if not call.dtype.is_floating_point:
        raise Unbounded
    call = call.in_registers()
    result = call.at_corners()
    # The windows of an adaptive pooling follow from the two shapes, and overlap.
    sizes = zip(call.inputs[0].low.shape, result.low.shape, strict=True)
    terms = math.prod(before // max(after, 1) + 2 for before, after in sizes if before != after)
    if sides := call.arguments.get("kernel_size"):
        terms = math.prod(sides) if len(sides) > 1 else sides[0] ** 3
    # The bounds' own sum errs as the kernel's does.
    return result.widened(call.at(Interval.size).abs() * (2 * terms * _UNIT + _OPERATION) + _TINY)


def _variance(call: _Call) -> Any:
    """By two passes or by Welford's updates. A standard deviation moves by no more than the values do."""
    has_mean, call = call.rule.averages, replace(call.in_registers(), op=torch.ops.aten.var_mean.correction)
    variance, mean = call.at(lambda each: each.low.double())
    error = (variance + mean.square()).sqrt() * _error_of_adding(call, mean)
    if not call.inputs[0].is_exact:
        variance_of_width, mean_of_width = call.at(lambda each: (each.high - each.low).double())
        error += variance_of_width.sqrt() + mean_of_width
    squared = Interval.exactly(variance.sqrt()).widened(error).map(lambda end: end.clamp(min=0).square())
    bounds = squared.widened(torch.full_like(error, _TINY)), Interval.exactly(mean).widened(error)
    return [each.held_in(call.dtype) for each in bounds] if has_mean else bounds[0].held_in(call.dtype)


def _error_of_adding(call: _Call, result: torch.Tensor) -> float:
    return call.inputs[0].low.numel() / max(result.numel(), 1) * _UNIT + _OPERATION


_BY_RULE: dict[Bounds, Callable[[_Call], Any]] = {
    Bounds.RISING: _rising,
    Bounds.MONOTONE: _elementwise,
    Bounds.TURNS_AT_ZERO: _elementwise,
    Bounds.GENTLE: _gentle,
    Bounds.EQUALITY: _equality,
    Bounds.CAST: _cast,
    Bounds.COPY: _copy,
    Bounds.SUM: _sum,
    Bounds.WINDOW: _window,
    Bounds.PRODUCT: _product,
    Bounds.VARIANCE: _variance,
}
