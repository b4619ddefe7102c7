"""In 16 bits, a kernel that computes something else than its graph is found however little that moves the result."""

import inspect
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat
from torch._dynamo.utils import counters
from torch._inductor import config, lowering, select_algorithm
from torch._inductor.codecache import FxGraphCache
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import V

import torchverdict
from torchverdict import check, watch
from torchverdict.checking.reruns import Reruns
from torchverdict.judge.kernels import stored_values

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


def scaled_above_two(x, real=lowering.lowerings[aten.sigmoid.default]):
    return lowering.where(lowering.lowerings[aten.gt.Scalar](x, 2), lowering.mul(real(x), 1.0002), real(x))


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
    line = inspect.getsourcelines(gated)[1] + 2
    assert f"aten.mul and aten.sigmoid (ending at test_kernels.py:{line}) stores" in flat(report)
    assert report.findings[0].ops == ["aten.sigmoid"]


def test_a_backward_kernel_under_autocast(spoil):
    spoil(aten.sub.Tensor, lambda: 1.0002, backward=True)
    with torch.autocast("cpu"):
        report = check(gated, arguments(torch.float32, requires_grad=True))
    assert (report.findings[0].phase, codes(report.findings[0])) == ("backward", ["fault.kernel"])


def test_a_harmless_verdict_states_its_resolution():
    report = check(gated, arguments(torch.bfloat16))
    kernels = report.findings[0].kernels
    assert (report.verdict, kernels.checked, kernels.operators, skipped(report)) == ("rounding", 5, 5, {})
    assert 1e-6 < kernels.resolution < 1e-4
    assert "Kernel by kernel: 5 of the compiled graph's 5 operators" in flat(report)


def test_exact_library_calls_do_not_lend_their_resolution_to_the_generated_kernel():
    report = check(lambda x, weight: F.gelu(x @ weight) @ weight.T, arguments(torch.float32))
    assert report.verdict == "rounding" and 1e-6 < report.findings[0].kernels.resolution < 1e-5


@torch.library.custom_op("kernel_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def test_a_custom_operator_is_right_if_its_arguments_are():
    report = check(lambda x, weight: halved(gated(x, weight)), arguments(torch.bfloat16))
    assert (report.verdict, skipped(report)) == ("rounding", {"skipped.custom_operators": ["kernel_tests::halved"]})
    assert codes(report.findings[0]) == ["rounding.kernel_by_kernel"]


def test_in_float32_a_bug_names_the_first_wrong_kernel(spoil):
    spoil(aten.sigmoid.default, lambda: 1.01)
    report = check(gated, arguments(torch.float32))
    assert (report.verdict, f"test_kernels.py:{inspect.getsourcelines(gated)[1] + 2}" in flat(report)) == ("bug", True)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_an_amplified_result_is_settled(spoil, factor, verdict):
    spoil(aten.abs.default, lambda: factor)
    x = torch.randn(256, 256, requires_grad=True)
    assert check(lambda x: 1 / (F.layer_norm(x, (256,)).abs() + 1e-7), (x,)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_a_weight_that_is_updated_in_place(spoil, factor, verdict):
    def update(x, weight):
        weight.mul_(0.9).add_(torch.sigmoid(x[:40] * 1.7))

    spoil(aten.sigmoid.default, lambda: factor)
    assert check(update, arguments(torch.bfloat16)).verdict == verdict


def test_the_slices_of_a_concatenation(spoil):
    spoil(aten.sigmoid.default, lambda: 1.0002)
    report = check(lambda x, weight: torch.cat([x @ weight, (x * 1.7).sigmoid()]), arguments(torch.bfloat16))
    assert codes(report.findings[0]) == ["fault.kernel"]


@pytest.mark.parametrize(
    ("op", "pool"),
    [
        (aten.avg_pool2d.default, lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        (aten.avg_pool2d_backward.default, lambda x: F.avg_pool2d(x, 3, 2)),
        (aten._adaptive_avg_pool2d.default, lambda x: F.adaptive_avg_pool2d(x, 5)),
    ],
    ids=["forward", "backward", "adaptive"],
)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_average_pooling(spoil, monkeypatch, op, pool, factor, verdict):
    # Without the quick estimate, the bounds have to clear the right kernel too.
    monkeypatch.setattr(stored_values.BufferJudge, "_is_near", lambda *_: None)
    is_backward = op is aten.avg_pool2d_backward.default
    spoil(op, lambda: factor, is_backward)
    x = torch.randn(2, 4, 16, 16).bfloat16().requires_grad_(is_backward)
    report = check(lambda x: pool(x * 1.7) * 1.3, (x,))
    assert (report.verdict, skipped(report)) == (verdict, {})


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch fails to compile it")
@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (1 + 2**-7, "inconclusive")])
def test_a_kernel_that_fits_none_of_too_many_ways_to_round_is_not_harmless(spoil, factor, verdict):
    def residual(x):
        for _ in range(4):
            x = x + torch.tanh(x)
        return x

    spoil(aten.tanh.default, lambda: factor)
    with config.patch(emulate_precision_casts=True):
        report = check(residual, (torch.randn(8, 32).bfloat16(),))
    assert (report.verdict, "too many ways" in flat(report)) == (verdict, factor != 1)


def test_the_resolution_allows_for_ties_that_a_guessed_rounding_makes(spoil):
    # With tanh rounded to 16 bits, a tenth of it puts every close call exactly halfway between two values.
    spoil(aten.tanh.default, lambda: 1.0005)
    report = check(lambda x: x + 0.1 * torch.tanh(x), (torch.randn(128, 128).bfloat16(),))
    assert report.verdict == "bug" or report.findings[0].kernels.resolution > 0.1 * 0.0005


def test_a_mask_excuses_nothing_beside_it(spoil):
    spoil(aten.sigmoid.default, lambda: 1.0002)
    mask = torch.where(torch.rand(48, 40) < 0.8, -1e30, 0.0).bfloat16()
    report = check(lambda x, _: (x * 1.7).sigmoid() + mask, arguments(torch.bfloat16))
    assert codes(report.findings[0]) == ["fault.kernel"]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_a_library_call_with_a_wrong_argument(monkeypatch, factor, verdict):
    def product(left, right, out):
        return torch.addmm(out.zero_(), left, right, alpha=factor, out=out)

    monkeypatch.setattr(select_algorithm.extern_kernels, "mm", product)
    assert check(gated, arguments(torch.float16)).verdict == verdict


def test_the_kernels_are_those_that_the_program_compiles_unwatched(spoil):
    def code_of(run):
        torch._dynamo.reset()
        _, sources = run_and_get_code(run, *arguments(torch.bfloat16))
        return [re.sub(r"# AOT ID.*", "", each) for each in sources]

    plain = code_of(torch.compile(gated))
    assert len(plain) == 1
    assert code_of(lambda *args: check(gated, args)) == plain


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """Of graphs. A planted fault is in no cache key."""
    monkeypatch.setattr(FxGraphCache, "_get_tmp_dir", lambda: str(tmp_path))
    with config.patch(fx_graph_cache=True):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_graph_from_the_cache_is_checked_too(spoil, own_cache, dtype):
    def normalised(x, weight):
        return F.layer_norm(gated(x, weight), (40,))

    torch.compile(normalised)(*arguments(dtype))
    torch._dynamo.reset()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    kernels = check(normalised, arguments(dtype)).findings[0].kernels
    assert (counters["inductor"]["fxgraph_cache_hit"] - hits, kernels.checked) == (1, kernels.operators)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "rounding"), (3, "bug")])
def test_later_calls_of_a_cached_graph_are_tapped_themselves(own_cache, monkeypatch, shift, verdict):
    def step(shift):
        x = (torch.rand(64, 64) + shift).bfloat16().requires_grad_()
        torch.compile(lambda x: (x * 1.7).sigmoid())(x).backward(torch.randn_like(x))

    monkeypatch.setitem(lowering.lowerings, aten.sigmoid.default, scaled_above_two)
    counting = mock.patch.object(Reruns, "kernels", autospec=True, side_effect=Reruns.kernels)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        step(0)
        torch._dynamo.reset()
        with watch(check_every=1) as session, counting as rebuilt:
            step(0)
            first = rebuilt.call_count
            step(shift)
    assert (session.verdict, first, rebuilt.call_count) == (verdict, 1, 1)


def test_a_cached_kernel_with_other_code_than_its_new_build_is_the_one_that_is_judged(own_cache, monkeypatch):
    def call(shift):
        torch.compile(lambda x: (x * 1.7).sigmoid())((torch.rand(64, 64) + shift).bfloat16())

    with torch._functorch.config.patch(enable_autograd_cache=False):
        with monkeypatch.context() as patch:
            patch.setitem(lowering.lowerings, aten.sigmoid.default, scaled_above_two)
            call(0)
        torch._dynamo.reset()
        with watch(check_every=1) as session:
            call(0)
            call(1)
    wrong = session.report.findings[0]
    assert (codes(wrong), wrong.call) == (["fault.kernel"], 2)


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_new_backward_graph_after_a_cached_forward_one_whose_results_are_identical(own_cache):
    def inverse(x):
        return x.reciprocal()

    x = torch.randn(32, 32).bfloat16().requires_grad_()
    torch.compile(inverse)(x)
    torch._dynamo.reset()
    with watch() as session:
        torch.compile(inverse)(x).backward(torch.randn_like(x))
    found = {each.phase: codes(each) for each in session.report.findings}
    assert (found["backward"], skipped(session.report)) == (["rounding.kernel_by_kernel"], {})


def test_a_cached_training_graph_is_built_again_with_the_same_saved_tensors(own_cache, monkeypatch):
    saved = []

    def note(self, module, *args, real=GraphLowering.__init__, **kwargs):
        saved.append([each.name for each in module.graph.output_node().all_input_nodes])
        real(self, module, *args, **kwargs)

    monkeypatch.setattr(GraphLowering, "__init__", note)
    model, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))), torch.randn(4, 8, requires_grad=True)
    for _ in range(2):
        torch._dynamo.reset()
        with torch._functorch.config.patch(enable_autograd_cache=False), torchverdict.watch():
            torch.compile(lambda x: model(x).softmax(-1))(x)
    cold, rebuilt = saved
    assert rebuilt == cold


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_a_gelu_whose_results_are_mostly_near_zero_counts_as_checked(spoil, factor, verdict):
    spoil(aten.erf.default, lambda: factor)
    report = check(lambda x: F.gelu(x * 1.1) @ x[:8].T, (torch.randn(64, 512) * 3 - 5).bfloat16())
    assert (report.verdict, skipped(report)) == (verdict, {})


def test_a_buffer_that_took_anothers_memory_but_was_never_stored_is_not_read():
    def statistics_only(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True)
        return (x - x.mean((0, 2, 3), keepdim=True)).square().sum((0, 2, 3))

    x = torch.randn(4, 8, 8, 8).contiguous(memory_format=torch.channels_last)
    report = check(statistics_only, (x, torch.zeros(8), torch.ones(8)))
    assert (report.verdict, skipped(report)) == ("rounding", {})


def test_a_sum_that_one_term_dominates_and_the_rest_cancel_counts_as_checked():
    terms = torch.randn(2000, 64) / 300
    terms[0] = 5 + torch.rand(64)
    terms[1:] -= terms.sum(0) / 1999
    kernels = check(lambda x: x.sum(0), terms).findings[0].kernels
    assert kernels.checked == kernels.operators


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.00002, "bug")])
@pytest.mark.parametrize("backward", [False, True])
def test_a_huge_float32_call_needs_no_samples_unless_it_is_wrong(spoil, monkeypatch, backward, factor, verdict):
    monkeypatch.setattr("torchverdict.policy.HUGE_TAPE", 0)
    spoil(aten.erf.default, lambda: factor, backward)
    report = check(lambda x, weight: F.gelu(x @ weight) @ weight.T, arguments(torch.float32, requires_grad=True))
    assert report.verdict == verdict
    assert verdict == "bug" or [each.resolution for each in report.findings] == [None, None]


def test_a_fault_that_only_the_cache_has_is_a_bug(spoil, own_cache):
    spoil(aten.sigmoid.default, itertools.chain([1.001], itertools.repeat(1)).__next__)
    torch.compile(gated)(*arguments(torch.bfloat16))
    torch._dynamo.reset()
    report = check(gated, arguments(torch.bfloat16))
    assert codes(report.findings[0]) == ["fault.kernel"]


def test_a_small_fault_that_only_a_late_call_meets(spoil, monkeypatch):
    monkeypatch.setitem(lowering.lowerings, aten.sigmoid.default, scaled_above_two)
    fast = torch.compile(lambda x: (x * 1.7).sigmoid())
    with watch(check_every=1) as session:
        for shift in (0, 0, 0, 1, 0):
            fast(torch.rand(48, 40).bfloat16() + shift)
    wrong, right = session.report.findings
    assert (codes(wrong), wrong.call, wrong.calls, right.calls) == (["fault.kernel"], 4, 1, 4)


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
        pytest.param(
            read_back_in_a_second_loop,
            False,
            {"emulate_precision_casts": True},
            marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch fails to compile it"),
        ),
    ],
)
def test_each_legal_way_of_rounding_is_harmless(function, requires_grad, options):
    x, y = (torch.randn(40, 40).half().requires_grad_(requires_grad) for _ in range(2))
    # The sums make the two sides differ, so that the kernels are looked at.
    report = check(lambda x, y: (function(x, y), x.float().sum(0).half() * 0.3 + 1), (x, y), options=options)
    assert report.verdict == "rounding" or (options and report.verdict == "identical")
    assert all(each.kernels and each.kernels.checked for each in report.findings)


def test_a_library_that_adds_up_in_16_bits_is_not_held_to_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x, weight = torch.randn(2, 4, 4, 4).bfloat16(), torch.randn(4, 1, 3, 3).bfloat16()
    report = check(lambda x, weight: (F.conv_transpose2d(x, weight, groups=4), x * 1.3 + 0.1), (x, weight))
    assert report.verdict.harmless, report


def test_a_convolution_whose_result_is_copied_to_another_layout_keeps_its_bias():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3)).bfloat16()
    with config.patch(fx_graph_cache=False):
        assert check(model, torch.randn(2, 3, 10, 10).bfloat16()).verdict.harmless
