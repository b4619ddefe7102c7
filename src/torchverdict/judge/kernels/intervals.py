"""Bounds on what a correct kernel has in its registers. They are in float32, unless the graph itself is in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.judge.reference.precision import underflow_floor, unit

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
UNIT, TINY = unit(torch.float32), underflow_floor(torch.float32)
OPERATION_ERROR, FUNCTION_ERROR = policy.OPERATION_UNITS * UNIT, policy.KERNEL_FUNCTION_UNITS * UNIT
_TF32_STEP = 1 << 13


class Unbounded(Exception):
    """Raised when no bounds or estimate can be given for a result."""


@dataclass(frozen=True, eq=False)
class Interval:
    """Holds the lowest and the highest legal value of each element.

    An element must be NaN where both ends are NaN. Where only `low` is, it is unknown: it may be NaN or any number.
    """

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

    def in_tf32(self, to_nearest: bool) -> "Interval":
        """Cut each float32 end to ten mantissa bits, by truncating or by rounding to nearest, ties away from zero."""
        cut = self.map(
            lambda end: ((end.view(torch.int32) + _TF32_STEP // 2 * to_nearest) & -_TF32_STEP).view(end.dtype)
        )
        return cut.replaced_at(self.low.isnan(), self)

    def has_subnormals(self) -> bool:
        return any(((end != 0) & (end.abs() < TINY)).any() for end in (self.low, self.high))

    def flushed(self) -> "Interval":
        """Put zeros of the same sign in place of subnormal values."""
        return self.map(lambda end: end.where(~(end.abs() < TINY), end * 0))

    def size(self) -> torch.Tensor:
        """Return the size of the larger finite end. An infinity counts as 0, since no error moves it."""
        sizes = self.map(lambda end: end.abs().nan_to_num_(0.0, 0.0))
        return sizes.low if self.is_exact else sizes.low.maximum(sizes.high)

    def uncertain(self) -> torch.Tensor:
        """Mark the elements that have more than one legal value."""
        return (self.low != self.high) & ~self.high.isnan()

    def excludes(self, values: torch.Tensor) -> torch.Tensor:
        """Mark the `values` that are not legal."""
        is_inside = (self.low <= values) & (values <= self.high)
        return ~torch.where(self.low.isnan(), values.isnan() | ~self.high.isnan(), is_inside)

    def numbers(self) -> "Interval":
        """Give each unknown element the two infinities as its ends."""
        if self.is_exact or not (unknown := self.low.isnan() & ~self.high.isnan()).any():
            return self
        return Interval(self.low.masked_fill(unknown, -math.inf), self.high.masked_fill(unknown, math.inf))

    def widened(self, error: torch.Tensor) -> "Interval":
        """Move the ends apart. An element becomes unknown where the error is not finite, unless it must be NaN."""
        return Interval(self.low - error, self.high + error).unknown_at(~error.isfinite() & ~self.high.isnan())

    def hull(self, other: "Interval") -> "Interval":
        """Allow whatever either of the two allows."""
        return Interval(self.low.minimum(other.low), self.high.fmax(other.high))

    def replaced_at(self, mask: torch.Tensor, other: "Interval") -> "Interval":
        return Interval(other.low.where(mask, self.low), other.high.where(mask, self.high))

    def unknown_at(self, mask: torch.Tensor) -> "Interval":
        """Allow any value of the dtype for the marked elements."""
        if not mask.any():
            return self
        ends = (math.nan, math.inf) if self.is_float else integer_range(self.dtype)
        return self.replaced_at(mask, Interval(*(self.low.new_full((), end) for end in ends)))

    def held_in(self, dtype: torch.dtype) -> "Interval":
        held = self.map(lambda end: end.to(dtype))
        if self.dtype in (dtype, torch.bool):
            return held
        if not self.is_exact:
            return held.widened(held.size() * OPERATION_ERROR)
        is_rounded = held.low.double() != self.low.double()
        return held.widened(held.size().mul_(OPERATION_ERROR).mul_(is_rounded)) if is_rounded.any() else held


def held_as(number: float, dtype: torch.dtype) -> float:
    """Return what a Python number becomes as a constant of this dtype."""
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (False, True) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def register_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        raise Unbounded
    return torch.float32 if dtype.is_floating_point and dtype is not torch.float64 else dtype
