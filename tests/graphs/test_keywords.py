"""Optional arguments get their names in a graph, and so in causes and repros."""

import pytest
import torch
import torch.nn.functional as F
from planted import draft_of

from torchverdict.reduction.graph.function_text import function_text


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: F.avg_pool2d(x, 3, 2, 0, True, True, None), "F.avg_pool2d(x, 3, stride=2, ceil_mode=True)"),
        (lambda x: F.leaky_relu(x, 0.2, False), "F.leaky_relu(x, negative_slope=0.2)"),
        (lambda x: x.sum(1, True), "x.sum(1, keepdim=True)"),
        (lambda x: x.std(1, False), "x.std(1, unbiased=False)"),
        (lambda x: x.view(2, -1), "x.view(2, -1)"),
        (lambda x: x.permute(2, 0, 1), "x.permute(2, 0, 1)"),
        (lambda x: x * 2, "x * 2"),
    ],
)
def test_they_are_named_and_mean_what_they_did(function, text):
    x = torch.randn(2, 6, 6)
    program = draft_of(function, x).program
    assert function_text(program)[-1].strip() == f"return {text}"
    assert torch.equal(program.module(x)[0], function(x))
