"""What each number format can hold."""

import functools
import math
from dataclasses import dataclass

import torch

from torchverdict import policy


@dataclass(frozen=True, order=True)
class Precision:
    """A number format's unit roundoff and name. A coarser format compares as greater."""

    unit: float
    name: str

    @property
    def ordinary_error(self) -> float:
        """The largest difference, relative to a tensor's size, that rounding gives without being amplified."""
        return math.sqrt(self.unit) * (policy.COARSE_FACTOR if self.is_coarse else 1)

    @property
    def is_coarse(self) -> bool:
        """Whether the format is coarser than float32."""
        return self.unit > policy.COARSE_UNIT


EXACT = Precision(0.0, "exact arithmetic")
REDUCED = {"tf32": Precision(2.0**-11, "TF32"), "bf16": Precision(2.0**-8, "bfloat16 matmul")}
# A long sum that keeps 14 bits ends about as far off as one rounding to bfloat16.
SHORT_SUMS = Precision(2.0**-8, "float8 matmul")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


@functools.cache
def precision_of(dtype: torch.dtype) -> Precision:
    real = real_dtype(dtype)
    if not real.is_floating_point:
        return EXACT
    # A float64 reference rounds as much as the program that it checks, which doubles the gap between them.
    unit = torch.finfo(real).eps / (1 if real is torch.float64 else 2)
    return Precision(unit, dtype_name(real))


def unit(dtype: torch.dtype) -> float:
    return precision_of(dtype).unit


def is_narrow(dtype: torch.dtype) -> bool:
    """Tell whether the dtype is narrower than float32, so that kernels compute in float32 and round once."""
    return unit(dtype) > unit(torch.float32)


def accumulator_unit(dtype: torch.dtype) -> float:
    return min(unit(dtype), unit(torch.float32))


def underflow_floor(dtype: torch.dtype) -> float:
    """Return the smallest normal number of the type that kernels compute in. They may flush anything less to zero."""
    real = real_dtype(dtype)
    if not real.is_floating_point:
        return 0.0
    return torch.finfo(torch.float64 if real is torch.float64 else torch.float32).tiny


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
