"""Ways to disturb float64 values by as much as rounding would. Never touches the user's random state."""

import functools
import math
import random

import torch

from torchverdict import policy
from torchverdict.judge.reference.pieces import PIECE, in_memory_order, pieces
from torchverdict.judge.reference.precision import real_dtype, unit

_POOL_SIZE = 1 << 20
# The middle bits of a product with a random odd number.
_HASH_BITS, _HASH_SHIFT = 31, 16


@functools.cache
def pool_on(device: torch.device) -> torch.Tensor:
    """Return a fixed pool of normal noise on the device. Slicing it is many times faster than drawing."""
    values = torch.randn(2 * _POOL_SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.clamp_(-policy.NOISE_LIMIT, policy.NOISE_LIMIT).to(device)


class Noise:
    """A seeded source of random rounding errors."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def scalar(self) -> float:
        return self._random.gauss(0, 1)

    def like(self, values: torch.Tensor) -> torch.Tensor:
        """Return standard normal noise of the shape of `values`. It may be a view of the pool, so do not modify it."""
        if values.is_complex():
            return torch.complex(self.like(values.real), self.like(values.real))
        pool, count = pool_on(values.device), values.numel()
        if count <= _POOL_SIZE:
            flat = self._slice(pool, count)
        else:
            flat = torch.cat([self._slice(pool, min(_POOL_SIZE, left)) for left in range(count, 0, -_POOL_SIZE)])
        return flat.view(values.shape)

    def _slice(self, pool: torch.Tensor, count: int) -> torch.Tensor:
        start = self._random.randrange(_POOL_SIZE)
        return pool[start : start + count]

    def add(self, values: torch.Tensor, spread: torch.Tensor | float) -> torch.Tensor:
        """Return `values` plus independent errors with standard deviation `spread`, which must be finite."""
        if isinstance(spread, torch.Tensor):
            return torch.addcmul(values, spread.to(real_dtype(values.dtype)), self.like(values))
        return torch.add(values, self.like(values), alpha=spread)

    def add_in_place(self, values: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        ordered = in_memory_order(values)
        if values.is_complex() or values.numel() <= PIECE or not ordered.is_contiguous():
            return self.add(values, spread)
        for piece, spreads in pieces(ordered.view(-1), in_memory_order(spread, like=values).flatten()):
            piece.addcmul_(spreads.double(), self.like(piece))
        return values

    def scale(self, values: torch.Tensor, spread: float) -> torch.Tensor:
        """Return `values` with independent relative errors. Zeros keep their sign, and infinities stay."""
        if values.is_complex():
            return self.add(values, finite_size(values) * spread)
        return self.like(values).mul(spread).add_(1).mul_(values)

    def round(self, values: torch.Tensor, dtype: torch.dtype, grid: float | None = None) -> torch.Tensor:
        """Round to a randomly stretched copy of the grid of `dtype`. Values that `dtype` holds exactly are kept.

        Unlike independent noise, this gives equal values equal errors, so they add up as real ones do.
        """
        if values.is_complex():
            return torch.complex(*(self.round(part, real_dtype(dtype)) for part in (values.real, values.imag)))
        if values.numel() > PIECE and (ordered := in_memory_order(values)).is_contiguous():
            rounded, grid = torch.empty_like(values), self._random.random()
            for piece, target in pieces(ordered.view(-1), in_memory_order(rounded, like=values).view(-1)):
                target.copy_(self.round(piece, dtype, grid))
            return rounded
        if dtype is torch.float64:
            return torch.where(values.float() == values, values, self.scale(values, unit(dtype) / 2))
        return torch.where(values.to(dtype).double() == values, values, self.round_always(values, dtype, 1, grid))

    def round_always(
        self, values: torch.Tensor, dtype: torch.dtype, units: float, grid: float | None = None
    ) -> torch.Tensor:
        if dtype is torch.float64 or values.is_complex():
            return self.scale(values, units * unit(dtype) / 2)
        stretch = 0.5 + 0.5 * (self._random.random() if grid is None else grid)
        rounded = (values * stretch).to(dtype).double().div_(stretch)
        rounded = rounded if units == 1 else torch.lerp(values, rounded, units)
        if not values.numel() or values.abs().max() <= torch.finfo(dtype).max:
            return rounded
        # Overflow happens where it really would, whatever the stretch.
        return torch.where(values.abs() <= torch.finfo(dtype).max, rounded, values.to(dtype).double())


class NoiseByValue(Noise):
    """Gives equal values equal errors, as a real kernel does to rows of padding. In a later sum those do not cancel."""

    def like(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_complex():
            return super().like(values)
        bits = values.float().view(torch.int32).long()
        scattered = bits.mul_(self._random.getrandbits(_HASH_BITS) | 1).bitwise_right_shift_(_HASH_SHIFT)
        return pool_on(values.device)[scattered.add_(self._random.randrange(_POOL_SIZE)).remainder_(_POOL_SIZE)]

    def add_in_place(self, values: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        """Add the errors to the whole tensor at once. In pieces, equal values would get different errors."""
        return self.add(values, spread)


def chain_units(count: int) -> float:
    """Return the error of adding `count` terms one by one, in unit roundoffs of the result."""
    return policy.CHAIN_UNITS * math.sqrt(min(max(count, 1), policy.LONGEST_CHAIN))


def finite_size(values: torch.Tensor) -> torch.Tensor:
    return values.abs().nan_to_num_(0.0, 0.0, 0.0)


def keep_unit_interval(original: torch.Tensor, disturbed: torch.Tensor) -> torch.Tensor:
    """Return `disturbed`, clamped to [-1, 1] where `original` lies inside that, and with 0 and ±1 restored.

    No rounding carries a value across ±1, where the domains of many functions end, or moves one that is exactly 0 or
    ±1.
    """
    if original.is_complex():
        return disturbed
    size = original.abs()
    inside = torch.where(size < 1, disturbed.clamp(-1, 1), disturbed)
    return torch.where((size == 1) | (size == 0), original, inside)
