"""The check itself names the line and the cause of a wrong kernel, pass or decomposition."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from planted import SwappingPass, aten, decomposing, line_of, swapping
from support import flat
from torch._inductor import config, lowering
from torch._inductor.fx_passes import post_grad

import torchverdict


@pytest.fixture(autouse=True)
def no_graph_cache():
    with config.patch(fx_graph_cache=False):
        yield


def fused(x):
    squashed = torch.tanh(x * 1.25)
    smooth = F.gelu(squashed)
    return smooth.exp() + 1


def test_the_one_wrong_operator_of_a_fused_kernel():
    right = lowering.lowerings[aten.erf.default]

    def wrong(value):
        return lowering.lowerings[aten.mul.Tensor](right(value), 1.01)

    with mock.patch.dict(lowering.lowerings, {aten.erf.default: wrong}):
        report = torchverdict.check(fused, (torch.randn(512).bfloat16(),))
    (finding,) = report.findings
    assert (finding.stage, finding.ops, finding.source.line) == ("inductor", ["aten.gelu"], line_of(fused, "F.gelu"))
    assert [(row.verdict, row.source) for row in finding.misfits] == [("bug", finding.source)]
    assert "smooth = F.gelu(squashed) Cause The C++ code that Inductor generates for aten.gelu" in flat(str(report))
    assert "void" in finding.suspect.generated_code


def test_a_pass_that_drops_an_operator_gets_that_operators_line():
    def is_noop(_, factor):
        return factor == 1.25

    with mock.patch.dict(post_grad.noop_registry, {aten.mul.Tensor: (is_noop, 0)}):
        (finding,) = torchverdict.check(lambda x: fused(x + 2), (torch.randn(64),)).findings
    assert finding.cause == "Inductor's pass remove_noop_ops rewrites aten.mul wrongly."
    assert finding.source.line == line_of(fused, "1.25")
    *kernels, guilty = finding.misfits
    assert {row.verdict for row in kernels} == {"rounding"}
    assert (guilty.name, guilty.verdict, guilty.misfit > guilty.resolution) == ("pass remove_noop_ops", "bug", True)


def test_a_decomposition_in_the_backward_pass_and_the_program_is_left_as_it_was():
    x = torch.randn(8, requires_grad=True)
    state = torch.get_rng_state()
    with decomposing(aten.tanh_backward.default, lambda gradient, y: gradient * (1 - y)), torchverdict.watch() as seen:
        torch.compile(fused)(x).sum().backward()
        once = x.grad.clone()
        torch.compile(fused)(x).sum().backward()
    finding = seen.findings[0]
    assert (finding.stage, finding.ops) == ("decomposition", ["aten.tanh_backward"])
    assert finding.source.line == line_of(fused, "torch.tanh")
    assert (torch.equal(x.grad, 2 * once), torch.equal(state, torch.get_rng_state())) == (True, True)


def test_a_pass_is_named_beside_dropout_and_sizes_that_vary():
    def program(x):
        kept = F.dropout(x, 0.5)
        return torch.sin(kept)

    options = {"joint_custom_post_pass": SwappingPass(aten.sin.default, aten.cos.default)}
    (finding,) = torchverdict.check(program, (torch.randn(300),), options=options, dynamic=True).findings
    assert ("It is not PyTorch's own" in finding.cause, finding.source.line) == (True, line_of(program, "torch.sin"))


def test_a_fault_that_no_kernel_or_pass_has_gets_no_suspect():
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    compiled = torch.compile(lambda x: layer(x).tanh())
    with torchverdict.watch() as seen:
        compiled(torch.randn(4))
        layer.register_forward_hook(lambda *hooked: hooked[2] * 2)
        compiled(torch.randn(4))
    finding = seen.findings[0]
    assert (finding.verdict, finding.suspect, finding.cause) == ("bug", None, None)
    assert finding.misfits and all(row.verdict.harmless for row in finding.misfits)


def test_another_backends_fault_gets_no_suspect():
    (finding,) = torchverdict.check(fused, (torch.randn(8),), backend=swapping(torch.tanh, torch.sin)).findings
    assert (finding.verdict, finding.suspect, finding.misfits) == ("bug", None, [])
