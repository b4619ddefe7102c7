import gc
import weakref

import pytest
import torch
from support import ScaleGradient, backend_with, first_output, flat, watched
from torch import nn
from torch._dynamo.backends.registry import lookup_backend
from torch.utils.checkpoint import checkpoint

import torchverdict
from torchverdict import check

wrong_gradient = first_output(lambda value: ScaleGradient.apply(value, 1.001))


def broken_in_two(x, w):
    hidden = (x @ w).tanh()
    torch._dynamo.graph_break()
    return hidden, (hidden @ w).square().sum()


def both_outputs(compiled, x, w):
    hidden, loss = compiled(x, w)
    (hidden.sum() * 3 + loss).backward()


def only_the_loss(compiled, x, w):
    compiled(x, w)[1].backward()


def weights_used_outside_too(compiled, x, w):
    (compiled(x * w[0], w)[1] + w.square().sum()).backward()


def unrolled(compiled, x, w):
    for _ in range(3):
        x = compiled(x, w)[0]
    x.sum().backward()


def only_one_input(compiled, x, w):
    torch.autograd.grad(compiled(x, w)[1], x)


def hook_on_the_output(compiled, x, w):
    hidden = compiled(x, w)[0]
    hidden.register_hook(lambda gradient: gradient * 5)
    w.register_hook(lambda gradient: gradient * 7)
    hidden.sum().backward()


def output_modified_in_place(compiled, x, w):
    compiled(x, w)[1].mul_(3).backward()


def inside_a_checkpoint(compiled, x, w):
    checkpoint(compiled, x, w, use_reentrant=False)[1].backward()


PASSES = [
    both_outputs,
    only_the_loss,
    weights_used_outside_too,
    unrolled,
    only_one_input,
    hook_on_the_output,
    output_modified_in_place,
    inside_a_checkpoint,
]


@pytest.mark.parametrize(
    ("backend", "harmless"),
    [("eager", True), ("aot_eager", True), (wrong_gradient, False)],
    ids=["eager", "aot", "wrong"],
)
@pytest.mark.parametrize("backward_pass", PASSES)
def test_the_users_own_backward_pass_is_judged(backward_pass, backend, harmless):
    x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    report = watched(lambda: backward_pass(torch.compile(broken_in_two, backend=backend), x, w))
    assert report.verdict.harmless if harmless else (report.verdict, report.findings[0].phase) == ("bug", "backward")
    assert report.regions[0].gradients_checked == report.regions[0].calls


def test_a_second_pass_through_a_retained_graph():
    x = torch.randn(3, requires_grad=True)
    second_is_wrong = backend_with(lambda outputs, _: [outputs[0], ScaleGradient.apply(outputs[1], 2.0)])

    def program():
        first, second = torch.compile(lambda x: (x.sin(), x.cos()), backend=second_is_wrong)(x)
        first.sum().backward(retain_graph=True)
        second.sum().backward()

    assert watched(program).verdict == "bug"


def test_without_a_backward_pass_gradients_are_reported_as_not_checked():
    report = watched(lambda: torch.compile(nn.Linear(2, 2), backend=wrong_gradient)(torch.randn(2)))
    assert report.verdict == "identical"
    assert "Not checked The gradients of 1 call of Linear" in flat(report)


def test_check_makes_up_cotangents_that_survive_a_softmax():
    report = check(lambda x: x.softmax(0), torch.randn(5, requires_grad=True), backend=wrong_gradient)
    assert (report.verdict, report.findings[0].differences[0].name) == ("bug", "the gradient of x")


def test_a_gradient_that_never_arrives():
    def forgets_second(graph, _):
        return lambda x, y: graph(x, y.detach())

    args = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    assert check(lambda x, y: x * y, args, backend=forgets_second).summary.count("the gradient of y") == 1


def test_a_backward_pass_that_raises():
    x = torch.randn(3, requires_grad=True)
    raises = first_output(lambda value: ScaleGradient.apply(value, None))
    with pytest.raises(TypeError), torchverdict.watch() as session:
        torch.compile(lambda x: x.sin(), backend=raises)(x).sum().backward()
    assert (session.verdict, "the backward pass raises TypeError" in session.report.summary) == ("bug", True)


def test_a_computed_input_that_is_modified_in_place():
    leaf = torch.randn(3, requires_grad=True)

    def program():
        hidden = leaf * 2
        (torch.compile(lambda x: x.mul_(3).sin(), backend="aot_eager")(hidden) + hidden).sum().backward()

    report = watched(program)
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_whole_training_step_in_one_compiled_function(optimizer):
    model = nn.Linear(3, 2)
    stepper = optimizer(model.parameters(), lr=0.1)

    @torch.compile(backend="aot_eager")
    def step(x):
        stepper.zero_grad()
        model(x).square().mean().backward()
        stepper.step()

    report = watched(lambda: [step(torch.randn(4, 3)) for _ in range(3)])
    assert report.verdict.harmless, report


@pytest.mark.parametrize("wrong", range(4))
def test_each_weight_of_a_compiled_optimizer_is_compared(wrong):
    weights = [nn.Parameter(torch.randn(3 + n)) for n in range(4)]
    optimizer = torch.optim.RMSprop(weights)
    sum(each.sum() for each in weights).backward()
    optimizer.step()
    spoiling = backend_with(lambda outputs, _: (weights[wrong].data.add_(1), outputs)[1])
    report = watched(torch.compile(optimizer.step, backend=spoiling))
    assert (report.verdict, f"['params'][{wrong}] has" in report.summary) == ("bug", True)


@pytest.mark.parametrize("foreach", [False, True])
def test_the_first_steps_of_adam_are_rounding(foreach):
    model = nn.Linear(8, 4)
    step = torch.compile(torch.optim.Adam(model.parameters(), 0.01, foreach=foreach).step, backend="aot_eager")
    model(torch.randn(5, 8)).square().sum().backward()
    assert watched(lambda: (step(), step())).verdict == "rounding"


def test_compiled_autograd_with_hooks_is_not_run_twice_and_is_no_pass():
    x, backward_pass = torch.ones(3, requires_grad=True), []
    x.register_hook(backward_pass.append)

    def program():
        loss = torch.compile(torch.sin, backend="aot_eager")(x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()

    report = watched(program)
    assert (report.verdict, "compiled autograd with hooks" in report.summary, len(backward_pass)) == (
        "inconclusive",
        True,
        1,
    )
    torch.testing.assert_close(x.grad, x.detach().cos())


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "identical"), (2.0, "bug")])
def test_reentrant_checkpointing_inside_the_call(scale, verdict):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    backend = aot_then(lambda output: ScaleGradient.apply(output, scale))
    fast = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=True).sin(), backend=backend)
    assert watched(lambda: fast(x).sum().backward()).verdict == verdict


def aot_then(change):
    return lambda graph, inputs: first_output(change)(lookup_backend("aot_eager")(graph, inputs), inputs)


def test_sparse_gradients():
    assert check(nn.Embedding(5, 3, sparse=True), torch.tensor([1, 2]), backend="eager").verdict == "identical"


def test_twins_are_freed_with_the_users_graph():
    model = torch.compile(nn.Linear(3, 3), backend="aot_eager")
    with torchverdict.watch():
        model(torch.randn(2, 3))
        x = torch.randn(2, 3)
        alive = weakref.ref(x)
        model(x)
        del x
        gc.collect()
        assert alive() is None


def test_a_compiled_call_made_by_a_backward_pass():
    x = torch.randn(3, requires_grad=True)
    hook = torch.compile(lambda gradient: gradient * 2, backend=first_output(lambda value: value + 1))
    x.register_hook(lambda gradient: hook(gradient))
    assert watched(lambda: x.sum().backward()).verdict == "bug"


@pytest.mark.parametrize(("backend", "verdict"), [("aot_eager", "identical"), (wrong_gradient, "inconclusive")])
def test_weights_clipped_through_data_before_the_backward_pass(backend, verdict):
    model, x = nn.Linear(3, 2), torch.randn(2, 3, requires_grad=True)
    with torchverdict.watch() as session:
        loss = torch.compile(model, backend=backend)(x).sum()
        model.weight.data.clamp_(-0.1, 0.1)
        loss.backward()
    assert session.verdict == verdict


def test_a_weight_may_ask_for_its_gradient_in_another_dtype():
    weight = torch.randn(4, dtype=torch.float64, requires_grad=True)
    weight.grad_dtype = torch.float32
    report = watched(lambda: torch.compile(lambda w: w.sin(), backend="aot_eager")(weight).sum().backward())
    assert (report.verdict, report.regions[0].gradients_checked) == ("identical", 1)


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "identical"), (2.0, "bug")])
def test_reentrant_checkpointing_that_is_left_to_eager_mode(scale, verdict):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    eagerly = torch.compiler.disable(lambda x: checkpoint(layer, x, use_reentrant=True))
    backend = first_output(lambda output: ScaleGradient.apply(output, scale))
    report = watched(lambda: torch.compile(lambda x: eagerly(x).sin(), backend=backend)(x).sum().backward())
    assert (report.verdict, "self.weight" in flat(report) or "layer.weight" in flat(report)) == (verdict, scale != 1)


@pytest.mark.parametrize(
    ("forward", "backward", "verdict"),
    [
        ("aot_eager", "aot_eager", "identical"),
        (wrong_gradient, "aot_eager", "bug"),
        ("aot_eager", backend_with(lambda outputs, _: [each * 1.01 for each in outputs]), "bug"),
    ],
)
def test_compiled_autograd(forward, backward, verdict):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(5, 3)
    torch._dynamo.compiled_autograd.reset()

    def program():
        loss = torch.compile(model, backend=forward)(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backward, fullgraph=True)):
            loss.backward()

    report = watched(program)
    assert (report.verdict, [region.calls_checked for region in report.regions]) == (verdict, [1, 1])
