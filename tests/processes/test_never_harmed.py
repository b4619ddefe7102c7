"""Under `run` the program gets its signals and runs to its end, and no finding is lost. Real processes throughout."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import NAMED_CALLS, command, flat, run_script, write

from torchverdict.processes.endings import finish_report
from torchverdict.results import Finding, Report, Stop
from torchverdict.verdict import Verdict

SAVING = """
import os, signal, sys, time
def save(number, _):
    os.write(1, b"begins %d\\n" % number)
    time.sleep(0.8)
    os.write(1, b"saved\\n")
for name in sys.argv[1:]:
    signal.signal(getattr(signal, name), save)
print("ready", flush=True)
sys.stdin.read()
"""


def started(folder, *words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    words = [sys.executable, "-m", "torchverdict", "run", "--out", "out", *words]
    return subprocess.Popen(words, cwd=folder, text=True, start_new_session=True, **pipes)


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["to the whole job", "to the command alone"])
def test_each_signal_arrives_once_and_its_handler_gets_its_time(tmp_path, send):
    names = ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGTERM", "SIGINT"]
    write(tmp_path, "program.py", SAVING)
    with started(tmp_path, "program.py", *names) as job:
        assert job.stdout.readline() == "ready\n"
        for number in (getattr(signal, name) for name in names):
            send(job.pid, number)
            assert [job.stdout.readline(), job.stdout.readline()] == [f"begins {int(number)}\n", "saved\n"]
        assert job.communicate(timeout=120)[0].startswith("INCONCLUSIVE")
    assert json.loads((tmp_path / "out/report.json").read_text())["ending"]["kind"] == "finished"


@pytest.mark.parametrize(
    ("received", "status", "kind"),
    [
        (signal.SIGUSR1, 0, Stop.FINISHED),
        (signal.SIGUSR1, -signal.SIGUSR1, Stop.INTERRUPT),
        (signal.SIGHUP, 128 + signal.SIGHUP, Stop.INTERRUPT),
        (signal.SIGUSR1, -signal.SIGSEGV, Stop.CRASH),
        (signal.SIGTERM, -signal.SIGSEGV, Stop.CRASH),
        (signal.SIGTERM, 0, Stop.INTERRUPT),
    ],
)
def test_a_signal_that_the_program_survived_is_not_how_it_ended(received, status, kind):
    finish_report(report := Report(), status, [received])
    assert report.ending.kind is kind


@pytest.mark.parametrize(("region", "findings"), [(0, 1), (1, 2)])
def test_a_crash_is_a_finding_of_its_own_unless_its_function_was_wrong_before(region, findings):
    report = Report([Finding(Verdict.BUG, "Wrong.")], if_crashed=Finding(Verdict.BUG, "Crashes.", region_number=region))
    finish_report(report, -signal.SIGSEGV)
    assert len(report.findings) == findings


@pytest.mark.parametrize(
    "trouble",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.RLIM_INFINITY))",
        "shutil.rmtree('out')",
    ],
    ids=["a full disk", "a removed run directory"],
)
def test_a_run_directory_that_cannot_be_written_ends_only_the_watching(tmp_path, trouble):
    program = f"""
if not (fork := os.fork()):
    call("in_fork", 3)
    os._exit(0)
os.waitpid(fork, 0)
call("before", 2)
{trouble}
print(call("afterwards", 1).shape, call("later", 1).shape)
"""
    done, _ = run_script(tmp_path, NAMED_CALLS + program)
    assert (done.returncode, done.stdout.startswith("torch.Size([3]) torch.Size([3])\nBUG")) == (2, True), done.stderr
    assert (" before" in done.stdout, " in_fork" in done.stdout) == (True, True)
    assert (done.stderr.count("no longer watched"), "Traceback" in done.stderr) == (1, False)


def test_a_child_process_of_a_compiled_function_is_started_once(tmp_path):
    program = """
def step(x):
    subprocess.run("echo >> log", shell=True)
    return x + 1
torch.compile(step, backend="eager")(torch.ones(1))
"""
    done, _ = run_script(tmp_path, NAMED_CALLS + program)
    assert (done.returncode, (tmp_path / "log").read_text()) == (0, "\n")


def test_a_failed_import_of_ours_ends_only_the_watching(tmp_path):
    program = "sys.modules['torchverdict.watching.watcher'] = None\nprint(call('step', 1).shape)"
    done, _ = run_script(tmp_path, NAMED_CALLS + program)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "torch.Size([3])\n", False)
    assert "Watching failed with ModuleNotFoundError" in done.stderr.splitlines()[-1]


def test_findings_survive_any_chain_of_exec_fork_and_crash(tmp_path):
    program = """
stage, *later = sys.argv[1:] or ["first", "second", "third"]
call(stage, 1 if stage == "first" else 2)
if stage == "third" and not os.fork():
    call("forked", 2)
    os.execv("/bin/true", ["true"])
if later:
    os.execvpe(sys.executable, [sys.executable, __file__, *later], {"PATH": os.environ["PATH"]})
os.wait()
os.abort()
"""
    done, report = run_script(tmp_path, NAMED_CALLS + program)
    assert {each["region"] for each in report["findings"]} == {"second", "third", "forked"}, done.stderr
    assert (done.returncode, report["ending"]["detail"], report["doubts"]) == (1, "SIGABRT", [])


def test_a_right_program_that_replaces_itself_is_harmless(tmp_path):
    program = "call('step', 1)\nif not sys.argv[1:]:\n    os.execv(sys.executable, [sys.executable, __file__, 'again'])"
    done, report = run_script(tmp_path, NAMED_CALLS + program)
    assert (done.returncode, report["regions"][0]["calls_checked"]) == (0, 2), done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the processes")
def test_a_program_that_becomes_one_that_cannot_be_watched_is_not_harmless(tmp_path):
    program = "call('step', 1)\nos.execvp('env', ['env', '-i', sys.executable, '-c', 'import torch'])"
    done, report = run_script(tmp_path, NAMED_CALLS + program)
    assert (done.returncode, "could not be watched" in report["summary"]) == (3, True)


def test_a_childs_finding_is_shown_after_run_itself_was_killed(tmp_path):
    write(tmp_path, "program.py", NAMED_CALLS + "call('step', 2)\nprint('ready', flush=True)\nsys.stdin.read()")
    with started(tmp_path, "sh", "-c", f"{sys.executable} program.py; true") as job:
        assert job.stdout.readline() == "ready\n"
        os.killpg(job.pid, signal.SIGKILL)
    done = command("report", "out", cwd=tmp_path)
    assert (done.returncode, "compiled step" in flat(done.stdout)) == (1, True)
