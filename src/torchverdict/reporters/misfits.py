"""The evidence for a bug: what the check found for each kernel, graph pass and decomposition."""

from torchverdict.reporters.evidence import number
from torchverdict.reporters.page import Page, count, few
from torchverdict.results import Misfit
from torchverdict.verdict import Verdict

_HEADINGS = ["graph", "step", "verdict", "misfit", "resolution", "place", "operators"]
_LEGEND = (
    "Each step is judged on its own inputs. misfit: how far a kernel's buffer is from any value that rounding can "
    "give, or how far a pass moves its graph's results in float64. resolution: the least misfit that counts as wrong. "
    "Both are shares of the size of the values."
)


def summary(rows: list[Misfit]) -> list[str]:
    if not rows:
        return []
    right, last = sum(row.verdict is not None and row.verdict.harmless for row in rows), rows[-1]
    if last.verdict is not Verdict.BUG:
        return [f"No kernel or pass was found wrong. Shown to be right: {right:,} of {count(len(rows), 'step')}."]
    size = "" if last.misfit is None else f", by {number(last.misfit)} of the size of the values"
    before = f" Shown to be right: {right:,} of the {count(len(rows) - 1, 'step')} before it." if rows[1:] else ""
    return [f"The first wrong step is {last.name} ({last.graph} graph){size}.{before} Later ones were not judged."]


def add_table(page: Page, rows: list[Misfit]) -> None:
    wrong = [n for n, row in enumerate(rows) if row.verdict is Verdict.BUG]
    page.table([_HEADINGS, *(_cells(page, row) for row in rows)], wrong)
    page.row("", _LEGEND)


def _cells(page: Page, row: Misfit) -> list[str]:
    verdict = "not judged" if row.verdict is None else "right" if row.verdict.harmless else str(row.verdict)
    figures = ("-" if each is None else number(each) for each in (row.misfit, row.resolution))
    place = page.place_in_module(row.source).replace(" in module ", " ") if row.source else ""
    return [row.graph, row.name, verdict, *figures, place, ",".join(op.removeprefix("aten.") for op in few(row.ops))]
