"""What a GPU's arithmetic does and a CPU's does not, imitated. It is allowed for only there."""

import math

import pytest
import torch
from support import rule


def truncated(values):
    return values.view(torch.int32).bitwise_and(-1 << 13).view(torch.float32)


@pytest.mark.parametrize(("layers", "positive"), [(4, True), (16, True), (16, False)])
def test_triton_truncates_to_tf32_layer_after_layer(monkeypatch, layers, positive):
    monkeypatch.setattr("torchverdict.compat.runtime.settings.reduced_float32", lambda *_: "tf32")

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


def as_on_hopper(left, right, chain):
    """Each block of 32 products is cut to 14 bits below the largest of them and the running sum."""
    total = torch.zeros(len(left), right.shape[1], dtype=torch.float64)
    for terms in (left.double().unsqueeze(-1) * right.double()).split(chain, 1):
        running = torch.zeros_like(total).unsqueeze(1)
        for block in terms.split(32, 1):
            block = torch.cat([running, block], 1)
            step = (block.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 13).exp2()
            running = ((block / step).trunc() * step).sum(1, keepdim=True)
        total += running.squeeze(1)
    return total.float()


@pytest.mark.parametrize(
    ("draw", "depth", "is_fast", "fault"),
    [
        (torch.randn, 4096, False, 1.02),
        (torch.randn, 4096, True, 1.1),
        (torch.rand, 4096, False, 1.05),
        (torch.rand, 512, True, 1.1),
        (torch.rand, 4096, True, 2),
    ],
)
def test_a_float8_product_adds_with_fourteen_bits(draw, depth, is_fast, fault):
    left, right = (draw(16, depth).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.5)

    def product():
        return torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.float32, use_fast_accum=is_fast)

    cut = as_on_hopper(left, right.T, depth if is_fast else 128) / 4
    assert rule(product, compiled=cut, as_on_gpu=True).verdict == "rounding"
    assert rule(product, compiled=cut).verdict == "bug"
    assert rule(product, compiled=product() * fault, as_on_gpu=True).verdict == "bug"
