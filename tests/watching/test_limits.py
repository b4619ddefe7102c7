"""Too little memory, and a torch that lacks a private hook, narrow the answer and say so."""

import resource
import sys
from pathlib import Path

import pytest
import torch
from support import ScaleGradient, backend_with, first_output, flat, in_float64, rule

import torchverdict
from torchverdict.compat import probes
from torchverdict.judge import rulings
from torchverdict.judge.allowance import rounding
from torchverdict.judge.reference import placement, replay
from torchverdict.processes import forks
from torchverdict.tape import free_memory
from torchverdict.tape.disk_store import DiskStore
from torchverdict.tape.recorder import Recorder

MEGA = 1 << 20


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(free_memory, "NEGLIGIBLE", MEGA)
    monkeypatch.setattr(free_memory, "available", lambda _: free_memory._RESERVE + 8 * MEGA)


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        pytest.param(lambda x: x.sum(), 3 * MEGA, id="inputs"),
        pytest.param(lambda x: x.repeat(2 * MEGA).sum(), 1, id="activations"),
        pytest.param(lambda x: x.sum(), MEGA, id="reference"),
    ],
)
def test_a_check_that_would_not_fit_is_refused_and_the_program_goes_on(small_machine, function, elements):
    x = torch.ones(elements)
    with torchverdict.watch() as session:
        result = torch.compile(function, backend=first_output(torch.neg))(x)
    assert (session.verdict, result) == ("inconclusive", -function(x))
    assert "GB more of cpu memory" in flat(session.report)


def test_this_machine_knows_its_memory():
    assert 0 < free_memory.available() < 1 << 50


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows how much is mapped")
def test_a_limit_on_the_address_space_refuses_the_check_and_spares_the_program():
    def limited():
        x, compiled = torch.ones(16 * MEGA), torch.compile(lambda x: x.sum(), backend=first_output(torch.neg))
        with torchverdict.watch() as session:
            compiled(x[:2])
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + 48 * MEGA, resource.RLIM_INFINITY))
            result = compiled(x)
        return result.item(), [each.reasons[0].code for each in session.report.findings[1:]]

    assert forks.run(limited) == (-16 * MEGA, ["refusal.memory"])


def test_a_model_that_is_judged_piecewise_gets_the_same_rulings(monkeypatch):
    def layers(x, first, second):
        return (x @ first).tanh() @ second @ first

    args = torch.randn(3, 64, 64).unbind()
    results = [right := in_float64(layers, *args), right * 1.001]
    whole = [rule(layers, *args, compiled=each) for each in results]
    for module, limit in (
        (replay, "_MOST_CACHED_BYTES"),
        (rounding, "_SUMS_KEPT_IN_MEMORY"),
        (rulings, "_ELEMENTS_AT_ONCE"),
    ):
        monkeypatch.setattr(module, limit, 0)
    monkeypatch.setattr(DiskStore.__init__, "__defaults__", (0,))
    piecewise = [rule(layers, *args, compiled=each) for each in results]
    assert [(each.verdict, each.excess) for each in piecewise] == [("rounding", 0), ("bug", whole[1].excess)]


def test_a_device_without_float64_is_replayed_on_the_cpu(monkeypatch):
    recorder = Recorder()
    with recorder.recording():
        total = torch.ones(3, device="cpu").sum()
    for storage in recorder.tape.storages:
        storage.device = torch.device("mps")
    recorder.tape.steps[0].arguments["device"] = torch.device("mps")
    monkeypatch.setattr(placement, "has_float64", lambda _: False)
    ((_, value),) = replay.Replay(placement.placed(recorder.tape, [])).run(replay.Variation(), [recorder.ref(total)])
    assert (value.item(), value.dtype) == (3.0, torch.float64)


def test_without_taps_an_amplified_difference_is_inconclusive(monkeypatch):
    def chaotic(x):
        return (x.sum(-1) * 1e7).sin()

    x = torch.randn(64, 300)
    assert torchverdict.check(chaotic, x).verdict == "rounding"
    torch._dynamo.reset()
    monkeypatch.setitem(probes.FEATURES, "taps", {"torch._inductor.scheduler": "Moved"})
    monkeypatch.setattr(probes, "missing", probes.missing.__wrapped__)
    report = torchverdict.check(chaotic, x)
    assert (report.verdict, "This torch has no torch._inductor.scheduler.Moved" in flat(report)) == (
        "inconclusive",
        True,
    )


@pytest.mark.parametrize(("scale", "verdict"), [(1 + 2**-23, "rounding"), (1.001, "bug")])
def test_gradients_that_went_to_disk_are_judged_alike(monkeypatch, scale, verdict):
    monkeypatch.setattr(DiskStore.__init__, "__defaults__", (0,))
    backend = first_output(lambda output: ScaleGradient.apply(output, scale))
    report = torchverdict.check(torch.nn.Linear(64, 48), torch.randn(40, 64), backend=backend)
    assert (report.verdict, report.findings[0].phase) == (verdict, "backward")


@pytest.mark.parametrize(("elements", "limits"), [(1000, []), (MEGA, ["rounding samples"])])
def test_a_large_call_says_where_it_got_fewer_tries(elements, limits):
    backend = first_output(lambda output: output.nextafter(output + 1))
    report = torchverdict.check(torch.exp, torch.rand(elements), backend=backend)
    assert (report.verdict, [each.facts["limit"] for each in report.not_checked_reasons]) == ("rounding", limits)
    assert ("as few as 3 rounding samples, in place of 12" in flat(report)) is bool(limits)


def test_a_large_call_says_how_few_close_calls_it_flipped():
    backend = first_output(lambda output: output + 1)
    report = torchverdict.check(lambda x: (x * 1.1).floor(), torch.rand(MEGA), backend=backend)
    assert "8 flips of close calls, in place of 256" in flat(report)


@pytest.mark.parametrize(
    ("change", "verdict"), [(list, "identical"), (lambda rows: [rows[1], *rows[1:]], "inconclusive")]
)
def test_more_views_than_can_be_compared_in_pairs(change, verdict):
    backend = backend_with(lambda outputs, _: [each.view(()) for each in change(outputs)])
    assert torchverdict.check(lambda x: (x + 1).unbind(), torch.ones(65), backend=backend).verdict == verdict
