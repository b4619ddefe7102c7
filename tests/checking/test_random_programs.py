"""Seeded random programs with views, in-place writes, several results, hooks and unused results."""

import contextlib
import random

import pytest
import torch
from support import ScaleGradient, backend_with

import torchverdict

VALUES = ("{} * {}", "{} + {}.flip(0)", "{}.sin()", "{}.softmax(0)", "{}.t()", "{}.view_as({})", "{}[:]", "{}.detach()")
WRITES = ("state.add_({}.detach())", "state[0].mul_(2)", "state.t()[1].copy_({}.detach()[0])", "log.append({})")
HOOK = "hooked = {} * w; hooked.register_hook(lambda gradient: gradient * 2); v{n} = hooked + 1"


def source_of(seed):
    chance, lines, names = random.Random(seed), ["v0 = x * w"], ["x", "v0"]
    for n in range(1, 8):
        form = chance.choice([*(f"v{{n}} = {each}" for each in VALUES), *WRITES, HOOK])
        lines.append(form.format(chance.choice(names), chance.choice(names), n=n))
        names += [f"v{n}"] * ("v{n}" in form)
        lines += ["torch._dynamo.graph_break()"] * (chance.random() < 0.1)
    results = ", ".join(chance.choices([*names, "state[1:]"], k=2))
    return "\n    ".join(["def f(x, w, state, log):", *lines, f"return v0 + {names[-1]}, {results}"])


def run(seed, backend):
    """All that the program ends with. Its last result is not used."""
    torch._dynamo.reset()
    torch.manual_seed(seed)
    exec(source_of(seed), namespace := {"torch": torch})
    x, w, state, log = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True), torch.randn(3, 3), []
    results = torch.compile(namespace["f"], backend=backend)(x, w, state, log)
    if (loss := (results[0] * torch.randn(3, 3)).sum() + results[1].sum()).requires_grad:
        loss.backward()
    return [*results, x, w.grad, state, *log, torch.rand(1)]


def scribbling(outputs, inputs):
    inputs[0].data[0, 0] += 1
    return outputs


FAULTS = [
    lambda outputs, _: [each * 1.001 for each in outputs],
    lambda outputs, _: [each.detach() for each in outputs],
    lambda outputs, _: [each.double() for each in outputs],
    lambda outputs, _: [ScaleGradient.apply(each, 1.001) for each in outputs],
    scribbling,
]


@pytest.mark.parametrize("seed", range(40))
def test_it_is_identical_and_undisturbed_and_no_planted_change_is_harmless(seed):
    unwatched = run(seed, "eager")
    with torchverdict.watch() as session:
        torch.testing.assert_close(run(seed, "eager"), unwatched, rtol=0, atol=0)
    # The cotangent of a result that also feeds another is found by a subtraction, which rounds.
    found = {(finding.phase, finding.verdict) for finding in session.report.findings}
    assert session.verdict == "identical" or found == {("backward", "rounding")}, source_of(seed)
    # Where a hook breaks the graph, a planted detach makes the program raise.
    with torchverdict.watch() as session, contextlib.suppress(RuntimeError):
        run(seed, backend_with(FAULTS[seed % len(FAULTS)]))
    assert not session.verdict.harmless, source_of(seed)
