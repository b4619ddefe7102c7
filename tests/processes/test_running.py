"""`torchverdict run` starts a program as Python does, and reports however it ends. Real processes throughout."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import command, flat, python, run_script, write

PROBE = """
import json, os, sys
main = sys.modules["__main__"]
print(json.dumps({
    "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__, "package": __package__,
    "spec": __spec__ and __spec__.name, "is_main": vars(main) is globals(), "globals": sorted(globals()),
    "stdin": sys.stdin.read(), "environ": dict(os.environ), "torch": "torch" in sys.modules,
}))
"""

PRELUDE = """
import os, sys, torch
def scaled(factor):
    return lambda graph, _: lambda *inputs: [y * factor for y in graph(*inputs)]
def compiled(factor=1):
    torch._dynamo.reset()
    return torch.compile(lambda x: x.sin() * 1.1, backend=scaled(factor))
x = torch.linspace(1, 2, 20)
"""


@pytest.mark.parametrize(
    "words",
    [
        ["tools/probe.py"],
        ["./tools/probe.py", "--out", "-m", "x", "--", "--help"],
        ["-m", "tools.probe", "-v", "--", "a"],
        ["app"],
    ],
    ids=" ".join,
)
def test_the_program_sees_what_plain_python_gives_it(tmp_path, words):
    write(tmp_path, "tools/probe.py", PROBE)
    write(tmp_path, "app/__main__.py", PROBE)
    plain = python(*words, cwd=tmp_path, input="typed")
    watched = command("run", *words, cwd=tmp_path, input="typed")
    assert json.loads(watched.stdout.splitlines()[0]) == json.loads(plain.stdout)
    assert (watched.returncode, "No compiled code ran" in watched.stdout) == (3, True)


def test_a_script_that_only_prints(tmp_path):
    write(tmp_path, "project/data.txt", "1 2 3")
    write(tmp_path, "project/helper.py", "def wave(x): print('in wave'); return x.sin()")
    write(
        tmp_path,
        "project/main.py",
        """
        import os, pathlib
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch, helper
        x = torch.tensor([float(n) for n in pathlib.Path(__file__).with_name("data.txt").read_text().split()])
        os.chdir("/")
        for _ in range(2):
            print(torch.compile(helper.wave, backend="aot_eager")(x), torch.get_num_threads())
            torch._dynamo.reset()
        """,
    )
    plain, done = python("project/main.py", cwd=tmp_path), command("run", "project/main.py", cwd=tmp_path)
    assert done.stdout.startswith(plain.stdout + "IDENTICAL")
    assert (done.returncode, "\x1b" in done.stdout, "torchverdict: checking wave" in done.stderr) == (0, False, True)
    assert "This covers all 2 calls." in done.stdout
    assert len(list(tmp_path.glob("torchverdict-runs/*-1/report.json"))) == 1


@pytest.mark.parametrize(
    ("source", "verdict", "status", "ending"),
    [
        ("compiled(1 + 2**-23)(x)\nassert False", "rounding", 0, "assertion"),
        ("compiled()(x)\nassert False", "inconclusive", 3, "assertion"),
        ("compiled(1 + 2**-23)(x)\nraise KeyError", "inconclusive", 3, "exception"),
        ("compiled(2)(x)\nraise KeyError", "bug", 1, "exception"),
        ("compiled()(x)\nsys.exit(4)", "inconclusive", 3, "exit"),
    ],
)
def test_an_early_stop(tmp_path, source, verdict, status, ending):
    done, report = run_script(tmp_path, PRELUDE + source)
    assert (report["verdict"], done.returncode, report["ending"]["kind"]) == (verdict, status, ending)
    assert "at program.py:10" in flat(done.stdout)
    details = flat(command("report", "out", "--details", cwd=tmp_path).stdout)
    assert "Later code was not checked" in details
    assert f"Exit status {4 if ending == 'exit' else 1}." in details
    assert "runner/child.py" not in done.stderr


def test_findings_survive_a_segfault(tmp_path):
    done, report = run_script(tmp_path, PRELUDE + "compiled(2)(x)\nimport ctypes; ctypes.string_at(0)")
    assert (report["verdict"], done.returncode, report["ending"]["detail"]) == ("bug", 1, "SIGSEGV")


@pytest.mark.parametrize(
    ("how", "verdict"), [("ctypes.string_at(0)", "bug"), ("os.kill(os.getpid(), 9)", "inconclusive")]
)
def test_dying_inside_compiled_code(tmp_path, how, verdict):
    source = f"import ctypes\ntorch.compile(lambda x: x + 1, backend=lambda *_: lambda *_: {how})(x)"
    _, report = run_script(tmp_path, PRELUDE + source)
    assert report["verdict"] == verdict
    if verdict == "bug":
        assert "crashes the process, where eager mode does not (SIGSEGV)" in report["summary"]
        assert "x" in json.loads((tmp_path / "out" / report["findings"][0]["inputs"]).read_text())["tensors"]


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["to the group", "to the command alone"])
def test_findings_survive_an_interrupt(tmp_path, send):
    write(tmp_path, "program.py", PRELUDE + "compiled(2)(x)\nimport time\nprint('ready', flush=True); time.sleep(300)")
    words = [sys.executable, "-m", "torchverdict", "run", "--out", "out", "program.py"]
    with subprocess.Popen(
        words,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGINT)
        output = process.communicate(timeout=120)[0]
    assert (process.returncode, output.startswith("BUG"), "interrupted at program.py:11" in flat(output)) == (
        130,
        True,
        True,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a process with its parent")
def test_the_program_ends_when_run_is_killed(tmp_path):
    write(tmp_path, "program.py", "import time\nprint('ready', flush=True)\ntime.sleep(600)")
    words = [sys.executable, "-m", "torchverdict", "run", "program.py"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
        # The pipe closes only when the program has ended too.
        assert process.communicate(timeout=120)[0] == ""
