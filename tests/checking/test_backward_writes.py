"""What a backward pass does besides giving gradients."""

import pytest
import torch
from support import first_output, flat, watched
from torch import nn
from torch.utils.checkpoint import checkpoint


def in_backward(action):
    """A backend whose backward pass also calls `action` on the gradient that arrives."""

    class Meddling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            onward = gradient.clone()
            action(gradient)
            return onward

    return first_output(Meddling.apply)


class NotingLargest(torch.autograd.Function):
    @staticmethod
    def forward(context, x, largest):
        context.save_for_backward(largest)
        return x * 1

    @staticmethod
    def backward(context, gradient):
        context.saved_tensors[0].copy_(gradient.abs().max())
        return gradient, None


def without_copies(graph, _):
    for module in (each for each in graph.modules() if hasattr(each, "graph")):
        for node in module.graph.find_nodes(op="call_method", target="copy_"):
            node.target = "add"
        module.recompile()
    return graph


@pytest.mark.parametrize(("backend", "verdict"), [("aot_eager", "identical"), (without_copies, "bug")])
def test_a_buffer_that_the_backward_pass_should_write(backend, verdict):
    largest, x = torch.zeros(1), torch.randn(4, requires_grad=True)
    fast = torch.compile(lambda x: NotingLargest.apply(x.sin(), largest), backend=backend)
    report = watched(lambda: [fast(x).mul(scale).square().sum().backward() for scale in (1, 2)])
    assert (report.verdict, report.regions[0].gradients_checked, report.not_checked) == (verdict, 2, [])
    assert ("largest after the backward pass" in report.summary) == (verdict == "bug")


@pytest.mark.parametrize("name", ["weight", "running_var"])
def test_a_tensor_that_it_should_leave_alone(name):
    norm = nn.BatchNorm1d(3)
    fast = torch.compile(norm, backend=in_backward(lambda _: getattr(norm, name).data.add_(1)))
    report = watched(lambda: fast(torch.randn(5, 3)).sum().backward())
    assert report.verdict == "bug"
    assert f"self.{name} after the backward pass" in flat(report)


@pytest.mark.parametrize(("step", "verdict"), [(0, "identical"), (1, "bug")])
def test_a_stray_write_to_a_grad_field(step, verdict):
    layer = nn.Linear(3, 3)
    layer.bias.grad = torch.ones(3)
    fast = torch.compile(layer, backend=in_backward(lambda _: layer.bias.grad.add_(step)))
    assert watched(lambda: fast(torch.randn(5, 3)).sum().backward()).verdict == verdict


@pytest.mark.parametrize(("step", "verdict"), [(0, "identical"), (1, "inconclusive")])
def test_a_stray_write_under_an_enclosing_checkpoint(step, verdict):
    layer = nn.Linear(3, 3)
    fast = torch.compile(layer, backend=in_backward(lambda _: layer.bias.data.add_(step)))
    report = watched(lambda: checkpoint(fast, torch.ones(3), use_reentrant=False).sum().backward())
    assert (report.verdict, report.not_checked) == (verdict, [])


def test_statistics_that_an_enclosing_checkpoint_updates_again():
    fast = torch.compile(nn.BatchNorm1d(3), backend="aot_eager")
    report = watched(lambda: checkpoint(fast, torch.randn(5, 3), use_reentrant=False).square().sum().backward())
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1)


@pytest.mark.parametrize(("step", "verdict"), [(0, "identical"), (1, "inconclusive")])
def test_a_stray_write_to_a_weight_after_many_graphs(monkeypatch, step, verdict):
    monkeypatch.setattr("torchverdict.policy.MOST_FULL_SCANS", 0)
    layer = nn.Linear(3, 3)
    fast = torch.compile(layer, backend=in_backward(lambda _: layer.bias.data.add_(step)))
    report = watched(lambda: fast(torch.ones(3)).sum().backward())
    assert (report.verdict, report.not_checked) == (verdict, [])


@pytest.mark.parametrize(("backend", "verdict"), [("aot_eager", "identical"), (without_copies, "bug")])
def test_a_buffer_that_both_passes_should_write(backend, verdict):
    largest, x = torch.zeros(1), torch.randn(4, requires_grad=True)
    fast = torch.compile(lambda x: NotingLargest.apply(x.sin(), largest.add_(5)), backend=backend)
    assert watched(lambda: fast(x).square().sum().backward()).verdict == verdict


def test_a_gradient_that_a_residual_branch_shares():
    x = torch.randn(4, requires_grad=True)
    fast = torch.compile(torch.sin, backend=in_backward(torch.Tensor.zero_))
    report = watched(lambda: (x.cos() + fast(x)).square().sum().backward())
    assert (report.verdict, "the gradient that arrives at output is overwritten" in report.summary) == ("bug", True)


def test_statistics_that_only_eager_mode_updates_twice():
    norm = nn.BatchNorm1d(3)
    fast = torch.compile(lambda x: checkpoint(norm, x, use_reentrant=False).sin(), backend="aot_eager")
    report = watched(lambda: fast(torch.randn(5, 3)).sum().backward())
    assert (report.verdict, "is updated again when eager mode recomputes" in flat(report)) == ("unspecified", True)


def test_an_optimizer_that_steps_during_the_backward_pass():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: (weight.data.sub_(weight.grad), None)[1])
    fast = torch.compile(model, backend="aot_eager")
    report = watched(lambda: fast(torch.randn(5, 3)).sum().backward())
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1), str(report)
