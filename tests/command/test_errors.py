"""Each mistake gives one line, exit status 2, and overwrites nothing."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from support import command, python, run_script, write

from torchverdict import Report, TorchVerdictError
from torchverdict.compat import probes
from torchverdict.rundir.directory import RunDirectory


def the_message(done):
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere.py"], "Cannot find the script nowhere.py."),
        (["broken.py"], "broken.py, line 2 has a syntax error"),
        (["-m", "broken"], "broken.py, line 2 has a syntax error"),
        (["-m", "nowhere"], "Cannot run -m nowhere: No module named nowhere."),
        (["."], "is a folder with no __main__.py"),
        ([], "Name the program to run"),
    ],
)
def test_a_program_that_cannot_start(tmp_path, words, message):
    write(tmp_path, "broken.py", "x = 1\ndef (")
    assert message in the_message(command("run", "--out", "out", *words, cwd=tmp_path))
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("out/notes.txt", "holds other files"), ("out/report.json", "holds an earlier run"), ("out", "is a file")],
)
def test_an_out_folder_that_is_in_use(tmp_path, name, message):
    precious = write(tmp_path, name, "mine")
    write(tmp_path, "program.py", "open('ran', 'w')")
    assert message in the_message(command("run", "--out", "out", "program.py", cwd=tmp_path))
    assert (precious.read_text(), (tmp_path / "ran").exists()) == ("mine", False)


def test_no_compiler_even_if_the_script_swallows_the_error(tmp_path):
    source = "import torch\ntry:\n    torch.compile(lambda x: x + 1)(torch.ones(2))\nexcept Exception:\n    pass"
    environment = os.environ | {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    assert "no working C++ compiler" in the_message(run_script(tmp_path, source, env=environment)[0])


def test_a_torch_that_is_too_old(tmp_path):
    write(tmp_path, "torch/__init__.py", "__version__ = '2.9.1+cpu'")
    assert "torch 2.9.1+cpu is too old" in the_message(run_script(tmp_path, "import torch")[0])


def test_versions_are_compared_as_numbers():
    for version in ("2.10.0a0+git1234", "2.100.0", "3.0.0.dev20270101"):
        assert probes.verify_version(version) is None


def test_a_private_name_that_torch_has_moved(monkeypatch):
    monkeypatch.delattr(torch._dynamo.utils, "same")
    with pytest.raises(TorchVerdictError, match=r"has no torch\._dynamo\.utils\.same"):
        probes.verify.__wrapped__()


@pytest.mark.parametrize("room", [0, 700, 20_000], ids=["none", "for a first report", "for reports but not tensors"])
def test_a_full_disk(tmp_path, room):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    source = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(100_000))"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done, _ = run_script(tmp_path, source, preexec_fn=limit_file_size, env=environment)
    assert "Cannot write" in the_message(done)
    assert not list(tmp_path.glob("out/**/*.partial"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: json.dumps(data)[:40], "is damaged"),
        (lambda data: "[]", "is damaged: it has no format number"),
        (lambda data: json.dumps(data | {"findings": [{}]}), "is damaged: report.findings[0].advice is missing"),
        (lambda data: json.dumps(data | {"regions": 3}), "is damaged: report.regions has an invalid value"),
        (lambda data: json.dumps(data | {"format": 2}), "has format 2, and this torchverdict reads up to 1"),
    ],
)
def test_a_damaged_or_newer_run_directory(tmp_path, damage, message):
    RunDirectory(tmp_path).write_report(Report())
    path = tmp_path / "report.json"
    path.write_text(damaged := damage(json.loads(path.read_text())))
    assert message in the_message(command("report", ".", cwd=tmp_path))
    assert path.read_text() == damaged


def test_a_folder_that_is_no_run_directory(tmp_path):
    assert "has no report.json" in the_message(command("report", ".", cwd=tmp_path))


def test_help_and_report_do_not_import_torch(tmp_path):
    RunDirectory(tmp_path).write_report(Report())
    for words in (["--help"], ["report", "."]):
        imports = python("-X", "importtime", "-m", "torchverdict", *words, cwd=tmp_path).stderr
        assert "torchverdict.cli" in imports
        assert " torch\n" not in imports


def test_a_reader_that_goes_away(tmp_path):
    RunDirectory(tmp_path).write_report(Report())
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "torchverdict", "report", tmp_path]
    assert subprocess.run(words, stdout=writing, stderr=subprocess.PIPE).stderr == b""
    os.close(writing)
