"""The default backend, with its C++ compiler."""

import pytest
import torch
import torch.nn.functional as F
from support import ScaleGradient, inductor_then, watched
from torch import nn
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx

from torchverdict import check


def noisy_layer(x, w):
    return F.dropout(torch.tanh(x @ w), 0.25) + 0.1 * torch.randn_like(x)


@pytest.fixture
def args():
    return torch.randn(32, 16), torch.randn(16, 16, requires_grad=True)


def test_a_fault_in_a_generated_kernel():
    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy", "fx_graph_cache": False}):
        assert check(lambda x: x.relu() * 2, torch.randn(20)).verdict == "bug"


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}, {"options": {"cpp.simdlen": 1}}]
)
def test_modes_and_options(options):
    report = check(lambda x: (x.sin() * x).sum(0), torch.randn(300, 5), **options)
    assert report.verdict == "rounding"
    assert report.regions[0].options["backend"] == "inductor"


@pytest.mark.parametrize("dynamic", [False, True])
def test_another_random_stream_is_unspecified_and_its_gradients_are_judged(args, dynamic):
    report = check(noisy_layer, args, dynamic=dynamic)
    assert (report.verdict, report.regions[0].gradients_checked) == ("unspecified", 1)


@pytest.mark.parametrize(
    "fault", [lambda y: y * 1.001, lambda y: ScaleGradient.apply(y, 1.001)], ids=["value", "gradient"]
)
def test_randomness_excuses_no_fault(args, fault):
    assert check(noisy_layer, args, backend=inductor_then(fault)).verdict == "bug"


def test_dropout_in_a_graph_that_cannot_run_on_copies_is_judged():
    weight = torch.randn(20)
    torch._dynamo.mark_static_address(weight, guard=True)
    fast = torch.compile(lambda x: F.dropout(x * weight), backend=inductor_then(lambda y: y * 1.001))
    report = watched(lambda: fast(torch.randn(20)))
    assert report.verdict == "bug"


def test_it_is_the_real_call_with_its_own_random_numbers_that_is_judged(args):
    def only_with_own_generator(graph, inputs):
        compiled = compile_fx(graph, inputs)
        calls = []
        return lambda *args: (calls.append(1), [y * (3 if len(calls) == 1 else 1) for y in compiled(*args)])[1]

    with torch.no_grad():
        assert check(noisy_layer, args, backend=only_with_own_generator).verdict == "bug"


def test_dropout_after_a_convolution_whose_layout_the_compiler_changes():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.5), nn.Conv2d(8, 4, 3))
    assert check(model, torch.randn(2, 3, 10, 10)).verdict == "unspecified"


def slope(angles):
    return torch.tan(angles.mean(dim=1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_amplified_rounding_is_settled_from_the_kernels_own_buffers(dynamic):
    report = check(slope, 1.5707 + 0.002 * torch.randn(32, 500), dynamic=dynamic)
    assert (report.verdict, "each kernel is right on its own inputs" in report.summary) == ("rounding", True)


@pytest.mark.parametrize("scale", [1.001, 1.05])
def test_a_bug_behind_an_ill_conditioned_step_is_not(scale):
    report = check(slope, 1.5707 + 0.002 * torch.randn(32, 500), backend=inductor_then(lambda y: y * scale))
    assert not report.verdict.harmless


def relu_network():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()).bfloat16()


def test_flipped_relus_neither_accuse_a_gradient_nor_excuse_one():
    x = torch.randn(64, 64).bfloat16()
    assert check(relu_network(), x).verdict == "rounding"
    assert check(relu_network(), x, backend=inductor_then(lambda y: ScaleGradient.apply(y, 1.1))).verdict == "bug"


def test_reruns_leave_the_users_graph_caches_alone(args):
    from torch._dynamo.utils import counters

    counters.clear()
    watched(lambda: torch.compile(noisy_layer)(args[0], args[1].detach()))
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"] == 1


def test_a_shape_that_depends_on_random_numbers():
    assert check(lambda x: x[torch.rand(len(x)) < 0.5] * 2, torch.randn(400, 2)).verdict == "unspecified"
