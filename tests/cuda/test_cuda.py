"""What only a GPU can show. Without one, each is skipped, and the summary says so."""

import pytest
import torch
from support import (
    ScaleGradient,
    first_output,
    flat,
    inductor_then,
    needs_cuda,
    run_script,
    watched,
)
from torch._inductor import lowering
from torch.utils.checkpoint import checkpoint

import torchverdict
from torchverdict.judge.reference import placement
from torchverdict.tape.disk_store import DiskStore

pytestmark = needs_cuda

WRONG_RELU = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}


def network():
    layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.LayerNorm(128), torch.nn.Linear(128, 8)
    return torch.nn.Sequential(*layers).cuda(), torch.randn(32, 64, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_right_and_wrong_triton_kernels(dtype):
    model, x = (each.to(dtype) for each in network())
    report = torchverdict.check(model, x)
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1), report
    assert torchverdict.check(model, x, options=WRONG_RELU).verdict == "bug"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0002, "bug")])
def test_a_triton_kernel_that_is_wrong_by_less_than_rounding(monkeypatch, factor, verdict):
    def block(x, weight):
        hidden = torch.nn.functional.layer_norm(x * 0.3 + 1, x.shape[-1:]) @ weight
        return (hidden * torch.sigmoid(hidden * 1.7) + x).softmax(-1)

    sigmoid = torch.ops.aten.sigmoid.default
    monkeypatch.setitem(
        lowering.lowerings, sigmoid, lambda x, real=lowering.lowerings[sigmoid]: lowering.mul(real(x), factor)
    )
    inputs = [each.half().cuda().requires_grad_() for each in (torch.randn(48, 40), torch.randn(40, 40) / 6)]
    with torch._inductor.config.patch(force_disable_caches=True):
        report = torchverdict.check(block, inputs)
    assert report.verdict == verdict
    assert all(each.kernels for each in report.findings if each.verdict.harmless)


def test_a_result_on_another_device_is_a_bug():
    report = torchverdict.check(torch.sin, torch.ones(3, device="cuda"), backend=first_output(torch.Tensor.cpu))
    assert (report.verdict, "has device cpu" in report.summary) == ("bug", True)


def test_dropout_is_unspecified_and_leaves_the_generator_as_a_plain_run_does():
    fast, x = torch.compile(lambda x: torch.nn.functional.dropout(x * 2)), torch.ones(64, 64, device="cuda")
    results = []

    def program():
        torch.manual_seed(0)
        results.append((fast(x), torch.cuda.get_rng_state()))

    assert watched(program).verdict == "unspecified"
    program()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "verdict"), [("tf32", "rounding"), ("ieee", "bug")])
def test_tf32_is_excused_only_where_it_is_allowed(precision, verdict):
    def in_ten_bits(graph, _):
        return lambda *inputs: graph(*(each.half().float() for each in inputs))

    torch.backends.cuda.matmul.fp32_precision = precision
    matrices = torch.randn(2, 128, 128, device="cuda").unbind()
    assert torchverdict.check(lambda a, b: a @ b, matrices, backend=in_ten_bits).verdict == verdict


def test_triton_taps_settle_an_amplified_difference():
    report = torchverdict.check(lambda x: (x.sum(-1) * 1e7).sin(), torch.randn(64, 3000, device="cuda"))
    assert (report.verdict, "each kernel is right on its own inputs" in flat(report)) == ("rounding", True)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_a_compiled_optimizer_that_dynamo_makes_capturable(kind, resumed):
    model, x = torch.nn.Linear(8, 4).cuda(), torch.randn(5, 8, device="cuda")
    optimizer = kind(model.parameters(), lr=0.01)
    fast = torch.compile(optimizer.step)

    def program():
        for step in [optimizer.step] * resumed + [fast] * 2:
            model(x).square().sum().backward()
            step()

    report = watched(program)
    assert (report.verdict.harmless, report.total("calls_checked")) == (True, 2), str(report)


@pytest.mark.parametrize(("scale", "is_bug"), [(1.0, False), (1.5, True)])
def test_mixed_precision_training_with_checkpoints(scale, is_bug):
    model, x = network()
    backend = inductor_then(lambda output: ScaleGradient.apply(output, scale))
    fast, scaler = torch.compile(model, backend=backend), torch.amp.GradScaler(init_scale=16)
    optimizer = torch.optim.AdamW(model.parameters())

    def program():
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                loss = checkpoint(fast, x, use_reentrant=False).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    report = watched(program)
    assert report.verdict == "bug" if is_bug else report.verdict.harmless, str(report)
    assert report.regions[0].gradients_checked == 2


def test_intermediates_that_were_spooled_come_back_to_the_device(monkeypatch):
    monkeypatch.setattr(DiskStore.__init__, "__defaults__", (0,))
    x = torch.randn(2048, 64, device="cuda", requires_grad=True)
    report = torchverdict.check(lambda x: (x.sum(-1) * 1e7).sin(), x)
    assert (report.verdict, report.regions[0].gradients_checked) == ("rounding", 1), str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reference_on_the_cpu(monkeypatch, dtype):
    monkeypatch.setattr(placement, "has_float64", lambda _: False)
    model, x = (each.to(dtype) for each in network())
    assert torchverdict.check(model, x).verdict.harmless
    assert torchverdict.check(model, x, options=WRONG_RELU).verdict == "bug"


def test_the_worker_analyzes_and_minifies_after_cuda_has_started(tmp_path):
    program = f"""\
    import torch

    torch.manual_seed(0)
    x = torch.randn(40, 50, device="cuda")
    torch.compile(lambda x: (x @ x.T).relu().sum(0), options={WRONG_RELU})(x)
    """
    run_script(tmp_path, program)
    assert torchverdict.analyze(tmp_path / "out", rerun=True).findings[0].ops == ["aten.relu"]
    repro = torchverdict.minify(tmp_path / "out", rerun=True).findings[0].repro
    assert (repro.ops, repro.replayed) == (1, True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("saved_as", ["cuda:1", "cuda:7"])
def test_a_case_from_another_gpu_is_replayed_without_the_program(tmp_path, saved_as):
    program = f"""\
    import torch

    x = torch.randn(40, device="cuda:1")
    torch.compile(lambda x: (x - torch.arange(40, device=x.device) / 40).relu(), options={WRONG_RELU})(x)
    """
    run_script(tmp_path, program)
    for manifest in (tmp_path / "out").glob("cases/**/*.json"):
        manifest.write_text(manifest.read_text().replace("cuda:1", saved_as))
    finding = torchverdict.analyze(tmp_path / "out", rerun=False).findings[0]
    assert (finding.ops, finding.workaround is not None) == (["aten.relu"], True), finding.cause
