"""The misfit of each kernel and graph pass beside the resolution of its check, with the wrong one marked."""

from torchverdict.reporters.page import Page
from torchverdict.reporters.plots.charts import Chart, LinearScale, LogScale, Series, Tick, dots
from torchverdict.results import Misfit
from torchverdict.verdict import Verdict

_CAPTION = (
    "Each kernel and graph pass is judged on its own inputs, so an error does not carry over to the next. A misfit is "
    "a share of the size of the values, and counts as wrong above the resolution."
)


def plot_misfits(page: Page, rows: list[Misfit]) -> Chart | None:
    judged = {n: row for n, row in enumerate(rows, 1) if row.misfit is not None}
    wrong = {n: row for n, row in judged.items() if row.verdict is Verdict.BUG}
    figures = {
        ("resolution", "allowance dots"): {n: row.resolution for n, row in judged.items() if row.resolution},
        ("misfit of a right step", "compiled dots"): {
            n: row.misfit or 0.0 for n, row in judged.items() if n not in wrong
        },
        ("misfit of the wrong step", "wrong dots"): {n: row.misfit or 0.0 for n, row in wrong.items()},
    }
    if not judged:
        return None
    x = LinearScale([0.5, len(rows) + 0.5], is_whole=True)
    y = LogScale(value for values in figures.values() for value in values.values())
    series = [
        Series(name, style, dots((x(n), y(value)) for n, value in values.items()))
        for (name, style), values in figures.items()
        if values
    ]
    marks = [Tick(x(n), page.place_in_module(row.source) if row.source else row.name) for n, row in wrong.items()]
    return Chart("Misfit", _CAPTION, series, "kernel or pass, in order", x.ticks(), y.ticks(), marks)
