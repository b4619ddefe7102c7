"""Bounds for the operators that compute each element from the same element of their inputs."""

import functools
from dataclasses import replace

import torch

from torchverdict import policy
from torchverdict.judge.kernels.bounds.call import Call, ends, intervals_in
from torchverdict.judge.kernels.intervals import (
    FUNCTION_ERROR,
    OPERATION_ERROR,
    TINY,
    Interval,
    Unbounded,
    held_as,
    integer_range,
)
from torchverdict.operators.rule import Bounds, Kind


def monotone(call: Call) -> Interval:
    """Bound an operator whose extremes lie at the ends of its inputs, or at zero."""
    rule = call.rule
    kind = None if rule.unless and rule.unless[0](call.arguments) else rule.kind
    if call.dtype is torch.bool:
        return _extremes(call.in_registers())
    if not call.dtype.is_floating_point:
        return _of_integers(call.in_registers())
    if kind is Kind.EXACT:
        return _extremes(call.in_registers())
    call = call.in_registers(integers_too=True)
    if kind is Kind.ARITHMETIC:
        return _arithmetic(call)
    result = _extremes(call.with_inputs(_with_argument_error))
    if (has_nan := result.low.isnan()).any():
        # The error of an argument does not take it out of the function's domain.
        result = result.replaced_at(has_nan, _extremes(call))
    return _with_function_error(call, result)


def smooth(call: Call) -> Interval:
    """Bound a function of any shape. It is nearly a straight line where neither it nor its inputs vary much."""
    if not call.dtype.is_floating_point:
        raise Unbounded
    call = call.in_registers(integers_too=True)
    # Any further argument may be a degree, which has to stay whole.
    first = call.inputs[0]
    moved = call.with_inputs(lambda each: _with_argument_error(each) if each is first else each)
    # Some of eager mode's special functions lose digits in float32, and a kernel may call the same code.
    as_eager = call.at_corners(_ends_and_middle)
    exact = moved.at_corners(lambda each: [end.double() for end in _ends_and_middle(each)])
    result = as_eager.hull(exact.map(lambda end: end.to(call.dtype)))
    width = (result.high - result.low).where(result.uncertain(), 0)
    varies = ~(width <= (result.size() + 1) * policy.NEARLY_STRAIGHT)
    for each in moved.inputs:
        varies = varies | (each.uncertain() & ~(each.high - each.low <= policy.NEARLY_STRAIGHT))
    return _with_function_error(call, result.widened(width)).unknown_at(varies)


def discrete(call: Call) -> Interval:
    """Bound an exact operator that is not monotone. Each input may have one value, or two neighbouring integers."""

    def is_wide(each: Interval) -> torch.Tensor:
        return each.uncertain() if each.is_float else each.uncertain() & (each.low.long() + 1 != each.high)

    call = call.in_registers()
    if all(each.is_exact for each in call.inputs):
        return call.at_corners(ends)
    # The ends of a whole dtype can trap, as the lowest integer divided by -1 does.
    harmless = call.with_inputs(lambda each: each.map(lambda end: end.masked_fill(is_wide(each), 1)))
    return harmless.at_corners(ends).unknown_at(functools.reduce(torch.logical_or, map(is_wide, call.inputs)))


def logical(call: Call) -> Interval:
    return call.with_inputs(_is_nonzero).at_corners(ends)


def equality(call: Call) -> Interval:
    first, second = (call.arguments[name] for name in ("self", "other"))
    if all(each.is_exact for each in call.inputs):
        return Interval.exactly(call.at(lambda each: each.low))
    is_eq = call.at(lambda _: torch.zeros(())) if isinstance(second, Interval) else call.op(torch.zeros(()), 0)
    equal = _are_equal(first, second)
    return equal if is_eq else Interval(~equal.high, ~equal.low)


def cast(call: Call) -> Interval:
    """Bound a cast. One to 16 bits does not round here: the caller finds out whether the kernel keeps that rounding."""
    (value,) = call.inputs
    if call.dtype.is_floating_point:
        return value.held_in(call.dtype)
    if call.dtype is torch.bool:
        return _is_nonzero(value)
    converted = value.map(lambda end: end.to(call.dtype))
    if value.is_float:
        # What a float outside the range of the integers becomes is not specified.
        return converted.unknown_at(_overflows(value.map(torch.trunc), call.dtype))
    return converted if value.is_exact else converted.unknown_at(value.uncertain() & _overflows(value, call.dtype))


def copy(call: Call) -> Interval:
    target, source = call.inputs
    return cast(replace(call, arguments={"src": source})).map(lambda end: end.expand(target.low.shape))


def mantissa_and_exponent(call: Call) -> list[Interval]:
    """Bound `frexp`, which is monotone between two powers of two. The exponent of NaN or infinity is not specified."""
    (value,) = call.in_registers().inputs
    mantissa, exponent = map(Interval, value.low.frexp(), value.high.frexp())
    jumps = exponent.uncertain() | (value.low.sign() != value.high.sign()) | ~(value.high - value.low).isfinite()
    return [mantissa.unknown_at(jumps & value.uncertain()), exponent.unknown_at(jumps)]


def _extremes(call: Call) -> Interval:
    result = call.at_corners(_ends_and_zeros if call.rule.bounds is Bounds.TURNS_AT_ZERO else ends)
    if result.is_float and not result.is_exact and not (result.low.isfinite() & result.high.isfinite()).all():
        # 0 * inf may lie between the ends, and so may the whole domain of a function.
        result = call.at_corners(_ends_and_zeros)
    if exponents := intervals_in(call.arguments.get("exponent")):
        # A negative base has a power only at whole exponents, and its sign alternates.
        base = call.inputs[0].numbers().low if len(call.inputs) > 1 else call.arguments["self"]
        result = result.unknown_at(exponents[0].uncertain() & torch.as_tensor(base).signbit())
    return result


def _ends_and_zeros(interval: Interval) -> list[torch.Tensor]:
    numbers = interval.numbers()
    if interval.is_exact or not (has_zero := (numbers.low <= 0) & (numbers.high >= 0)).any():
        return ends(interval)
    return [*ends(interval), *(numbers.low.masked_fill(has_zero, zero) for zero in (0.0, -0.0))]


def _ends_and_middle(interval: Interval) -> list[torch.Tensor]:
    return ends(interval) if interval.is_exact else [*ends(interval), interval.low / 2 + interval.high / 2]


def _with_argument_error(argument: Interval) -> Interval:
    """Widen an argument by one operation's error, since a function may reduce or scale it first."""
    return argument.widened(argument.size().mul_(OPERATION_ERROR))


def _with_function_error(call: Call, result: Interval) -> Interval:
    if len(call.inputs) > 1:
        # One value of one argument may settle the result although the other is NaN, as in 1 ** NaN.
        result = result.unknown_at(result.high.isnan() & _any_uncertain(call))
    return result.widened(result.size().mul_(FUNCTION_ERROR).add_(TINY if call.rule.is_relative else FUNCTION_ERROR))


def _arithmetic(call: Call) -> Interval:
    operation, result = call.rule.operation, _extremes(call)
    size = result.size()
    if operation == "+":
        # One of the terms may be a rounded constant, or be scaled by `alpha`.
        size = size.add_(call.inputs[0].size()).clamp_(max=torch.finfo(size.dtype).max)
    error = size.sign().mul_(TINY).add_(size, alpha=OPERATION_ERROR)
    if operation in ("+", "*") and call.dtype is torch.float32 and not (uncertain := _any_uncertain(call)).all():
        # Masks are made by arithmetic on 0 and 1, and a sum of 16-bit values may lie exactly between two others.
        is_rounded = uncertain | _is_rounded(call, result.low)
        return result.widened(error.mul_(is_rounded)) if is_rounded.any() else result
    return result.widened(error)


def _is_rounded(call: Call, result: torch.Tensor) -> torch.Tensor:
    """Mark the elements whose float32 result is inexact, with the scalars as given or rounded to float32.

    10 * 0.7 is 7 in float64, but not with the float32 constant that a fused multiply-add is given.
    """
    numbers = {name: each for name, each in call.arguments.items() if type(each) is float}
    held = {name: held_as(each, torch.float32) for name, each in numbers.items()}
    calls = [call] if held == numbers else [call, replace(call, arguments=call.arguments | held)]
    return functools.reduce(torch.logical_or, (result.ne(each.at(lambda it: it.low.double())) for each in calls))


def _of_integers(call: Call) -> Interval:
    """Bound a monotone operator on integers, which keep their order unless they wrap around."""
    if call.rule.bounds is Bounds.TURNS_AT_ZERO and len(call.inputs) > 1:
        return discrete(call)
    result = _extremes(call)
    if result.is_exact or (call.rule.kind is Kind.EXACT and len(call.inputs) > 1):
        return result
    unwrapped = _extremes(call.with_inputs(lambda each: each.map(torch.Tensor.double)))
    return result.unknown_at(_any_uncertain(call) & _overflows(unwrapped, call.dtype))


def _any_uncertain(call: Call) -> torch.Tensor:
    return functools.reduce(torch.logical_or, (each.uncertain() for each in call.inputs))


def _overflows(value: Interval, dtype: torch.dtype) -> torch.Tensor:
    lowest, highest = map(float, integer_range(dtype))
    return ~((value.low.double() >= lowest) & (value.high.double() < highest + 1))


def _are_equal(first: Interval, second: Interval | float) -> Interval:
    first, second = first.numbers(), second.numbers() if isinstance(second, Interval) else second
    low, high = (second.low, second.high) if isinstance(second, Interval) else (second, second)
    return Interval((first.low >= high) & (first.high <= low), (first.low <= high) & (first.high >= low))


def _is_nonzero(value: Interval) -> Interval:
    if value.is_exact or value.dtype is torch.bool:
        return value.map(torch.Tensor.bool)
    is_zero = _are_equal(value, 0)
    return Interval(~is_zero.high, ~is_zero.low)
