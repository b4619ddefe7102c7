"""Operators that Inductor lowers as a few simpler ones, written in terms of those."""

from typing import Any

import torch

from torchverdict.operators.rule import Apply, Arguments

_aten = torch.ops.aten


def remainder(apply: Apply, given: Arguments, whole: Any = _aten.floor.default) -> Any:
    """Subtract the multiple of the divisor that `whole` rounds the quotient to."""
    dividend, divisor = given["self"], given["other"]
    multiple = apply(_aten.mul.Tensor, apply(whole, apply(_aten.div.Tensor, dividend, divisor)), divisor)
    return apply(_aten.add.Tensor, apply(_aten.neg.default, multiple), dividend)


def truncated_remainder(apply: Apply, given: Arguments) -> Any:
    return remainder(apply, given, _aten.trunc.default)


def gated_half(apply: Apply, given: Arguments) -> Any:
    values, gates = apply(_aten.chunk.default, given["self"], 2, given.get("dim", -1))
    return apply(_aten.mul.Tensor, values, apply(_aten.sigmoid.default, gates))


def softmax_statistics(apply: Apply, given: Arguments) -> Any:
    """Return each row's maximum, and the sum of the exponentials after subtracting it."""
    scores, dims = given["a"], [given["dim"]]
    largest = apply(_aten.amax.default, scores, dims, True)
    terms = apply(_aten.exp.default, apply(_aten.sub.Tensor, scores, largest))
    return [largest, apply(_aten.sum.dim_IntList, terms, dims, True)]
