"""The kernels that Inductor makes only for a GPU: each is judged, and a fault of 0.1% in it is found."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import assert_all_kernels_judged
from support import found, needs_cuda, without_caches
from torch import nn
from torch._inductor import inductor_prims, lowering, select_algorithm
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from wrong_triton import wrong_kernel

import torchverdict
from torchverdict.judge.kernels import memory, slabs

pytestmark = needs_cuda

TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "max_autotune_conv_backends": "TRITON"}
WHOLE_DEPTH = {"triton.num_decompose_k_splits": 0}
right_and_wrong = pytest.mark.parametrize("factor", [1, 1.001])


def leaf(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def assert_judged_by_kernels(report, factor=1):
    if factor == 1:
        assert_all_kernels_judged(report)
    else:
        assert report.verdict == "bug", str(report)
        assert found(report) & {"fault.kernel", "fault.kernel_scale", "detail.first_kernel"}, str(report)


@right_and_wrong
def test_efficient_attention_with_dropout_keeps_its_seed_on_the_host(factor):
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x, dropout_p=0.2).tanh()

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), wrong_kernel("tanh", factor, "backward"):
        report = torchverdict.check(attend, leaf(2, 2, 32, 16, dtype=torch.float32))
    assert_judged_by_kernels(report, factor)
    assert report.regions[0].gradients_checked == 1


@right_and_wrong
@pytest.mark.parametrize("after", [nn.Identity, nn.GELU])
def test_a_convolutions_template_rounds_before_the_bias(after, factor):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), after()).half().cuda()
    with torch.no_grad(), wrong_kernel("convolution", factor):
        report = torchverdict.check(model, leaf(2, 16, 8, 8).detach(), options=TEMPLATES)
    assert_judged_by_kernels(report, factor)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_atomics_keep_the_backward_check_from_a_warm_cache(mode):
    model = nn.Sequential(nn.Embedding(8, 32), nn.LayerNorm(32), nn.GELU()).half().cuda()
    ids = torch.randint(8, (16, 64), device="cuda")
    torch.compile(model, mode=mode)(ids).sum().backward()
    torch._dynamo.reset()
    report = torchverdict.check(model, ids, mode=mode)
    assert_judged_by_kernels(report)
    assert max(each.kernels.resolution for each in report.findings) < 1e-4


@right_and_wrong
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_online_softmax(monkeypatch, function, factor):
    op, used = inductor_prims.prepare_softmax_online, []

    def with_wrong_sum(*args, real=lowering.lowerings[op]):
        used.append(found := real(*args))
        return found[0], lowering.mul(found[1], factor)

    monkeypatch.setitem(lowering.lowerings, op, with_wrong_sum)
    x = torch.randn(16, 5000, device="cuda", dtype=torch.bfloat16)
    with without_caches():
        report = torchverdict.check(lambda x: function(x * 0.7 + x.sin(), -1), x)
    assert used
    assert_judged_by_kernels(report, factor)


@right_and_wrong
@pytest.mark.parametrize("graph_safe", [True, False])
def test_attention_under_checkpointing(graph_safe, factor):
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x, dropout_p=0.2).tanh()

    with (
        torch._functorch.config.patch(graphsafe_rng_functionalization=graph_safe),
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
        wrong_kernel("tanh", factor, "backward"),
    ):
        report = torchverdict.check(lambda x: checkpoint(attend, x, use_reentrant=False), leaf(2, 2, 32, 16))
    assert_judged_by_kernels(report, factor)


@right_and_wrong
def test_logits_that_leave_little_room_are_judged_in_slabs(monkeypatch, factor):
    logits, labels = torch.randn(64, 4096, device="cuda").bfloat16(), torch.randint(4096, (64,), device="cuda")
    monkeypatch.setattr(slabs, "_SLAB_ON_GPU", logits.numel() // 16)
    # Whole, their bounds would take 96 bytes an element.
    monkeypatch.setattr(memory.RunMemory, "require_room", lambda _, size, __: refuse(size > 40 * logits.numel()))
    with wrong_kernel("softmax", factor):
        report = torchverdict.check(lambda x: ((x * 0.9).log_softmax(-1), F.cross_entropy(x.float(), labels)), logits)
    assert_judged_by_kernels(report, factor)


def refuse(is_too_much):
    if is_too_much:
        raise memory.Unbounded


@right_and_wrong
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_casts_floats_to_indices(mode, factor):
    x = torch.randn(2, 4, 9, 9, device="cuda", dtype=torch.bfloat16)
    with wrong_kernel("sin", factor):
        report = torchverdict.check(lambda x: F.interpolate(x * 0.3, scale_factor=2.3, mode=mode).sin(), x)
    assert_judged_by_kernels(report, factor)


@right_and_wrong
@pytest.mark.parametrize(("depth", "draw"), [(4096, torch.randn), (16384, torch.randn), (16384, torch.rand)])
def test_tensor_cores_cut_a_deep_sum_toward_zero(depth, draw, factor):
    left, right = (draw(shape, device="cuda").half() / 32 for shape in ((32, depth), (depth, 32)))
    with wrong_kernel("mul", factor):
        report = torchverdict.check(lambda a, b: a @ b * 0.3, (left, right), options=TEMPLATES | WHOLE_DEPTH)
    assert_judged_by_kernels(report, factor)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_librarys_integers_are_compared(monkeypatch, offset):
    def product(left, right, out):
        return out.copy_(torch._int_mm(left, right) + offset)

    monkeypatch.setattr(select_algorithm.extern_kernels, "_int_mm", product)
    left, right = torch.randint(-128, 128, (2, 64, 64), device="cuda", dtype=torch.int8)
    report = torchverdict.check(lambda a, b: (torch._int_mm(a, b).bfloat16() * 1e-4).tanh() * 0.3, (left, right))
    assert report.verdict == ("bug" if offset else "rounding"), str(report)


@pytest.mark.parametrize(("factor", "phase"), [(1, "forward"), (1.001, "forward"), (1.001, "backward")])
def test_training_with_flex_attention(factor, phase):
    def attend(query, key, value):
        return flex_attention(query, key, value, lambda score, batch, head, row, column: score + (column - row) / 128)

    with wrong_kernel("flex_attention", factor, phase):
        report = torchverdict.check(attend, [leaf(1, 1, 128, 32) for _ in range(3)])
    assert_judged_by_kernels(report, factor)
    assert report.regions[0].gradients_checked == 1


@pytest.mark.parametrize("function", [torch.rsqrt, torch.ceil])
def test_a_function_that_takes_a_subnormal_argument_for_zero(function):
    x = torch.tensor([1e-40, 1e-39, 1.0, 4.5] * 16, device="cuda")
    report = torchverdict.check(function, x)
    assert (report.verdict, "disable_ftz" in report.details) == ("unspecified", True), str(report)
    with wrong_kernel(function.__name__):
        assert torchverdict.check(function, x).verdict == "bug"
