"""Whatever fails inside torchverdict, the program goes on, and a call with a bug never ends in a harmless verdict."""

import os
import sys
import types

import pytest
import torch
from support import ScaleGradient, codes, first_output, flat

import torchverdict
from torchverdict.processes import forks
from torchverdict.user_code import is_own_file


def model(x, weight):
    return (x @ weight).relu().topk(2).values * x.sum().sin()


def noisy(x, weight):
    return model(torch.nn.functional.dropout(x), weight)


PROGRAMS = {
    "wrong values": (model, first_output(lambda output: output * 1.5)),
    "wrong gradients": (model, first_output(lambda output: ScaleGradient.apply(output, 1.5))),
    "wrong values after dropout": (noisy, first_output(lambda output: output + 1)),
}


def verdict_when(profile, compiled):
    """The program makes a correct call too, so only the watcher can keep it from passing."""
    x, weight = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_().unbind()
    with torchverdict.watch(check_every=1) as session:
        torch.compile(torch.neg, backend="eager")(x.detach())
        sys.setprofile(profile)
        compiled(x, weight).sum().backward()
        sys.setprofile(None)
    return str(session.verdict)


def functions_run_by(compiled):
    seen = {}

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and is_own_file(code.co_filename) and not code.co_name.startswith("<"):
            seen.setdefault(code)

    assert verdict_when(note, compiled) == "bug"
    return list(seen)


def failing_in(code):
    def fail():
        raise RuntimeError("planted")

    # Its traceback ends in our own file, as that of a real failure would.
    fail = types.FunctionType(fail.__code__.replace(co_filename=code.co_filename), {})
    return lambda frame, event, _: event == "call" and frame.f_code is code and fail()


# They only pass the program's own call, graph or hook on.
ENTRIES = {"redirected", "_route", "_resume", "_on_call", "_on_backward", "_on_graph", "guarded", "open"}
ENTRIES |= {"make", "__call__", "run", "hook", "_run_hook"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_function_of_a_check_raises_in_turn(name, monkeypatch):
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    function, backend = PROGRAMS[name]
    compiled = torch.compile(function, backend=backend)
    functions_run_by(compiled)  # compiles, and fills caches
    functions = [code for code in functions_run_by(compiled) if code.co_name not in ENTRIES]
    assert len(functions) > 150
    # In forks, because a failure in the middle of cleaning up leaves its mess behind.
    verdicts = forks.each(lambda code=code: verdict_when(failing_in(code), compiled) for code in functions)
    passed = {
        f"{os.path.basename(code.co_filename)}:{code.co_name}": verdict
        for code, verdict in zip(functions, verdicts, strict=True)
        if verdict not in ("bug", "inconclusive")
    }
    assert passed == {}


def test_a_failure_before_the_call_spares_the_program(monkeypatch):
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    monkeypatch.setattr("torchverdict.watching.watcher.outline_of", lambda *_: 1 / 0)
    with torchverdict.watch() as session:
        result = torch.compile(torch.neg, backend="eager")(torch.ones(1))
    assert (result, session.verdict, session.report.doubt_reasons[0].code) == (-1, "inconclusive", "doubt.failed")


def test_a_graph_that_cannot_be_kept_is_compiled_and_leaves_a_doubt(monkeypatch):
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    monkeypatch.setattr("torchverdict.compat.compiler.inductor.copy_graph", lambda _: 1 / 0)
    with torchverdict.watch() as session:
        result = torch.compile(torch.neg, backend="aot_eager")(torch.ones(1))
    assert (result, session.verdict, session.report.doubt_reasons[0].code) == (-1, "inconclusive", "doubt.failed")


class Raises(torch.autograd.Function):
    @staticmethod
    def forward(context, value, error):
        context.error = error
        return value.clone()

    @staticmethod
    def backward(context, _):
        raise context.error


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (ValueError("no gradient for 7 rows"), "identical"),
        (ValueError("something else"), "inconclusive"),
        (RuntimeError("buffer was freed"), "bug"),
        (KeyError("buf0"), "bug"),
    ],
)
def test_two_backward_passes_that_raise_are_alike_only_if_their_errors_are(error, verdict):
    @torch.compiler.allow_in_graph
    def refusing(x):
        return Raises.apply(x, ValueError("no gradient for 3 rows"))

    def backend(*_):
        return lambda x: (Raises.apply(x, error),)

    with torchverdict.watch() as session, pytest.raises(type(error)):
        torch.compile(lambda x: refusing(x), backend=backend)(torch.ones(3, requires_grad=True)).sum().backward()
    assert session.verdict == verdict
    assert ("backward pass of <lambda> raised both" in flat(session.report)) is (verdict == "identical")


@pytest.mark.parametrize(("replays", "verdict"), [(True, "bug"), (False, "inconclusive")])
def test_a_branch_that_cannot_be_replayed_is_not_taken_for_a_safe_one(monkeypatch, replays, verdict):
    def branching(x):
        return "positive" if x.sum() > 0 else "negative"

    if not replays:
        monkeypatch.setattr("torchverdict.judge.reference.evaluate.call", lambda *_: int("no kernel"))
    report = torchverdict.check(branching, torch.ones(3), backend=first_output(torch.logical_not))
    assert (report.verdict, "caveat.branch_unknown" in codes(report.findings[0])) == (verdict, not replays)
