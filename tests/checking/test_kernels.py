"""In 16 bits, a kernel that computes something else than its graph is found however little that moves the result."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat
from torch._inductor import config, lowering
from torch._inductor.virtualized import V

from torchverdict import check

aten = torch.ops.aten


@pytest.fixture
def spoil(monkeypatch):
    """Scales the lowering of an operator, in forward or in backward graphs. No graph shows that."""

    def plant(op, factor, backward=False):
        def lower(*args, real=lowering.lowerings[op]):
            return lowering.mul(real(*args), factor()) if V.graph.is_backward is backward else real(*args)

        monkeypatch.setitem(lowering.lowerings, op, lower)

    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield plant


def gated(x, weight):
    hidden = x @ weight
    gate = hidden * torch.sigmoid(hidden * 1.7)
    return gate @ weight.T


def arguments(dtype, requires_grad=False):
    return [each.to(dtype).requires_grad_(requires_grad) for each in (torch.randn(48, 40), torch.randn(40, 40) / 6)]


def skipped(report):
    return {each.code: each.facts.get("why") or each.facts.get("ops") for each in report.not_checked_reasons}


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float16, True)])
def test_a_scale_far_below_one_rounding_is_a_bug_at_its_line(spoil, dtype, dynamic):
    spoil(aten.sigmoid.default, lambda: 1.0002)
    report = check(gated, arguments(dtype), dynamic=dynamic)
    (reason,) = report.findings[0].reasons
    assert (report.verdict, reason.code, reason.facts["effect"]) == (
        "bug",
        "fault.kernel",
        pytest.approx(1e-4, rel=0.7),
    )
    assert f"aten.mul and aten.sigmoid at test_kernels.py:{inspect.getsourcelines(gated)[1] + 2} stores" in flat(report)


def test_a_backward_kernel_under_autocast(spoil):
    spoil(aten.sub.Tensor, lambda: 1.0002, backward=True)
    with torch.autocast("cpu"):
        report = check(gated, arguments(torch.float32, requires_grad=True))
    assert (report.findings[0].phase, codes(report.findings[0])) == ("backward", ["fault.kernel"])


def test_a_harmless_verdict_states_its_resolution_and_what_is_left():
    report = check(gated, arguments(torch.bfloat16))
    kernels = report.findings[0].kernels
    assert (report.verdict, kernels.checked, kernels.operators) == ("rounding", 3, 5)
    assert 1e-6 < kernels.resolution < 1e-4
    assert skipped(report) == {"skipped.operators": ["aten.mm"]}
    assert "3 of 5 operators could be checked from their kernel's real inputs, and are right." in flat(report)


def test_a_build_that_gives_other_bits_vouches_for_nothing(spoil):
    factors = itertools.chain([1.001], itertools.repeat(1))
    spoil(aten.sigmoid.default, factors.__next__)
    report = check(gated, arguments(torch.bfloat16))
    assert (report.findings[0].kernels, skipped(report)) == (None, {"skipped.kernels": "other_bits"})


def read_back_in_a_second_loop(x, y):
    shares = F.leaky_relu(y, 0.2).softmax(-1)
    return torch.addcmul(shares, x, shares, value=0.6).tanh()


def scaled_operand_saved_for_backward(x, y):
    return F.softplus(torch.add(y, x, alpha=0.3)).tanh()


def constants_and_masks(x, y):
    masked = x * torch.arange(40) / 40 + torch.where(y > 0.3, float("-inf"), 0.0).to(x.dtype)
    return F.pad(masked.softmax(-1) + torch.full_like(x, 0.3) / 7, (1, 1), value=0.3) * torch.tensor(0.37)


def written_in_place(x, y):
    hidden = x.sin() * y
    before = hidden.sum(0)
    hidden[torch.arange(0, 40, 2)] = y[::2].cos()
    return hidden * 0.3 + before


@pytest.mark.parametrize(
    ("function", "requires_grad", "options"),
    [
        (read_back_in_a_second_loop, True, {}),
        (scaled_operand_saved_for_backward, True, {}),
        (constants_and_masks, False, {}),
        (written_in_place, False, {}),
        (read_back_in_a_second_loop, False, {"emulate_precision_casts": True}),
    ],
)
def test_each_legal_way_of_rounding_is_harmless(function, requires_grad, options):
    x, y = (torch.randn(40, 40).half().requires_grad_(requires_grad) for _ in range(2))
    # The sums make the two sides differ, so that the kernels are looked at.
    report = check(lambda x, y: (function(x, y), x.float().sum(0).half() * 0.3 + 1), (x, y), options=options)
    assert report.verdict == "rounding"
    assert all(each.kernels and each.kernels.checked for each in report.findings)
