"""The open questions about one tensor: which of its elements still need an explanation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from torchverdict.judge.precision import Precision, real_dtype, underflow_floor, unit
from torchverdict.judge.spread import MOST_SAMPLES, Spread, distance, finite_norm, threshold
from torchverdict.tape.model import Ref

# When the error as a whole is too long, this many spreads mark the elements that make it so.
_STRICT_THRESHOLD = 1.5


@dataclass
class Pair:
    """An eager and a compiled tensor of one shape and dtype, and where the tape holds the eager one."""

    name: str
    eager: torch.Tensor
    compiled: torch.Tensor
    ref: Ref | None


class Inquiry:
    """Works on flat float64 numbers. Integers become distances from eager's, which keeps large ones apart."""

    def __init__(self, pair: Pair, reference: torch.Tensor, precision: Precision) -> None:
        assert pair.ref is not None
        self.pair, self.ref, self.precision = pair, pair.ref, precision
        self.reference = reference
        self.eager, self.compiled = self.flatten(pair.eager), self.flatten(pair.compiled)
        self.spread = Spread(self.flatten(reference))
        self.size_before_cancellation = 0.0
        # Positions of the elements that are not yet explained, and for each its error in allowances.
        self.open = torch.empty(0, dtype=torch.long, device=reference.device)
        self.excess = self.eager.new_empty(0)
        self.allowance = self.eager.new_empty(0)
        self.overall_excess = 0.0
        self.explanations: list[str] = []
        self.unspecified: list[str] = []
        self.doubt: str | None = None

    def flatten(self, value: torch.Tensor) -> torch.Tensor:
        value = value.detach()
        if not self.ref.inexact:
            return (value.long() - self.pair.eager.long()).double().flatten()
        return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double().flatten()

    def ignore(self, mask: torch.Tensor) -> None:
        self.eager = torch.where(mask, self.spread.centre, self.eager)
        self.compiled = torch.where(mask, self.spread.centre, self.compiled)

    def reassess(self, elements: int) -> None:
        """Opens every element that the samples so far do not show to be ordinary rounding."""
        spread, samples = self.spread, len(self.spread.norms)
        final = threshold(MOST_SAMPLES, elements)
        understated = spread.understated_by(self.eager)
        limit = max(spread.norm_limit() * understated, 3 * finite_norm(self.eager - spread.centre))
        error = finite_norm(self.compiled - spread.centre) - underflow_floor(self.ref.dtype) * len(self.eager)
        self.overall_excess = error / limit if limit else 0.0
        spreads = understated * (_STRICT_THRESHOLD if self.overall_excess > 1 else final)
        self._typical_size = self._measure_typical_size()

        # Nearly every element is settled by this test, so the rest works on few.
        bound = (spread.squares * (spreads**2 / samples)).clamp_(max=(self._ordinary_share * self._typical_size) ** 2)
        self.open = (~((self.compiled - self.eager).square_() <= bound)).nonzero().flatten()
        own = spread.at(self.open)
        if samples < MOST_SAMPLES and len(self.open):
            typical = spread.typical_at(self.open, self.ref.shape)
            own = torch.minimum(torch.maximum(own, typical), own * (threshold(samples, elements) / final))
        self.allowance = own * spreads
        self.excess = self.excess_over(spread.centre[self.open], self.allowance)
        self.keep((self.excess > 1) | ~(self._ordinary(self.eager) | self._ordinary(spread.centre)))
        self.keep(~self._overflows_like_eager())

    def excess_over(self, centre: torch.Tensor, allowance: torch.Tensor) -> torch.Tensor:
        """The open elements' distance from `centre`, in allowances. Eager's own error is legal by definition."""
        eager, compiled = self.eager[self.open], self.compiled[self.open]
        allowance = allowance + distance(eager, centre) + underflow_floor(self.ref.dtype)
        error = distance(compiled, centre)
        return (error / allowance).masked_fill_((error == 0) | allowance.isinf(), 0)

    def keep(self, mask: torch.Tensor) -> None:
        self.open, self.excess, self.allowance = self.open[mask], self.excess[mask], self.allowance[mask]

    def ordinary_gap(self, values: torch.Tensor) -> torch.Tensor:
        """The most that unamplified rounding moves `values` of this tensor."""
        return values.abs().nan_to_num_(0.0, 0.0).clamp_(min=self._typical_size) * self._ordinary_share

    def last_bits(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num_(0.0, 0.0) * (4 * unit(self.ref.dtype))

    def is_ordinary_from_eager(self) -> torch.Tensor:
        return self._ordinary(self.eager)

    @property
    def _ordinary_share(self) -> float:
        return self.precision.ordinary_error if self.ref.inexact else 0.0

    def _ordinary(self, other: torch.Tensor) -> torch.Tensor:
        values = other[self.open]
        return distance(self.compiled[self.open], values) <= self.ordinary_gap(values)

    def _overflows_like_eager(self) -> torch.Tensor:
        """The exact value is finite, but neither side, or not the dtype, has room for it or for a step before it."""
        compiled, centre = self.compiled[self.open], self.spread.centre[self.open]
        if not self.ref.inexact:
            return torch.zeros_like(compiled, dtype=torch.bool)
        too_large = compiled == centre.to(real_dtype(self.ref.dtype)).double()
        return ~compiled.isfinite() & centre.isfinite() & (too_large | ~self.eager[self.open].isfinite())

    def _measure_typical_size(self) -> float:
        sample = self.spread.centre[:: max(1, len(self.eager) // 65521)].abs()
        # Huge values are masks or poles, and say nothing about the others.
        sample = sample[sample.isfinite() & (sample > 0)]
        typical = sample.clamp(max=sample.quantile(0.9, interpolation="lower")).mean().item() if len(sample) else 0.0
        return max(typical if math.isfinite(typical) else 0.0, self.size_before_cancellation)
