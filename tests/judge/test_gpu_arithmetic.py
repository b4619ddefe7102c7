"""What a GPU's arithmetic does and a CPU's does not, imitated. It is allowed for only there."""

import math

import pytest
import torch
from support import rule


def truncated(values):
    return values.view(torch.int32).bitwise_and(-1 << 13).view(torch.float32)


@pytest.mark.parametrize(("layers", "positive"), [(4, True), (16, True), (16, False)])
def test_triton_truncates_to_tf32_layer_after_layer(monkeypatch, layers, positive):
    monkeypatch.setattr("torchverdict.compat.settings.reduced_float32", lambda *_: "tf32")

    def model(x, cut=lambda values: values):
        for _ in range(layers):
            x = (cut(x) @ cut(weight)).relu()
        return x

    weight, x = torch.rand(256, 256) / 128 if positive else torch.randn(256, 256) / 11, torch.rand(64, 256)
    compiled = model(x, truncated)
    assert rule(model, x, compiled=compiled, as_on_gpu=True).verdict == "rounding"
    assert rule(model, x, compiled=compiled).verdict != "rounding"
    assert rule(model, x, compiled=compiled * 1.1, as_on_gpu=True).verdict == "bug"


def test_the_error_of_a_sigmoid_grows_with_its_argument():
    x = 10 * torch.randn(1 << 14)
    compiled = 1 / (1 + torch.exp2(-x * math.log2(math.e)))
    assert rule(torch.sigmoid, x, compiled=compiled, as_on_gpu=True).verdict == "rounding"
    assert rule(torch.sigmoid, x, compiled=compiled).verdict != "rounding"
    assert rule(torch.sigmoid, x, compiled=compiled * (1 + 1e-5), as_on_gpu=True).verdict == "bug"


def test_a_maths_function_is_allowed_a_few_units_and_no_more():
    x = torch.randn(4096)
    assert rule(torch.sin, x, compiled=x.sin() * (1 + 2**-23)).verdict == "rounding"
    assert rule(torch.sin, x, compiled=x.sin() * (1 + 2**-19)).verdict == "bug"
