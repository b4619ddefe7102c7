"""`minify` from end to end: real repros, stopping and resuming, and the files that PyTorch's minifier writes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import command, flat, python, run_script, write
from torch._dynamo.repro.after_aot import save_graph_repro
from torch.fx.experimental.proxy_tensor import make_fx

import torchverdict
from torchverdict.processes.consent import Consent
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Report, Stop

WRONG_RELU = """\
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.ReLU(), torch.nn.Linear(50, 3))
options = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy", "max_fusion_size": 9}
print(torch.compile(model, options=options)(torch.randn(30, 40)))
"""
PREAMBLE = ("#", "import", "torch.set_num_threads")


def processes_in(folder):
    def works_there(process):
        try:
            return (process / "cwd").resolve(strict=True) == folder
        except OSError:
            return False

    return [process for process in Path("/proc").glob("[0-9]*") if works_there(process)]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_killed_reduction_leaves_a_repro_and_no_process_and_resumes(tmp_path):
    run_script(tmp_path, WRONG_RELU)
    repro = tmp_path / "out/repro/repro.py"
    stopped = command("minify", "out", "--rerun", "--budget", "0.1", cwd=tmp_path)
    assert (stopped.returncode, "Unfinished" in stopped.stdout, "Sequential" in repro.read_text()) == (1, True, True)

    words = [sys.executable, "-m", "torchverdict", "minify", "out", "--rerun", "--offload-to-disk"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: "def f(" in repro.read_text())
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not processes_in(tmp_path))
    answered = (tmp_path / "out/minify/trials.jsonl").read_text()

    (finding,) = torchverdict.minify(tmp_path / "out", rerun=True).findings
    assert (finding.repro.ops, finding.repro.largest_input, finding.repro.replayed) == (1, 1, True)
    trials = (tmp_path / "out/minify/trials.jsonl").read_text()
    keys = [json.loads(line)[1] for line in trials.split("\n") if line]
    assert (trials.startswith(answered), len(keys)) == (True, len(set(keys)))
    assert os.listdir(repro.parent) == ["repro.py"]
    options = '{"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}'
    assert [line for line in repro.read_text().splitlines() if line and not line.startswith(PREAMBLE)] == [
        "def f(x):",
        "    return F.relu(x)",
        "x = torch.ones(1, 1)",
        f"torch.testing.assert_close(torch.compile(f, options={options})(x), f(x))",
    ]
    assert "inject_relu_bug" not in finding.repro.nearest_passing


def test_a_bug_of_call_history_in_a_program_that_asserts_nothing(tmp_path):
    program = """\
    import torch

    def backend(graph, _):
        results = []
        return lambda *inputs: (results.append(graph(*inputs)), results[0])[1]

    fast = torch.compile(lambda x: x + 1, backend=backend)
    unrelated = torch.zeros(3).sum()
    for value in (1.0, 2.0):
        result = fast(torch.tensor(value))
    """
    write(tmp_path, "program.py", program)
    done = command("run", "--out", "out", "--minify", "--rerun", "program.py", cwd=tmp_path)
    assert "In a fresh process it fails, and passes with compilation off." in flat(done.stdout)
    text = (tmp_path / "out/repro/repro.py").read_text()
    assert "unrelated" not in text
    assert text.splitlines()[-1] == "torch.testing.assert_close(actual, expected)"


@pytest.mark.slow
def test_a_harmless_difference_is_reduced_only_when_asked(tmp_path):
    program = """\
    import torch

    x = torch.linspace(0.1, 3, 32).bfloat16()
    torch.compile(lambda x: (x * x + x).neg())(x)
    """
    _, report = run_script(tmp_path, program)
    refused = command("minify", "out", cwd=tmp_path)
    assert (report["verdict"], refused.returncode, "--strict-accuracy" in refused.stderr) == ("rounding", 2, True)
    (finding,) = torchverdict.minify(tmp_path / "out", rerun=True, strict_accuracy=True, isolate=False).findings
    assert (finding.repro.replayed, finding.repro.ops, finding.repro.largest_input) == (True, 2, 1)
    assert "rtol=0, atol=0" in (tmp_path / "out/repro/repro.py").read_text()


def minified_with(folder, fault):
    """`fault` is added to each result of a graph that has a tanh, in every process, as a fault of torch's would be."""
    program = """\
    import torch

    x = torch.ones(16)
    fast = torch.compile(lambda x: torch.tanh(x.cos()).sum(), backend="aot_eager")
    for _ in range(4):
        fast(x)
    """
    planting = f"""\
    import itertools, os
    from torchverdict.compat.first_use import after_import

    def plant(debugging):
        def boxed_nop(graph, _, honest=debugging.boxed_nop):
            run, calls = honest(graph, _), itertools.count()
            faulty = lambda inputs: [each + ("tanh" in graph.code and {fault}) for each in run(inputs)]
            faulty._boxed_call = True
            return faulty

        debugging.boxed_nop = boxed_nop

    after_import("torch._dynamo.backends.debugging", plant)
    """
    folders = [write(folder, "site/sitecustomize.py", planting).parent, *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    write(folder, "program.py", program)
    done = command("run", "--out", "out", "--minify", "--rerun", "program.py", cwd=folder, env=env)
    repro = json.loads((folder / "out/report.json").read_text())["findings"][0]["repro"]
    assert (repro["ops"], repro["largest_input"], repro["replayed"]) == (1, 1, True), done.stderr
    return repro, (folder / "out/repro/repro.py").read_text()


@pytest.mark.slow
def test_a_bug_that_comes_and_goes_is_repeated_and_has_a_rate(tmp_path):
    repro, text = minified_with(tmp_path, "next(calls) % 2")
    assert (repro["rate"], "# it comes and goes" in text) == (0.5, True)


def test_a_crash_stays_a_crash(tmp_path):
    repro, text = minified_with(tmp_path, "os.abort()")
    assert (repro["sign"], "tanh" in text) == ("crash", True)


@pytest.mark.slow
def test_a_compile_error_stays_the_same_error(tmp_path):
    options = {"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}
    run_script(tmp_path, f"import torch\ntorch.compile(lambda x: x.relu() + 1, options={options})(torch.ones(1))")
    repro = torchverdict.minify(tmp_path / "out", rerun=True).findings[0].repro
    assert (repro.sign, repro.ops, repro.replayed) == ("error", 1, True), repro
    assert "CppCompileError" in python("repro.py", cwd=tmp_path / "out/repro").stderr


def test_a_launcher_that_pytorch_wrote_is_judged_and_not_started(tmp_path):
    x = torch.randn(8)
    wrong = torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    with wrong, (tmp_path / "minifier_launcher.py").open("w") as file:
        graph = make_fx(lambda x: (x.relu(),))(x)
        save_graph_repro(file, graph, [x], "inductor_accuracy", save_dir=None, command="minify")
    done = python("-m", "torchverdict", "run", "minifier_launcher.py", cwd=tmp_path)
    assert (done.returncode, "In compiled Repro, relu has" in flat(done.stdout)) == (1, True)
    assert not (tmp_path / "repro.py").exists()


def test_a_repro_that_compares_unwritten_memory_does_not_pass_with_compilation_off(tmp_path):
    script = tmp_path / "repro.py"
    script.write_text("import torch\nx = torch.empty(1 << 24)\ntorch.testing.assert_close(x, x)\n")
    with Reruns(Report(), Consent(), loud=False) as reruns:
        assert reruns.run(None, command=[str(script)], compiling=False).report.ending.kind is Stop.ASSERTION
