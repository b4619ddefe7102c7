"""The geometry of a chart. Positions are percentages, so that the plot stretches and its text does not."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

Point = tuple[float, float]

# The share of an axis that is set apart for zero, or for NaN and infinity.
_BAND = 10.0
_MOST_TICKS = 6


@dataclass
class Tick:
    at: float
    label: str


@dataclass
class Series:
    name: str
    # CSS class names.
    style: str
    path: str


@dataclass
class Chart:
    title: str
    caption: str
    series: list[Series]
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    # Vertical lines.
    marks: list[Tick] = field(default_factory=list)


class LogScale:
    """A logarithmic axis of whole decades, with separate places for the values that have no finite logarithm."""

    def __init__(self, values: Iterable[float]) -> None:
        values = list(values)
        logarithms = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
        self._low = math.floor(min(logarithms))
        self._high = max(math.ceil(max(logarithms)), self._low + 1)
        self._start = _BAND if any(value <= 0 for value in values) else 0.0
        self._end = 100 - _BAND if any(not value < math.inf for value in values) else 100.0

    def __call__(self, value: float) -> float:
        return 0.0 if value <= 0 else self._at_decade(math.log10(value)) if value < math.inf else 100.0

    def _at_decade(self, decade: float) -> float:
        return self._start + (self._end - self._start) * (decade - self._low) / (self._high - self._low)

    def ticks(self) -> list[Tick]:
        decades = range(self._low, self._high + 1, math.ceil((self._high - self._low) / _MOST_TICKS))
        inner = [Tick(self._at_decade(decade), power_of_ten(decade)) for decade in decades]
        zero = [Tick(0, "0")] if self._start > 0 else []
        not_finite = [Tick(100, "NaN, inf")] if self._end < 100 else []
        return zero + inner + not_finite


class LinearScale:
    def __init__(self, values: Iterable[float], is_whole: bool = False) -> None:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        self._low, self._high, self._is_whole = min(finite), max(finite), is_whole
        # Halved, or the span of two finite numbers could be infinite.
        self._half_span = self._high / 2 - self._low / 2

    def __call__(self, value: float) -> float:
        return 100 * ((value / 2 - self._low / 2) / self._half_span) if self._half_span else 50.0

    def ticks(self) -> list[Tick]:
        return [Tick(self(value), f"{value:,.10g}") for value in self.round_values() or [self._low]]

    def round_values(self) -> list[float]:
        if self._half_span < 1e-9 * max(abs(self._low), 1e-290):
            return []
        least = max(self._half_span / _MOST_TICKS * 2, self._is_whole)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= least), unit * 10)
        return [n * step for n in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]


def power_of_ten(decade: int) -> str:
    return str(10**decade) if 0 <= decade <= 3 else f"1e{decade}"


def line(points: Iterable[Point | None]) -> str:
    """Return an SVG path through the points, broken at each None. A dot begins each part, so that lone points show."""
    stretches = (list(filter(None, group)) for _, group in itertools.groupby(points, key=bool))
    return "".join(dots(each[:1]) + "".join(f"L{_at(point)}" for point in each[1:]) for each in stretches)


def dots(points: Iterable[Point]) -> str:
    """Return an SVG path of dots: empty strokes with round CSS caps, which unlike circles do not stretch."""
    return "".join(f"M{_at(point)}h0" for point in points)


def bar(left: float, right: float, height: float) -> str:
    return f"M{_at((left, 0))}V{100 - height:.2f}H{right:.2f}V100Z"


def _at(point: Point) -> str:
    return f"{point[0]:.2f} {100 - point[1]:.2f}"
