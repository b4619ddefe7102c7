"""`analyze` from end to end: the patch, its verification, and the user's files and caches."""

import json
import os
import subprocess
import sys

import pytest
from support import command, flat, python, run_script, write

import torchverdict

MODEL = """\
import torch


def layer(x):
    scaled = x * 2
    return torch.relu(scaled) + 1
"""
MAIN = """\
import torch
from model import layer

torch.manual_seed(0)
fast = torch.compile(layer, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
x = torch.randn(8)
print("said once")
torch.testing.assert_close(fast(x), layer(x))
"""
SWAPPING = """\
import torch

def backend(graph, _):
    for node in graph.graph.nodes:
        node.target = {torch.sin: torch.cos, torch.exp: torch.expm1}.get(node.target, node.target)
    graph.recompile()
    return graph.forward
"""


def graphs_in(cache):
    return {
        path: path.read_bytes()
        for name in ("fxgraph", "aotautograd")
        for path in (cache / name).rglob("*")
        if path.is_file()
    }


@pytest.mark.slow
def test_a_bug_in_an_imported_file_gets_a_patch_that_works(tmp_path):
    write(tmp_path, "model.py", MODEL)
    cache = tmp_path / "cache"
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    run_script(tmp_path, MAIN, env=env)
    cached = graphs_in(cache)
    done = command("analyze", "out", "--python", sys.executable, cwd=tmp_path, env=env)

    assert (done.returncode, "said once" in done.stdout + done.stderr) == (1, False)
    (finding,) = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert (finding["stage"], finding["ops"]) == ("inductor", ["aten.relu"])
    assert (finding["source"]["file"], finding["source"]["line"]) == (str(tmp_path / "model.py"), 6)
    assert finding["workaround"]["verified"]
    assert finding["workaround"]["code"].endswith("return run_eagerly(lambda: torch.relu(scaled)) + 1")
    assert finding["other_torches"][0]["gone"] is False
    for part in (
        "Place model.py:6 return torch.relu(scaled) + 1 Cause",
        "git apply out/workaround.patch",
        "Still there with torch",
    ):
        assert part in flat(done.stdout)
    assert done.stdout.count("\n") <= 24
    details = command("report", "out", "--details", cwd=tmp_path).stdout
    assert ("> forward buf0 bug" in flat(details), "A call takes" in details) == (True, True)

    assert ((tmp_path / "model.py").read_text(), graphs_in(cache)) == (MODEL, cached)
    subprocess.run(["git", "apply", "out/workaround.patch"], cwd=tmp_path, check=True)
    assert python("program.py", cwd=tmp_path, env=env).returncode == 0


def test_bugs_in_two_functions_share_one_patch(tmp_path):
    program = """
first = torch.compile(lambda x: torch.sin(x) + 1, backend=backend)

@torch.compile(backend=backend)
def second(x):
    return torch.exp(x) * 2

print(first(torch.ones(3)), second(torch.ones(3)))
"""
    run_script(tmp_path, SWAPPING + program)
    report = torchverdict.analyze(tmp_path / "out", rerun=True)
    assert [(each.ops, each.workaround.verified) for each in report.findings] == [
        (["aten.sin"], True),
        (["aten.exp"], True),
    ]
    subprocess.run(["git", "apply", "out/workaround.patch"], cwd=tmp_path, check=True)
    assert (tmp_path / "program.py").read_text().count("run_eagerly(lambda") == 2


def test_a_crash_is_placed_and_worked_around(tmp_path):
    program = """\
    import ctypes, torch

    def backend(graph, _):
        is_fatal = any(node.target is torch.sin for node in graph.graph.nodes)
        return (lambda *_: ctypes.string_at(0)) if is_fatal else graph.forward

    def model(x):
        y = torch.sin(x + 1)
        return y * 2

    torch.compile(model, backend=backend)(torch.ones(3))
    """
    write(tmp_path, "program.py", program)
    done = command("run", "--out", "out", "--analyze", "--rerun", "program.py", cwd=tmp_path)
    (finding,) = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert (done.returncode, finding["source"]["line"], finding["workaround"]["verified"]) == (1, 8, True)


def test_a_bug_that_does_not_come_back_gets_no_workaround(tmp_path):
    run_script(tmp_path, SWAPPING + "torch.compile(lambda x: torch.sin(x), backend=backend)(torch.ones(3))\n")
    write(tmp_path, "program.py", SWAPPING + "torch.compile(lambda x: torch.tan(x), backend=backend)(torch.ones(3))\n")
    done = command("analyze", "out", "--rerun", cwd=tmp_path)
    assert done.returncode == 1
    assert "did not happen again" in flat(done.stdout)
    assert not (tmp_path / "out/workaround.patch").exists()


@pytest.mark.parametrize("name", ["analyze", "minify"])
def test_what_cannot_be_run_again_is_refused_and_left_as_it_was(tmp_path, name):
    import torch

    with torchverdict.watch(tmp_path / "out"):
        torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda x: [x])(torch.ones(2))
    before = (tmp_path / "out/report.json").read_bytes()
    for words, message in ((["out"], "comes from watch()"), (["nowhere"], "is not a folder")):
        done = command(name, *words, cwd=tmp_path)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert "Cannot find the Python" in command("analyze", "out", "--python", "none/such", cwd=tmp_path).stderr
    assert (tmp_path / "out/report.json").read_bytes() == before


@pytest.mark.slow
def test_a_stale_graph_on_disk_is_named_and_the_patch_escapes_it(tmp_path):
    program = """\
    import torch

    @torch.library.custom_op("user::double", mutates_args=())
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    double.register_fake(lambda x: None)

    def model(x):
        hidden = x + 1
        double(hidden)
        return hidden * 3

    torch.testing.assert_close(torch.compile(model)(torch.ones(3)), model(torch.ones(3)))
    """
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    original = write(tmp_path, "program.py", program).read_text()
    assert "yours to fix" in flat(
        command("run", "--out", "out", "--analyze", "--rerun", "program.py", cwd=tmp_path, env=env).stdout
    )
    subprocess.run(["git", "apply", "out/workaround.patch"], cwd=tmp_path, check=True)
    assert python("program.py", cwd=tmp_path, env=env).returncode == 0

    write(tmp_path, "program.py", original.replace("mutates_args=()", 'mutates_args=("x",)'))
    done = command("run", "--analyze", "--rerun", "program.py", cwd=tmp_path, env=env)
    if done.returncode == 0:
        pytest.skip("this torch has the declaration in its cache key")
    assert f"delete the folders fxgraph and aotautograd in {tmp_path / 'cache'}" in flat(done.stdout)


@pytest.mark.slow
def test_a_rerun_gets_the_launchers_variables_and_the_folder_no_secret(tmp_path):
    program = f"""{SWAPPING}
import os
if os.environ.get("ACCELERATE_MIXED_PRECISION") == "no":
    torch.compile(lambda x: torch.sin(x), backend=backend)(torch.ones(3))
"""
    given = {"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_HUB_TOKEN": "hidden", "OTHER": "hidden"}
    _, report = run_script(tmp_path, program, env=os.environ | given)
    assert "hidden" not in json.dumps(report)
    assert torchverdict.analyze(tmp_path / "out", rerun=True).findings[0].ops == ["aten.sin"]
