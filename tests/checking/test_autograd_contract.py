"""What autograd promises beyond the gradients' values. Each fault is planted, and has a twin test without it."""

from unittest import mock

import pytest
import torch
from support import backend_with, first_output, flat, watched
from torch import nn
from torch.autograd import forward_ad

from torchverdict import check


def found(report):
    return {reason.code for finding in report.findings for each in finding.differences for reason in each.reasons}


def as_one_node(backward):
    """A backend that hides each graph in one node. `backward` gets the graph, its saved inputs and the cotangents."""

    def backend(graph, _):
        class Node(torch.autograd.Function):
            @staticmethod
            def forward(context, *inputs):
                # Not through save_for_backward, so autograd checks no version.
                context.inputs = inputs
                return tuple(graph(*inputs))

            @staticmethod
            def backward(context, *cotangents):
                return backward(graph, context.inputs, cotangents)

        return Node.apply

    return backend


def recomputed(graph, inputs, cotangents):
    """Right first derivatives, which are constants to a further pass."""
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(graph(*leaves), leaves, [each.detach() for each in cotangents], allow_unused=True)


def test_a_result_that_has_become_a_leaf():
    cut = first_output(lambda y: y.detach().requires_grad_())
    assert found(check(torch.sin, torch.randn(3, requires_grad=True), backend=cut)) == {"fault.detached"}


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda y: y, "identical"),
        (lambda y: forward_ad.unpack_dual(y).primal, "bug"),
        (
            lambda y: forward_ad.make_dual(forward_ad.unpack_dual(y).primal, forward_ad.unpack_dual(y).tangent * 2),
            "bug",
        ),
    ],
)
def test_tangents(fault, verdict):
    backend = mock.Mock(wraps=first_output(fault))

    def program():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.randn(4), torch.randn(4))
            torch.compile(lambda x: x.sin(), backend=lambda *arguments: backend(*arguments))(dual)

    # Newer releases of Dynamo leave a call with dual tensors to eager mode.
    assert watched(program).verdict == (verdict if backend.called else "inconclusive")


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (as_one_node(recomputed), "bug")])
def test_a_saved_input_that_is_overwritten_before_the_backward_pass(backend, verdict):
    weight, staging, raised = torch.randn(3, requires_grad=True), torch.randn(3), []

    def program():
        loss = torch.compile(lambda x, w: (x * w).sum(), backend=backend)(staging, weight)
        staging.add_(1)
        try:
            loss.backward()
        except RuntimeError:
            raised.append(True)

    report = watched(program)
    assert (report.verdict, bool(raised)) == (verdict, verdict == "identical")
    assert ("`x` was modified in place after the call" in flat(report)) == (verdict == "bug")


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (as_one_node(recomputed), "bug")])
def test_second_derivatives(backend, verdict):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(2, 3, requires_grad=True)

    def program():
        score = torch.compile(model, backend=backend)(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()

    report = watched(program)
    assert (report.verdict, "second derivative" in report.summary) == (verdict, verdict == "bug")


@pytest.mark.parametrize("listen", [torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(lambda _: None)])
@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (as_one_node(recomputed), "bug")])
def test_the_gradient_of_a_result_includes_what_flows_inside_the_call(listen, backend, verdict):
    def classify(x):
        features = x.tanh()
        return features.square().sum(), features

    def program():
        score, features = torch.compile(classify, backend=backend)(torch.randn(4, requires_grad=True))
        listen(features)
        (score + features.sum()).backward()

    assert watched(program).verdict == verdict


@pytest.mark.parametrize(("decay", "is_bug"), [(0.0, False), (0.1, True)])
def test_zeros_in_place_of_none_are_a_bug_once_they_move_a_weight(decay, is_bug):
    used, idle = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
    optimizer = torch.optim.SGD([used, idle], lr=0.1, weight_decay=decay)

    def program():
        torch.compile(lambda: (used.sin(), idle.cos()), backend=as_one_node(recomputed))()[0].sum().backward()
        optimizer.step()

    report = watched(program)
    assert (report.verdict.harmless, "fault.moves_idle_weight" in found(report)) == (not is_bug, is_bug)
    assert "`idle` getting a gradient of zeros on one side and None on the other" in flat(report)


@pytest.mark.parametrize("transform", [torch.func.hessian, torch.func.jacfwd, torch.func.jacrev, torch.func.grad])
@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2**-23, "rounding"), (1.01, "bug")])
def test_transforms_of_torch_func(transform, factor, verdict):
    derivative = transform(lambda z: torch.logsumexp(2.0 * z, 0) + (z - 0.2).tanh().sum())
    scaling = backend_with(lambda outputs, _: [each * factor for each in outputs])
    assert check(derivative, torch.randn(5), backend=scaling).verdict == verdict
