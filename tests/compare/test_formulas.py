"""`compare` on implementations that are made of torch's own operators."""

import functools
import linecache
import math

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat

import torchverdict

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def line_of(report):
    source = report.findings[0].source
    return linecache.getline(source.file, source.line)


def heads(dtype):
    return [torch.randn(2, 2, 12, 32, dtype=dtype, requires_grad=True) for _ in range(3)]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def by_hand(q, k, v, scale=32**-0.5, diagonal=1, floor=0.0):
    q = q * scale  # scale
    future = torch.ones(12, 12, dtype=torch.bool).triu(diagonal)  # mask
    scores = (q @ k.mT).masked_fill(future, -math.inf).float()
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    totals = powers.sum(-1, keepdim=True) + floor  # floor
    return (powers / totals).to(q.dtype) @ v


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_mathematics_is_rounding_forward_and_backward(dtype):
    report = torchverdict.compare(attention, by_hand, heads(dtype))
    assert [(each.phase, each.verdict) for each in report.findings] == [
        ("forward", "rounding"),
        ("backward", "rounding"),
    ]
    assert "in float64, the two compute the same" in flat(report)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("change", "line", "cause"),
    [
        ({"scale": 0.177}, "# scale", "With 0.1767767 in place of the 0.177 in aten.mul"),
        ({"diagonal": 2}, "# mask", "The two part at aten.triu"),
        ({"floor": 1e-4}, "# floor", "With 0 in place of"),
    ],
)
def test_another_formula_gets_its_line_inside_a_fused_reference(dtype, change, line, cause):
    report = torchverdict.compare(attention, lambda *args: by_hand(*args, **change), heads(dtype))
    assert (report.verdict, line in line_of(report), cause in flat(report)) == ("bug", True, True), str(report)


def test_a_fault_in_one_shard_is_not_blamed_on_the_partial_sums_before_it():
    def whole(x, up, down):
        return F.gelu(x @ up) @ down

    def in_shards(x, up, down):
        hidden = sum(a @ b for a, b in zip(x.chunk(2, 1), up.chunk(2), strict=True))
        parts = [F.gelu(hidden[:, :32]), F.gelu(hidden[:, 32:], approximate="tanh")]
        return torch.cat(parts, 1) @ down

    report = torchverdict.compare(whole, in_shards, [torch.randn(n, 64).bfloat16() / 4 for n in (16, 64, 64)])
    assert 'approximate="tanh"' in line_of(report)


@pytest.mark.parametrize(
    ("wrong", "pattern"),
    [
        (lambda y, x: y * 1.002, "the error is a scale of +0.002 throughout"),
        (lambda y, x: y + 0.001, "the error is a shift by +0.001 throughout"),
        (lambda y, x: torch.cat([y[:, :-3], y[:, -3:] * 1.01], 1), "only [:, 61:] is wrong"),
        (lambda y, x: y.index_fill(0, torch.tensor([7]), 0), "only [7, :] is wrong"),
        (lambda y, x: y * x.abs() / (x.abs() + 1e-3), "where `x` is below"),
    ],
)
def test_the_pattern_of_an_error(wrong, pattern):
    x = (torch.randn(32, 64) * torch.logspace(-2, 0, 32)[torch.randperm(32), None]).bfloat16()
    report = torchverdict.compare(lambda x: x.cos(), lambda x: wrong(x.cos(), x), x)
    assert (report.verdict, pattern in flat(report)) == ("bug", True), str(report)


def test_float64_is_not_judged_as_float32_is():
    report = torchverdict.compare(lambda x: x.sum(0), lambda x: x.sum(0) * (1 + 1e-9), torch.randn(8, 64).double())
    assert report.verdict == "bug"


def test_a_wrong_backward_function_gets_its_line():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, grad):
            return grad * (context.saved_tensors[0].float() * 2.002)

    report = torchverdict.compare(torch.square, Square.apply, torch.randn(64).bfloat16().requires_grad_())
    assert (report.findings[0].phase, "2.002" in line_of(report)) == ("backward", True), str(report)


def test_a_detached_factor_gets_its_line():
    def detached(x):
        gate = x.sigmoid().detach()
        return x * gate

    report = torchverdict.compare(F.silu, detached, torch.randn(64).bfloat16().requires_grad_())
    assert (report.verdict, "detach" in line_of(report)) == ("bug", True), str(report)


def test_the_same_mathematics_is_a_bug_where_it_cancels_or_overflows():
    def variance(x):
        squares, mean = (x * x).mean(-1), x.mean(-1)
        return squares - mean * mean

    def softmax(x):
        powers = x.exp()
        return powers / powers.sum(-1, keepdim=True)

    x = torch.randn(32, 64)
    cancels = torchverdict.compare(lambda x: x.var(-1, correction=0), variance, (x + 20).bfloat16())
    overflows = torchverdict.compare(lambda x: x.softmax(-1), softmax, (x * 8).half())
    assert (codes(cancels.findings[0]), "squares - " in line_of(cancels)) == (["fault.unstable"], True)
    assert (codes(overflows.findings[0]), "x.exp()" in line_of(overflows)) == (["fault.overflows"], True)
    assert torchverdict.compare(lambda x: x.var(-1, correction=0), variance, x.bfloat16()).verdict == "rounding"


def test_a_table_that_was_rounded_beforehand_is_no_other_formula():
    table, x = torch.arange(64.0).cos().bfloat16(), torch.randn(32, 64).bfloat16()

    def reference(x):
        return (x * torch.arange(64.0).cos()).to(x.dtype)

    right, wrong = (torchverdict.compare(reference, lambda x, by=by: x * table * by, x) for by in (1, 1.02))
    assert (right.verdict, "would not show" in flat(right), wrong.verdict) == ("rounding", True, "bug")


def test_weights_that_are_only_joined_lose_no_sharpness():
    first, second, x = (torch.randn(16, 16).bfloat16() for _ in range(3))
    joined = torch.cat([first, second], 1)
    report = torchverdict.compare(
        lambda x: torch.cat([x @ first, x @ second], 1),
        lambda x: (x.float() @ joined.float() * 1.0003).bfloat16(),
        x / 3,
    )
    assert report.verdict == "bug"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_optimizer_that_reads_its_step_count(dtype):
    def steps(weight, grad, **options):
        weight = torch.nn.Parameter(weight.clone())
        weight.grad, optimizer = grad, torch.optim.AdamW([weight], **options)
        for _ in range(3):
            optimizer.step()
        return weight.detach()

    args = (torch.randn(512) / 8).to(dtype), torch.randn(512).to(dtype)
    reference = functools.partial(steps, foreach=False, weight_decay=0.1)
    right, wrong = (functools.partial(steps, fused=True, weight_decay=each) for each in (0.1, 0.0))
    assert torchverdict.compare(reference, right, args).verdict.harmless
    assert torchverdict.compare(reference, wrong, args).verdict == "bug"


def test_a_value_that_is_only_logged_costs_no_sharpness():
    def softmax(x, scale):
        x.float().mean().item()
        return (x.float() * scale).softmax(-1).to(x.dtype)

    report = torchverdict.compare(lambda x: softmax(x, 1.0), lambda x: softmax(x, 1.002), torch.randn(8, 64).bfloat16())
    assert (report.verdict, "* scale" in line_of(report)) == ("bug", True), str(report)


def test_a_rounded_value_that_goes_through_python_is_no_other_formula():
    x = torch.randn(8, 64).bfloat16()
    assert torchverdict.compare(lambda x: x / x.float().norm(), lambda x: x / x.norm().item(), x).verdict == "rounding"


def test_an_index_that_only_the_candidates_rounding_moves():
    x = (torch.randn(200, 64) / 16).bfloat16()
    assert torchverdict.compare(lambda x: x.argmax(-1), lambda x: x.softmax(-1).argmax(-1), x).verdict == "rounding"


def test_rounding_to_another_format_is_a_bug():
    def through(dtype):
        return lambda x: x.to(dtype).float() * 3

    for theirs, mine in (torch.float32, torch.bfloat16), (torch.float8_e4m3fn, torch.float32):
        report = torchverdict.compare(through(theirs), through(mine), torch.randn(64))
        assert codes(report.findings[0]) == ["fault.other_format"]
    assert torchverdict.compare(through(torch.bfloat16), through(torch.float32), torch.randn(64)).verdict == "rounding"


def test_a_float32_table_may_have_the_error_of_its_largest_angle():
    positions = torch.arange(2048.0)
    table = (positions * 7.31 / 10).cos()
    report = torchverdict.compare(lambda x: x * table, lambda x: x * (positions * 0.731).cos(), torch.randn(2048))
    assert codes(report.findings[0]) == ["doubt.own_table"], str(report)


def test_ties_may_be_ranked_in_any_order():
    x = torch.randn(32, 64).round()
    report = torchverdict.compare(lambda x: x.topk(5).indices, lambda x: 63 - x.flip(-1).topk(5).indices, x)
    assert report.verdict == "unspecified"


def test_randomness():
    x = torch.randn(32, 64).bfloat16()
    alike = torchverdict.compare(lambda x: F.dropout(x * 3, 0.3), lambda x: F.dropout(x, 0.3) * 3, x)
    other = torchverdict.compare(lambda x: F.dropout(x, 0.5), lambda x: x * (torch.rand(x.shape) > 0.5) * 2, x)
    assert (alike.verdict, other.verdict, "eval()" in flat(other)) == ("rounding", "inconclusive", True)


def test_rounding_names_the_first_operator_whose_bits_differ_and_the_closer_side():
    weight, x = torch.randn(256, 64).bfloat16(), torch.randn(8, 256).bfloat16()

    def layer(x):
        x = F.layer_norm(x, (256,)).tanh()
        if len(x) > 1:
            return x @ weight
        return sum(a @ b for a, b in zip(x.chunk(8, 1), weight.chunk(8), strict=True))

    report = torchverdict.compare(lambda x: layer(x)[:1], lambda x: layer(x[:1]), x)
    assert (report.verdict, report.findings[0].ops, "x.chunk" in line_of(report)) == ("rounding", ["aten.mm"], True)
    assert "The reference is closer to float64" in flat(report)
    swapped = torchverdict.compare(lambda x: layer(x[:1]), lambda x: layer(x)[:1], x)
    assert (swapped.findings[0].ops, "The candidate is closer" in flat(swapped)) == (["aten.mm"], True)
