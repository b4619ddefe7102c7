"""A bug is analyzed and reduced from its run directory alone, and a stranger's case can only call operators."""

import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from planted import WRONG_RELU
from support import command, flat, python, run_script
from torch._inductor import lowering
from torch._inductor.codecache import FxGraphCache

import torchverdict
from torchverdict import TorchVerdictError
from torchverdict.candidates.recipes import INDUCTOR, Recipe
from torchverdict.cases import graph_data, manifest
from torchverdict.compat.compiler import inductor
from torchverdict.compat.runtime import settings
from torchverdict.diagnosis.remedies import Diagnosis
from torchverdict.processes.rerun import Reruns
from torchverdict.reporters.shown import saved
from torchverdict.results import Analysis
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory

UNSEEDED = """\
import pathlib, torch

def layer(x):
    scaled = x.sin() * 2
    torch._dynamo.graph_break()
    return torch.relu(scaled) + 1

with pathlib.Path("starts").open("a") as file:
    file.write("x")
torch.compile(layer, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})(torch.randn(8))
"""


def test_a_folder_that_was_moved_away_from_a_deleted_script(tmp_path):
    run_script(tmp_path / "there", UNSEEDED)
    shutil.move(tmp_path / "there/out", tmp_path / "sent")
    shutil.rmtree(tmp_path / "there")
    done = command("analyze", "sent", "--python", sys.executable, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert done.stderr.index("place: ") < done.stderr.index("cause: ") < done.stderr.index("trying workarounds")
    for text in ("program.py:6 return torch.relu(scaled) + 1", "program itself was not run", "Still there"):
        assert text in flat(done.stdout)

    assert torchverdict.minify(tmp_path / "sent").findings[0].repro.replayed
    assert b"dynamo_output_graph" in (tmp_path / "sent/torch_trace.log").read_bytes()
    draft = command("report", "sent", "--issue", cwd=tmp_path).stdout
    test = draft[draft.index("def test_compiled") :].partition("```")[0]
    assert (
        "Tensor-likes are not close" in python("-c", f"{test}\ntest_compiled_agrees_with_eager()", cwd=tmp_path).stderr
    )


@pytest.mark.slow
def test_an_interrupt_keeps_the_place(case, monkeypatch):
    def ask(self, job, real=Reruns._ask):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(real, self, job)
            while not (running.done() or self.results_so_far()):
                time.sleep(0.01)
            os.killpg(self._worker.pid, signal.SIGKILL)
        raise KeyboardInterrupt

    directory, _ = case()
    monkeypatch.setattr(Reruns, "_ask", ask)
    with pytest.raises(KeyboardInterrupt):
        torchverdict.analyze(directory.path)
    (culprit,) = directory.read_report().findings[0].analysis.culprits
    assert ("torch.relu(x * 2)" in culprit.source_text, culprit.reasons[0].code) == (True, "cause.interrupted")


@pytest.mark.parametrize(("earlier", "kept"), [(None, "so far"), (Analysis(notes=["finished"]), "finished")])
def test_an_interrupted_analysis_replaces_no_finished_one(case, monkeypatch, earlier, kept):
    directory, _ = case()
    report = directory.read_report()
    report.findings[0].analysis = earlier
    directory.write_report(report)
    monkeypatch.setattr(Reruns, "_ask", mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(Reruns, "results_so_far", lambda _: {0: Diagnosis(Analysis(notes=["so far"]))})
    with pytest.raises(KeyboardInterrupt):
        torchverdict.analyze(directory.path)
    assert directory.read_report().findings[0].analysis.notes == [kept]


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def layer(x, unrelated):
        return torch.relu(x * 2), unrelated.sin().cos().exp().tanh().sigmoid().sum()

    def make():
        with torch._inductor.config.patch(fx_graph_cache=False):
            report = torchverdict.check(layer, (torch.randn(8), torch.randn(5000)), options=WRONG_RELU)
        assert (report.directory, list(tmp_path.iterdir())) == (None, [])
        return saved(report), report.findings[0].case

    return make


def test_a_case_that_does_not_hold_the_bug_leads_to_the_command_and_not_to_minify(case, monkeypatch):
    directory, _ = case()
    monkeypatch.setattr(Reruns, "run", lambda *_, **__: mock.Mock(results={}))
    shown = flat(str(torchverdict.analyze(directory.path)))
    assert "Its case did not show the bug" in shown
    assert "`-m pytest --assert=plain TEST`" in shown
    assert "minify" not in shown.replace(str(directory.path), "")


def test_over_the_size_limit_only_the_guilty_part_is_saved(case, monkeypatch):
    monkeypatch.setattr("torchverdict.rundir.directory.MOST_TENSOR_BYTES", 10_000)
    found = manifest.read(*case())
    assert ({tuple(each.shape) for each in found.tensors.values()}, found.case.runs) == ({(8,)}, [])
    assert [node.target for node in found.case.parts[0].nodes if node.target] == ["torch.relu"]


def test_a_damaged_case_gets_a_clear_error(case, tmp_path):
    directory, name = case()
    whole = (directory.path / name).read_text()
    (tmp_path / "secret.bin").write_bytes(bytes(32))
    (directory.path / "tensors/link.bin").symlink_to(tmp_path / "secret.bin")
    with (directory.path / "tensors/huge.bin").open("wb") as file:
        file.truncate(3 << 30)
    first = next(iter(json.loads(whole)["tensors"].values()))["file"]
    for text, message in (
        (whole[:200], "is damaged"),
        (whole.replace('"runs"', '"walks"'), "runs is missing"),
        (whole.replace(first, "../../secret.bin"), "outside the folder"),
        (whole.replace(first, "tensors/link.bin"), "outside the folder"),
        (whole.replace(first, "tensors/gone.bin"), "gone.bin is missing"),
        (whole.replace(first, "tensors/huge.bin"), "larger than 2 GiB"),
        (whole.replace('"torch.relu"', '"os.system"'), "'os.system', which is no operator"),
    ):
        (directory.path / name).write_text(text)
        with pytest.raises(TorchVerdictError, match=message):
            torchverdict.analyze(directory.path)
    with pytest.raises(TorchVerdictError, match="outside the folder"):
        manifest.read(RunDirectory(tmp_path), "../report.json")


def test_a_compile_error_is_saved_and_the_next_call_still_raises(tmp_path):
    fast = torch.compile(torch.relu, options={"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"})
    with torchverdict.watch(tmp_path / "out") as session:
        for _ in range(2):
            with pytest.raises(Exception, match="compile error"):
                fast(torch.randn(8))
    (run,) = manifest.read(RunDirectory(session.report.directory), session.report.findings[0].case).case.runs
    assert [node.target for node in run.nodes] == ["", "torch.relu", ""]


def graph_of(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, inputs: (graphs.append((graph, inputs)), graph)[1])(*args)
    return graphs[0]


def varied(x, ids):
    with torch.no_grad(), torch.autocast("cpu"):
        scores = x @ x.mT
    y = F.interpolate(F.gelu(x, approximate="tanh")[None], scale_factor=2.0)[0, ..., ::2].to(torch.float64)
    y[0] += torch.linalg.vector_norm(y, float("inf")) * torch.full((), 1j, device=x.device).abs()
    z = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
    return y.masked_fill(y > 1, -float("inf")), F.embedding(ids, x).float(), torch.ops.aten.tanh.default(scores), z


def test_a_graph_survives_the_way_through_json():
    graph, inputs = graph_of(varied, torch.randn(3, 4, requires_grad=True), torch.tensor([2, 0]))
    data = json.loads(json.dumps(codec.plain(graph_data.nodes_of(graph)), allow_nan=False))
    loaded = graph_data.module_from(codec.typed(list[manifest.SavedNode], data, "graph"))
    torch.testing.assert_close(loaded(*inputs), graph(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"target": "torch.load"},
        {"target": "torch.save"},
        {"target": "aten.from_file.default"},
        {"target": "aten.save"},
        {"target": "getattr", "args": {"tuple": [{"node": "l_x_"}, "__class__"]}},
        {"kind": "method", "target": "__reduce_ex__"},
        {"kind": "method", "target": "sin(); print"},
        {"kind": "module", "target": "torch.sin"},
        {"kwargs": {"dict": {"out=print(1), x": 1}}},
        {"name": "y = print(1); y"},
        {"args": {"tuple": [{"torch": "load"}]}},
    ],
)
def test_a_node_can_only_call_an_operator(change):
    data = codec.plain(graph_data.nodes_of(graph_of(lambda x: torch.sin(x), torch.ones(2))[0]))
    data[1] |= change
    with pytest.raises(ValueError, match=r"no operator|not a name|no known type"):
        graph_data.module_from(codec.typed(list[manifest.SavedNode], data, "graph"))


@pytest.mark.parametrize(
    ("name", "value", "is_allowed"),
    [
        ("torch._inductor.config.max_autotune", True, True),
        ("torch._inductor.config.max_autotune_gemm_backends", "ATEN,CPP", True),
        ("torch.get_float32_matmul_precision()", "high", True),
        ("torch._inductor.config.cpp.cxx", "sh", False),
        ("torch._inductor.config.cpp.cxx", ["sh"], False),
        ("torch._inductor.config.no_such_thing", True, False),
        ("torch.hub.os.environ", None, False),
    ],
)
def test_a_setting_can_only_choose_among_pytorchs_own_code(name, value, is_allowed):
    assert settings.is_plain_choice(name, value) == is_allowed


def test_a_trial_whose_graph_comes_from_its_own_cache_still_sees_a_fault_below_rounding(tmp_path, monkeypatch):
    def lower(x, real=lowering.lowerings[torch.ops.aten.sigmoid.default]):
        return lowering.mul(real(x), 1.001)

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.sigmoid.default, lower)
    monkeypatch.setattr(FxGraphCache, "_get_tmp_dir", lambda: str(tmp_path))
    x, verdicts = torch.randn(64, 64).bfloat16(), []
    for _ in range(2):
        with inductor.building(Recipe(settings=((f"{INDUCTOR}fx_graph_cache", True),))):
            torch._dynamo.reset()
            verdicts.append(torchverdict.check(lambda x: x.sigmoid(), x).verdict)
    assert verdicts == ["bug", "bug"]
