"""`torchverdict run COMMAND` follows every Python process that the command starts."""

import json
import os
import signal
import socket
import sys
import sysconfig

import pytest
from support import NAMED_CALLS, command, flat, python, run_script, write

import torchverdict
from torchverdict.processes.census import Process
from torchverdict.processes.commands import other_than_python
from torchverdict.processes.job import report_of_job
from torchverdict.results import Ending, Finding, Region, Report, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict

WITH_OUR_PYTHON = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
NO_SUCH_PROCESS = 1 << 30


def run(folder, *words, env=WITH_OUR_PYTHON):
    done = command("run", "--out", "out", *words, cwd=folder, env=env)
    return done, json.loads((folder / "out" / "report.json").read_text())


def test_which_words_are_for_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "plain.sh", "ls")
    write(tmp_path, "strict", "#!/bin/sh -e\nls")
    write(tmp_path, "tool", "#!/usr/bin/env python\nprint()").chmod(0o755)
    write(tmp_path, "env/configuration.yaml", "")
    assert other_than_python(["plain.sh", "a"])[1:] == ["plain.sh", "a"]
    assert other_than_python(["strict"]) == ["/bin/sh", "-e", "strict"]
    assert [other_than_python(each) for each in (["tool"], ["-m", "x"])] == [None, None]
    assert [other_than_python([each]) for each in ("env", sys.executable)] == [["env"], [sys.executable]]
    with pytest.raises(torchverdict.TorchVerdictError, match="Cannot find the script nonesuch, or a command"):
        other_than_python(["nonesuch"])


def test_a_process_that_never_compiles_is_as_it_was(tmp_path):
    write(tmp_path, "own/sitecustomize.py", "MARK = 'own'")
    probe = """
    import json, os, sitecustomize, sys
    names = [name for name in sys.modules if name.split(".")[0] in ("torch", "torchverdict")]
    print(json.dumps([sitecustomize.MARK, sys.path, sys.argv, dict(os.environ), names]))
    """
    write(tmp_path, "probe.py", probe)
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "own")}
    done, report = run(tmp_path, sys.executable, "probe.py", "-x", env=variables)
    assert json.loads(done.stdout.splitlines()[0]) == json.loads(
        python("probe.py", "-x", cwd=tmp_path, env=variables).stdout
    )
    assert (done.returncode, report["launcher"][1:], os.listdir(tmp_path / "out")) == (
        3,
        ["probe.py", "-x"],
        ["report.json"],
    )


def test_children_however_they_are_started(tmp_path):
    program = """
def in_pool(_):
    call("in_pool", 1)
if __name__ == "__main__" and sys.argv[1:]:
    call("in_subprocess", 2)
elif __name__ == "__main__":
    started = subprocess.Popen([sys.executable, __file__, "child"], env={"PATH": os.environ["PATH"]})
    spawned = multiprocessing.get_context("spawn").Process(target=call, args=("spawned", 2))
    spawned.start()
    call("in_parent", 1)
    only_for_forks = torch.compile(torch.nn.Tanh(), backend="eager")
    if not (fork := os.fork()):
        only_for_forks(torch.ones(2))
        call("forked", 2)
        os._exit(0)
    os.waitpid(fork, 0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(in_pool, [0])
    list(torch.utils.data.DataLoader([1, 2], num_workers=1))
    spawned.join(), started.wait()
"""
    done, report = run_script(tmp_path, NAMED_CALLS + program)
    assert {each["region"] for each in report["findings"]} == {"in_subprocess", "spawned", "forked"}, done.stderr
    assert {each["name"]: each["calls_checked"] for each in report["regions"]} == dict.fromkeys(
        ["in_parent", "in_subprocess", "spawned", "forked", "in_pool", "Tanh"], 1
    )
    assert (done.returncode, report["processes"], report["doubts"], report["not_checked"]) == (1, 5, [], [])
    assert "(SpawnProcess-" in flat(done.stdout) and "(a fork)" in flat(done.stdout)


def test_children_that_posix_spawn_starts(tmp_path):
    program = """
import os, subprocess, sys
words = [sys.executable, "-c", "import os; print(os.system('printenv TORCHVERDICT_JOB'), flush=True)"]
subprocess.run([sys.executable, "child.py"], close_fds=False)
os.waitpid(os.posix_spawn(words[0], words, os.environb), 0)
os.waitpid(os.posix_spawnp("env", ["env", *words], {"PATH": os.environ["PATH"]}), 0)
"""
    write(tmp_path, "child.py", NAMED_CALLS + "call('in_child', 2)")
    done, report = run_script(tmp_path, program)
    assert ([each["region"] for each in report["findings"]], report["doubts"]) == (["in_child"], [])
    assert done.stdout.splitlines()[:4] == [str(tmp_path / "out"), "0"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the processes")
def test_children_that_died_or_could_not_be_watched_are_named(tmp_path):
    program = """
call("in_parent", 1)
for compiles in (True, False):
    if not (fork := os.fork()):
        compiles and call("in_fork", 1)
        os.kill(os.getpid(), 9)
    os.waitpid(fork, 0)
subprocess.run(["env", "-i", sys.executable, "-c", "import torch", "hidden"])
"""
    done, report = run_script(tmp_path, NAMED_CALLS + program)
    first, second, third = report["doubts"]
    assert (done.returncode, "(a fork) stopped early (SIGKILL)" in first, "(SIGKILL)" in second) == (3, True, True)
    assert "import torch hidden) may have compiled code, and could not be watched" in third


@pytest.mark.slow
def test_a_shell_script_that_replaces_the_python_path_is_followed_to_a_fix(tmp_path):
    program = """\
    import sys, torch

    def layer(x):
        return torch.relu(x * 2) + 1

    options = {"cpp.inject_relu_bug_TESTING_ONLY": sys.argv[1]}
    x = torch.randn(8)
    torch.testing.assert_close(torch.compile(layer, options=options)(x), layer(x))
    """
    write(tmp_path, "code/train.py", program)
    write(tmp_path, "job.sh", "set -e\ncd code\nPYTHONPATH=. python train.py accuracy\necho never")
    _, report = run(tmp_path, "--analyze", "--rerun", "job.sh")
    assert (report["launcher"], report["command"]) == (["job.sh"], ["train.py", "accuracy"])
    assert (report["cwd"], report["ending"]["kind"]) == (str(tmp_path / "code"), "assertion")
    (finding,) = report["findings"]
    assert (finding["source"]["line"], finding["workaround"]["verified"]) == (4, True)


FAULTY_ON_ONE_RANK = """
import torch
def backend(graph, _):
    factor = 1 + torch.distributed.get_rank()
    return lambda *inputs: [each * factor for each in graph(*inputs)]
class Model(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T
"""


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    return WITH_OUR_PYTHON | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def test_accelerate_launch(tmp_path):
    program = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
model = accelerator.prepare(torch.compile(Model(3, 2, bias=False), backend=backend))
accelerator.backward(model(torch.ones(4, 3)).sum())
accelerator.end_training()
"""
    write(tmp_path, "train.py", FAULTY_ON_ONE_RANK + program)
    variables = on_loopback()
    words = "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port".split()  # noqa: SIM905
    done, report = run(tmp_path, *words, variables["MASTER_PORT"], "train.py", env=variables)
    assert (done.returncode, report["ranks"], report["findings"][0]["ranks"]) == (1, 2, [1]), done.stderr
    assert (report["command"], report["regions"][0]["gradients_checked"], report["doubts"]) == (["train.py"], 2, [])


def test_lightning_with_two_processes(tmp_path):
    program = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.compile(Model(3, 2, bias=False), backend=backend)
    def training_step(self, batch, _):
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, barebones=True)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=2))
"""
    write(tmp_path, "train.py", FAULTY_ON_ONE_RANK + program)
    done, report = run(tmp_path, "train.py", env=on_loopback())
    assert (done.returncode, report["processes"], report["doubts"]) == (1, 2, []), done.stderr
    assert [len(each["processes"]) for each in report["findings"]] == [1, 1]
    assert report["regions"][0]["gradients_checked"] == 4


@pytest.mark.parametrize(
    ("ending", "differs", "process", "verdict"),
    [
        (Stop.FINISHED, False, {"has_exited": True}, "identical"),
        (Stop.FINISHED, False, {"status": 4}, "inconclusive"),
        (Stop.EXCEPTION, True, {"has_exited": True}, "inconclusive"),
        (Stop.ASSERTION, True, {"status": 1}, "rounding"),
        (Stop.ASSERTION, False, {"status": 1}, "inconclusive"),
        (Stop.RUNNING, False, {}, "inconclusive"),
        (Stop.RUNNING, False, {"status": -signal.SIGTERM}, "inconclusive"),
        (Stop.RUNNING, False, {"status": -signal.SIGTERM, "is_daemon": True}, "identical"),
    ],
)
def test_how_a_child_ended(tmp_path, ending, differs, process, verdict):
    job, findings = RunDirectory(tmp_path), [Finding(Verdict.ROUNDING, "It differs.")] * differs
    job.create_for_process().write_report(
        Report(findings, [Region("f", calls=1, calls_checked=1)], ending=Ending(ending))
    )
    own = Report(launcher=["job.sh"], ending=Ending(Stop.FINISHED))
    assert (
        report_of_job(job, own, 0, [Process(NO_SUCH_PROCESS, ["python"], folder="1", **process)], {}).verdict == verdict
    )
