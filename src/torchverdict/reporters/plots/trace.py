"""The accumulated error along the model, and the misfit of each kernel that is wrong."""

import math
from collections.abc import Callable
from operator import attrgetter

from torchverdict.reporters.page import Page
from torchverdict.reporters.plots.charts import Chart, LinearScale, LogScale, Point, Series, Tick, dots, line
from torchverdict.results import Analysis, Finding, Intermediate
from torchverdict.verdict import Verdict

_FEW, _MOST_COLUMNS = 16, 250
# A position in the trace, and an error as a share of the size of the values.
Figure = tuple[int, float]


def plot_trace(page: Page, finding: Finding, analysis: Analysis) -> Chart | None:
    rows = analysis.trace.intermediates if analysis.trace else []
    stride = max(1, math.ceil(len(rows) / _MOST_COLUMNS))
    eager, compiled, allowance = (
        _largest([each for each in _figures(rows, attrgetter(name)) if each[1] or name != "allowance"], stride)
        for name in ("eager_error", "compiled_error", "allowance")
    )
    wrong = _largest(_figures(rows, lambda row: row.local_error if row.local_verdict is Verdict.BUG else None), stride)
    if not (compiled or wrong):
        return None
    x = LinearScale([0.5, len(rows) + 0.5], is_whole=True)
    y = LogScale(value for figures in (eager, compiled, allowance, wrong) for _, value in figures)

    def curve(points: list[Point]) -> str:
        """Return the curve's path. With few points, each gets a level segment, or a lone one would hardly show."""
        reach = 30 / len(rows)
        levels = [(at + side, height) for at, height in points for side in (-reach, reach)]
        return line(levels if len(rows) <= _FEW else points)

    series = [
        Series(name, style, draw([(x(position + 1), y(value)) for position, value in figures]))
        for name, style, draw, figures in (
            ("resolution of the kernel check", "allowance", curve, allowance),
            ("accumulated, eager", "eager", curve, eager),
            ("accumulated, compiled", "compiled", curve, compiled),
            ("misfit of a wrong kernel", "wrong dots", dots, wrong),
        )
        if figures
    ]
    caption = (
        "RMS error against float64, as a share of the size of the values; those that are zero but for rounding are "
        "left out. A misfit is how far a kernel is from any value that its own inputs can give."
    )
    if stride > 1:
        caption += f" Each point is the largest of {stride} neighbours."
    marks = [Tick(x(position + 1), label) for position, label in _marks(page, finding, analysis, rows)]
    if finding.verdict is Verdict.BUG and not wrong:
        caption += (
            " No kernel was found wrong, so the fault may be in all that is compared here, and then does not show."
        )
    return Chart("Relative error", caption, series, "intermediate, in order", x.ticks(), y.ticks(), marks)


def _figures(rows: list[Intermediate], error_of: Callable[[Intermediate], float | None]) -> list[Figure]:
    figures = []
    for position, row in enumerate(rows):
        size, rounding = row.size or 0.0, row.eager_error or 0.0
        # Skip values that are only rounding, such as a mean of normalised values. They would dwarf a real fault.
        if (error := error_of(row)) is not None and (size >= rounding or row.local_verdict is Verdict.BUG):
            share = error / (max(size, rounding) or 1)
            figures.append((position, math.inf if math.isnan(share) else share))
    return figures


def _largest(figures: list[Figure], stride: int) -> list[Figure]:
    """Return the largest figure of every `stride` positions, so that one bad kernel among thousands is not lost."""
    best: dict[int, Figure] = {}
    for position, value in figures:
        if position // stride not in best or value > best[position // stride][1]:
            best[position // stride] = position, value
    return list(best.values())


def _marks(page: Page, finding: Finding, analysis: Analysis, rows: list[Intermediate]) -> list[tuple[int, str]]:
    if finding.verdict is not Verdict.BUG:
        named = ((analysis.began, "begins"), (analysis.amplified, "grows most"))
        return [
            (position, f"{what} at {page.place_in_module(source)}" if (source := rows[position].source) else what)
            for position, what in named
            if position is not None and 0 <= position < len(rows)
        ]
    wrong = next((position for position, row in enumerate(rows) if row.local_verdict is Verdict.BUG), None)
    source = None if wrong is None else rows[wrong].source
    return [(wrong, page.place_in_module(source))] if wrong is not None and source else []
