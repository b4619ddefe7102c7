import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import changed, in_float64, rule

from torchverdict.sentences import about_difference

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
PROGRAMS = {
    "pointwise": lambda x, w: torch.tanh(x * 0.3 + 1) * torch.exp(-x.abs()),
    "matmul": lambda x, w: torch.relu(x @ w) @ w.T,
    "softmax": lambda x, w: (x @ w).softmax(-1) * 2,
    "layer_norm": lambda x, w: F.gelu(F.layer_norm(x + 3, x.shape[-1:])),
    "mean": lambda x, w: (x * x).mean(0),
    "convolution": lambda x, w: F.conv1d(x.view(2, 8, -1), w.view(-1, 8, 2)[:6].contiguous()),
    "attention": lambda x, w: F.scaled_dot_product_attention(*[x.view(1, 2, 16, 16)] * 3),
    "cumsum": lambda x, w: (x * 0.7).cumsum(1),
    "in_place_view": lambda x, w: x.clone().t().mul_(1.1).add_(0.3).t().sin(),
}


def operands(dtype):
    return torch.randn(16, 32).to(dtype), (torch.randn(32, 32) / 6).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_more_accurate_result_is_rounding(name, dtype):
    args = operands(dtype)
    assert rule(PROGRAMS[name], *args, compiled=in_float64(PROGRAMS[name], *args)).verdict.harmless


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-4), (torch.float16, 0.1), (torch.bfloat16, 0.8)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_wrong_element_is_a_bug(name, dtype, size):
    args = operands(dtype)
    compiled = in_float64(PROGRAMS[name], *args).contiguous()
    compiled.view(-1)[5] += size * compiled.abs().max()
    ruling = rule(PROGRAMS[name], *args, compiled=compiled)
    assert ruling.verdict == "bug"
    assert about_difference(ruling.reasons).startswith("has 1 of")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 3000), st.sampled_from([0.0, 1.0, 100.0]), st.sampled_from(["shuffled", "sorted", "equal"]))
def test_any_order_of_summation_is_legal(count, offset, order):
    torch.manual_seed(count)
    terms = torch.randn(count, 4) + offset
    terms = {"shuffled": terms, "sorted": terms.sort(0).values, "equal": terms[:1].repeat(count, 1)}[order]
    one_by_one = torch.from_numpy(terms.numpy().cumsum(0, dtype="float32")[-1])
    assert rule(lambda x: x.sum(0), terms, compiled=one_by_one).verdict.harmless


def test_a_scale_too_small_to_show_in_any_one_element_is_still_caught():
    x, w = torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    assert rule(torch.mm, x, w, compiled=(x @ w) * 1.016).verdict == "bug"


def test_copying_has_no_allowance():
    x = torch.randn(8)
    ruling = rule(lambda x: x.flip(0), x, compiled=changed(x.flip(0), 0, x[-1].nextafter(torch.tensor(9.0))))
    assert ruling.verdict == "bug"


def test_small_elements_are_held_to_their_own_size():
    x = torch.logspace(-8, 0, 64)
    assert rule(torch.expm1, x, compiled=x.exp() - 1).verdict == "bug"


def test_a_sum_that_should_be_zero_may_be_all_error():
    x = torch.randn(4, 300)

    def centred_mean(x):
        return F.layer_norm(x, (300,)).mean(1)

    by_hand = (x - x.mean(1, keepdim=True)) * (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
    assert rule(centred_mean, x, compiled=by_hand.sum(1) / 300).verdict == "rounding"


def test_float64_programs_have_a_float64_allowance():
    x = torch.randn(500, 6, dtype=torch.float64)

    def program(x):
        return x.sin().sum(0)

    assert rule(program, x, compiled=x.sin().flip(0).cumsum(0)[-1]).verdict == "rounding"
    assert rule(program, x, compiled=program(x.float()).double()).verdict == "bug"


def test_complex_results():
    z = torch.randn(8, 8, dtype=torch.complex64)

    def program(z):
        return torch.fft.fft(z @ z.conj().T * z).exp().log1p()

    z = z / 4
    assert rule(program, z, compiled=in_float64(program, z)).verdict == "rounding"
    assert rule(program, z, compiled=program(z).conj()).verdict == "bug"


def test_autocast_sets_the_precision():
    x, w = operands(torch.float32)

    def program(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ w).float()

    ruling = rule(program, x, w, compiled=x @ w)
    assert (ruling.verdict, "bfloat16" in about_difference(ruling.reasons)) == ("rounding", True)


def test_precision_that_the_program_did_not_ask_for_is_a_bug():
    x, w = operands(torch.float32)
    assert rule(torch.mm, x, w, compiled=(x.bfloat16() @ w.bfloat16()).float()).verdict == "bug"


def test_integers_too_large_for_float64_are_told_apart():
    x = torch.tensor([2**60, 5])
    assert rule(lambda x: x + 1, x, compiled=x + torch.tensor([2, 1])).verdict == "bug"


def test_booleans():
    x = torch.randn(20)
    assert rule(lambda x: x > 0, x, compiled=changed(x > 0, 3, x[3] <= 0)).verdict == "bug"


def test_a_scalar_is_compared_in_the_precision_of_the_kernel():
    x = torch.tensor([0.1, 0.2])
    assert rule(lambda x: x > 0.1, x, compiled=x.double() > 0.1).verdict == "bug"


def test_bits_read_as_another_dtype():
    def exponent_only(x):
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32) * 1.1

    x = torch.randn(10)
    assert rule(exponent_only, x, compiled=exponent_only(x) * 2).verdict == "bug"
    torch.testing.assert_close(rule(exponent_only, x, compiled=x).reference.float(), exponent_only(x))


@pytest.mark.parametrize(
    ("value", "result"),
    [(1.0, math.nan), (1.0, math.inf), (math.nan, 0.0), (math.inf, -math.inf), (math.inf, math.nan)],
)
def test_nan_and_infinity_must_be_where_they_belong(value, result):
    x = torch.tensor([0.5, value, 2.0])
    assert rule(lambda x: x * 3, x, compiled=changed(x * 3, 1, result)).verdict == "bug"


def test_a_shared_nan_or_infinity_hides_nothing_and_accuses_nothing():
    x = changed(torch.randn(40), [0, 1], torch.tensor([math.nan, -math.inf]))

    def program(x):
        return x * 1.1 + 0.3

    assert rule(program, x, compiled=in_float64(program, x)).verdict == "rounding"
    assert rule(program, x, compiled=program(x) + 1e-3).verdict == "bug"


def test_overflow_in_eager_mode_alone_is_rounding():
    x = torch.tensor([300.0, 2.0]).half()

    def program(x):
        return x * x / 100

    assert rule(program, x, compiled=in_float64(program, x)).verdict == "rounding"


def test_the_sign_of_zero_is_reported_and_is_a_bug_once_it_matters():
    x = torch.tensor([-0.0, 1.0])
    ruling = rule(lambda x: x + 0, x, compiled=x.clone())
    assert (ruling.verdict, "sign of zeros" in about_difference(ruling.reasons)) == ("rounding", True)
    assert rule(lambda x: 1 / (x + 0), x, compiled=1 / x).verdict == "bug"


def test_a_number_that_python_read_carries_its_rounding_error():
    x = torch.randn(5000) + 1

    def program(x):
        return x[:8] / x.sum().item()

    one_by_one = float(x.numpy().cumsum(dtype="float32")[-1])
    assert rule(program, x, compiled=x[:8] / one_by_one).verdict == "rounding"
    assert rule(program, x, compiled=program(x) * 1.01).verdict == "bug"


def test_no_reference_is_inconclusive():
    x = torch.eye(3)
    ruling = rule(
        lambda x: torch.quantize_per_tensor(x * 2, 1.0, 0, torch.qint8).dequantize(), x, compiled=x * 2 + 1e-7
    )
    assert (ruling.verdict, "no float64 reference" in about_difference(ruling.reasons)) == ("inconclusive", True)


def test_a_scalar_factor_may_keep_its_float64_digits():
    x = (torch.arange(19.0) - 9.5) / 8
    assert rule(lambda x: x * 0.6, x, compiled=(x.double() * 0.6).float()).verdict == "rounding"


def test_a_gradient_that_should_be_zero_may_be_all_error():
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.layer_norm(x, (30,)).sum() * 0.3, x)[0]

    x = torch.randn(4, 30)
    assert rule(gradient, x, compiled=-gradient(x)).verdict == "rounding"
    assert rule(gradient, x, compiled=gradient(x) + 1e-4).verdict == "bug"


def test_foreach_operators():
    def program(x):
        tensors = [x.clone(), x * 2]
        torch._foreach_div_(tensors, [3.0, 7.0])
        torch._foreach_addcmul_(tensors, tensors, tensors, 0.1)
        return tensors[1]

    x = torch.randn(50)
    assert rule(program, x, compiled=in_float64(program, x)).verdict == "rounding"
    assert rule(program, x, compiled=program(x) * 1.0001).verdict == "bug"


def test_a_mask_at_the_edge_of_float16():
    def program(x):
        return (x * 3 + torch.tensor([0, 0, -65504]).to(x)).softmax(-1)

    x = torch.randn(20, 3).half()
    assert rule(program, x, compiled=in_float64(program, x)).verdict == "rounding"


def test_the_mean_of_centred_values_may_err_at_the_size_of_those_values():
    def running_mean(x):
        mean = torch.zeros(len(x))
        for count, column in enumerate(x.T, 1):
            mean += (column - mean) / count
        return mean

    x = torch.randn(96, 128)
    x = x - x.mean(-1, keepdim=True) + 1e-3 * torch.randn(96, 1)
    verdicts = [
        rule(lambda x: torch.var_mean(x, -1)[1], x, compiled=running_mean(x) + off).verdict for off in (0, 1e-5)
    ]
    assert verdicts == ["rounding", "bug"]


@pytest.mark.parametrize(
    "program",
    [lambda x: torch.var_mean(x, -1)[1], lambda x: torch.std_mean(x.view(5, 5))[1]],
    ids=["one dimension", "all"],
)
def test_a_mean_that_is_merged_from_two_may_err_at_the_size_of_its_largest_term(program):
    for x in torch.randn(12, 25):
        x[-1] *= 30
        # As a vector loop's tail of one element takes in the rest.
        merged = x[-1] + (x[:-1].mean() - x[-1]) * (24 / 25)
        assert [rule(program, x, compiled=merged + off).verdict for off in (0, 1e-4)] == ["rounding", "bug"]


@pytest.mark.parametrize("which", ["weight", "bias", "plain sum"])
def test_a_large_channel_whose_gradient_cancels_is_measured_by_its_own_terms(which):
    def gradient(x, incoming):
        incoming = incoming * 1.1
        statistics = torch.zeros(len(x), 1, dtype=x.dtype), torch.ones(len(x), 1, dtype=x.dtype)
        arguments = incoming, x, [2048], *statistics, x[0], x[0], [False, True, True]
        _, weight, bias = torch.ops.aten.native_layer_norm_backward(*arguments)
        return {"weight": weight, "bias": bias, "plain sum": incoming.sum(0)}[which]

    x, incoming = torch.ones(32, 2048), torch.randn(32, 2048) / 1000
    incoming[:, 7] = torch.randn(32) * 20
    incoming[:, 7] -= incoming[:, 7].mean()
    right = in_float64(gradient, x, incoming)
    verdicts = [rule(gradient, x, incoming, compiled=changed(right, 7, right[7] + off)).verdict for off in (2e-6, 0.01)]
    assert verdicts == ["rounding", "bug"]


def test_a_transposed_convolution_may_add_its_windows_in_16_bits():
    x, weight = torch.randn(4, 2, 12, 12).bfloat16(), torch.randn(2, 3, 5, 5).bfloat16()
    by_window = torch.zeros(4, 3, 16, 16, dtype=torch.bfloat16)
    for row in reversed(range(5)):
        for column in range(5):
            part = torch.einsum("nihw,io->nohw", x.float(), weight[..., row, column].float())
            by_window[..., row : row + 12, column : column + 12] += part.bfloat16()
    results = by_window, changed(by_window, (0, 0, 8, 8), by_window[0, 0, 8, 8] + 3)
    assert [rule(torch.conv_transpose2d, x, weight, compiled=each).verdict for each in results] == ["rounding", "bug"]


@pytest.mark.parametrize(("prepare", "verdict"), [(torch.sin, "rounding"), (torch.neg, "bug")])
def test_a_stored_maximum_is_rounded_where_the_values_beside_it_are_not(prepare, verdict):
    def shifted(x):
        return (values := prepare(x)) - values.amax(1, keepdim=True)

    x = torch.randn(40, 40).bfloat16()
    # As if each value had been inexact, which only the sine's are.
    unrounded = x.float().sin() if prepare is torch.sin else x.float() * -1.001
    compiled = (unrounded - unrounded.amax(1, keepdim=True).bfloat16()).bfloat16()
    assert rule(shifted, x, compiled=compiled).verdict == verdict


def added_one_by_one(rows):
    return torch.from_numpy(rows.numpy().cumsum(-1, dtype="float32")[..., -1])


def after_pooling():
    """As the gradient at a ReLU before a mean: for each channel, a few numbers over and over, with zeros between."""
    return torch.randn(4, 16, 1) * (torch.rand(4, 16, 256) < 0.5)


@pytest.mark.parametrize(("factor", "verdicts"), [(1, ["rounding", "identical"]), (1.002, ["bug"])])
@pytest.mark.parametrize("norm", ["batch", "batch in eval mode", "group", "layer", "none"])
def test_a_bias_gradient_may_add_the_same_few_numbers_one_by_one(norm, factor, verdicts):
    def gradient(x, arriving):
        weight, bias = torch.ones(16, requires_grad=True), torch.zeros(16, requires_grad=True)
        y = {
            "batch": lambda: F.batch_norm(x, None, None, weight, bias, training=True),
            "batch in eval mode": lambda: F.batch_norm(x, torch.zeros(16), torch.ones(16), weight, bias),
            "group": lambda: F.group_norm(x, 2, weight, bias),
            "layer": lambda: F.layer_norm(x.mT, (16,), weight, bias).mT,
            "none": lambda: x + bias[:, None],
        }[norm]()
        return torch.autograd.grad(y, bias, arriving)[0]

    for _ in range(5):
        x, arriving = torch.randn(4, 16, 256), after_pooling()
        compiled = added_one_by_one(arriving.transpose(0, 1).flatten(1)) * factor
        assert rule(gradient, x, arriving, compiled=compiled).verdict in verdicts


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.01, "bug")])
def test_the_error_of_that_sum_shifts_a_batch_norms_whole_channel(factor, verdict):
    def gradient(x, arriving):
        return torch.autograd.grad(F.batch_norm(x.requires_grad_(), None, None, training=True), x, arriving)[0]

    for _ in range(5):
        x, arriving = torch.randn(4, 16, 256), after_pooling()
        rows = arriving.transpose(0, 1).flatten(1)
        error = (added_one_by_one(rows).double() * factor - rows.double().sum(1)) / rows.shape[1]
        shift = (error / (x.double().var((0, 2), correction=0) + 1e-5).sqrt())[:, None]
        compiled = (gradient(x.double(), arriving.double()) - shift).float()
        assert rule(gradient, x, arriving, compiled=compiled).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_equal_rows_make_equal_errors_which_a_sum_adds_up(factor, verdict):
    def padded(x, weight):
        return ((x @ weight).tanh() @ weight).sum(0)

    for _ in range(3):
        x, weight = torch.randn(1, 32).repeat(600, 1), torch.randn(32, 32) / 6
        rows = (x.flip(1) @ weight.flip(0)).tanh().flip(1) @ weight.flip(0)
        assert rule(padded, x, weight, compiled=added_one_by_one(rows.T) * factor).verdict == verdict


@pytest.mark.parametrize(("fault", "verdict"), [(0, "rounding"), (0.01, "bug")])
@pytest.mark.parametrize("is_backward", [False, True])
def test_equal_results_of_different_inputs_do_not_make_equal_errors(is_backward, fault, verdict):
    x, incoming = torch.randn(16, 4096), torch.randn(16, 4096) * 10
    # As in a trained network, most units are far below zero.
    x[:, 64:] -= 20

    def total(x, incoming):
        return (torch.ops.aten.gelu_backward(incoming, x) if is_backward else F.gelu(x)).sum(-1)

    compiled = in_float64(total, x, incoming)
    assert rule(total, x, incoming, compiled=changed(compiled, 3, compiled[3] + fault)).verdict == verdict


def test_equal_terms_need_not_be_neighbours():
    for _ in range(5):
        terms = torch.randn(4, 96).repeat(200, 1)
        assert rule(lambda x: x.sum(0), terms, compiled=added_one_by_one(terms.T)).verdict == "rounding"


def test_a_sum_over_two_dimensions_may_nest_its_loops_the_other_way():
    terms = torch.randn(1, 4, 96)
    terms = (terms - terms.mean(1, keepdim=True) * 0.99).repeat(200, 1, 1)
    compiled = added_one_by_one(terms.permute(2, 1, 0).flatten(1))
    assert rule(lambda x: x.sum((0, 1)), terms, compiled=compiled).verdict == "rounding"
