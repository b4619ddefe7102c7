"""Ways into Inductor that do not pass through a call of `torch.compile`'s result."""

import runpy

import pytest
import torch
from support import flat, run_script, without_caches, write, wrong_pass
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.regional_inductor import regional_inductor

import torchverdict

SHIFT = 0.5


@pytest.fixture(autouse=True)
def with_aot_compile():
    """In torch 2.10 it is off by default."""
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def function(x):
    return ((x * 0.3 + SHIFT).relu().softmax(-1),)


def aot_compile(x, _):
    return torch.compile(function, fullgraph=True).aot_compile(((x,), {}))


def saved_and_loaded(x, folder):
    aot_compile(x, folder).save_compiled_function(str(folder / "function.pt"))
    with open(folder / "function.pt", "rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals=globals())


def standalone(x, _):
    return torch._inductor.standalone_compile(make_fx(function)(x), [x], dynamic_shapes="from_example_inputs")


def saved_artifact(x, folder):
    standalone(x, folder).save(path=str(folder / "artifact"))
    return torch._inductor.CompiledArtifact.load(path=str(folder / "artifact"))


def inductor_compile(x, _):
    return torch._inductor.compile(make_fx(function)(x), [x])


def fx(x, _):
    return compile_fx(make_fx(function)(x), [x])


@pytest.mark.parametrize("way", [aot_compile, saved_and_loaded, standalone, saved_artifact, inductor_compile, fx])
@pytest.mark.parametrize(("fault", "verdict"), [(None, "rounding"), ("accuracy", "bug")])
def test_each_way_is_judged(tmp_path, way, fault, verdict):
    x = torch.randn(16, 40).bfloat16()
    with torchverdict.watch() as session, torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": fault}):
        results = way(x, tmp_path)(x)
    assert type(results) is (tuple if way in (aot_compile, saved_and_loaded) else list)
    assert (session.verdict, session.report.total("calls_checked")) == (verdict, 1), str(session)


def test_a_fault_far_below_the_allowance_in_a_graph_without_dynamo():
    x, planted = torch.randn(16, 40).bfloat16(), wrong_pass(torch.ops.aten.exp.default, torch.ops.aten.add.Tensor, 1e-3)
    with without_caches(), torchverdict.watch() as session:
        torch._inductor.compile(make_fx(function)(x), [x], {"post_grad_custom_post_pass": planted})(x)
    assert session.verdict == "bug", str(session)


def test_a_region_that_another_backend_gives_to_inductor():
    def with_region(x):
        with torch.fx.traceback.annotate({"compile_with_inductor": 0}):
            (weights,) = function(x.sin())
        return weights.log()

    backend = aot_autograd(fw_compiler=regional_inductor)
    with (
        torchverdict.watch() as session,
        torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}),
    ):
        torch.compile(with_region, backend=backend)(torch.randn(16, 40).bfloat16())
    assert (session.verdict, session.report.findings[0].suspect.ops) == ("bug", ["aten.relu"]), str(session)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("fault", "verdict"), [(None, "rounding"), ("accuracy", "bug")])
def test_a_shared_library(tmp_path, fault, verdict):
    model, x = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.ReLU(), torch.nn.Softmax(-1)), torch.randn(16, 40)
    with torchverdict.watch() as session, torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": fault}):
        path = torch._export.aot_compile(model, (x,), options={"aot_inductor.output_path": str(tmp_path / "model.so")})
        torch._export.aot_load(path, "cpu")(x)
    assert session.verdict == verdict, str(session)


def test_an_artifact_from_before_is_not_left_unseen(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    x, path = torch.randn(16, 40), str(tmp_path / "artifact")
    standalone(x, tmp_path).save(path=path)
    with torchverdict.watch() as session:
        torch.compile(torch.sin)(x)
        torch._inductor.CompiledArtifact.load(path=path)(x)
    assert session.verdict == "inconclusive"
    assert "Code that Inductor compiled ran at test_ahead_of_time.py" in flat(session)
    loaded = torch._inductor.CompiledArtifact.load(path=path)
    assert torchverdict.compare(lambda x: function(x)[0], lambda x: loaded(x)[0], x).verdict == "rounding"
    assert torchverdict.compare(lambda x: function(x)[0] * 1.001, lambda x: loaded(x)[0], x).verdict == "bug"


def test_a_saved_function_whose_source_is_not_there(tmp_path):
    x = torch.randn(16, 40)
    namespace = runpy.run_path(write(tmp_path, "elsewhere.py", "def elsewhere(x):\n    return x.sin()"))
    compiled = torch.compile(namespace["elsewhere"], fullgraph=True).aot_compile(((x,), {}))
    with torchverdict.watch() as session:
        compiled(x)
    assert (session.verdict, "has not imported its source" in flat(session)) == ("inconclusive", True), str(session)


def test_run_watches_a_program_that_never_calls_torch_compile(tmp_path):
    program = """\
    import torch, torch._inductor

    x, options = torch.randn(40), {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    torch._inductor.compile(torch.fx.symbolic_trace(lambda x: x.relu()), [x], options)(x)
    """
    done, report = run_script(tmp_path, program)
    assert (done.returncode, report["verdict"]) == (1, "bug"), done.stdout + done.stderr


def test_a_graphs_own_buffers_are_written_once_for_each_call():
    norm = torch.nn.BatchNorm1d(40)
    graph, x = torch.fx.symbolic_trace(torch.nn.Sequential(norm)), torch.randn(16, 40)
    with torchverdict.watch(check_first=1, check_every=100) as session, torch.no_grad():
        compiled = torch._inductor.compile(graph, [x])
        for scale in (1, 1, 100):
            compiled(x * scale)
    assert (norm.num_batches_tracked, session.verdict != "bug") == (3, True), str(session)
