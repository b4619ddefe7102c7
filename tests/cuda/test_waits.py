"""How often the host waits for the GPU. A look never does, and still leads to the check of a surprising call."""

import contextlib
import os
import warnings

import pytest
import torch
from gpu_programs import network
from support import ScaleGradient, command, inductor_then, needs_cuda, write
from torch import nn

import torchverdict
from torchverdict.compat.runtime import devices

pytestmark = needs_cuda


@contextlib.contextmanager
def counting_waits():
    """Give a list that gets an item for each wait."""
    if "TRITON_INTERPRET" in os.environ:
        import simulated_driver

        with simulated_driver.hearing_waits((waits := []).append):
            yield waits
        return
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def once():
    return torchverdict.watch(check_first=1, check_every=1000)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_an_unchecked_call_and_its_backward_pass_never_wait(mode):
    model, x = network(), torch.randn(32, 64, device="cuda")
    fast = torch.compile(model, mode=mode)

    def step():
        model.zero_grad()
        fast(x).square().mean().backward()

    with once() as session:
        for _ in range(3):
            step()
        with counting_waits() as waits:
            for _ in range(5):
                step()
    assert waits == []
    assert (session.verdict, session.report.total("calls_checked")) == ("rounding", 1)


def test_an_optimizer_waits_once_for_the_looks_at_its_step():
    blocks, x = nn.Sequential(*(torch.compile(network()) for _ in range(3))), torch.randn(32, 64, device="cuda")
    optimizer = torch.optim.SGD(blocks.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        blocks(x).square().mean().backward()
        optimizer.step()

    with once():
        step(), step()
        with counting_waits() as waits:
            step()
    assert len(waits) <= 1


def waits_in_a_checked_step(depth, dtype):
    torch._dynamo.reset()
    model = nn.Sequential(*(network() for _ in range(depth))).to(dtype)
    fast, x = torch.compile(model), torch.randn(32, 64, device="cuda", dtype=dtype)
    with torchverdict.watch(check_every=1) as session:
        for step in range(3):
            model.zero_grad()
            with counting_waits() if step == 2 else contextlib.nullcontext() as waits:
                fast(x).square().mean().backward()
    assert (session.verdict, session.report.total("gradients_checked")) == ("rounding", 3)
    return len(waits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checked_step_waits_no_more_often_for_more_kernels(dtype):
    shallow, deep = (waits_in_a_checked_step(depth, dtype) for depth in (1, 4))
    assert deep <= shallow <= 50


def nan_above(limit):
    return inductor_then(lambda output: output.where(output.detach().abs().max() < limit, torch.nan))


@pytest.mark.parametrize("compiled_step", [False, True])
def test_a_late_look_leads_to_the_check_of_that_very_call(compiled_step):
    model = nn.Linear(8, 8).cuda()
    fast, optimizer = torch.compile(model, backend=nan_above(6)), torch.optim.SGD(model.parameters(), lr=1e-3)
    step = torch.compile(optimizer.step) if compiled_step else optimizer.step
    with once() as session:
        for scale in (1, 1, 1, 30, 1):
            optimizer.zero_grad()
            fast(torch.ones(4, 8, device="cuda") * scale).sum().backward()
            step()
    finding = session.report.findings[0]
    assert (finding.verdict, finding.phase, finding.call) == ("bug", "forward", 4), str(session)


def test_a_late_look_at_gradients():
    class Overflowing(ScaleGradient):
        @staticmethod
        def backward(_, gradient):
            return gradient.where(gradient.abs() < 10, torch.inf), None

    model, x = nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    fast = torch.compile(model, backend=inductor_then(lambda output: Overflowing.apply(output, 1)))
    with once() as session:
        for scale in (1, 1, 30, 1):
            (fast(x).sum() * scale).backward()
    finding = session.report.findings[0]
    assert (finding.verdict, finding.phase, finding.call) == ("bug", "backward", 3), str(session)


def test_a_surprise_that_comes_after_the_weights_have_changed_is_not_harmless():
    model = nn.Linear(8, 8).cuda()
    fast = torch.compile(model, backend=nan_above(6))
    with once() as session, torch.no_grad():
        for scale in (1, 1, 30):
            fast(torch.ones(4, 8, device="cuda") * scale)
        model.weight.zero_()
    assert not session.verdict.harmless, str(session)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_on_another_gpu_than_the_current_one_is_waited_for():
    for device in ("cuda:0", "cuda:1"):
        torch.ones(3, device=device).sin()
    with counting_waits() as waits:
        devices.wait()
    assert len(waits) == 2


def test_a_late_look_at_a_call_whose_input_has_been_refilled():
    fast, buffer = torch.compile(lambda x: x.log().tanh()), torch.empty(8, device="cuda")
    with once() as session:
        for value in (1, 1, -1, 1, 1):
            fast(buffer.fill_(value))
    assert (session.verdict.harmless, session.report.total("calls_checked")) == (True, 2), str(session)


def test_a_look_that_is_still_unread_when_the_script_ends(tmp_path):
    program = """\
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x):
            return torch.tanh(super().forward(x.log()))

    fast = torch.compile(Model(4, 4).cuda())
    with torch.no_grad():
        for step in range(8):
            fast(torch.ones(2, 4, device="cuda") * (1 if step != 6 else -1))
    """
    write(tmp_path, "program.py", program)
    done = command("run", "--check-every", "100", "program.py", cwd=tmp_path)
    assert (done.returncode, "NaN" in done.stdout + done.stderr) == (0, True), done.stdout + done.stderr


def test_looks_that_a_failed_gpu_never_delivers_leave_a_doubt(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    fast, x = torch.compile(torch.sin), torch.ones(8, device="cuda")
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    with once() as session:
        fast(x)
        monkeypatch.setattr(devices.Download, "has_arrived", lambda _: False)
        fast(x)
        monkeypatch.setattr(devices, "wait", fail)
    assert (session.verdict, "illegal memory access" in str(session)) == ("inconclusive", True), str(session)
