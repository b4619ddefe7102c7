"""Python state that a backward pass reads and changes, and hooks on what it saves."""

import types

import pytest
import torch
from support import ScaleGradient, first_output, found, watched
from torch import nn
from torch.autograd.graph import saved_tensors_hooks


def scaling_by(read):
    class Scaling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * read())

    return Scaling.apply


def traced(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize("new", [0.25, torch.tensor(0.25)])
@pytest.mark.parametrize(("wrap", "verdict"), [(torch.compiler.disable, "identical"), (traced, "bug")])
def test_state_that_changes_between_the_passes(wrap, verdict, new):
    schedule, x = {"strength": 1.0}, torch.randn(4, requires_grad=True)
    scale = wrap(scaling_by(lambda: schedule["strength"]))

    def program():
        loss = torch.compile(lambda x: scale(x.sin()).square().sum(), backend="aot_eager")(x)
        schedule["strength"] = new
        loss.backward()

    assert watched(program).verdict == verdict


def test_state_that_the_call_made_and_the_program_then_changes():
    @torch.compiler.disable
    def with_dial(y):
        dial = {"strength": 1.0}
        y.register_hook(lambda gradient: gradient * dial["strength"])
        return dial

    def function(x):
        hidden = x.sin()
        return with_dial(hidden), hidden.square().sum()

    def program():
        dial, loss = torch.compile(function, backend="aot_eager")(torch.randn(4, requires_grad=True))
        dial["strength"] = 0.25
        loss.backward()

    report = watched(program)
    assert (report.verdict, report.regions[0].gradients_checked) == ("identical", 1)


def test_a_twin_leaves_alone_what_the_program_made_between_the_passes():
    state = types.SimpleNamespace(log=None)
    scale = torch.compiler.disable(scaling_by(lambda: state.log.append(1) or 2))

    def program():
        loss = torch.compile(lambda x: scale(x.sin()).sum(), backend="aot_eager")(torch.randn(4, requires_grad=True))
        state.log = []
        loss.backward()

    assert (watched(program).verdict, state.log) == ("identical", [1])


def monitored(steps_before, calls_in_a_pass=1, log=torch.norm, dtype=torch.float32, **options):
    model, norms = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 2), nn.Tanh()).to(dtype), []
    fast = torch.compile(lambda x: model(x.sin() * 1.3).cos() * 1.3, **options)

    def program():
        for step in range(3):
            if step == steps_before:
                model[2].register_full_backward_hook(lambda _, into, __: norms.append(log(into[0])))
            sum(fast(torch.randn(7, 5).to(dtype)).square().sum() for _ in range(calls_in_a_pass)).backward()

    return watched(program), len(norms)


@pytest.mark.parametrize("log", [torch.norm, lambda gradient: gradient.norm().item()])
@pytest.mark.parametrize("calls", [1, 2])
def test_what_a_backward_hook_logs(calls, log):
    report, logged = monitored(0, calls, log, backend="aot_eager")
    assert (report.verdict.harmless, logged) == (True, 3 * calls)


def test_what_a_backward_hook_logs_in_16_bits():
    report, logged = monitored(0, dtype=torch.bfloat16)
    assert (report.verdict, logged) == ("rounding", 3)


def test_hooks_that_add_to_a_tensor_and_pop_a_stack_in_two_calls():
    layer, inputs, totals = nn.Linear(4, 4), {}, {"product": 0.0}

    def accumulate(module, _, gradients):
        totals["product"] += gradients[0].T @ inputs[module].pop()

    layer.register_forward_pre_hook(lambda module, given: inputs.setdefault(module, []).append(given[0].detach()))
    layer.register_full_backward_hook(accumulate)
    fast = torch.compile(lambda x: layer(x.sin()).tanh(), backend="aot_eager")
    batches = torch.randn(2, 2, 3, 4, requires_grad=True)
    report = watched(lambda: [sum(map(fast, pair)).sum().backward() for pair in batches])
    assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 4)


def test_a_backward_hook_that_draws_random_numbers():
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda _, into, __: (into[0] + torch.randn_like(into[0]),))
    fast = torch.compile(lambda x: layer(x.sin()).tanh(), backend="aot_eager")
    report = watched(lambda: (fast(torch.ones(3, 4, requires_grad=True)) * torch.rand(())).sum().backward())
    assert report.verdict.harmless


def test_a_backward_hook_that_never_runs():
    report, logged = monitored(1, backend="aot_eager")
    assert (report.verdict, logged, report.findings[0].call) == ("bug", 0, 2)


def test_hooks_on_weights_that_log_in_the_same_pass():
    model, log = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 2)), {"weights": [], "layers": []}
    model[1].register_full_backward_hook(lambda _, into, __: log["layers"].append(into[0].norm()))
    for weight in model.parameters():
        weight.register_hook(lambda gradient: log["weights"].append(gradient.norm()))
    report = watched(
        lambda: torch.compile(lambda x: model(x).sin(), backend="aot_eager")(torch.randn(7, 5)).sum().backward()
    )
    assert (report.verdict.harmless, list(map(len, log.values()))) == (True, [4, 1])


def test_a_hook_on_an_input_that_is_lost():
    def forgetting(graph, _):
        return lambda x: [graph(x), x._backward_hooks.clear()][0]

    watch = torch.compiler.disable(lambda x: x.register_hook(print) and None)
    for backend, verdict in (("eager", "identical"), (forgetting, "bug")):
        fast = torch.compile(lambda x: watch(x) or x.sin(), backend=backend)
        assert watched(lambda fast=fast: fast(torch.ones(2, requires_grad=True))).verdict == verdict


LOSSY, LOSSLESS = (torch.Tensor.bfloat16, torch.Tensor.float), (torch.Tensor.double, torch.Tensor.float)


def with_saving_hooks(hooks, is_inside=False, **options):
    x = torch.randn(16, 12, requires_grad=True)

    def function(x):
        return (x * 1.7).sigmoid().tanh() * x

    inner = function if is_inside else torch.compile(function, **options)

    def enclosing(x):
        with saved_tensors_hooks(*hooks):
            return inner(x)

    return watched(lambda: (torch.compile(enclosing, **options) if is_inside else enclosing)(x).sum().backward())


@pytest.mark.parametrize("is_inside", [False, True])
def test_hooks_that_round_what_is_saved(is_inside):
    assert with_saving_hooks(LOSSY, is_inside).verdict.harmless


@pytest.mark.parametrize("hooks", [LOSSY, LOSSLESS])
def test_hooks_on_saved_tensors_excuse_no_wrong_gradient(hooks):
    backend = first_output(lambda y: ScaleGradient.apply(y, 1.001))
    assert with_saving_hooks(hooks, backend=backend).verdict == "bug"


def test_hooks_that_cannot_be_tried(tmp_path):
    def pack(tensor):
        (tmp_path / "log").write_text("saved")
        return tensor.bfloat16()

    report = with_saving_hooks((pack, torch.Tensor.float), backend="aot_eager")
    assert (report.verdict, "caveat.saving_hooks" in found(report)) == ("inconclusive", True)
