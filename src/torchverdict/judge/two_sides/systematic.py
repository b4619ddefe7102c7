"""Judges a result that comes from unseen code, by whether its error against float64 is one that rounding makes.

Rounding errors are as often up as down, and average out. A wrong scale, epsilon, mask or tail does not. So the error
is fitted in several ways, and each fit is held against the same fit of executions that only round.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.judge.allowance.spread import Spread, distance, threshold
from torchverdict.judge.pairs import Ruling, as_real
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import real_dtype, unit
from torchverdict.judge.two_sides.rounding_anywhere import RoundingAnywhere, WithOtherNumbers
from torchverdict.judge.two_sides.side import Side


@dataclass
class Fit:
    """The part of an error that has one pattern, as a share of the size of the values."""

    # "whole", "shift", "slice", "range" or "number", and what tells it from others of its kind.
    kind: str
    facts: dict[str, object]
    share: float
    # The most that rounding explains.
    limit: float

    @property
    def excess(self) -> float:
        return abs(self.share) / self.limit if self.limit else math.inf if self.share else 0.0


@dataclass
class ErrorTest:
    """A comparison of a result's error with the errors of executions that only round."""

    scale: Fit
    worst: Fit
    # The result's typical error, as a multiple of the typical error of those executions.
    noise: float
    # The number of elements that are further off than those executions allow, and the largest factor by which one is.
    strays: int
    excess: float
    # For each element, the standard deviation of those executions' errors.
    spread: torch.Tensor
    # The share of the result's size from which an error of any kind would show.
    resolution: float


def measure_errors(reference: Side, rulings: list[Ruling], roundoff: float, slack: float) -> dict[str, ErrorTest]:
    """Test each result's error, allowing every fit `slack` beyond what the samples give. May raise NoReference."""
    names = [each.name for each in rulings]
    tests = {each.name: _Test(each) for each in rulings}
    for number, name, change in _changes_by_numbers(reference, names):
        tests[name].fits.add_direction(number, change)
    for name, value in reference.replay(names, WithOtherNumbers.rounded(reference, roundoff)):
        tests[name].add_rounded_constants(value)
    for name, value in reference.replay(names, on_real_grid := RoundingAnywhere(reference, roundoff, seed=None)):
        tests[name].add_real_rounding(value)
    for seed in range(reference.tape.tries(policy.UNSEEN_SAMPLES)):
        for name, value in reference.replay(names, RoundingAnywhere(reference, roundoff, seed)):
            tests[name].add_sample(value)
    return {name: test.result(len(tests), slack, on_real_grid.has_common_error) for name, test in tests.items()}


def _changes_by_numbers(reference: Side, names: list[str]) -> Iterator[tuple[float, str, torch.Tensor]]:
    """Yield how each result moves with each constant of the reference's formula."""
    before = dict(reference.replay(names, listing := WithOtherNumbers.nudged(reference, None)))
    for number in list(listing.numbers)[: policy.FITTED_NUMBERS]:
        for name, value in reference.replay(names, WithOtherNumbers.nudged(reference, number)):
            yield number, name, as_real(value - before[name])


class _Fits:
    """Least-squares fits of an error to the exact values: as a whole, slice by slice, and by their size."""

    def __init__(self, exact: torch.Tensor, dtype: torch.dtype) -> None:
        finite = exact.nan_to_num(0.0, 0.0, 0.0)
        # The values of an attention mask would outweigh all others.
        self._counts = exact.isfinite() & ((finite > -policy.MASK_SIZE) | (finite.max() >= policy.MASK_SIZE))
        # Below the smallest normal number, an error is no longer a share of the value.
        self._counts &= finite.abs() >= torch.finfo(dtype).tiny
        self.values = finite * self._counts
        self._dims = [dim for dim, size in enumerate(exact.shape) if 1 < size < exact.numel()]
        steps = torch.linspace(0, 1, policy.VALUE_RANGES + 1, dtype=torch.float64, device=exact.device)
        some = some_of(self.values)
        self._edges = some.where(some != 0, torch.nan).nanquantile(steps).nan_to_num_(0.0)
        self._ranges = torch.bucketize(self.values.flatten(), self._edges[1:-1])
        self._squares = self._sums(self.values.square())
        self._directions: dict[float, torch.Tensor] = {}

    def add_direction(self, number: float, change: torch.Tensor) -> None:
        change = change.to(self.values.device).nan_to_num(0.0, 0.0, 0.0) * self._counts
        if change.norm() > policy.SAME_MATHEMATICS * policy.NUDGE * self.values.norm():
            self._directions[number] = change / change.norm() / self.values.norm()

    def of(self, error: torch.Tensor) -> torch.Tensor:
        """Return the share of `error` that each fit finds, in the order that `describe` uses."""
        error = self._counted(error)
        others = [error.sum() / self.values.abs().sum(), *((error * each).sum() for each in self._directions.values())]
        return self._joined(self._sums(error * self.values), others)

    def of_one_rounding(self, roundoff: float) -> torch.Tensor:
        """Return the standard deviations of the shares where only the result is rounded."""
        shift = self.values.norm() / self.values.abs().sum()
        others = [shift, *((self.values * each).norm() for each in self._directions.values())]
        return (
            self._joined(self._sums(self.values.square().square()).sqrt(), others) * policy.ROUNDING_SPREAD * roundoff
        )

    def of_errors_by_value(self, spread: torch.Tensor) -> torch.Tensor:
        """Return the shares where all errors in a range of values have one sign, and are zero for the other fits.

        A rounding error is a function of the value, so within a narrow range it need not average out.
        """
        sums = self._sums(self._counted(spread) * self.values.abs())
        sums[: -policy.VALUE_RANGES] = 0
        return self._joined(sums, [sums[0]] * (1 + len(self._directions)))

    def deviation_of_scale(self, error: torch.Tensor) -> float:
        """Return how uncertain the scale of the whole is, going by how much the scales of its slices differ."""
        terms = (self._counted(error) - self.of(error)[0] * self.values) * self.values
        long = (dim for dim in self._dims if terms.shape[dim] >= policy.FEWEST_SLICES)
        return max((float(_by_slice(terms, dim).norm() / self._squares[0]) for dim in long), default=math.inf)

    def _counted(self, error: torch.Tensor) -> torch.Tensor:
        return error.view_as(self.values).nan_to_num(0.0, 0.0, 0.0) * self._counts

    def _joined(self, sums: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([sums / self._squares, torch.stack(others)]).nan_to_num_(0.0, 0.0, 0.0)

    def describe(self, position: int) -> tuple[str, dict[str, object]]:
        shape, edges = self.values.shape, self._edges.tolist()
        described: list[tuple[str, dict[str, object]]] = [("whole", {})]
        described += (("slice", {"dim": dim, "index": n}) for dim in self._dims for n in range(shape[dim]))
        described += (("range", {"low": low, "high": high}) for low, high in itertools.pairwise(edges))
        described.append(("shift", {}))
        described += (("number", {"number": each}) for each in self._directions)
        return described[position]

    def _sums(self, terms: torch.Tensor) -> torch.Tensor:
        by_slice = (_by_slice(terms, dim) for dim in self._dims)
        by_range = terms.new_zeros(policy.VALUE_RANGES).index_add_(0, self._ranges, terms.flatten())
        return torch.cat([terms.sum().view(1), *by_slice, by_range])


def _by_slice(terms: torch.Tensor, dim: int) -> torch.Tensor:
    return terms.sum([other for other in range(terms.dim()) if other != dim])


class _Test:
    def __init__(self, ruling: Ruling) -> None:
        assert ruling.reference is not None
        self._exact, self._dtype = as_real(ruling.reference), real_dtype(ruling.pair.eager.dtype)
        self._eager, self._real = (as_real(each).to(self._exact) for each in (ruling.pair.eager, ruling.pair.compiled))
        self.fits, self._spread = _Fits(self._exact, self._dtype), Spread(self._exact.flatten())
        self._samples: list[torch.Tensor] = []

    def add_rounded_constants(self, value: torch.Tensor) -> None:
        self._of_constants = self.fits.of(as_real(value).to(self._exact) - self._exact).abs()

    def add_real_rounding(self, value: torch.Tensor) -> None:
        """Record the bias of real rounding, which unlike a stretched grid absorbs small terms and underflows."""
        really_rounded = as_real(value).to(self._exact.device, self._dtype), self._eager
        self._bias = torch.maximum(*(self.fits.of(each - self._exact).abs() for each in really_rounded))

    def add_sample(self, value: torch.Tensor) -> None:
        value = as_real(value).to(self._exact)
        self._spread.add(value.flatten())
        self._samples.append(self.fits.of(value - self._exact))

    def result(self, tensors: int, slack: float, has_common_error: bool) -> ErrorTest:
        error = self._real - self._exact
        shares, spread = self.fits.of(error), self._spread_of_elements(slack)
        scores = some_of((error - shares[0] * self.fits.values).abs() / spread)[some_of(self.fits.values) != 0]
        is_measurable = len(scores) >= policy.FEWEST_EAGER_PROBES
        noise = scores.nanmedian().nan_to_num(0.0).item() / policy.MEDIAN_DEVIATION if is_measurable else 1.0
        # A kernel that rounds more often than the samples do has larger fits too.
        widening = min(max(noise, 1.0), policy.MOST_NOISE)

        limits = self._limits(error, tensors, widening, has_common_error) + slack
        limits += self.fits.of_errors_by_value(spread) * 0.5
        worst = int((shares.abs() / limits).nan_to_num_(0.0).argmax())
        scale, fit = (Fit(*self.fits.describe(n), shares[n].item(), limits[n].item()) for n in (0, worst))

        allowed = spread * (widening * threshold(policy.MOST_SAMPLES, error.numel() * tensors))
        nearest = distance(self._real, self._exact).minimum(distance(self._real, self._eager))
        excess = (nearest / allowed.nan_to_num_(0.0, 0.0)).nan_to_num_(0.0, math.inf)
        strays = int((excess > 1).sum()), excess.max().item()
        length = (
            policy.ORDINARY_NOISE * spread.nan_to_num(0.0, 0.0)[self.fits.values != 0].norm() / self.fits.values.norm()
        )
        return ErrorTest(scale, fit, noise, *strays, spread, max(length.nan_to_num(0.0).item(), scale.limit))

    def _limits(self, error: torch.Tensor, tensors: int, widening: float, has_common_error: bool) -> torch.Tensor:
        """Return, for each fit, the most that rounding explains."""
        sampled, least = (
            torch.stack(self._samples).square().mean(0).sqrt(),
            self.fits.of_one_rounding(unit(self._dtype)),
        )
        deviations = sampled.maximum(least)
        limits = deviations * widening * threshold(len(self._samples), len(deviations) * tensors)
        of_scale = deviations[0] * widening
        if not has_common_error:
            # The samples round at every step. Slices that all have the same scale show that this kernel does not.
            own = policy.OWN_SCATTER * self.fits.deviation_of_scale(error)
            of_scale = of_scale.clamp(max=own).maximum(of_scale * policy.LEAST_OF_SAMPLED).maximum(least[0])
        limits[0] = of_scale * threshold(len(self._samples), tensors)
        return limits + (self._bias - deviations).clamp(min=0) + self._of_constants

    def _spread_of_elements(self, slack: float) -> torch.Tensor:
        everywhere = torch.arange(self._exact.numel(), device=self._exact.device)
        typical = self._spread.typical_at(everywhere, tuple(self._exact.shape))
        # An element's own few samples may all have been small by chance.
        own = self._spread.at(everywhere)
        spread = typical.clamp(own, own * 2).maximum(typical * 0.5).view_as(self._exact)
        last_rounding = self.fits.values.abs() * (policy.ROUNDING_SPREAD * (unit(self._dtype) + slack))
        return spread.maximum(last_rounding).clamp_(min=torch.finfo(self._dtype).tiny * unit(self._dtype))
