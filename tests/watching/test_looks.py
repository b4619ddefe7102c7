"""Calls that the schedule leaves out get a cheap look, and a full check if that shows something new."""

import itertools
import math

import pytest
import torch
from support import first_output, flat
from torch import nn

import torchverdict
from torchverdict.checking.sizes import Size, sizes_of, tensors_in
from torchverdict.watching.anomalies import INPUTS, RESULTS, Anomaly, Covered

SPARSELY = {"check_first": 1, "check_every": 10**6}


def calls_of(report):
    return [(each.verdict, each.phase, each.call) for each in report.findings if not each.verdict.harmless]


def wrong_once(phase, factor, step):
    """A backend whose fault no input foretells, and which no repetition of the call shows."""

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * next(factors["forward"]))
        backward = staticmethod(lambda _, gradient: gradient * next(factors["backward"]))

    factors = {"forward": itertools.repeat(1.0), "backward": itertools.repeat(1.0)}

    def arm(now):
        if now == step:
            factors[phase] = itertools.chain([factor], itertools.repeat(1.0))

    def backend(graph, _):
        if phase == "forward":
            return lambda *inputs: [Faulty.apply(each) for each in graph(*inputs)]
        return lambda *inputs: graph(
            *(Faulty.apply(each) if each.dim() == 2 and each.requires_grad else each for each in inputs)
        )

    return backend, arm


def train(model, backend, before_step=lambda _: None, steps=40, **schedule):
    torch.manual_seed(0)
    fast, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), 0.01)
    x = torch.randn(16, 8)
    with torchverdict.watch(**schedule or SPARSELY) as session:
        for step in range(1, steps + 1):
            before_step(step)
            fast(x + step / 100).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return session.report


@pytest.mark.parametrize("factor", [math.nan, 50.0, 0.0])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fault_in_one_call_is_a_bug_of_that_call(phase, factor):
    report = train(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), *wrong_once(phase, factor, 27), steps=28)
    assert calls_of(report)[0] == ("bug", phase, 27), report


def test_a_fault_that_comes_once_in_twenty_thousand_calls():
    fast = torch.compile(lambda x: x - x.mean(), backend=first_output(lambda y: y * 9 if y[0] == -0.5 else y))
    with torchverdict.watch() as session:
        for call in range(1, 20_001):
            fast(torch.tensor([0.0, 1.0 if call == 17_777 else 1.5]))
    assert calls_of(session.report) == [("bug", "forward", 17_777)]
    assert session.report.regions[0].calls_checked < 150


def test_a_check_afterwards_rewinds_what_the_call_changed_and_leaves_it_changed():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.outputs = nn.Linear(8, 8), nn.BatchNorm1d(8), []
            self.hidden = torch.zeros(8)
            self.register_buffer("peak", torch.ones(()))

        def forward(self, x, cache):
            y = self.norm(self.linear(x + 1)) * gain + self.hidden + cache["last"] - self.peak
            torch.maximum(self.peak, y.detach().max() / 20, out=self.peak)
            self.hidden, cache["last"] = y.detach().mean(0) / 9, y.detach()[0] / 9
            x.mul_(0.5)
            return nn.functional.dropout(y, 0.1)

    def run(context):
        torch.manual_seed(0)
        model, cache = Recurrent(), {"last": torch.zeros(8)}
        fast = torch.compile(model, backend="aot_eager")
        with context:
            for step in range(20):
                gain.fill_(100 if step == 12 else 1)
                fast(x := torch.randn(16, 8), cache).sum().backward()
        return x, cache, model.hidden, model.state_dict(), model.linear.weight.grad, torch.rand(1)

    gain = torch.ones(())
    torch.testing.assert_close(run(session := torchverdict.watch(**SPARSELY)), run(torch.enable_grad()), rtol=0, atol=0)
    assert (session.verdict, session.report.not_checked) == ("identical", []), session.report
    assert session.report.regions[0].calls_checked > 1


def test_with_inductor_a_late_call_is_checked_kernel_by_kernel(tmp_path):
    scale, weight = torch.ones(()), torch.randn(64, requires_grad=True)
    fast = torch.compile(lambda x: torch.asinh(x * weight) * scale)
    with torch._inductor.config.patch(fx_graph_cache=False), torchverdict.watch(**SPARSELY) as session:
        for step in range(10):
            scale.fill_(100 if step == 5 else 1)
            fast(torch.linspace(1, 2, 64)).sum().mul(1e4 if step == 8 else 1).backward()
    (region,) = session.report.regions
    assert (session.verdict.harmless, session.report.not_checked) == (True, []), session.report
    assert (region.calls_checked, region.calls_left_out, region.gradients_checked) == (3, 7, 3)


def test_a_nan_that_eager_mode_makes_too_is_the_programs_own_and_hides_no_later_one():
    def run(steps):
        shift, (backend, arm) = torch.zeros(()), wrong_once("forward", math.nan, 20)
        fast = torch.compile(lambda x: (x + shift).log(), backend=backend)
        with torchverdict.watch(**SPARSELY) as session:
            for step in range(1, steps):
                shift.fill_(-3 if step == 10 else 0)
                arm(step)
                fast(torch.tensor([2.0, 4.0]))
        return session.report

    report = run(15)
    assert report.verdict == "identical"
    assert "In call 10 of <lambda>, output has NaN, and so it has in eager mode. That is the program's" in flat(report)
    assert calls_of(run(25)) == [("bug", "forward", 20)]


@pytest.mark.parametrize(
    ("factor", "verdict"), [(math.nan, "inconclusive"), (1000.0, "inconclusive"), (3.0, "identical")]
)
def test_a_surprise_that_cannot_be_checked_afterwards_is_named(monkeypatch, factor, verdict):
    monkeypatch.setattr("torchverdict.policy.MOST_KEPT_BYTES", 0)
    total, gain = torch.zeros(2), torch.ones(())
    fast = torch.compile(lambda x: (total.add_(1), x * gain)[1], backend="eager")
    with torchverdict.watch(**SPARSELY) as session:
        for step in range(1, 9):
            gain.fill_(factor if step == 5 else 1)
            fast(torch.ones(2))
    assert (session.verdict, session.report.regions[0].calls_checked) == (verdict, 2)
    assert "only a planned check keeps a copy" in flat(session)


def test_state_that_the_program_changes_before_the_backward_pass_makes_no_false_bug():
    model, settings = nn.Linear(4, 4), {"mask": torch.ones(4)}
    fast = torch.compile(lambda x: model(x) * settings["mask"], backend="aot_eager")
    with torchverdict.watch(**SPARSELY) as session:
        for step in range(1, 9):
            loss = fast(torch.ones(4)).sum()
            settings["mask"] = 1 + torch.rand(4) / 9
            (loss * (1000 if step == 6 else 1)).backward()
    assert session.verdict == "inconclusive"
    assert "Call 6 of <lambda> had values far larger" in session.report.summary


def test_a_nan_that_the_compiled_codes_own_dropout_mask_gives_in_eager_mode_too_is_the_programs():
    def model(x):
        return x / torch.nn.functional.dropout(x, 0.5).sum()

    def verdict(seed):
        torch.manual_seed(seed)
        own, eagers = fast(x).isfinite().all(), (torch.manual_seed(seed), model(x))[1].isfinite().all()
        torch.manual_seed(seed)
        return torchverdict.check(fast, x) if eagers and not own else None

    fast, x = torch.compile(model), torch.ones(2)
    with torchverdict.watch():
        fast(x)
    report = next(filter(None, map(verdict, range(99))))
    assert report.verdict == "unspecified"


def test_two_runs_check_the_same_calls():
    def checked():
        torch.manual_seed(0)
        torch._dynamo.reset()
        (region,) = train(nn.Linear(8, 2), "eager", steps=300, check_first=2).regions
        return region.calls_checked, region.gradients_checked

    assert (first := checked()) == checked()
    assert 10 < first[0] < 100


def test_sizes():
    mask = torch.tensor([[-math.inf, 2.0], [-3.0, 0.0]]).t()
    given = [mask, torch.tensor([-7, 2]), torch.tensor([math.nan]), torch.eye(2).to_sparse(), torch.ones(0), None]
    assert sizes_of(given) == [
        Size(3, 4, False, True),
        Size(7, 2),
        Size(0, 1, True),
        Size(1, 2),
        Size(0, 0),
        Size(0, 0),
    ]
    holder = type("Cache", (), {})()
    holder.layers = [{"keys": mask}, holder]
    assert tensors_in((holder, nn.Linear(1, 1))) == [mask]


def test_what_is_a_surprise():
    covered, masked = Covered(), {0: Size(1, 9, has_infinity=True)}
    for group, sizes in itertools.product((INPUTS, RESULTS), (masked, {0: Size(1, 9)})):
        covered.cover(group, sizes)
        covered.saw(group, sizes)
    found = [covered.anomaly(RESULTS, {0: each}) for each in (Size(2, 9), Size(3, 9), Size(1, 19), Size(99, 9))]
    assert found == [Anomaly.NONE, Anomaly.DRIFT, Anomaly.DRIFT, Anomaly.LEAP]
    assert [covered.anomaly(group, masked) for group in (INPUTS, RESULTS)] == [Anomaly.NONE, Anomaly.NOT_FINITE]


def test_what_was_compiled_and_never_called_is_named_with_its_line():
    class Sampler(nn.Linear):
        def generate(self, x):
            return self(x)

    with torchverdict.watch() as session:
        torch.compile(Sampler(2, 2)).generate(torch.ones(2))
    line = Sampler.generate.__code__.co_firstlineno + 4
    assert session.verdict == "inconclusive"
    assert f"Sampler, which was compiled at test_looks.py:{line} and never called" in flat(session)
    assert "Use model.compile()" in flat(session)


def test_a_nan_that_a_wrong_call_left_behind_is_not_called_the_programs_own():
    factors = iter([1, 1, math.nan, 1, 1])
    step, x = torch.compile(lambda x: x * 1, backend=first_output(lambda y: y * next(factors, 1))), torch.ones(4)
    with torchverdict.watch() as session:
        for _ in range(5):
            x = step(x)
    assert (session.verdict, session.report.remarks) == ("bug", [])


def test_a_small_model_is_sampled_to_the_end_of_its_run():
    calls = itertools.count(1)
    step = torch.compile(lambda x: x * 2, backend=first_output(lambda y: y * (0.5 if next(calls) > 420 else 1)))
    with torchverdict.watch() as session:
        for _ in range(500):
            step(torch.ones(4))
    assert session.verdict == "bug"
