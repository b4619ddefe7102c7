"""Picks the rule that bounds an operator."""

from collections.abc import Callable
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.bounds import elementwise, selections, sums
from torchverdict.judge.kernels.bounds.call import Call, intervals_in
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.operators.rule import Arguments, Bounds
from torchverdict.operators.table import rule_of
from torchverdict.tape.free_memory import CPU
from torchverdict.tape.model import map_nested


def may_be_bounded(op: dispatch.Operator) -> bool:
    return rule_of(op).bounds is not None


def bound(op: dispatch.Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Return bounds on the operator's results, or raise Unbounded.

    Each tensor among the `arguments` is an Interval, and so is each result. `dtype` is that of the first result.
    """
    # How an 8-bit float overflows is up to the kernel.
    if (bounds := rule_of(op).bounds) is None or (dtype.is_floating_point and dtype.itemsize == 1):
        raise Unbounded
    call = Call(op, dict(arguments), dtype)
    gpus = {each.low.device for each in intervals_in(arguments) if not each.low.is_cpu}
    if not (call.positions and gpus):
        return _BY_RULE[bounds](call)
    # An index from a guessed rounding may be one too large, and a device-side assert ends all work on a GPU.
    on_cpu = {name: _moved(each, CPU) for name, each in arguments.items()}
    return _moved(bound(op, on_cpu, dtype), gpus.pop())


def _moved(value: Any, device: torch.device) -> Any:
    return map_nested(lambda each: each.map(lambda end: end.to(device)) if isinstance(each, Interval) else each, value)


def _by_formula(call: Call) -> Any:
    """Bound each step of the operator's formula. A kernel may use another, which need not overflow where this does."""

    def apply(op: dispatch.Operator, *args: Any, **kwargs: Any) -> Any:
        return bound(op, dispatch.by_name(op, args, kwargs), call.stored_dtype)

    if not call.dtype.is_floating_point:
        return elementwise.discrete(call)
    assert call.rule.formula is not None
    return map_nested(
        lambda each: each.unknown_at(~(each.high - each.low).isfinite()), call.rule.formula(apply, call.arguments)
    )


def scaled(value: Interval, number: float) -> Interval:
    result: Interval = bound(torch.ops.aten.mul.Tensor, {"self": value, "other": number}, torch.float32)
    return result


_BY_RULE: dict[Bounds, Callable[[Call], Any]] = {
    Bounds.MONOTONE: elementwise.monotone,
    Bounds.TURNS_AT_ZERO: elementwise.monotone,
    Bounds.SMOOTH: elementwise.smooth,
    Bounds.DISCRETE: elementwise.discrete,
    Bounds.LOGICAL: elementwise.logical,
    Bounds.EQUALITY: elementwise.equality,
    Bounds.CAST: elementwise.cast,
    Bounds.COPY: elementwise.copy,
    Bounds.MANTISSA: elementwise.mantissa_and_exponent,
    Bounds.RISING: selections.rising,
    Bounds.UNWRITTEN: selections.unwritten,
    Bounds.SCATTER: selections.scatter,
    Bounds.SEARCH: selections.search,
    Bounds.RANKING: selections.ranking,
    Bounds.POOLING: selections.pooling,
    Bounds.SUM: sums.total,
    Bounds.WINDOW: sums.window,
    Bounds.LOG_SUM: sums.log_of_total,
    Bounds.MATRIX_PRODUCT: sums.matrix_product,
    Bounds.PRODUCT: sums.product,
    Bounds.VARIANCE: sums.variance,
    Bounds.INTEGERS: sums.of_exact_integers,
    Bounds.FORMULA: _by_formula,
}
