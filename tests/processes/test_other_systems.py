"""Windows and macOS as far as Linux can imitate them, and an environment without psutil. Real processes throughout."""

import json
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import NAMED_CALLS, ROOT, command, python, write

LIBRARIES = Path(sysconfig.get_paths()["purelib"])
on_both = pytest.mark.parametrize("platform", ["win32", "darwin"])


def environment(folder, *lines):
    """Returns the interpreter of a new virtual environment, whose .pth file has these lines."""
    python("-m", "venv", "--without-pip", "venv", cwd=folder, check=True)
    write(next(folder.glob("venv/lib/*/site-packages")), "lent.pth", "\n".join(map(str, lines)))
    return folder / "venv/bin/python"


def python_on(platform, folder):
    imitation = f"import other_system; other_system.imitate({platform!r})"
    interpreter = environment(folder, Path(__file__).parent, imitation, f"import site; site.addsitedir('{LIBRARIES}')")
    options = {"cwd": folder, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
    return lambda *words: subprocess.run([interpreter, *words], **options)


def report_in(folder):
    return json.loads((folder / "out/report.json").read_text())


@on_both
def test_check_watch_and_the_plugin(platform, tmp_path):
    tests = """
import torchverdict
def test_check():
    assert torchverdict.check(torch.nn.Linear(2, 2), (torch.ones(2),), backend="aot_eager").verdict == "identical"
def test_watch():
    with torchverdict.watch("out"):
        call("in_block", 2)
"""
    write(tmp_path, "test_it.py", NAMED_CALLS + tests)
    there = python_on(platform, tmp_path)
    output = there("-m", "pytest", "--torchverdict", "test_it.py").stdout
    assert ("1 failed, 1 passed" in output, "BUG  test_it.py::test_watch" in output) == (True, True), output
    for form in ("--details", "--html", "--issue"):
        done = there("-m", "torchverdict", "report", "out", form, "-o", "-")
        assert (done.returncode, "in_block" in done.stdout, done.stderr) == (1, True, "")


@on_both
def test_run_follows_children_and_names_each_python_that_it_cannot_follow(platform, tmp_path):
    program = """
import subprocess, sys
subprocess.run([sys.executable, "child.py"])
for start in ([sys.executable], ["env", "-i", sys.executable], [sys.executable, "-S"]):
    subprocess.run([*start, "-c", "import time; time.sleep(1)"])
subprocess.run(["sleep", "1"])
"""
    write(tmp_path, "program.py", program)
    write(tmp_path, "child.py", NAMED_CALLS + "call('in_child', 2)")
    done = python_on(platform, tmp_path)(
        "-m", "torchverdict", "run", "--out", "out", "env", "venv/bin/python", "program.py"
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    report = report_in(tmp_path)
    assert [each["region"] for each in report["findings"]] == ["in_child"]
    assert [("could not be watched" in each, " -S " in each) for each in report["doubts"]] == [
        (True, False),
        (True, True),
    ]


@on_both
def test_a_right_script_is_harmless(platform, tmp_path):
    write(tmp_path, "program.py", NAMED_CALLS + "call('step', 1)")
    done = python_on(platform, tmp_path)("-m", "torchverdict", "run", "program.py")
    assert (done.returncode, done.stdout.split()[:1]) == (0, ["IDENTICAL"]), done.stderr


def test_a_process_that_says_that_it_starts_has_imported_no_json(tmp_path):
    words = ["venv/bin/python", "-c", "import sys; print('json' in sys.modules)"]
    assert python_on("darwin", tmp_path)("-m", "torchverdict", "run", "env", *words).stdout.startswith("False\n")


def test_ctrl_c_on_windows(tmp_path):
    program = f"import os\nfor each in (os.getppid(), os.getpid()):\n    os.kill(each, {signal.SIGINT:d})"
    write(tmp_path, "program.py", program)
    assert python_on("win32", tmp_path)("-m", "torchverdict", "run", "program.py").returncode == 130


def test_exec_on_windows_is_not_harmless(tmp_path):
    write(tmp_path, "program.py", NAMED_CALLS + "call('step', 1)\nos.execvp('true', ['true'])")
    done = python_on("win32", tmp_path)("-m", "torchverdict", "run", "--out", "out", "program.py")
    assert (done.returncode, "it called exec" in report_in(tmp_path)["summary"]) == (3, True)


def test_what_windows_cannot_do_ends_in_a_sentence(tmp_path):
    write(tmp_path, "program.py", "print('started')")
    there, saved = python_on("win32", tmp_path), ROOT / "tests/released/format-1-with-case"
    for words in (
        ["analyze", saved],
        ["analyze", saved, "--drift"],
        ["minify", saved],
        ["run", "--minify", "program.py"],
    ):
        done = there("-m", "torchverdict", *words)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
        assert "Windows cannot" in done.stderr


def test_on_macos_a_rerun_is_forked_before_torch_is_imported(tmp_path):
    write(tmp_path, "program.py", "import sys\nprint('torch' in sys.modules, file=open('seen', 'a'))")
    driver = """
    import os
    from torchverdict.processes.consent import Consent
    from torchverdict.processes.rerun import Reruns
    from torchverdict.results import Report
    with Reruns(Report(command=["program.py"], cwd=os.getcwd()), Consent(True), loud=False) as reruns:
        print(reruns.run(None).report.ending.exit_status)
    """
    done = python_on("darwin", tmp_path)(write(tmp_path, "driver.py", driver))
    assert (done.stdout, (tmp_path / "seen").read_text()) == ("0\n", "False\n"), done.stderr


@pytest.mark.slow
def test_an_environment_without_psutil_is_lent_the_commands(tmp_path):
    (lent := tmp_path / "lent").mkdir()
    for each in LIBRARIES.iterdir():
        if not each.name.startswith(("psutil", "torchverdict")):
            (lent / each.name).symlink_to(each)
    other = environment(tmp_path, lent)
    assert subprocess.run([other, "-c", "import psutil"], capture_output=True).returncode == 1
    write(tmp_path, "program.py", NAMED_CALLS + "call('step', 2)")
    done = command("run", "--out", "out", other, "program.py", cwd=tmp_path)
    assert (done.returncode, report_in(tmp_path)["doubts"]) == (1, []), done.stderr
    done = command("analyze", "out", "--python", other, cwd=tmp_path)
    assert (done.returncode, len(report_in(tmp_path)["findings"][0]["other_torches"])) == (1, 1), done.stderr
