"""The loss curves of whole runs, and how far each strays from eager mode's."""

import math
from collections.abc import Callable

from torchverdict.reporters.plots.charts import Chart, LinearScale, LogScale, Series, line
from torchverdict.results import Drift

# A name, a style and its curves.
Group = tuple[str, str, list[list[float]]]


def plot_drift(drift: Drift) -> list[Chart]:
    others = [("eager, nudged by one rounding", "nudged", drift.nudged), ("compiled", "compiled", [drift.compiled])]
    losses = [others[0], ("eager", "eager", [drift.eager]), others[1]]
    gaps = [(name, style, [_gaps(curve, drift.eager) for curve in curves]) for name, style, curves in others]
    charts = (
        _chart("Loss", "A curve breaks where the loss is NaN or infinite.", losses, LinearScale),
        _chart("Distance from eager's loss", "The nudged runs show what rounding alone does.", gaps, LogScale),
    )
    return [chart for chart in charts if chart.series]


def _gaps(curve: list[float], eager: list[float]) -> list[float]:
    return [abs(loss - base) for loss, base in zip(curve, eager, strict=False)]


def _chart(
    title: str, caption: str, groups: list[Group], scale: Callable[[list[float]], LinearScale | LogScale]
) -> Chart:
    curves = [curve for _, _, each in groups for curve in each]
    x = LinearScale([1, max(map(len, curves))], is_whole=True)
    y = scale([value for curve in curves for value in curve if math.isfinite(value)])

    def path(curve: list[float]) -> str:
        return line((x(n), y(value)) if math.isfinite(value) else None for n, value in enumerate(curve, 1))

    series = [Series(name, style, "".join(map(path, each))) for name, style, each in groups if any(each)]
    return Chart(title, caption, series, "backward pass", x.ticks(), y.ticks())
