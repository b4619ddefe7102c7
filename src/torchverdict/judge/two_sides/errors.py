"""Measures the norm of a result's error against float64, relative to the size of the result."""

import math

import torch

from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.pairs import Ruling, as_real


def share_of_error(values: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the norm of the error where it is finite, as a share of the norm of the exact values."""
    exact = as_real(exact).flatten()
    error, size = (
        gap_norm(as_real(values).flatten().to(exact.device), exact),
        gap_norm(exact, exact.new_zeros(1).expand_as(exact)),
    )
    return error / size if size else math.inf if error else 0.0


def is_all_rounding(ruling: Ruling) -> bool:
    """Tell whether the reference's error exceeds the exact result, as where a gradient should be zero."""
    assert ruling.reference is not None
    return share_of_error(ruling.pair.eager, ruling.reference) > 1
