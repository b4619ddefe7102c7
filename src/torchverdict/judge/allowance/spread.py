"""Turns samples of legal executions into an allowance for each element."""

import math
from statistics import NormalDist, fmean, pstdev

import torch

from torchverdict import policy
from torchverdict.judge.reference.pieces import pieces


def threshold(samples: int, elements: int) -> float:
    """Return how many estimated standard deviations to allow: a quantile of Student's t, by Wallace's formula."""
    normal = -NormalDist().inv_cdf(policy.FALSE_ALARM_RATE / max(elements, policy.FEWEST_ELEMENTS) / 2)
    return math.sqrt(samples * math.expm1(normal**2 / (samples - 0.5)))


class Spread:
    """Running moments of the samples' distance from a centre. A NaN or infinity on one side only counts as inf."""

    def __init__(self, centre: torch.Tensor) -> None:
        self.centre = centre
        self.squares = torch.zeros_like(centre)
        self.norms: list[float] = []

    def add(self, sample: torch.Tensor) -> None:
        total = 0.0
        for values, centre, squares in pieces(sample, self.centre, self.squares):
            deviation = values - centre
            length = deviation.dot(deviation).item()
            if not math.isfinite(length):
                deviation, length = distance(values, centre), gap_norm(values, centre) * gap_norm(values, centre)
            squares.addcmul_(deviation, deviation)
            total += length
        self.norms.append(math.sqrt(total))

    def at(self, index: torch.Tensor) -> torch.Tensor:
        return (self.squares[index] / len(self.norms)).sqrt_()

    def typical_at(self, index: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """Estimate the spread of elements from their rows and columns. With few samples that is more stable."""
        return (from_row_and_column(self.squares, index, shape) / len(self.norms)).sqrt_()

    def norm_limit(self) -> float:
        """Return the largest error norm to allow. It is much tighter than all elements at their limits at once."""
        mean = fmean(self.norms)
        return max(policy.LENGTH_MEANS * mean, mean + policy.LENGTH_DEVIATIONS * pstdev(self.norms))

    def understated_by(self, eager: torch.Tensor) -> float:
        """Return the factor, at least 1, by which eager mode's errors exceed those of the samples.

        Eager mode is one real legal execution. If it errs more than the samples do, the compiled code may too.
        """
        stride = max(1, len(eager) // policy.EAGER_PROBES)
        spread = (self.squares[::stride] / len(self.norms)).sqrt_()
        scores = (eager[::stride].double() - self.centre[::stride]).abs_() / spread
        scores = scores[scores.isfinite() & (spread > 0)]
        if len(scores) < policy.FEWEST_EAGER_PROBES:
            return 1.0
        return min(policy.MOST_UNDERSTATED, max(1.0, scores.median().item() / policy.EXPECTED_MEDIAN))


def from_row_and_column(sizes: torch.Tensor, index: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Estimate the flat `sizes` at `index` from the means of their rows and columns, where those are long enough."""
    columns = (
        shape[-1] if len(shape) > 1 and shape[-1] >= policy.SHORTEST_ROW else len(sizes) // (shape[0] if shape else 1)
    )
    table = sizes.view(-1, columns if columns >= policy.SHORTEST_ROW else len(sizes))
    by_row = table.mean(1)
    estimate = by_row[index // table.shape[1]]
    if len(table) >= policy.SHORTEST_ROW:
        estimate = estimate * table.mean(0)[index % table.shape[1]] / by_row.mean()
    return estimate.nan_to_num_(0.0, 0.0)


def distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return |first - second|, with 0 between NaNs or equal infinities, and inf between those and anything else."""
    gap = (first - second).abs_()
    if gap.is_cpu and gap.sum().isfinite():
        return gap
    agree = (first == second) | (first.isnan() & second.isnan())
    return gap.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)


def gap_norm(values: torch.Tensor, centre: torch.Tensor) -> float:
    """Return the L2 norm of the difference, over the elements where that is finite."""
    gaps = ((first.double() - second.double()).nan_to_num_(0.0, 0.0, 0.0) for first, second in pieces(values, centre))
    return math.sqrt(sum(gap.dot(gap).item() for gap in gaps))
