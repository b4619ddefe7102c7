"""Every way to compile something is seen, and a call that was not checked never passes for one that was."""

import copy
import threading

import pytest
import torch
from support import first_output, flat, watched
from torch import nn

import torchverdict
from torchverdict import check

off_by_one = first_output(lambda value: value + 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3)

    def forward(self, x):
        return self.inner(x).sin()


def with_break(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def decorated(backend):
    @torch.compile(backend=backend)
    def function(x):
        return x.sin()

    return function


def in_place(backend):
    net = Net()
    net.compile(backend=backend)
    return net


def submodule(backend):
    net = Net()
    net.inner = torch.compile(net.inner, backend=backend)
    return net


FORMS = {
    "function": lambda backend: torch.compile(lambda x: x.sin(), backend=backend),
    "decorator": decorated,
    "module": lambda backend: torch.compile(Net(), backend=backend),
    "torch's own module": lambda backend: torch.compile(nn.Linear(3, 3), backend=backend),
    "torch's own function": lambda backend: torch.compile(torch.sin, backend=backend),
    "method": lambda backend: torch.compile(Net().forward, backend=backend),
    "module.compile": in_place,
    "submodule": submodule,
    "compiled within compiled": lambda backend: torch.compile(submodule(backend), backend=backend),
    "copy": lambda backend: copy.deepcopy(torch.compile(Net(), backend=backend)),
    "graph break": lambda backend: torch.compile(with_break, backend=backend),
    "dynamic": lambda backend: torch.compile(Net(), backend=backend, dynamic=True),
    "fullgraph": lambda backend: torch.compile(Net(), backend=backend, fullgraph=True),
    "dynamo.optimize": lambda backend: torch._dynamo.optimize(backend)(Net()),
}


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (off_by_one, "bug")], ids=["right", "wrong"])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, backend, verdict):
    report = watched(lambda: FORMS[form](backend)(torch.randn(2, 3)))
    assert (report.verdict, [region.calls_checked for region in report.regions]) == (verdict, [1])


@pytest.mark.parametrize(("backend", "verdict"), [("eager", "identical"), (off_by_one, "bug")], ids=["right", "wrong"])
@pytest.mark.parametrize("form", ["decorator", "module", "module.compile"])
def test_compiled_and_warmed_up_before_watching(form, backend, verdict):
    compiled, x = FORMS[form](backend), torch.randn(2, 3)
    compiled(x)
    assert watched(lambda: compiled(x)).verdict == verdict


def test_nothing_stays_patched():
    with torchverdict.watch() as session:
        compiled = decorated("eager")
        compiled(torch.randn(2))
    compiled(torch.randn(2))
    assert compiled.__code__.co_name == "compile_wrapper"
    assert session.report.regions[0].calls == 1


def test_sessions_nest():
    with torchverdict.watch() as outer:
        inner = check(Net(), torch.randn(2, 3), backend=off_by_one)
        decorated("eager")(torch.randn(2))
    assert (inner.verdict, len(inner.regions), outer.verdict, len(outer.report.regions)) == ("bug", 1, "bug", 2)


def test_dynamo_reset_between_calls():
    def program():
        decorated("eager")(torch.randn(2))
        torch._dynamo.reset()
        decorated(off_by_one)(torch.randn(2))

    assert watched(program).verdict == "bug"


def test_calls_from_another_thread():
    def program():
        thread = threading.Thread(target=decorated(off_by_one), args=[torch.randn(2)])
        thread.start()
        thread.join()

    assert watched(program).verdict == "bug"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes(mode):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Flatten(0)), torch.randn(2, 3)
    with mode():
        assert check(model, x, backend="aot_eager_decomp_partition").verdict.harmless
        assert check(model, x, backend=off_by_one).verdict == "bug"


def test_control_flow_operators():
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    x = torch.ones(3)
    assert check(program, x, backend="eager").verdict == "identical"
    assert check(program, x, backend=off_by_one).verdict == "bug"


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q):
        return flex_attention(q, q, q, lambda score, b, h, i, j: score + (i - j) * 0.1)

    q = torch.randn(1, 1, 8, 16)
    assert check(attend, q, backend="eager").verdict.harmless
    assert check(attend, q, backend=off_by_one).verdict == "bug"


def test_no_compiled_call_is_inconclusive():
    assert watched(lambda: decorated("eager")).verdict == "inconclusive"


def test_a_call_that_fell_back_to_eager_is_not_a_match():
    with torch.compiler.set_stance("force_eager"):
        report = watched(lambda: decorated("eager")(torch.randn(2)))
    assert report.verdict == "inconclusive"
    assert "1 call of function ran no compiled graph" in flat(report)


def test_calls_past_the_recompile_limit_are_counted_apart():
    compiled = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        region = watched(lambda: [compiled(torch.randn(n)) for n in range(2, 7)]).regions[0]
    assert (region.calls_checked, region.calls_not_compiled) == (2, 3)


def test_check_can_be_called_any_number_of_times():
    assert {check(Net(), torch.randn(n, 3), backend=first_output(lambda y: y + 1)).verdict for n in range(1, 13)} == {
        "bug"
    }


def test_a_call_that_uses_up_a_generator_is_made_once_and_is_inconclusive():
    numbers = (n for n in range(5))
    compiled = torch.compile(lambda x: x + next(numbers), backend="eager")
    report = watched(lambda: compiled(torch.zeros(1)))
    assert (report.verdict, next(numbers)) == ("inconclusive", 1)
    assert "`numbers`, a generator that cannot be rewound" in report.summary


def test_a_failure_of_our_own_is_inconclusive_and_spares_the_program(monkeypatch):
    monkeypatch.delenv("TORCHVERDICT_DEBUG")
    monkeypatch.setattr("torchverdict.checking.chain._judge_values", lambda *_: 1 / 0)
    results = []
    report = watched(lambda: results.append(decorated("eager")(torch.zeros(1))))
    assert (report.verdict, results) == ("inconclusive", [0])
    assert "torchverdict failed with ZeroDivisionError" in report.summary


def test_assert_compiles_correctly():
    x = torch.randn(2, 3)
    assert torchverdict.assert_compiles_correctly(Net(), (x,), backend="eager").verdict == "identical"
    with pytest.raises(AssertionError, match="BUG  The compiled program is wrong"):
        torchverdict.assert_compiles_correctly(Net(), (), {"x": x}, backend=off_by_one)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        torchverdict.assert_compiles_correctly(Net(), x, disable=True)


def test_check_rejects_arguments_that_are_not_a_tuple():
    with pytest.raises(TypeError, match="args must be a tuple"):
        check(Net(), {"x": torch.randn(3)})
