"""Threads, streams, CUDA graphs and errors that come late. The program must behave as it does unwatched."""

import pytest
import torch
from gpu_programs import network, watched_and_not
from support import command, first_output, flat, needs_cuda, needs_real_gpu, run_script, watched
from torch.utils.checkpoint import checkpoint

import torchverdict
from torchverdict.judge import end_to_end

pytestmark = needs_cuda


@pytest.mark.parametrize("where", ["inside", "outside", "with its backward pass"])
def test_reentrant_checkpointing_does_not_hang(tmp_path, where):
    call = {
        "inside": "torch.compile(saving)(x).sum().backward()",
        "outside": "checkpoint(torch.compile(model), x, use_reentrant=True).sum().backward()",
        "with its backward pass": "torch.compile(lambda x: torch.compiler.disable(saving)(x * 2).sum().backward())(x)",
    }
    program = f"""\
    import faulthandler, torch
    from torch.utils.checkpoint import checkpoint

    faulthandler.dump_traceback_later(150, exit=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU()).cuda()
    x = torch.randn(4, 8, device="cuda", requires_grad=True)
    saving = lambda x: checkpoint(model, x, use_reentrant=True)
    {call[where]}
    """
    done, report = run_script(tmp_path, program)
    assert (report["ending"]["kind"], done.returncode) == ("finished", 0), done.stdout + done.stderr


@pytest.mark.parametrize(("scale", "verdict"), [(1, "identical"), (-3, "bug")])
def test_a_result_that_the_programs_own_triton_kernel_writes(scale, verdict):
    from torchverdict.selftest.triton_kernel import cubed

    model, backend = torch.compiler.disable(cubed), first_output(lambda output: output * scale)
    report = torchverdict.check(lambda x: model(x) + 1, torch.randn(300, device="cuda"), backend=backend)
    assert report.verdict == verdict, str(report)


@needs_real_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_before_the_programs_own_triton_kernel_is_carried_through_it(dtype):
    from torchverdict.selftest.triton_kernel import cubed

    x = torch.randn(16, 100, device="cuda", dtype=dtype)
    report = torchverdict.check(lambda x: cubed((x * 0.3 + 1).softmax(-1) * 50) + x, x)
    assert report.verdict == "rounding", str(report)


def test_a_reference_moves_to_the_cpu_when_the_gpu_runs_out_of_memory(monkeypatch):
    sample = end_to_end._EndToEnd._sample_rounding

    def sample_or_fail(judge, tensors):
        if tensors[0].reference.is_cuda:
            raise torch.OutOfMemoryError
        sample(judge, tensors)

    monkeypatch.setattr(end_to_end._EndToEnd, "_sample_rounding", sample_or_fail)
    assert torchverdict.check(network(), torch.randn(32, 64, device="cuda")).verdict == "rounding"


def test_a_call_that_the_program_captures_is_left_alone():
    def program():
        model, x = network(), torch.randn(32, 64, device="cuda")
        fast, graph, stream = torch.compile(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                fast(x).square().sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        with torch.cuda.graph(graph):
            fast(x).square().sum().backward()
        x.mul_(2)
        graph.replay()
        return model[0].weight.grad.clone()

    report = watched_and_not(program)
    assert (report.verdict, report.total("calls_checked")) == ("rounding", 2), str(report)
    assert "captures in a CUDA graph of its own" in flat(report)


@needs_real_gpu
@pytest.mark.parametrize("where", ["around", "inside"])
def test_large_writes_on_a_side_stream(where):
    side, total = torch.cuda.Stream(), torch.ones(1 << 25, device="cuda")

    @torch.compiler.disable
    def add_aside(total):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total.add_(1)
        torch.cuda.current_stream().wait_stream(side)

    fast = torch.compile(lambda total: total.add_(1) if where == "around" else (add_aside(total), total[:8] * 2))
    torch.cuda.synchronize()
    with torchverdict.watch(check_every=1) as session, torch.cuda.stream(side if where == "around" else None):
        for _ in range(8):
            fast(total)
    assert session.verdict == "identical", str(session)


@needs_real_gpu
def test_a_kernel_whose_assertion_fails_later_is_a_bug(tmp_path):
    program = """\
    import torch

    def off_by_many(graph, _):
        return lambda table, index: graph(table, index + 100)

    table, index = torch.randn(10, device="cuda"), torch.arange(10, device="cuda")
    torch.compile(lambda table, index: table[index], backend=off_by_many)(table, index)
    print("the call returned")
    """
    done, report = run_script(tmp_path, program)
    assert (done.returncode, "device-side assert" in report["summary"]) == (1, True), done.stdout + done.stderr
    assert "the call returned" in done.stdout


@needs_real_gpu
def test_a_replay_that_indexes_out_of_range_leaves_the_gpu_usable(tmp_path):
    program = """\
    import torch

    table, x = torch.randn(10, device="cuda"), torch.linspace(0.1, 0.99999994, 4096, device="cuda")
    fast = torch.compile(lambda x: table[(x.sqrt().square() * 10 - 1e-6).long()] * x.sigmoid().sum())
    print(fast(x).isfinite().all())
    """
    done, report = run_script(tmp_path, program)
    assert (report["ending"]["kind"], "True" in done.stdout) == ("finished", True), done.stdout + done.stderr
    assert report["verdict"] != "bug"


def test_an_amplified_sum_whose_atomics_change_from_run_to_run():
    index, x = torch.randint(8, (1 << 14,), device="cuda"), torch.randn(1 << 14, device="cuda")
    report = torchverdict.check(lambda x: (x.new_zeros(8).index_add(0, index, x).cos().cumsum(0) * 3).sin(), x)
    assert report.verdict == "rounding", str(report)


def test_the_repro_of_a_bug_under_tf32_and_autotuning_fails_for_that_bug(tmp_path):
    program = """\
    import torch

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    x = torch.randn(32, 32, device="cuda")
    options = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy", "max_autotune": True}
    torch.compile(lambda x: (x @ x).relu(), options=options)(x)
    """
    run_script(tmp_path, program)
    repro = torchverdict.minify(tmp_path / "out", budget=60, rerun=True).findings[0].repro
    assert (repro.sign, repro.replayed) == ("values", True)


@needs_real_gpu
def test_analyze_names_tf32_and_a_way_to_turn_it_off(tmp_path):
    program = """\
    import torch

    torch.manual_seed(0)
    stem, images = torch.nn.Conv2d(3, 96, 3, 2, 1).cuda(), torch.randn(64, 3, 32, 32, device="cuda")
    with torch.no_grad():
        torch.compile(stem)(images)
    """
    run_script(tmp_path, program)
    command("analyze", "out", "--rerun", cwd=tmp_path)
    done = command("report", "out", "--details", cwd=tmp_path)
    assert (done.returncode, "TF32" in done.stdout, "Not settled" in done.stdout) == (0, True, False), done.stdout


@needs_real_gpu
@pytest.mark.parametrize(("mode", "verdict"), [("default", "rounding"), ("reduce-overhead", "inconclusive")])
def test_a_collective_over_nccl(tmp_path, mode, verdict):
    program = f"""\
    import torch, torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    @torch.compile(mode={mode!r})
    def total(x):
        y = x.softmax(-1)
        dist.all_reduce(y)
        return y * 2

    for x in torch.randn(4, 8, 300, device="cuda"):
        total(x)
    dist.destroy_process_group()
    """
    done, report = run_script(tmp_path, program)
    assert (report["ending"]["kind"], report["verdict"]) == ("finished", verdict), done.stdout + done.stderr


def test_a_call_that_the_engines_thread_recomputes_is_checked():
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda", requires_grad=True)
    fast = torch.compile(lambda x: layer(x).sin(), backend="eager")
    report = watched(lambda: checkpoint(fast, x, use_reentrant=True).sum().backward())
    assert (report.verdict, report.regions[0].gradients_checked) == ("identical", 1)
