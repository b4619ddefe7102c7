"""A doubt about the comparison with eager mode does not keep a kernel from being judged on its own inputs."""

import numpy as np
import pytest
import torch
from support import codes
from torch._inductor import config
from torch._inductor.lowering import lowerings

import torchverdict

aten = torch.ops.aten


def with_a_numpy_buffer():
    table = np.linspace(0, 1, 128, dtype=np.float32)
    positions = torch.from_numpy(table)
    torch.compile(lambda x: (x + (x + positions.to(x.dtype)).cos(), table)[0])(torch.randn(64, 128).bfloat16())


def with_a_weight_clamped_before_backward():
    x, weight = (torch.randn(64, 128).bfloat16().requires_grad_() for _ in range(2))
    y = torch.compile(lambda x, weight: torch.sin(x * weight))(x, weight)
    weight.data.clamp_(-2, 2)
    y.sum().backward()


@pytest.mark.parametrize("program", [with_a_numpy_buffer, with_a_weight_clamped_before_backward])
def test_a_kernel_that_is_off_by_half_a_percent_is_a_bug(program, monkeypatch):
    right = lowerings[aten.cos.default]
    monkeypatch.setitem(lowerings, aten.cos.default, lambda x: lowerings[aten.mul.Tensor](right(x), 1.005))
    with config.patch(fx_graph_cache=False), torchverdict.watch() as session:
        program()
    names_the_kernel = {"fault.kernel", "detail.first_kernel"} & set(codes(session.report.findings[0]))
    assert (session.verdict, bool(names_the_kernel)) == ("bug", True)
