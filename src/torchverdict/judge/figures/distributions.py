"""Where a tensor's errors lie and how large they are, in summaries whose size does not depend on the tensor's."""

import itertools
import math

import torch

from torchverdict.results import DifferenceMap, ErrorCounts, Histogram

_MOST_ROWS, _MOST_COLUMNS = 32, 64
_MOST_BINS = 24
# The tail of a softmax has errors of every size down to zero, which would crowd the others into one bin.
_DEEPEST_TAIL = 24
_FRACTION_BITS, _EXPONENTS, _BIAS = 52, 2048, 1023


class Blocks:
    """The largest of the gaps in each block of a tensor. They arrive flat and in pieces."""

    def __init__(self, like: torch.Tensor) -> None:
        width = next((size for size in reversed(like.shape) if size > 1), 1)
        # A complex element has two gaps.
        self._height, self._stride = like.numel() // width, width * (2 if like.is_complex() else 1)
        self._rows, self._columns = min(self._height, _MOST_ROWS), min(width, _MOST_COLUMNS)
        self._largest = torch.zeros(self._rows * self._columns, dtype=torch.float64, device=like.device)

    def add(self, gaps: torch.Tensor, start: int) -> None:
        # In float64, which divides several times faster than int64 and is exact at these sizes.
        position = torch.arange(start, start + len(gaps), dtype=torch.float64, device=gaps.device)
        row = position.div(self._stride).floor_()
        across = position.sub_(row, alpha=self._stride).mul_(self._columns).div_(self._stride).floor_()
        down = row.mul_(self._rows).div_(self._height).floor_()
        self._largest.scatter_reduce_(0, across.add_(down, alpha=self._columns).long(), gaps, "amax")

    def map(self) -> DifferenceMap | None:
        table: list[list[float]] = self._largest.view(self._rows, self._columns).tolist()
        if not any(map(any, table)):
            return None
        top = max((_decade(gap) for row in table for gap in row if 0 < gap < math.inf), default=0)
        return DifferenceMap(["".join(_character(gap, top) for gap in row) for row in table], top)


def _decade(gap: float) -> int:
    return math.ceil(math.log10(gap))


def _character(gap: float, top: int) -> str:
    return "." if gap == 0 else "!" if gap == math.inf else str(min(top - _decade(gap), 9))


class Binades:
    """Counts float64 errors by their exponent bits, which are all clear for zero and all set for infinity."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_EXPONENTS, dtype=torch.int64, device="cpu")

    def add(self, errors: torch.Tensor) -> None:
        self.counts += (errors.view(torch.int64) >> _FRACTION_BITS).bincount(minlength=_EXPONENTS).cpu()


def histogram(eager: Binades, compiled: Binades) -> Histogram | None:
    sides: list[list[int]] = [eager.counts.tolist(), compiled.counts.tolist()]
    if not any(map(any, sides)):
        return None
    used = [found for counts in sides if (found := [n for n in range(1, _EXPONENTS - 1) if counts[n]])] or [[_BIAS]]
    tops = [found[-1] for found in used]
    first = max(min(found[0] for found in used), min(tops) - _DEEPEST_TAIL)
    step = math.ceil((max(tops) + 1 - first) / _MOST_BINS)
    edges = [1, *range(first + step, max(tops) + 1, step), _EXPONENTS - 1]
    merged = (
        ErrorCounts(counts[0], [sum(counts[start:end]) for start, end in itertools.pairwise(edges)], counts[-1])
        for counts in sides
    )
    return Histogram(first - _BIAS, step, *merged)
