"""Integers and truth values that follow from rounded floats are right if the graph and the kernels are."""

import pytest
import torch
from support import changed, codes, rule, wrong_pass
from torch._inductor import config, lowering

from torchverdict import check

aten = torch.ops.aten


def logits(x, weight, head):
    return (x + torch.tanh(x @ weight)) @ head


def image(scores):
    return (scores.sigmoid() * 255).round().to(torch.uint8)


def arguments():
    return [each.bfloat16() for each in (torch.randn(512, 32), torch.randn(32, 32) / 6, torch.randn(32, 256) / 6)]


@pytest.fixture(autouse=True)
def few_tries(monkeypatch):
    """As a call of ordinary size gets."""
    monkeypatch.setattr("torchverdict.policy.LARGE_TAPE", 0)
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def test_quantised_values_and_top_indices_are_rounding():
    def results(*args):
        scores = logits(*args)
        scale = scores.abs().amax(-1, keepdim=True) / 127
        return (scores / scale).round().clamp(-127, 127).to(torch.int8), image(scores), scores.topk(8).indices

    report = check(results, arguments())
    assert (codes(report.findings[0]), report.not_checked) == (["rounding.kernel_by_kernel", "detail.flips"], [])


@pytest.mark.parametrize(("factor", "code"), [(1, "rounding.kernel_by_kernel"), (1.005, "fault.rewritten")])
def test_the_graphs_are_compared_behind_an_argmax(factor, code):
    with config.patch(post_grad_custom_post_pass=wrong_pass(aten.tanh.default, aten.mul.Tensor, factor)):
        report = check(lambda *args: logits(*args).argmax(-1), arguments())
    assert codes(report.findings[0]) == [code]


def test_a_wrong_view_of_a_right_buffer_is_no_close_call(monkeypatch):
    def best_of_later_rows(x):
        rows = (x * 1.1)[2:]
        return torch.compiler.disable(torch.argmax)(rows, -1)

    monkeypatch.setitem(lowering.lowerings, aten.slice.Tensor, lambda x, *_: lowering.slice_(x, 0, 1, 5))
    assert check(best_of_later_rows, (torch.randn(6, 64).bfloat16(),)).verdict == "bug"


def test_without_kernels_close_calls_that_few_flips_missed_are_no_bug():
    def pixels(*args):
        return image(logits(*args))

    args = arguments()
    legal = image(logits(*args).float())
    assert rule(pixels, *args, compiled=legal).verdict != "bug"
    assert rule(pixels, *args, compiled=changed(legal, slice(0, 64), 100)).verdict == "bug"


def test_a_cast_after_a_rounding_does_not_enlarge_its_jump():
    def quantised(x):
        return (x / (x.abs().amax(-1, keepdim=True) / 127)).round().clamp(-127, 127).to(torch.int8)

    x = torch.randn(128, 256).bfloat16()
    assert rule(quantised, x, compiled=quantised(x.float())).verdict == "rounding"


def test_results_that_are_other_values_bits():
    def bits(x):
        waves = (x * 1.1).sin()
        return (waves.view(torch.int16) & -4).view(x.dtype), (x * 1.3).cos().view(torch.int16)

    report = check(bits, (torch.randn(16, 16).bfloat16(),))
    assert (report.verdict, report.not_checked) == ("rounding", [])


def test_no_tolerance_is_suggested_that_zeros_would_pass():
    def routed(x, gate, experts):
        chosen = (torch.tanh(x * 1.3) @ gate).topk(1).indices[:, 0]
        return torch.tanh(x * 0.7) * experts[chosen]

    sizes = (4096, 16), (16, 8), (8, 16)
    (finding,) = check(routed, [torch.randn(each).bfloat16() for each in sizes]).findings
    assert finding.differences[0].measurements.largest_absolute.gap > 1
    assert (finding.verdict, finding.tolerance) == ("rounding", None)
