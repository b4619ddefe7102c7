"""A wrong kernel is found whatever operators it holds, and whether it stores floats, integers or NaN."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import codes
from torch._inductor import config, lowering

from torchverdict import check
from torchverdict.judge.kernels.stored_values import BufferJudge, Outside

aten = torch.ops.aten


@pytest.fixture
def lower(monkeypatch):
    """Changes the result of an operator's lowering. No graph and no cache key shows that."""

    def plant(op, change):
        real = lowering.lowerings[op]
        monkeypatch.setitem(lowering.lowerings, op, lambda *args: change(real(*args)))

    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield plant


@pytest.mark.parametrize(("largest", "verdict"), [(2, "rounding"), (0.996, "bug")])
def test_a_stored_nan_is_wrong_even_if_a_later_step_swallows_it(lower, largest, verdict):
    def total(x):
        waves = x.sin() * 1.1 + x.log()
        torch._dynamo.graph_break()
        return waves.masked_fill(waves.isnan(), 1.55).float().mean(-1)

    lower(aten.sin.default, lambda y: lowering.where(lowering.lowerings[aten.gt.Scalar](y, largest), math.nan, y))
    report = check(total, (torch.randn(16, 512).bfloat16() + 3,))
    assert (report.verdict, report.not_checked) == (verdict, [])


@pytest.mark.parametrize(("shift", "code"), [(0, "rounding.kernel_by_kernel"), (1, "fault.kernel")])
def test_wrong_integers_are_a_bug_even_if_they_only_pick_rows_of_a_smooth_table(lower, shift, code):
    def look_up(positions, table, y):
        rows = torch.bitwise_xor(positions, 2)
        torch._dynamo.graph_break()
        return table[rows] * 1.1 + y

    lower(aten.bitwise_xor.Scalar, lambda rows: lowering.add(rows, shift))
    table = torch.linspace(1, 2, 512).bfloat16()[:, None].repeat(1, 16)
    report = check(look_up, (torch.randint(500, (256,)), table, (torch.randn(256, 16) / 10).bfloat16()))
    assert codes(report.findings[0]) == [code]


def test_a_small_fault_before_a_selection_is_a_bug(lower):
    lower(aten.tanh.default, lambda y: lowering.mul(y, 1.005))
    report = check(lambda x: (x.tanh() * x).max(-1).values, (torch.randn(64, 128).bfloat16(),))
    assert codes(report.findings[0]) == ["fault.kernel"]


def assigned(x):
    x[:, 2:9] = x[:, 20:27].sin()
    x.diagonal().mul_(0.7)
    return x


PROGRAMS = {
    "max": lambda x, _: (x.sin() * 3).max(-1)[0],
    "argmin": lambda x, _: (x.float().cos() + x.flip(0)).argmin(0),
    "prod": lambda x, _: (1 + x[:, :12].tanh() * 0.5).prod(-1),
    "exp2": lambda x, _: x.tanh().exp2(),
    "atan2": lambda x, _: torch.atan2(x.tanh(), x.abs() + 1),
    "lgamma": lambda x, _: (x.abs() + 3).lgamma(),
    "remainder": lambda x, _: (x * 1.3).remainder(0.7),
    "glu": lambda x, _: F.glu(x * 1.1),
    "int8": lambda x, _: (x * 20.3).round().clamp(-127, 127).to(torch.int8),
    "count": lambda x, _: (x.atan() > 0.3).sum(0),
    "pool": lambda x, _: F.max_pool2d(x[None] * 0.9, 2),
    "index_put": lambda x, order: (x * 1.7).index_put((order[:5],), x[:5].exp()),
    "views": lambda x, _: assigned(x * 1.9),
    "foreach": lambda x, _: torch._foreach_mul([x.sigmoid(), x], 0.3)[0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bounds_alone_clear_right_kernels_and_accuse_wrong_ones(lower, monkeypatch, dtype):
    def attempt(judge, stored):
        wrong = (
            (stored.value.double() * 1.004).to(stored.value.dtype)
            if stored.value.is_floating_point()
            else stored.value + 1
        )
        statuses[stored.node] = judge.judge(dataclasses.replace(stored, value=wrong))

    statuses = {}
    monkeypatch.setattr(BufferJudge, "_is_near", lambda *_: None)
    monkeypatch.setattr(BufferJudge, "attempt", attempt)
    # An input for each keeps them from sharing values.
    inputs, order = [torch.randn(32, 32).to(dtype) for _ in PROGRAMS], torch.randperm(32)
    report = check(lambda inputs: [each(x, order) for each, x in zip(PROGRAMS.values(), inputs)], (inputs,))  # noqa: B905
    kernels = report.findings[0].kernels
    assert (report.verdict, kernels.checked) == ("rounding", kernels.operators)
    assert len(statuses) >= len(PROGRAMS)
    accused = {node for node, it in statuses.items() if isinstance(it, Outside) and it.reason.code == "fault.kernel"}
    assert statuses.keys() == accused
