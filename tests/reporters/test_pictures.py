"""The numbers behind the map, the histogram and the plot along the model."""

import math

import pytest
import torch
from support import changed

from torchverdict import Verdict
from torchverdict.judge.measure import measure
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.reporters.page import Page
from torchverdict.reporters.plots.trace import plot_trace


def measured(eager, compiled, reference=None):
    return measure(
        Ruling.on(Pair("output", eager, compiled, None), reference=eager if reference is None else reference)
    )


def test_the_map_of_a_small_tensor_has_every_element():
    eager = torch.zeros(2, 4)
    compiled = torch.tensor([[0, 0.5, 0, 2e-4], [math.nan, 0, 1e-30, 0]])
    assert vars(measured(eager, compiled).map) == {"rows": [".0.3", "!.9."], "top": 0}


def test_one_element_of_a_large_tensor_keeps_its_place():
    eager = torch.zeros(4, 640, 80).mT
    rows = measured(eager, changed(eager, (3, 0, 639), 30.0)).map.rows
    assert rows == [*["." * 64] * 24, "." * 63 + "0", *["." * 64] * 7]


@pytest.mark.parametrize(
    ("eager", "compiled", "rows"),
    [(1.0, 2.0, ["0"]), ([1j, 1j], [1j, 2j], [".0"]), ([[1], [2]], [[1], [3]], [".0"]), ([True], [False], ["0"])],
)
def test_the_map_of_other_shapes_and_types(eager, compiled, rows):
    assert measured(torch.tensor(eager), torch.tensor(compiled)).map.rows == rows


def test_the_histogram_counts_each_element_once_on_each_side():
    reference = torch.zeros(6, dtype=torch.float64)
    eager = torch.tensor([0, 0, 2**-20, 2**-20, 2**-19, 1e-40])
    compiled = torch.tensor([0, math.inf, 2**-20, 1.5, 2.0**40, 0])
    histogram = measured(eager, compiled, reference).histogram

    def bin_of(error):
        return int((math.log2(error) - histogram.lowest) // histogram.step)

    for side, (exact, not_finite), bins in (
        (histogram.eager, (2, 0), [0, bin_of(2**-20), bin_of(2**-20), bin_of(2**-19)]),
        (histogram.compiled, (2, 1), [bin_of(2**-20), bin_of(1.5), bin_of(2.0**40)]),
    ):
        assert (side.exact, side.not_finite, len(side.bins) <= 24) == (exact, not_finite, True)
        assert [n for n, amount in enumerate(side.bins) for _ in range(amount)] == bins


def marks(report):
    finding = report.findings[0]
    chart = plot_trace(Page(report), finding, finding.analysis)
    return [(int(mark.at / 100 * len(finding.analysis.trace.intermediates)), mark.label) for mark in chart.marks]


def test_values_that_are_zero_but_for_rounding_do_not_dwarf_the_fault(report):
    finding = report.findings[0]
    before = plot_trace(Page(report), finding, finding.analysis).y_ticks
    finding.analysis.trace.intermediates[3].size = 4e-17
    assert plot_trace(Page(report), finding, finding.analysis).y_ticks == before


def test_a_bugs_line_is_not_marked_at_a_kernel_that_is_right(report):
    assert len(marks(report)) == 1
    for row in report.findings[0].analysis.trace.intermediates:
        row.local_verdict = Verdict.ROUNDING
    assert marks(report) == []


def test_a_harmless_difference_is_marked_where_it_begins_and_grows(report):
    finding = report.findings[0]
    finding.verdict, finding.analysis.began, finding.analysis.amplified = Verdict.ROUNDING, 1, 5
    assert [(position, label.partition(" at ")[0]) for position, label in marks(report)] == [
        (1, "begins"),
        (5, "grows most"),
    ]
