"""The elements of one tensor that still need an explanation."""

import math
from collections.abc import Callable

import torch

from torchverdict import policy
from torchverdict.judge.allowance.spread import Spread, distance, from_row_and_column, gap_norm, threshold
from torchverdict.judge.pairs import Pair, as_real
from torchverdict.judge.reference.pieces import piece_on, pieces, some_of
from torchverdict.judge.reference.precision import Precision, real_dtype, underflow_floor, unit
from torchverdict.tape.disk_store import DiskStore


class OpenElements:
    """Tracks which elements of one tensor are still open, that is, not yet explained.

    It works on flat real numbers. Integers become distances from eager mode's, which keeps large ones distinct.
    """

    def __init__(self, pair: Pair, reference: torch.Tensor, precision: Precision, disk: DiskStore) -> None:
        assert pair.ref is not None
        self.pair, self.ref, self.precision = pair, pair.ref, precision
        self.reference = disk.offload(reference.contiguous())
        self._eager, self._compiled = (
            self.flatten(side) if side.is_contiguous() else disk.offload(self.flatten(side))
            for side in (pair.eager, pair.compiled)
        )
        self.spread = Spread(self.flatten(self.reference))
        self.spread.squares = disk.offload(self.spread.squares)
        # The positions of the open elements, and for each its error as a multiple of its allowance.
        self.open = torch.empty(0, dtype=torch.long, device=reference.device)
        self.excess = self.allowance = self._size = self.spread.centre.new_empty(0)
        # How many elements near-ties explain, the freedoms that explain any, and what may have moved the open ones.
        self.jumped = 0
        self.freedoms: list[str] = []
        self.doubt: str | None = None
        # Whether the tensor depends on a floor that the samples pin, so that there are gaps between its legal values.
        self.may_jump = False
        self.resolution: float | None = None
        self._typical_size, self._wide = 0.0, float(policy.WIDE)
        self._ordinary_share = precision.ordinary_error if self.ref.inexact else 0.0

    def flatten(self, value: torch.Tensor) -> torch.Tensor:
        if not self.ref.inexact:
            return (value.long() - self.pair.eager.long()).double().flatten()
        return as_real(value).flatten()

    @property
    def eager(self) -> torch.Tensor:
        """Eager mode's values of the open elements. `compiled` and `centre` cover the same elements."""
        return self._eager[self.open].double()

    @property
    def compiled(self) -> torch.Tensor:
        return self._compiled[self.open].double()

    @property
    def centre(self) -> torch.Tensor:
        return self.spread.centre[self.open]

    @property
    def worst(self) -> float:
        return self.excess.max().item() if len(self.excess) else 0.0

    @property
    def only_zero_signs_differ(self) -> bool:
        return not any(
            distance(eager.double(), compiled.double()).any() for eager, compiled in pieces(self._eager, self._compiled)
        )

    def ignore(self, mask: torch.Tensor) -> None:
        self._eager = torch.where(mask, self.spread.centre, self._eager.double())
        self._compiled = torch.where(mask, self.spread.centre, self._compiled.double())

    def reassess(
        self, elements: int, size_before_cancellation: float, terms_of_elements: Callable[[], torch.Tensor | None]
    ) -> None:
        """Open every element that the samples so far do not show to be ordinary rounding."""
        spread, samples = self.spread, len(self.spread.norms)
        final_threshold = threshold(policy.MOST_SAMPLES, elements)
        # The threshold grows with the other tensors of the call, which do not make this one's steps ill-conditioned.
        self._wide = policy.WIDE * final_threshold / threshold(policy.MOST_SAMPLES, min(elements, self.ref.numel))
        understated = spread.understated_by(self._eager)
        spreads = understated * (
            policy.STRICT_THRESHOLD if self._error_norm_is_too_large(understated) else final_threshold
        )
        self._typical_size = max(_typical_size(spread.centre), size_before_cancellation)
        if self.ref.inexact and self._typical_size:
            typical_spread = math.sqrt(some_of(spread.squares).median().item() / samples)
            self.resolution = policy.CLEAR_EXCESS * final_threshold * understated * typical_spread / self._typical_size
        self.open = self._screen(spreads**2 / samples)
        own_spread = spread.at(self.open)
        if samples < policy.MOST_SAMPLES and len(self.open):
            typical = spread.typical_at(self.open, self.ref.shape)
            own_spread = torch.minimum(
                torch.maximum(own_spread, typical), own_spread * (threshold(samples, elements) / final_threshold)
            )
        self.allowance = own_spread * spreads
        self._size = torch.full_like(own_spread, self._typical_size)
        if len(self.open):
            self._enlarge_sizes(terms_of_elements())
        self.excess = self.excess_over(self.centre, self.allowance)
        # An element is closed if it is within its allowance, and is also near eager's or the exact value.
        is_ordinary = self.is_ordinary_from(self.eager) | self.is_ordinary_from(self.centre)
        self.keep((self.excess > 1) | ~is_ordinary | self._hide_behind_a_jump())
        self.keep(~self._overflows_like_eager())
        if len(self.open) <= policy.STRAY_SHARE * self.ref.numel:
            ordinary = distance(self.compiled, self.centre) <= self._plain_gap(self.centre)
            self.keep((self.excess > 1) | ~ordinary | self._hide_behind_a_jump())

    def _hide_behind_a_jump(self) -> torch.Tensor:
        """Mark the elements that are far from both eager's and the exact value, and pass only as those lie apart."""
        nearest = distance(self.compiled, self.eager).minimum(distance(self.compiled, self.centre))
        return nearest > policy.CLEAR_EXCESS * self.allowance + underflow_floor(self.ref.dtype)

    def _enlarge_sizes(self, terms: torch.Tensor | None) -> None:
        """Raise each open element's size to that of its own terms, and to what its row and column suggest.

        In a trained network a few channels are far larger than the rest, and so are their errors.
        """
        shape = self.ref.shape
        if terms is not None:
            self._size = self._size.maximum(terms[self.open].double().nan_to_num_(0.0, 0.0))
        if len(shape) > 1 and min(shape[-1], self.ref.numel // shape[-1]) >= policy.SHORTEST_ROW:
            self._size = self._size.maximum(from_row_and_column(self.spread.centre.abs(), self.open, shape))

    def _error_norm_is_too_large(self, understated: float) -> bool:
        """Tell whether the norm of the compiled error is beyond those of the samples and of eager mode."""
        centre = self.spread.centre
        error = gap_norm(self._compiled, centre) - underflow_floor(self.ref.dtype) * len(centre)
        is_beyond_samples = error > self.spread.norm_limit() * understated > 0
        return is_beyond_samples and error > policy.LENGTH_OVER_EAGER * gap_norm(self._eager, centre)

    def _screen(self, factor: float) -> torch.Tensor:
        """Return the positions that fail a quick test. Nearly every element passes, so later steps work on few."""
        ordinary = (self._ordinary_share * self._typical_size) ** 2
        found = []
        for n, (eager, compiled, squares) in enumerate(pieces(self._eager, self._compiled, self.spread.squares)):
            allowed = squares * factor
            allowed = torch.where(
                allowed > self._wide**2 * ordinary, ordinary / policy.WIDE**2, allowed.clamp(max=ordinary)
            )
            passes = compiled.double().sub(eager.double()).square_() <= allowed
            found.append(passes.logical_not_().nonzero().flatten() + n * piece_on(passes.device))
        return torch.cat(found)

    def close_or_doubt(self, explained: torch.Tensor, extra: torch.Tensor, doubt: str) -> None:
        """Close the `explained` elements, and widen the allowance of the others by `extra`.

        What explained some may have moved the others too. That can keep them from being faults, but closes none of
        them.
        """
        self.keep(~explained)
        if extra[~explained].any():
            self.doubt = self.doubt or doubt
            self.allowance = self.allowance + extra[~explained]
            self.excess = self.excess_over(self.centre, self.allowance)

    def excess_over(self, centre: torch.Tensor, allowance: torch.Tensor) -> torch.Tensor:
        """Return each open element's distance from `centre`, in allowances. Eager mode's own error is always legal."""
        # If eager mode's error is a jump, its own value is legal, but the values in between are not.
        eager_error = distance(self.eager, centre)
        eager_error = eager_error.minimum(allowance) if self.may_jump else eager_error
        allowance = allowance + eager_error + underflow_floor(self.ref.dtype)
        error = distance(self.compiled, centre)
        return (error / allowance).masked_fill_((error == 0) | allowance.isinf(), 0)

    def keep(self, mask: torch.Tensor) -> None:
        self.open, self.excess, self.allowance = self.open[mask], self.excess[mask], self.allowance[mask]
        self._size = self._size[mask]

    def ordinary_gap(self, values: torch.Tensor) -> torch.Tensor:
        """Return the most that unamplified rounding moves `values`, which has an entry for each open element."""
        gap = self._plain_gap(values)
        return torch.where(self.allowance > self._wide * gap, gap / policy.WIDE, gap)

    def _plain_gap(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num_(0.0, 0.0).maximum(self._size) * self._ordinary_share

    def is_ordinary_from(self, values: torch.Tensor) -> torch.Tensor:
        return distance(self.compiled, values) <= self.ordinary_gap(values)

    def last_bits(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num_(0.0, 0.0) * (policy.LAST_BITS * unit(self.ref.dtype))

    def _overflows_like_eager(self) -> torch.Tensor:
        """Mark the elements whose exact value is finite, but overflows the dtype or overflows on both sides."""
        compiled, centre = self.compiled, self.centre
        if not self.ref.inexact:
            return torch.zeros_like(compiled, dtype=torch.bool)
        too_large = compiled == centre.to(real_dtype(self.ref.dtype)).double()
        return ~compiled.isfinite() & centre.isfinite() & (too_large | ~self.eager.isfinite())


def _typical_size(values: torch.Tensor) -> float:
    sample = values[:: max(1, len(values) // policy.SIZE_PROBES)].abs()
    sample = sample[sample.isfinite() & (sample > 0)]
    if not len(sample):
        return 0.0
    typical = sample.clamp(max=sample.quantile(policy.SIZE_QUANTILE, interpolation="lower")).mean().item()
    return typical if math.isfinite(typical) else 0.0
