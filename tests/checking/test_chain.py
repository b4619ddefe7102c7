"""A 16-bit result is harmless only if each link before it is shown to be right, whoever built its kernels and when."""

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat, wrong_pass
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import config, lowering
from torch._inductor.codecache import FxGraphCache
from torch.nn.attention.flex_attention import flex_attention

from torchverdict import check, watch
from torchverdict.checking.reruns import Reruns
from torchverdict.checking.runs.twins import Twin
from torchverdict.checking.runs.without_kernels import WithoutKernels
from torchverdict.errors import NoReference
from torchverdict.judge import rewrite
from torchverdict.judge.kernels import memory, slabs
from torchverdict.judge.kernels.stored_values import BufferJudge
from torchverdict.judge.rewrite import CannotCompare
from torchverdict.reasons import Gap

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def own_caches(monkeypatch, tmp_path):
    """A planted fault is in no cache key."""
    for cache in (FxGraphCache, AOTAutogradCache):
        monkeypatch.setattr(cache, "_get_tmp_dir", lambda cache=cache: str(tmp_path / cache.__name__))


def scale(monkeypatch, op, factor):
    real = lowering.lowerings[op]
    monkeypatch.setitem(lowering.lowerings, op, lambda *args, **kwargs: lowering.mul(real(*args, **kwargs), factor))


def layer(x, weight):
    return x + torch.tanh(x @ weight)


def arguments(dtype=torch.bfloat16, requires_grad=False):
    return [each.to(dtype).requires_grad_(requires_grad) for each in (torch.randn(48, 40), torch.randn(40, 40) / 6)]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "code"),
    [
        (BufferJudge, "attempt", raising(ZeroDivisionError()), "doubt.kernels"),
        (BufferJudge, "attempt", raising(MemoryError()), "doubt.kernels"),
        (memory.RunMemory, "add", lambda *_: [], "doubt.operators"),
        (Reruns, "rewrites", raising(CannotCompare("not_rebuilt")), "doubt.rewrites"),
    ],
    ids=["the judge fails", "no memory", "no buffer is seen", "no graph"],
)
def test_a_sharp_check_that_is_lost_is_no_pass_in_16_bits(monkeypatch, owner, name, replacement, code):
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    monkeypatch.setattr(owner, name, replacement)
    assert codes(check(layer, arguments()).findings[0]) == [code]


def test_in_float32_the_allowance_is_sharp_enough_without_the_kernels(monkeypatch):
    monkeypatch.setattr(memory.RunMemory, "add", lambda *_: [])
    report = check(lambda x, weight: layer(x, weight).sum(0), arguments(torch.float32))
    assert codes(report.findings[0]) == ["rounding.within_allowance"]


def test_the_headline_gives_the_resolution_for_another_backends_kernels():
    def in_float32(graph, _):
        return lambda *args: [each.bfloat16() for each in graph(*(each.float() for each in args))]

    report = check(layer, arguments(), backend=in_float32)
    size = f"{report.findings[0].resolution:.0e}"
    assert (report.verdict, f"a fault below about {size} of its size" in report.summary) == ("rounding", True)
    assert " ".join(str(report).split()).startswith(
        f"ROUNDING Harmless: only bfloat16 rounding differs. But a fault below about {size} of a result's size would"
    )


@pytest.mark.slow
def test_flex_attention_is_judged_as_a_kernel_with_its_resolution():
    def attend(query, key):
        return flex_attention(query, key, key, lambda score, batch, head, row, column: score + (row - column) / 64)

    report = check(attend, tuple(torch.randn(2, 1, 2, 128, 32).bfloat16()))
    kernels = report.findings[0].kernels
    assert (report.verdict, kernels.checked, kernels.operators) == ("rounding", 1, 1)
    assert kernels.resolution < 1e-3


def test_a_wrong_kernel_that_feeds_only_the_backward_pass(monkeypatch):
    class Passing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward((x @ x.T).tanh() @ x)
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0]

    scale(monkeypatch, aten.tanh.default, 1.001)
    report = check(Passing.apply, (torch.randn(48, 40) / 6).bfloat16().requires_grad_())
    assert [(each.phase, codes(each)) for each in report.findings] == [("backward", ["fault.kernel"])]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
@pytest.mark.parametrize("origin", ["the cache", "before"])
def test_kernels_that_were_not_seen_built(monkeypatch, origin, factor, verdict):
    def step():
        torch.compile(layer)(*arguments(requires_grad=True)).backward(torch.randn(48, 40).bfloat16())

    with monkeypatch.context() as patch:
        scale(patch, aten.tanh.default, factor)
        step()
    if origin == "the cache":
        torch._dynamo.reset()
    hits, reruns, real = counters["aot_autograd"]["autograd_cache_hit"], [], Reruns.kernels
    monkeypatch.setattr(Reruns, "kernels", lambda *args: reruns.append(1) or real(*args))
    with watch(check_every=1) as session:
        step(), step(), step()
    assert (session.verdict, counters["aot_autograd"]["autograd_cache_hit"] - hits) == (verdict, origin == "the cache")
    # The program's own calls are tapped: from the first on, or from the second.
    assert (session.report.findings[0].calls, len(reruns)) == (3, 0 if origin == "the cache" else 2)


@pytest.mark.parametrize(
    ("foreach", "fault", "code"),
    [
        (True, None, "rounding.kernel_by_kernel"),
        (True, "kernel", "fault.kernel"),
        (False, "graph", "fault.rewritten"),
    ],
)
def test_a_compiled_optimizer(monkeypatch, foreach, fault, code):
    if fault == "kernel":
        op, real = aten._foreach_sqrt.default, lowering.lowerings[aten._foreach_sqrt.default]
        times = lowering.lowerings[aten._foreach_mul.Scalar]
        monkeypatch.setitem(lowering.lowerings, op, lambda each: times(real(each), 1.01 if each[0].get_size() else 1))
    weight = nn.Parameter((torch.randn(64, 128) / 10).bfloat16())
    step = torch.compile(torch.optim.AdamW([weight], foreach=foreach).step)
    rewrite = wrong_pass(aten.sqrt.default, aten.mul.Tensor, 1.05) if fault == "graph" else None
    with config.patch(post_grad_custom_post_pass=rewrite), watch() as session:
        for _ in range(2):
            weight.grad = torch.randn_like(weight)
            step()
    assert (codes(session.report.findings[0]), session.report.not_checked) == ([code], [])


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_optimizers_with_unused_nodes_and_with_a_bias_correction_are_shown_right(kind):
    weight = nn.Parameter((torch.randn(32, 64) / 10).bfloat16())
    step = torch.compile(kind([weight], lr=0.01).step)
    with watch() as session:
        for _ in range(2):
            weight.grad = torch.randn_like(weight)
            step()
    assert (codes(session.report.findings[0]), session.report.not_checked) == (["rounding.kernel_by_kernel"], [])


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (1.001, "bug")])
def test_a_fault_that_moves_only_sums_that_lie_exactly_halfway(monkeypatch, factor, verdict):
    scale(monkeypatch, aten.neg.default, factor)
    large, small = (torch.rand(32, 64).add(1).mul(size).bfloat16() for size in (4, 0.5))
    assert check(lambda large, small: large + -small, (large, small)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (1.001, "bug")])
def test_a_fault_on_ties_behind_a_library_call_whose_buffer_has_no_node(monkeypatch, factor, verdict):
    scale(monkeypatch, aten.cumsum.default, factor)
    large, small = torch.rand(32, 64).add(4).bfloat16(), torch.rand(32, 64).div(64).bfloat16()
    assert check(lambda large, small: large + small.cumsum(1), (large, small)).verdict == verdict


def test_the_token_that_orders_effects_needs_no_kernel():
    def solve(points, targets):
        return torch.linalg.solve(torch.softmax(-(points[:, None] - points).square(), 1), targets)

    assert check(solve, (torch.linspace(0, 2, 12), torch.randn(12, 2))).verdict == "rounding"


@pytest.mark.parametrize(("shift", "verdict"), [(0, "rounding"), (1e-9, "inconclusive")])
def test_a_result_that_is_amplified_rounding_in_float64_too(shift, verdict):
    with config.patch(post_grad_custom_post_pass=wrong_pass(aten.mean.dim, aten.add.Tensor, shift)):
        report = check(lambda x: F.normalize(F.instance_norm(x).mean((2, 3))), torch.randn(5, 6, 13, 11))
    assert report.verdict == verdict


def test_freezing_that_discards_the_weights():
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)).eval()
    with config.patch(freezing=True, freezing_discard_parameters=True), torch.no_grad(), watch() as session:
        fast = torch.compile(model)
        fast(torch.randn(16, 32)), fast(torch.randn(16, 32))
    assert (session.verdict, "freezing has discarded the weights" in flat(session)) == ("rounding", True)


def head(x, weight, targets):
    logits = F.layer_norm(F.dropout(x, 0.1), (40,)) @ weight
    return F.cross_entropy(torch.tanh(logits).flatten(0, 1), targets)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "unspecified"), (1.001, "bug")])
@pytest.mark.parametrize("dynamic", [False, True])
def test_large_tensors_are_judged_in_slabs(monkeypatch, dynamic, factor, verdict):
    sizes, real = [], memory.RunMemory.in_registers
    monkeypatch.setattr(slabs, "_SLAB", 2048)
    monkeypatch.setattr(memory.RunMemory, "in_registers", lambda *args: sizes.append(args[1].numel()) or real(*args))
    scale(monkeypatch, aten.tanh.default, factor)
    x, weight = (each.bfloat16().requires_grad_() for each in (torch.randn(16, 8, 40), torch.randn(40, 96) / 6))
    report = check(head, (x, weight, torch.randint(96, (128,))), dynamic=dynamic)
    # A product whose arguments have symbolic sizes is estimated, which takes one factor whole.
    assert (report.verdict, sum(size > 2048 for size in sizes) <= 3 * dynamic) == (verdict, True)
    assert verdict == "bug" or all(each.kernels.checked == each.kernels.operators for each in report.findings)


@pytest.fixture
def eager_passes(monkeypatch):
    """Makes every call heavy, and lists the backward passes of eager twins."""
    passes, real = [], Twin.gradients
    monkeypatch.setattr("torchverdict.policy.HEAVY_CALL", 0)
    monkeypatch.setattr(
        Twin, "gradients", lambda self, each: passes.extend([1] * (type(self) is Twin)) or real(self, each)
    )
    return passes


def train(function, steps, before_step=lambda _: None):
    with watch(check_every=1) as session:
        for step in range(steps):
            before_step(step)
            torch.compile(function)(*arguments(requires_grad=True)).backward(torch.randn(48, 40).bfloat16())
    return session.report


def test_later_heavy_backward_passes_are_judged_by_their_kernels_and_now_and_then_by_a_twin(eager_passes):
    report = train(layer, 10)
    assert (report.verdict, report.regions[0].gradients_checked, len(eager_passes)) == ("rounding", 10, 2)
    assert all(each.tolerance and each.calls == 10 for each in report.findings)
    assert [each.code for each in report.not_checked_reasons] == ["skipped.only_kernels"]


def test_a_backward_pass_in_which_eager_mode_runs_python_always_has_a_twin(eager_passes):
    class Scaling(torch.autograd.Function):
        factor = 1.5
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * Scaling.factor)

    assert (train(lambda *args: Scaling.apply(layer(*args)), 3).verdict, len(eager_passes)) == ("rounding", 3)


def test_a_backward_hook_that_comes_late_to_a_heavy_call(eager_passes):
    model, norms = nn.Sequential(nn.Linear(40, 40), nn.Tanh()).bfloat16(), []

    def monitor(step):
        if step == 2:
            model[1].register_full_backward_hook(lambda _, into, __: norms.append(into[0].norm()))

    report = train(lambda x, _: model(x) * 1.3, 3, monitor)
    assert (report.verdict, report.findings[0].call, norms) == ("bug", 3, [])


def test_a_stale_guard_in_a_later_heavy_call(eager_passes):
    factor = [1.3]

    @torch.compiler.assume_constant_result
    def read():
        return factor[0]

    report = train(lambda *args: layer(*args) * read(), 3, lambda step: factor.insert(0, 1.303 if step == 2 else 1.3))
    assert (codes(report.findings[0]), report.findings[0].call) == (["fault.rewritten"], 3)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_kernels_in_nested_graphs(monkeypatch, factor, verdict):
    def nesting(x, weight):
        y = torch.cond(x.sum() > 1e6, lambda x, _: x.sin(), layer, (x, weight))
        _, y = torch.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, (y * 1.1).sin()), (torch.tensor(0), y))
        return y * 1.3 + x

    scale(monkeypatch, aten.tanh.default, factor)
    assert check(nesting, arguments()).verdict == verdict


@torch.library.custom_op("chain_tests::append", mutates_args=("keys", "values"))
def append(keys: torch.Tensor, values: torch.Tensor, new: torch.Tensor) -> None:
    keys[:8], values[:8] = new[:8], new[8:16]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_kernels_around_a_custom_operator_that_writes_to_an_input_and_a_buffer(monkeypatch, factor, verdict):
    def decode(x, weight, keys):
        values = x * 1.3
        append(keys, values, (x * 1.7).sin())
        return layer(keys, weight) + values * 0.7

    scale(monkeypatch, aten.tanh.default, factor)
    assert check(decode, (*arguments(), arguments()[0])).verdict == verdict


def test_a_replay_that_fails_is_no_pass(monkeypatch):
    monkeypatch.setattr(rewrite, "_suspects", raising(NoReference(Gap.NOT_DENSE())))
    report = check(layer, arguments())
    assert (report.verdict, report.findings[0].reasons[0].facts["why"]) == ("inconclusive", "not_replayed")


def test_a_value_that_no_recorded_operator_made_is_no_pass(monkeypatch):
    def unrecorded(self, graph, inputs, run=WithoutKernels.run):
        return [
            torch.frombuffer(bytearray(each.nbytes), dtype=each.dtype).view_as(each)
            for each in run(self, graph, inputs)
        ]

    monkeypatch.setattr(WithoutKernels, "run", unrecorded)
    report = check(layer, arguments())
    assert (report.verdict, report.findings[0].reasons[0].facts["why"]) == ("inconclusive", "unrecorded")


def test_the_graph_of_a_nested_region_is_compared():
    region = torch.compiler.nested_compile_region(lambda x, weight: torch.tanh(x @ weight) * 1.3)
    report = check(lambda x, weight: region(region(x, weight), weight), arguments())
    assert (report.verdict, report.not_checked) == ("rounding", [])
