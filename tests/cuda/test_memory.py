"""A program that fills its GPU runs as it does unwatched, and is checked all the same."""

import pytest
import torch
from gpu_programs import assert_all_kernels_judged, with_room_for
from support import ScaleGradient, flat, inductor_then, needs_cuda
from torch import nn
from wrong_triton import wrong_kernel

import torchverdict
from torchverdict.judge.allowance import noise
from torchverdict.judge.kernels import graph_check
from torchverdict.tape import free_memory

pytestmark = needs_cuda

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """The margins are scaled down with the programs."""
    noise.pool_on(torch.device("cuda", 0))  # 17 MB that stay
    monkeypatch.setattr(free_memory, "NEGLIGIBLE", MEGABYTE // 4)
    monkeypatch.setattr(free_memory, "_RESERVE", MEGABYTE)
    monkeypatch.setattr(graph_check, "_MOST_UNANSWERED_BYTES", MEGABYTE // 2)


def peak_of(step):
    step()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


class Chain(nn.Module):
    """Eager mode saves four activations for each layer, and the compiled code one."""

    def __init__(self, depth, width=64):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh().mul(1.1).sin().mul(0.9).sin()
        return x.square().mean()


@pytest.mark.parametrize(("phase", "factor"), [("forward", 1), ("forward", 1.001), ("backward", 1.001)])
def test_activations_that_would_not_fit_in_eager_mode(phase, factor):
    model, x = Chain(12).cuda(), torch.randn(1024, 64, device="cuda")

    def step(function):
        model.zero_grad()
        function(x).backward()

    room = peak_of(lambda: step(model)) * 0.9
    with wrong_kernel("sin", factor, phase), with_room_for(room), torchverdict.watch() as session:
        step(torch.compile(model))
    if factor == 1:
        assert session.report.regions[0].gradients_checked == 1, str(session)
        assert_all_kernels_judged(session.report)
    else:
        assert (session.verdict, session.report.findings[0].phase) == ("bug", phase), str(session)


def test_a_check_that_waits_leaves_the_rest_of_the_step_its_memory():
    model, x = Chain(2, width=1024).cuda(), torch.randn(16, 1024, device="cuda")

    def take_most_of_the_room(_):
        torch.empty(room - 2 * MEGABYTE, dtype=torch.uint8, device="cuda")

    def step():
        model.zero_grad()
        loss = fast(x)
        loss.register_hook(take_most_of_the_room)
        loss.backward()

    room = 60 * MEGABYTE
    with torchverdict.watch() as session, with_room_for(room):
        fast = torch.compile(model)
        step()
    assert_all_kernels_judged(session.report)
    assert session.report.regions[0].gradients_checked == 1


def test_what_is_idle_in_the_pool_of_a_cuda_graph_is_not_free():
    with with_room_for(100 * MEGABYTE):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.zeros(60 * MEGABYTE, dtype=torch.uint8, device="cuda")
        torch.empty(20 * MEGABYTE, dtype=torch.uint8, device="cuda")
        assert free_memory.available(torch.device("cuda")) == pytest.approx(40 * MEGABYTE, rel=0.1)


def test_a_backward_pass_that_raises_before_its_check_is_not_harmless():
    class Failing(ScaleGradient):
        @staticmethod
        def backward(*_):
            raise RuntimeError("no gradient")

    model, x = Chain(2, width=1024).cuda(), torch.randn(16, 1024, device="cuda")
    fast = torch.compile(model, backend=inductor_then(lambda output: Failing.apply(output, 1)))
    with torchverdict.watch() as session, with_room_for(60 * MEGABYTE), pytest.raises(RuntimeError):
        fast(x).backward()
    assert (session.verdict, "was to follow the backward pass" in flat(session)) == ("inconclusive", True), str(session)
