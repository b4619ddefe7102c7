"""Pictures of one tensor: where its elements differ, and how far each side is from float64."""

import itertools
import math
from dataclasses import dataclass

from torchverdict.reporters.page import count
from torchverdict.reporters.plots.charts import Chart, LinearScale, LogScale, Series, Tick, bar, power_of_ten
from torchverdict.results import Measurements

# Percentages of the histogram's width. The bins lie between a bar for no error and one for NaN and infinity.
_END_BAR, _FIRST_BIN, _LAST_BIN = 4.0, 10.0, 88.0
_EXPONENTS = range(-1100, 1100)


@dataclass
class Map:
    caption: str
    rows: int
    columns: int
    series: list[Series]


def plot_map(measured: Measurements) -> Map | None:
    if measured.map is None or not any(measured.map.rows) or not 0 < math.prod(measured.shape) < 1 << 63:
        return None
    rows, top = measured.map.rows, measured.map.top
    kinds = {"!": ("NaN or infinite", "not-finite"), ".": ("equal", "equal")}
    ordinary = measured.eager_error.largest
    for digit in range(10):
        is_ordinary = 0 < ordinary < math.inf and top - digit - 1 <= math.log10(2 * ordinary)
        kinds[str(digit)] = f"up to {power_of_ten(top - digit)}", f"{'ordinary' if is_ordinary else 'beyond'} d{digit}"
    paths = dict.fromkeys(["!", *"0123456789", "."], "")
    for y, row in enumerate(rows):
        x = 0
        for character, run in itertools.groupby(row):
            length = len(list(run))
            paths[character] = paths.get(character, "") + f"M{x} {y}h{length}v1h-{length}z"
            x += length
    series = [Series(*kinds[character], path) for character, path in paths.items() if path and character in kinds]
    return Map(_about_map(measured, len(rows), len(rows[0])), len(rows), max(map(len, rows)), series)


def _about_map(measured: Measurements, rows: int, columns: int) -> str:
    width = next((size for size in reversed(measured.shape) if size > 1), 1)
    height = math.prod(measured.shape) // width
    cell = "each element" if (rows, columns) == (height, width) else "the worst element of each block"
    return (
        f"The difference between {measured.sides[-1]} and {measured.sides[0]}, for {cell}. "
        f"The last dimension runs across ({count(width, 'column')}), and any others run down "
        f"({count(height, 'row')}). "
        f"Grey is the order of the {measured.sides[0]} side's own error, or less."
    )


def plot_histogram(measured: Measurements) -> Chart | None:
    histogram = measured.histogram
    if histogram is None or not (bins := len(histogram.eager.bins)):
        return None
    lowest, highest = histogram.lowest, histogram.lowest + bins * histogram.step
    if not (lowest in _EXPONENTS and highest in _EXPONENTS and lowest < highest):
        return None
    sides = {
        name: [side.exact, *side.bins, side.not_finite]
        for name, side in (("eager", histogram.eager), ("compiled", histogram.compiled))
    }
    y = LogScale([0, 1, *itertools.chain(*sides.values())])
    edges = [_FIRST_BIN + (_LAST_BIN - _FIRST_BIN) * n / bins for n in range(bins + 1)]
    spans = [(0, _END_BAR), *itertools.pairwise(edges), (100 - _END_BAR, 100)]
    series = [
        Series(measured.sides[-half], f"{name} bars", "".join(_bars(spans, [y(amount) for amount in amounts], half)))
        for half, (name, amounts) in enumerate(sides.items())
    ]
    ticks = [Tick(_END_BAR / 2, "0"), *_error_ticks(lowest, highest)]
    if any(amounts[-1] for amounts in sides.values()):
        ticks.append(Tick(100 - _END_BAR / 2, "NaN, inf"))
    caption = "How many elements are how far from the float64 reference. The first bin also holds all smaller errors."
    return Chart("Errors against float64", caption, series, "absolute error", ticks, y.ticks())


def _bars(spans: list[tuple[float, float]], heights: list[float], half: int) -> list[str]:
    """Return the SVG paths of bars in the left (`half` is 0) or the right half of each span."""
    starts = ((left + (right - left) * (0.08 + 0.42 * half), (right - left) * 0.42) for left, right in spans)
    return [
        bar(start, start + width, height) for (start, width), height in zip(starts, heights, strict=False) if height
    ]


def _error_ticks(lowest: int, highest: int) -> list[Tick]:
    decades = LinearScale([lowest * math.log10(2), highest * math.log10(2)], is_whole=True)
    found = [(decades(decade), power_of_ten(int(decade))) for decade in decades.round_values()]
    found = found or [(0, f"2^{lowest}"), (100, f"2^{highest}")]
    return [Tick(_FIRST_BIN + (_LAST_BIN - _FIRST_BIN) * at / 100, label) for at, label in found]
