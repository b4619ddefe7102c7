"""What autograd promises beyond the gradients' values. Each fault is planted, and has a twin test without it."""

import contextlib
from unittest import mock

import pytest
import torch
from support import ScaleGradient, backend_with, first_output, flat, found, watched
from torch import nn
from torch.autograd import forward_ad

from torchverdict import check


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


def two_losses(backend, are_separate):
    first, second = nn.Linear(3, 1), nn.Linear(3, 1)
    fast = torch.compile(
        lambda x: ((y := first(x).tanh()).sum(), second(x if are_separate else y * x).sum()), backend=backend
    )

    def program():
        with contextlib.suppress(RuntimeError):
            for loss in fast(torch.randn(4, 3)):
                loss.backward()

    return watched(program)


@pytest.mark.parametrize(
    ("backend", "are_separate", "verdict"),
    [("eager", True, "identical"), ("aot_eager", True, "bug"), ("aot_eager", False, "identical")],
)
def test_results_that_can_be_differentiated_one_after_the_other(backend, are_separate, verdict):
    assert two_losses(backend, are_separate).verdict == verdict


def following(write, backend, is_saved=True):
    student, teacher = torch.randn(4, requires_grad=True), torch.randn(4)

    def program():
        loss = (student * (teacher if is_saved else 2)).sum()
        torch.compile(write, backend=backend)(teacher)
        with contextlib.suppress(RuntimeError):
            loss.backward()

    return watched(program)


def telling_autograd(graph, _):
    return lambda tensor: [graph(tensor), torch.autograd.graph.increment_version(tensor)][0]


def behind_autograds_back(graph, _):
    return lambda tensor: graph(tensor.data)


@pytest.mark.parametrize(
    ("write", "backend", "is_saved", "codes"),
    [
        (lambda teacher: teacher.data.mul_(0.5).sum(), "eager", True, set()),
        (lambda teacher: teacher.data.mul_(0.5).sum(), telling_autograd, False, set()),
        (lambda teacher: teacher.data.mul_(0.5).sum(), telling_autograd, True, {"fault.new_version"}),
        (lambda teacher: teacher.mul_(0.5).sum(), "aot_eager", True, set()),
        (lambda teacher: teacher.mul_(0.5).sum(), behind_autograds_back, False, {"free.same_version"}),
        (
            lambda teacher: teacher.mul_(0.5).sum(),
            behind_autograds_back,
            True,
            {"free.same_version", "fault.same_version"},
        ),
    ],
)
def test_version_counters(write, backend, is_saved, codes):
    assert found(following(write, backend, is_saved)) == codes


def test_a_tensor_that_the_program_itself_modified_is_not_blamed_on_the_call():
    student, teacher, other = torch.randn(4, requires_grad=True), torch.randn(4), torch.randn(4)

    def program():
        loss = (student * other).sum()
        torch.compile(lambda teacher: teacher.data.mul_(0.5).sum(), backend=telling_autograd)(teacher)
        other.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()

    assert watched(program).verdict == "identical"


@pytest.mark.parametrize(
    ("backend", "has_break", "codes"),
    [
        ("eager", False, set()),
        ("aot_eager", True, set()),
        ("aot_eager", False, {"fault.no_path"}),
        (first_output(lambda y: ScaleGradient.apply(y, 2)), True, {"fault.outside_allowance"}),
    ],
)
def test_a_gradient_with_respect_to_one_of_the_calls_own_results(backend, has_break, codes):
    def function(x):
        features = x.sin()
        if has_break:
            torch._dynamo.graph_break()
        return features, features.square().sum()

    def program():
        features, score = torch.compile(function, backend=backend)(torch.randn(4, requires_grad=True))
        torch.autograd.grad(score, features, allow_unused=True)

    assert found(watched(program)) == codes


def own_update(optimizer):
    with torch.no_grad():
        for weight in (each for each in optimizer.param_groups[0]["params"] if each.grad is not None):
            weight -= weight.grad + weight / 10


@pytest.mark.parametrize(
    ("update", "backend", "verdict"),
    [
        (own_update, "eager", "identical"),
        (own_update, "aot_eager", "inconclusive"),
        (torch.compile(lambda optimizer: optimizer.step(), backend="eager"), "aot_eager", "bug"),
    ],
)
def test_zeros_in_place_of_none_that_another_kind_of_update_acts_on(update, backend, verdict):
    heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    optimizer = torch.optim.SGD(heads.parameters(), lr=0.1, weight_decay=0.1)

    def program():
        torch.compile(lambda x: [head(x) for head in heads], backend=backend)(torch.ones(3))[0].sum().backward()
        update(optimizer)

    assert watched(program).verdict == verdict


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), ("aot_eager", "bug")])
def test_zeros_in_place_of_none_where_a_hook_makes_the_step(backend, verdict):
    heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    for weight in heads.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: (weight.data.mul_(0.9), None)[1])
    fast = torch.compile(lambda x: [head(x) for head in heads], backend=backend)
    assert watched(lambda: fast(torch.ones(3))[0].sum().backward()).verdict == verdict


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), ("aot_eager", "bug")])
def test_a_weight_that_gets_other_memory_before_the_backward_pass(backend, verdict):
    layer, x = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)

    def program():
        full, layer.weight.data = layer.weight.data, layer.weight.data.sign()
        result = torch.compile(layer, backend=backend)(x)
        layer.weight.data = full
        result.sum().backward()

    assert watched(program).verdict == verdict


def test_a_backward_pass_under_vmap_is_not_judged():
    x = torch.ones(3, requires_grad=True)
    fast = torch.compile(torch.sin, backend="eager")
    report = watched(lambda: torch.autograd.grad(fast(x), x, torch.eye(3), is_grads_batched=True))
    assert (report.verdict, found(report)) == ("inconclusive", {"refusal.context"})
