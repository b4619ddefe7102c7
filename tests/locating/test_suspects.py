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
from torchverdict.cases import manifest
from torchverdict.rundir.directory import RunDirectory


@pytest.fixture(autouse=True)
def no_graph_cache():
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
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
        return isinstance(factor, float) and factor == 1.25

    with mock.patch.dict(post_grad.noop_registry, {aten.mul.Tensor: (is_noop, 0)}):
        (finding,) = torchverdict.check(lambda x: fused(x + 2), (torch.randn(64),)).findings
    assert finding.cause == "Inductor's pass remove_noop_ops rewrites aten.mul wrongly."
    assert finding.source.line == line_of(fused, "1.25")
    *kernels, faulty = finding.misfits
    assert {row.verdict for row in kernels} == {"rounding"}
    assert (faulty.name, faulty.verdict, faulty.misfit > faulty.resolution) == ("pass remove_noop_ops", "bug", True)


def test_a_decomposition_in_the_backward_pass_and_the_program_is_left_as_it_was():
    x = torch.randn(8, requires_grad=True)
    state = torch.get_rng_state()
    with decomposing(aten.tanh_backward.default, lambda gradient, y: gradient * (1 - y)), torchverdict.watch() as seen:
        torch.compile(fused)(x).sum().backward()
        once = x.grad.clone()
        torch.compile(fused)(x).sum().backward()
    finding = seen.report.findings[0]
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


def test_a_backward_graph_whose_inputs_have_the_names_of_the_joint_graphs():
    with decomposing(aten.silu_backward.default, lambda gradient, x: gradient * x.sigmoid()):
        (finding, *_) = torchverdict.check(lambda x: F.silu(x) * 2, (torch.randn(8, requires_grad=True),)).findings
    assert finding.ops == ["aten.silu_backward"]


def test_a_decomposition_that_casts():
    with decomposing(aten.softplus.default, lambda x, *_: (x.float().exp().log1p() * 1.01).to(x.dtype)):
        (finding,) = torchverdict.check(lambda x: F.softplus(x) * 2, (torch.randn(512).bfloat16(),)).findings
    assert (finding.ops, finding.misfits[-1].misfit) == (["aten.softplus"], pytest.approx(0.01))


def test_a_wrong_value_that_goes_only_into_an_input_and_has_a_float_that_may_vary(tmp_path):
    def program(x, total, rate):
        total.sub_(x.exp(), alpha=rate)
        return x + 1

    options = {"post_grad_custom_pre_pass": SwappingPass(aten.sub.Tensor, aten.add.Tensor)}
    with torchverdict.watch(tmp_path) as seen:
        torch.compile(program, options=options, dynamic=True)(torch.randn(8), torch.randn(8), 0.9)
    (finding,) = seen.report.findings
    assert finding.source.line == line_of(program, "total.sub_")
    (run,) = manifest.read(RunDirectory(tmp_path), finding.case).case.runs
    assert [node.kwargs for node in run.nodes if node.target == "sub_"] == [{"dict": {"alpha": 0.9}}]


def test_a_pass_that_makes_a_copy_overlap_is_named_and_not_the_kernel():
    def program(x):
        totals = x.cumsum(1)
        totals[1:] = totals[:-1].clone()
        return totals

    def is_noop(*_, **__):
        return True

    with mock.patch.dict(post_grad.noop_registry, {aten.clone.default: (is_noop, 0)}):
        report = torchverdict.check(program, (torch.randn(7, 32),))
    if report.verdict.harmless:
        pytest.skip("this torch sees the overlap, and does not copy in place")
    assert "Inductor's pass" in report.findings[0].cause
    assert report.findings[0].source.line == line_of(program, ".clone()")


def test_a_second_fault_in_the_backward_pass_is_not_put_down_to_the_first():
    def program(x):
        return torch.sin(x).tanh()

    options = {"post_grad_custom_post_pass": SwappingPass(aten.sin.default, aten.sinh.default)}
    x = torch.randn(8, requires_grad=True)
    report = torchverdict.check(program, (x,), options=options)
    assert report.follows_from_forward(report.findings[1])
    torch._dynamo.reset()
    right = lowering.lowerings[aten.cos.default]
    with mock.patch.dict(lowering.lowerings, {aten.cos.default: lambda value: right(right(value))}):
        report = torchverdict.check(program, (x,), options=options)
    assert not report.follows_from_forward(report.findings[1])
    assert f"Also {report.findings[1].id} BUG, backward" in flat(str(report))


def test_a_fault_that_no_kernel_or_pass_has_gets_no_suspect():
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    compiled = torch.compile(lambda x: layer(x).tanh())
    with torchverdict.watch() as seen:
        compiled(torch.randn(4))
        layer.register_forward_hook(lambda *hooked: hooked[2] * 2)
        compiled(torch.randn(4))
    finding = seen.report.findings[0]
    assert (finding.verdict, finding.suspect, finding.cause) == ("bug", None, None)
    assert finding.misfits and all(row.verdict.harmless for row in finding.misfits)


def test_another_backends_fault_gets_no_suspect():
    (finding,) = torchverdict.check(fused, (torch.randn(8),), backend=swapping(torch.tanh, torch.sin)).findings
    assert (finding.verdict, finding.suspect, finding.misfits) == ("bug", None, [])
