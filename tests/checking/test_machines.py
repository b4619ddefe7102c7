"""Set-ups that this machine does not have, imitated."""

import types

import pytest
import torch
from support import first_output, flat
from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

import torchverdict
from torchverdict.candidates.recipes import Recipe
from torchverdict.compat.compiler import builds
from torchverdict.compat.runtime import devices, settings


@pytest.mark.parametrize(
    "error",
    [
        TritonMissing(None),
        GPUTooOldForTriton(types.SimpleNamespace(name="GTX 1080", major=6, minor=1), None),
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
    ],
)
def test_a_gpu_that_triton_cannot_build_for_is_no_bug(error):
    def backend(*_):
        raise error

    with pytest.raises(torchverdict.TorchVerdictError, match="cannot build kernels for this GPU"):
        torchverdict.check(torch.sin, torch.ones(3), backend=backend)


def test_a_report_from_an_untested_kind_of_device_names_the_selftest(monkeypatch):
    for machine, is_named in (("x86_64", False), ("aarch64", True)):
        monkeypatch.setattr("platform.machine", lambda machine=machine: machine)
        report = torchverdict.check(torch.sin, torch.ones(3), backend="eager")
        assert (
            "(aarch64). To see whether its verdicts hold there, run `torchverdict selftest" in flat(report)
        ) == is_named


def test_twins_leave_the_generator_of_another_accelerator_alone(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    module = types.SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 1, init=lambda: None, default_generators=[generator]
    )
    monkeypatch.setattr(devices, "kinds", lambda: ("cpu", "xpu"))
    real = torch.get_device_module
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module if "xpu" in str(kind) else real(kind))

    @torch.compiler.disable
    def draw():
        return torch.rand(3, generator=devices.default_generator(torch.device("xpu", 0)))

    with torchverdict.watch() as session:
        drawn = torch.compile(lambda x: x + draw(), backend="eager")(torch.zeros(3))
    assert session.verdict == "identical"
    assert torch.equal(drawn, torch.rand(3, generator=torch.Generator().manual_seed(1)))


def test_an_operator_that_reaches_other_ranks_by_itself_runs_once():
    calls = []
    with torch.library._scoped_library("symm_mem", "FRAGMENT") as library:
        library.define("imitated_all_reduce(Tensor x) -> Tensor")
        library.impl("imitated_all_reduce", lambda x: calls.append(1) or x * 2, "CPU")
        send = torch.compiler.disable(lambda x: torch.ops.symm_mem.imitated_all_reduce(x))
        with torchverdict.watch() as session:
            torch.compile(lambda x: send(x + 1), backend="eager")(torch.ones(3))
    assert (session.verdict, len(calls)) == ("inconclusive", 1)
    assert "without torch's collectives" in session.report.summary


def test_a_call_under_capture_is_left_out_and_named(monkeypatch):
    fast = torch.compile(torch.sin, backend=first_output(torch.neg))
    monkeypatch.setattr(devices, "is_capturing", lambda: True)
    with torchverdict.watch(check_every=1) as session:
        fast(torch.ones(3))
    assert (session.verdict, session.report.total("calls_left_out")) == ("inconclusive", 1)
    assert "captures in a CUDA graph of its own" in flat(session)


@pytest.mark.parametrize(
    "line",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_written_down_in_the_interface_that_the_program_used(line):
    exec(line)
    changes = {name: value for name, value in settings.named_changes().items() if "32" in name}
    assert [settings.statement(name, repr(value)) for name, value in changes.items()] == [line]


def test_turning_tf32_off_leaves_torchs_own_getters_working():
    def getters():
        backends = torch.backends
        return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision("high")
    with builds.other_settings(Recipe(settings=settings.full_float32("cuda"))):
        assert getters() == ("highest", False, False)
    assert getters() == ("high", True, True)
