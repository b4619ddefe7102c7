"""Whether rounding accounts for a loss curve that differs under compile."""

import math

import pytest
from support import flat, run_script

import torchverdict
from torchverdict.diagnosis.drift import compare_curves
from torchverdict.diagnosis.remedies import Curve


def curve(*losses):
    return Curve(list(losses), resolution=1e-7, weights_nudged=1)


@pytest.mark.parametrize(
    ("again", "compiled", "nudged", "expected"),
    [
        ((1, 0.5), (1, 0.503), (1, 0.499), True),
        ((1, 0.5), (1, 0.6), (1, 0.499), False),
        ((1, 0.5), (1, math.nan), (1, 0.499), False),
        ((1, 0.5), (1, 0.5 + 1e-7), (1, 0.5), True),
        ((1, 0.5), (1, 0.6), (1, math.inf), None),
        ((2, 0.5), (1, 0.6), (3, 0.4), None),
        ((1, 0.5), (1,), (1, 0.499), None),
    ],
)
def test_curves(again, compiled, nudged, expected):
    assert compare_curves(curve(1, 0.5), curve(*again), curve(*compiled), [curve(*nudged)])[0] is expected


@pytest.mark.slow
def test_a_chaotic_training_run_drifts_no_more_than_eager_mode_does(tmp_path):
    program = """\
    import torch

    def wide(graph, _):
        return lambda *inputs: [each.float() for each in graph(*(each.double() for each in inputs))]

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    fast, x = torch.compile(model, backend=wide), torch.randn(32, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.3)
    for _ in range(150):
        optimizer.zero_grad()
        (fast(x) - x[:, :1].mul(3).sin()).abs().mean().backward()
        optimizer.step()
    """
    run_script(tmp_path, program)
    report = torchverdict.analyze(tmp_path / "out", drift=True)
    drift = report.drift
    assert (report.verdict, drift.is_ordinary, len(drift.eager)) == ("rounding", True, 150)
    assert len({tuple(each) for each in (drift.eager, drift.compiled, *drift.nudged)}) == 5
    assert "Drift Rounding accounts for the drift." in flat(report)


@pytest.mark.slow
def test_curves_that_an_error_cut_short_are_not_compared(tmp_path):
    program = """\
    import os, torch

    x = torch.ones(3, requires_grad=True)
    torch.compile(torch.sin, backend="eager")(x).sum().backward()
    os.mkdir("checkpoints")
    torch.compile(torch.cos, backend="eager")(x).sum().backward()
    """
    run_script(tmp_path, program)
    drift = torchverdict.analyze(tmp_path / "out", drift=True).drift
    assert (drift.is_ordinary, "stopped with FileExistsError" in drift.summary) == (None, True)
