"""The self-test passes only if the judge is right."""

import os

import pytest
import torch
from support import command, write
from torch._inductor import config

from torchverdict import cli
from torchverdict.selftest import command as selftest
from torchverdict.selftest import programs, trials, worker
from torchverdict.selftest.case import Case, Place
from torchverdict.selftest.results import Result


@pytest.fixture(autouse=True)
def caches_come_back():
    aot = torch._functorch.config
    with config.patch(config.get_config_copy()), aot.patch(aot.get_config_copy()):
        yield


def only(monkeypatch, program):
    ask = selftest._ask
    monkeypatch.setattr(selftest, "_ask", lambda device, *name: ask(device, *name) if name else ([program], {}))


@pytest.mark.slow
def test_a_program_is_judged_in_a_process_of_its_own(monkeypatch, capsys):
    only(monkeypatch, "long sums")
    assert cli.main(["selftest"]) == 0
    _, row, *_, conclusion = capsys.readouterr().out.strip().splitlines()
    _, _, verdict, place, smallest, required, mark = row.split()
    assert (verdict, place, required, mark) == ("rounding", "kernel", "1e-04", "ok")
    assert float(smallest) <= 1e-5
    assert conclusion == "PASSED  Programs: 1. False alarms: 0. Faults missed: 0."


@pytest.mark.parametrize(
    ("change", "name", "counts"),
    [
        ("ESTIMATE_UNITS *= 1000; policy.STRAY_TIE_SHARE = 1", "float16 convnet", "False alarms: 0. Faults missed: 1."),
        ("ROUNDING_SPREAD /= 1000", "float32 transformer", "False alarms: 1. Faults missed: 0."),
    ],
)
@pytest.mark.slow
def test_a_threshold_that_is_far_off_fails_it(monkeypatch, capsys, tmp_path, change, name, counts):
    write(tmp_path, "sitecustomize.py", f"from torchverdict import policy; policy.{change}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    only(monkeypatch, name)
    assert cli.main(["selftest"]) == 1
    assert f"FAILED  Programs: 1. {counts}" in capsys.readouterr().out


def test_a_fault_that_finds_no_place_is_not_taken_for_caught():
    case = Case("no gain", lambda: lambda: torch.compile(torch.relu)(torch.ones(2)), {Place.GRAPH: 1e-4})
    with pytest.raises(RuntimeError, match="No fault could be planted"):
        trials.try_case(case, "cpu")


def test_a_program_that_eager_mode_cannot_run_shows_nothing():
    case = Case("unsupported", lambda: lambda: torch.ones(2) @ torch.ones(3), {})
    assert trials.try_case(case, "cpu").is_unavailable


@pytest.mark.parametrize(
    ("other", "status", "word"),
    [
        (Result("b", "", problem="no kernel", is_unavailable=True), 3, "INCOMPLETE"),
        (Result("b", "bug", problem="accused", is_false_alarm=True), 1, "FAILED"),
    ],
)
def test_it_never_passes_by_skipping(monkeypatch, capsys, other, status, word):
    monkeypatch.setattr(cli, "selftest", lambda *_: ([Result("a", "rounding"), other], {}))
    assert cli.main(["selftest"]) == status
    assert capsys.readouterr().out.strip().splitlines()[-1].startswith(word)


def test_a_process_that_dies_fails_its_program_alone(monkeypatch):
    only(monkeypatch, "unknown")
    (result,), _ = selftest.selftest("cpu", print)
    assert (result.correct, "KeyError" in result.problem) == ("no answer", True)


def test_a_device_that_is_not_there(tmp_path):
    done = command("selftest", "--device", "cuda:99", cwd=tmp_path)
    assert (done.returncode, "torch cannot use the device 'cuda:99'" in done.stderr) == (2, True)


def test_a_gpu_gets_every_program_of_a_cpu_and_more():
    assert set(worker.tasks_on("cuda:1")) > set(worker.tasks_on("cpu")) == {case.name for case in programs.CASES}
