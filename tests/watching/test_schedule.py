"""Which calls of a long run are checked, and what a long run leaves behind."""

import contextlib
import gc
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func, nop
from support import ScaleGradient, backend_with, first_output, flat
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

import torchverdict
from torchverdict.results import Schedule
from torchverdict.watching.schedule import Outline, Planner


def checked_calls(schedule, visits, work=10_000):
    checked, planner = [], Planner(schedule)
    for call, visit in enumerate(visits, 1):
        if planner.wants("region", call, visit):
            checked.append(call)
            planner.checked("region", visit, {0}, work)
    return checked


def alike(count):
    return [Outline("one kind") for _ in range(count)]


def test_the_sample_thins_out_to_a_steady_rate():
    assert checked_calls(Schedule(), alike(2000)) == [1, 2, 5, 10, 21, 42, 85, 170, 341, 682, 1191, 1700]


def test_small_calls_are_all_checked_at_first():
    assert checked_calls(Schedule(), alike(200), work=10) == [
        *range(1, 61),
        67,
        76,
        85,
        96,
        109,
        122,
        137,
        154,
        173,
        194,
    ]


def test_new_shapes_that_run_a_checked_graph_thin_out():
    growing = (Outline("decoding", shapes=length) for length in range(200))
    assert checked_calls(Schedule(every=1000), growing) == [*range(1, 18), 33, 65, 129]


def test_the_flags_choose():
    assert checked_calls(Schedule(first=3, every=10), alike(25)) == [1, 2, 3, 10, 20]


def test_every_new_kind_of_call_is_checked():
    assert checked_calls(Schedule(every=99), map(Outline, "aaaabbbacb")) == [1, 2, 5, 9]


def test_a_number_that_changes_after_a_calm_is_checked_and_a_counter_is_not():
    assert checked_calls(Schedule(every=99), (Outline("", call // 20) for call in range(30))) == [1, 2, 21]
    assert checked_calls(Schedule(every=99), (Outline("", call) for call in range(30))) == [1, 2]


@pytest.mark.parametrize("options", [{"check_every": 0}, {"check_first": -1}, {"check_every": 1.5}])
def test_a_schedule_that_makes_no_sense_is_refused(options):
    with pytest.raises(torchverdict.TorchVerdictError, match="whole number of calls"):
        torchverdict.watch(**options)


def test_a_wrong_gradient_in_a_shape_that_first_comes_at_step_30_is_caught():
    def backend(graph, example):
        wrong = any(each.shape[0] == 5 for each in example)
        return first_output(lambda output: ScaleGradient.apply(output, 1.01) if wrong else output)(graph, example)

    model = torch.nn.Linear(8, 3)
    fast, optimizer = torch.compile(model, backend=backend, dynamic=False), torch.optim.SGD(model.parameters(), 0.01)
    with torchverdict.watch(check_every=1000) as session:
        for step in range(1, 51):
            fast(torch.randn(4 if step < 30 else 5, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    (finding,), (region,) = session.report.findings, session.report.regions
    assert (finding.verdict, finding.phase, finding.call) == ("bug", "backward", 30)
    assert (region.calls, region.calls_checked, region.calls_left_out) == (50, 3, 47)
    assert "3 of 50 calls" in flat(session.report) and "47 calls of Linear (among them the last 20), except" in flat(
        session.report
    )


def test_a_recompile_that_no_argument_foretells_is_checked_afterwards():
    state = {"doubled": False}
    backends = iter([backend_with(lambda outputs, _: outputs), first_output(torch.neg)])
    fast = torch.compile(lambda x: x * 2 if state["doubled"] else x + 1, backend=lambda *args: next(backends)(*args))
    with torchverdict.watch(check_every=1000) as session:
        for call in range(1, 12):
            state["doubled"] = call >= 7
            fast(torch.ones(3))
    assert [(each.verdict, each.call, each.calls) for each in session.report.findings] == [("bug", 7, 2)]


def test_a_run_of_recompiles_is_checked_to_its_end():
    state = {"name": ""}
    fast = torch.compile(lambda x: x + len(state["name"]), backend="eager")
    with torchverdict.watch(check_every=1000) as session:
        for call in range(1, 20):
            state["name"] = "x" * min(call, 6)
            fast(torch.ones(3))
    assert (session.verdict, session.report.regions[0].calls_checked) == ("identical", 7)


def run_with_a_rare_branch(rare_calls, fault):
    state = {"doubled": False}
    backends = iter([first_output(torch.clone), first_output(fault)])
    fast = torch.compile(lambda x: x * 2 if state["doubled"] else x + 1, backend=lambda *args: next(backends)(*args))
    with torchverdict.watch(check_every=1000) as session:
        for call in range(1, 50):
            state["doubled"] = call in rare_calls
            fast(torch.ones(3))
    return session.report


@pytest.mark.parametrize(("fault", "verdict", "calls"), [(torch.neg, "bug", [10]), (torch.clone, "identical", [])])
def test_a_graph_that_runs_once_is_checked(fault, verdict, calls):
    report = run_with_a_rare_branch({10}, fault)
    assert (report.verdict, [each.call for each in report.findings], report.doubts) == (verdict, calls, [])


def test_a_graph_that_changes_state_which_was_not_kept_is_no_pass():
    state = {"rare": False, "total": 0}

    def step(x):
        if state["rare"]:
            state["rare"], state["total"] = False, state["total"] + 1
            return x * 2
        return x + 1

    fast = torch.compile(step, backend="eager")
    with torchverdict.watch(check_every=1000) as session:
        for call in range(1, 20):
            state["rare"] = call == 10
            fast(torch.ones(3))
    report = session.report
    assert (report.verdict, report.summary[:7]) == ("inconclusive", "Call 10")
    assert "Run again with --check-every 1" in flat(report)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_error_in_a_call_that_was_left_out_is_no_pass(phase):
    def breaking(graph, _):
        def run(*inputs):
            assert call != 5, "a kernel's own check"
            return graph(*inputs)

        return make_boxed_func(run)

    compilers = {"fw_compiler": nop, "bw_compiler": nop, f"{phase[0]}w_compiler": breaking}
    fast = torch.compile(torch.sin, backend=aot_autograd(**compilers))
    with torchverdict.watch(check_every=1000) as session:
        for call in range(1, 9):  # noqa: B007
            with contextlib.suppress(AssertionError):
                fast(torch.ones(3, requires_grad=True)).sum().backward()
    assert session.verdict == ("bug" if phase == "forward" else "inconclusive")
    assert "AssertionError: a kernel's own check" in session.report.summary


def test_a_harmless_verdict_on_a_sample_says_so_first():
    fast = torch.compile(lambda x: x / 3, backend=first_output(lambda output: output.nextafter(output + 1)))
    with pytest.raises(AssertionError), torchverdict.watch(check_every=100) as session:
        assert [fast(torch.ones(1)) for _ in range(9)][-1] == torch.ones(1) / 3
    assert "This covers 2 of 9 calls." in flat(str(session).partition("\n\n")[0])
    assert "Your assertion may be about a call that was left out" in flat(session)


def test_findings_are_grouped_by_cause():
    faults = iter([torch.neg, torch.Tensor.double, torch.neg, torch.Tensor.double, torch.neg])
    fast = torch.compile(lambda x: x + 1, backend=first_output(lambda output: next(faults)(output)))
    with torchverdict.watch(check_every=1) as session:
        for _ in range(5):
            fast(torch.rand(3))
    found = [(each.call, each.calls, "dtype" in each.summary) for each in session.report.findings]
    assert found == [(1, 3, False), (2, 2, True)]


def test_calls_leave_nothing_behind():
    model = torch.nn.Linear(4, 4)
    fast, alive = torch.compile(model, backend="aot_eager"), weakref.WeakSet()
    with torchverdict.watch(check_every=3):
        for _ in range(30):
            alive.add(x := torch.randn(2, 4))
            fast(x).sum().backward()
        gc.collect()
        assert len(alive) <= 1


def test_a_kept_graph_lets_go_of_dynamos_guards(monkeypatch):
    contexts, begin = [], TracingContext.__init__
    monkeypatch.setattr(TracingContext, "__init__", lambda *args: contexts.append(weakref.ref(args[0])) or begin(*args))
    with torchverdict.watch():
        fast = torch.compile(lambda x: x.sin() * 2)
        fast(torch.randn(4))
    # Dynamo itself remembers its latest compile.
    torch.compile(torch.cos, backend="eager")(torch.randn(4))
    gc.collect()
    assert contexts[0]() is None


def test_saved_inputs_stay_within_their_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("torchverdict.rundir.directory.MOST_TENSOR_BYTES", 10_000)
    wrong = first_output(torch.neg)
    with torchverdict.watch(tmp_path) as session:
        torch.compile(lambda x: x + 1, backend=wrong)(torch.rand(1000))
        torch.compile(lambda x: x + 2, backend=wrong)(torch.rand(2000))
    assert [(each.verdict, bool(each.inputs)) for each in session.report.findings] == [("bug", True), ("bug", False)]
    assert sum(file.stat().st_size for file in (tmp_path / "tensors").iterdir()) == 4000
