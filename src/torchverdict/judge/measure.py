"""The figures that a report gives about a difference. None of them takes part in the verdict."""

import itertools
import math

import torch

from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import devices
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.pairs import Pair, Ruling, as_real
from torchverdict.judge.reference.pieces import median_size, piece_on, pieces, some_of
from torchverdict.judge.reference.precision import dtype_name, real_dtype
from torchverdict.results import DifferenceMap, Distance, Element, ErrorCounts, Histogram, Measurements, Tolerance
from torchverdict.tape.disk_store import release_pages

_MOST_ROWS, _MOST_COLUMNS = 32, 64
_MOST_BINS = 24
_LARGE_VALUE_QUANTILE = 0.9
# In binades. The tail of a softmax has errors of every size down to zero, which would crowd the rest into one bin.
_DEEPEST_TAIL = 24
_FRACTION_BITS, _EXPONENTS, _BIAS = 52, 2048, 1023


class Blocks:
    """Tracks the largest gap in each block of a tensor. The gaps arrive flat and in pieces."""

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


# torch.testing.assert_close's own rtol and atol.
DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class _Sizes:
    """Tracks the maximum, its position and the root mean square of magnitudes that arrive in pieces."""

    def __init__(self) -> None:
        self.largest, self.position, self._squares, self._count = 0.0, 0, 0.0, 0

    def add(self, sizes: torch.Tensor, start: int = 0) -> None:
        if len(sizes) and sizes.max() > self.largest:
            self.largest, self.position = sizes.max().item(), start + int(sizes.argmax())
        self._squares += sizes.dot(sizes).item()
        self._count += len(sizes)

    def distance(self) -> Distance:
        return Distance(self.largest, math.sqrt(self._squares / max(self._count, 1)))


def measure(ruling: Ruling) -> Measurements | None:
    if ruling.reference is None or not ruling.reference.numel():
        return None
    sides = (each.to(ruling.reference.device) for each in (ruling.pair.eager, ruling.pair.compiled))
    pair = Pair(ruling.name, next(sides), next(sides), ruling.pair.ref)
    shape = as_real(pair.eager).shape
    flat = [as_real(each).flatten() for each in (pair.eager, pair.compiled, ruling.reference)]
    absolute, relative, size, eager_error, compiled_error = (_Sizes() for _ in range(5))
    blocks, eager_binades, compiled_binades = Blocks(pair.eager), Binades(), Binades()
    differing = 0
    for n, piece in enumerate(pieces(*flat)):
        eager, compiled, reference = (each.double() for each in piece)
        gap = distance(compiled, eager)
        differing += int(gap.count_nonzero())
        absolute.add(gap, n * piece_on(gap.device))
        blocks.add(gap, n * piece_on(gap.device))
        relative.add(gap.div(eager).abs_().nan_to_num_(0.0, math.inf), n * piece_on(gap.device))
        if not reference.sum().isfinite():
            eager, compiled, reference = (each[reference.isfinite()] for each in (eager, compiled, reference))
        size.add(reference.abs())
        for values, sizes, binades in (eager, eager_error, eager_binades), (compiled, compiled_error, compiled_binades):
            errors = distance(values, reference)
            sizes.add(errors)
            binades.add(errors)
    eager_has_nan = bool(flat[0].isnan().any())
    release_pages()

    def element(position: int) -> Element:
        index = [int(n) for n in torch.unravel_index(torch.tensor(position), shape)]
        return Element(index, *(float(each[position]) for each in flat))

    return Measurements(
        dtype=dtype_name(pair.eager.dtype),
        shape=list(pair.eager.shape),
        differing=differing,
        typical_size=size.distance().rms,
        eager_error=eager_error.distance(),
        compiled_error=compiled_error.distance(),
        largest_absolute=element(absolute.position),
        largest_relative=element(relative.position),
        eager_has_nan=eager_has_nan,
        map=blocks.map(),
        histogram=histogram(eager_binades, compiled_binades),
    )


def top1_changes(ruling: Ruling) -> tuple[int, int]:
    """Return the number of rows, and how many of them change their argmax over the last dimension."""
    eager, compiled = ruling.pair.eager, ruling.pair.compiled
    if not eager.is_floating_point() or eager.dim() < 2 or eager.shape[-1] < 2 or eager.element_size() < 2:
        return 0, 0
    changed = eager.argmax(-1) != compiled.argmax(-1)
    return changed.numel(), int(changed.sum())


def tolerance(rulings: list[Ruling]) -> Tolerance | None:
    """Return what `assert_close` needs to pass for all the rulings, with a factor of two to spare for other inputs."""
    # Keep the default rtol, so that only atol is new to the user.
    defaults = [DEFAULT_TOLERANCES.get(real_dtype(each.pair.eager.dtype)) for each in rulings]
    rtols = [rtol for rtol, _ in filter(None, defaults)]
    if len(rtols) < len(rulings) or not all(each.smooth for each in rulings):
        return None
    figures = devices.read_all([_atol_and_size(each.pair, rtol) for each, rtol in zip(rulings, rtols, strict=True)])
    needed, larger_values = (max(each) for each in zip(*figures, strict=True))
    if needed == 0 or math.isinf(needed):
        return None if needed else Tolerance(max(rtols), 0.0)
    digit = 10.0 ** math.floor(math.log10(needed))
    atol = float(f"{math.ceil(needed / digit) * digit:.0e}")
    # A tolerance that a tensor of zeros would pass is useless.
    return Tolerance(max(rtols), atol) if larger_values > atol else None


def _atol_and_size(pair: Pair, rtol: float) -> torch.Tensor:
    """Return the atol that the pair needs, and the 90th percentile of its nonzero magnitudes."""
    wide = torch.promote_types(real_dtype(pair.eager.dtype), torch.float32)
    # On other inputs an element may cancel to nearly zero, and keep the error of an ordinary one.
    needed = median_size(as_real(pair.eager)).double() * (rtol / 2)
    for eager, compiled in pieces(as_real(pair.eager).flatten(), as_real(pair.compiled).flatten()):
        shortfall = distance(compiled.to(wide), eager.to(wide)).mul_(2).sub_(eager.abs().nan_to_num_(), alpha=rtol)
        needed = needed.maximum(shortfall.max())
    release_pages()
    sizes = some_of(as_real(pair.eager).flatten()).double().abs().nan_to_num_(0.0, 0.0)
    return torch.stack([needed, sizes.where(sizes > 0, torch.nan).nanquantile(_LARGE_VALUE_QUANTILE).nan_to_num_(0.0)])


def torch_same(rulings: list[Ruling]) -> bool | None:
    judged = [(each.pair.eager, each.pair.compiled, each.reference) for each in rulings if each.reference is not None]
    if (
        not rulings
        or len(judged) < len(rulings)
        or any(eager.element_size() == 1 and eager.is_floating_point() for eager, _, _ in judged)
    ):
        return None
    tol = dynamo.SAME_TOLERANCE
    for *sides, reference in judged:
        eager, compiled = (each.to(reference.device) for each in sides)
        # `dynamo.same` starts with `allclose`, which takes far less memory in pieces.
        parts = pieces(eager.flatten(), compiled.flatten())
        if not (
            all(torch.allclose(first, second, tol, tol, equal_nan=True) for first, second in parts)
            or dynamo.same(eager, compiled, reference)
        ):
            return False
        release_pages()
    return True
