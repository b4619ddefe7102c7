"""TF32 on a CPU: a backend that rounds the inputs of matmuls and convolutions to 10 mantissa bits."""

import pytest
import torch
import torch.nn.functional as F
from support import watched

from torchverdict import check
from torchverdict.compat.runtime import settings


def nearest(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def truncated(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


def tf32_backend(to_tf32=nearest, scale=1.0):
    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target in (torch.matmul, F.conv2d):
                return target(*map(to_tf32, args), **kwargs) * scale
            return super().call_function(target, args, kwargs)

    return lambda graph, _: Interpreter(graph).run


def two_layers(x, w):
    return torch.matmul(torch.matmul(x, w).relu(), w)


@pytest.fixture
def args():
    return torch.randn(32, 64), torch.randn(64, 64)


@pytest.mark.parametrize("to_tf32", [nearest, truncated])
@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_rounding_when_allowed(args, allow, to_tf32, rounding_processor):
    allow()
    report = check(two_layers, args, backend=tf32_backend(to_tf32))
    assert (report.verdict, "TF32" in report.summary) == ("rounding", True)


def test_tf32_is_a_bug_when_not_allowed(args, rounding_processor):
    assert check(two_layers, args, backend=tf32_backend()).verdict == "bug"


def test_a_flag_for_gpus_excuses_nothing_on_a_cpu(args):
    torch.backends.cuda.matmul.allow_tf32 = True
    assert check(two_layers, args, backend=tf32_backend(lambda x: x, scale=1.0005)).verdict == "bug"


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("operation", ["matmul", "conv"])
def test_the_probe_agrees_with_what_this_processor_does(operation, precision):
    function, shapes = {
        "matmul": (torch.matmul, [(512, 512)] * 2),
        "conv": (F.conv2d, [(4, 32, 24, 24), (32, 32, 3, 3)]),
    }[operation]
    operands = [torch.randn(shape) for shape in shapes]
    exact = function(*(each.double() for each in operands))
    getattr(torch.backends.mkldnn, operation).fp32_precision = precision
    rounds = (function(*operands) - exact).norm() > 1e-5 * exact.norm()
    assert settings.reduced_float32(operation, torch.device("cpu")) == (precision if rounds else None)


def test_allowing_tf32_does_not_allow_more(args, rounding_processor):
    torch.set_float32_matmul_precision("high")
    assert check(two_layers, args, backend=tf32_backend(scale=1.01)).verdict == "bug"
    assert check(two_layers, args, backend=tf32_backend(lambda x: x.bfloat16().float())).verdict == "bug"


def test_medium_precision_allows_bfloat16(args, rounding_processor):
    torch.set_float32_matmul_precision("medium")
    assert check(two_layers, args, backend=tf32_backend(lambda x: x.bfloat16().float())).verdict.harmless


def test_convolutions_have_their_own_switch(rounding_processor):
    images, filters = torch.randn(2, 8, 9, 9), torch.randn(4, 8, 3, 3)
    torch.set_float32_matmul_precision("high")
    assert check(lambda x, w: F.conv2d(x, w), (images, filters), backend=tf32_backend()).verdict == "bug"
    torch.backends.mkldnn.conv.fp32_precision = "tf32"
    assert check(lambda x, w: F.conv2d(x, w), (images, filters), backend=tf32_backend()).verdict == "rounding"


def test_a_setting_changed_around_one_call_counts_for_that_call_alone(args, rounding_processor):
    def program():
        compiled = torch.compile(two_layers, backend=tf32_backend())
        torch.set_float32_matmul_precision("high")
        compiled(*args)
        torch.set_float32_matmul_precision("highest")
        compiled(*args)

    findings = watched(program).findings
    assert [(each.verdict, each.call) for each in findings] == [("bug", 2), ("rounding", 1)]
    assert findings[1].settings["torch.get_float32_matmul_precision()"] == "'high'"
    assert "torch.get_float32_matmul_precision()" not in findings[0].settings
