"""The sizes of the gaps between two tensors, in a form that shows whether they are like those of a legal run."""

import math
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.compat.runtime import devices
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.pairs import Ruling, as_real
from torchverdict.judge.reference.pieces import in_memory_order, median_size, pieces, some_of
from torchverdict.judge.reference.precision import Precision
from torchverdict.tape.disk_store import release_pages

# Relative gaps are counted in unit roundoffs, against each power of two from 2 ** _FIRST_POWER up.
_FIRST_POWER, _POWERS = 2, 24


@dataclass
class Gaps:
    """A summary of the differences between two tensors: the largest, and how many exceed each power of two."""

    # In unit roundoffs of the element's size plus a typical element's. A NaN or an infinity on one side only makes it
    # infinite.
    largest: float
    # How many of a sample of the elements have a gap above each power of two, in unit roundoffs of their own size. The
    # large elements would otherwise hide that the small ones are all wrong.
    counts: list[int]

    @classmethod
    def between(cls, values: torch.Tensor, centre: torch.Tensor, precision: Precision) -> "Gaps":
        return cls.of_each([(values, centre, precision)])[0]

    @classmethod
    def of_each(cls, sides: list[tuple[torch.Tensor, torch.Tensor, Precision]]) -> list["Gaps"]:
        """Return the gaps for each (values, centre, precision), with a single device sync."""
        figures = devices.read_all([cls._figures(*each) for each in sides])
        return [cls(largest, list(map(int, counts))) for largest, *counts in figures]

    @staticmethod
    def _figures(values: torch.Tensor, centre: torch.Tensor, precision: Precision) -> torch.Tensor:
        dtype = torch.promote_types(
            as_real(values).dtype if values.element_size() > 1 else torch.float32, torch.float32
        )
        flat = [in_memory_order(as_real(each), as_real(centre)).flatten() for each in (values, centre)]
        some, some_centres = (some_of(each).to(centre.device, dtype) for each in flat)
        sizes = some_centres.abs().nan_to_num_(0.0, 0.0)
        tiny = torch.finfo(dtype).tiny
        typical, largest = median_size(sizes).clamp_(min=tiny), sizes.new_zeros(1)
        for piece in pieces(*flat):
            mine, theirs = (each.to(centre.device, dtype) for each in piece)
            gaps = distance(mine, theirs).div_(theirs.abs().nan_to_num_(0.0, 0.0).add_(typical))
            largest = largest.maximum(gaps.max())
        release_pages()
        relative = distance(some, some_centres).div_(sizes.add_(tiny)).div_(precision.unit)
        powers = torch.arange(_FIRST_POWER, _POWERS, device=relative.device, dtype=dtype).exp2()
        return torch.cat([largest / precision.unit, (relative > powers.unsqueeze(1)).sum(1)]).float()

    def are_like(self, legal: "Gaps") -> bool:
        times = policy.LIKE_LEGAL_ERRORS
        counts = zip(self.counts[round(math.log2(times)) :], legal.counts, strict=False)
        is_small = math.isfinite(self.largest) and self.largest <= times * max(legal.largest, 1)
        return is_small and all(mine <= 2 * theirs + policy.STRAY_ERRORS for mine, theirs in counts)

    def __or__(self, other: "Gaps") -> "Gaps":
        return Gaps(max(self.largest, other.largest), list(map(max, self.counts, other.counts)))


def errs_like_eager(ruling: Ruling, precision: Precision) -> bool:
    """Tell whether the compiled errors are at most a few times eager mode's.

    An integer is wrong where a near-tie goes the other way, and larger errors before it make that happen more often.
    """
    pair, reference = ruling.pair, ruling.reference
    assert reference is not None
    if pair.is_discrete:
        compiled, eager = (count_unequal(side, reference) for side in (pair.compiled, pair.eager))
        return compiled <= policy.LIKE_LEGAL_ERRORS * eager + policy.STRAY_ERRORS
    return Gaps.between(pair.compiled, reference, precision).are_like(Gaps.between(pair.eager, reference, precision))


def count_unequal(values: torch.Tensor, reference: torch.Tensor) -> int:
    return int((values.to(reference.device) != reference).count_nonzero())
