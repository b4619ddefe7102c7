"""What released versions promised. Add to these lists and folders, and never change what is in them."""

import inspect
import json
from pathlib import Path

import pytest
from support import command, python

import torchverdict
from torchverdict import cli
from torchverdict.cases import manifest
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
CALLS = [
    ("check", ("model", (), {}), {"dynamic": True}),
    ("check", (), {"model": "model", "args": (), "kwargs": {}}),
    ("assert_compiles_correctly", (), {"model": "model", "args": (), "kwargs": {}, "dynamic": True}),
    ("watch", (), {}),
    ("watch", (), {"out": "DIR", "check_first": 1, "check_every": 1}),
    ("analyze", ("DIR", "python"), {}),
    ("analyze", (), {"directory": "DIR", "python": "python", "drift": True}),
    ("minify", (), {"directory": "DIR", "strict_accuracy": 1, "isolate": 0, "offload_to_disk": 1, "budget": 9}),
    ("analyze", ("report", ["python", "other"]), {"rerun": False}),
    ("minify", ("report",), {"rerun": False}),
    ("compare", ("reference", "candidate", (), {}), {}),
    ("compare", (), {"reference": "reference", "candidate": "candidate", "args": (), "kwargs": {}}),
    ("assert_equivalent", (), {"reference": "reference", "candidate": "candidate", "args": (), "kwargs": {}}),
]
COMMANDS = [
    "run --out DIR --analyze --minify --strict-accuracy --check-first 1 --check-every 1 script.py --flag",
    "run -m module --flag",
    "analyze DIR --python OTHER --drift",
    "minify DIR --strict-accuracy --no-isolate --offload-to-disk --budget 9",
    "selftest --device cuda",
    "selftest",
    "run torchrun --nproc-per-node 2 script.py",
    "analyze DIR --python ONE --python OTHER --no-rerun",
    "minify DIR --no-rerun",
    "run --analyze --minify --rerun script.py",
    "analyze DIR --rerun",
    "minify DIR --rerun",
    "run --no-analyze --no-minify --no-strict-accuracy script.py",
    "diff OLD NEW",
    *(f"report DIR --{form} -o FILE" for form in ("json", "details", "html", "issue")),
]


def holds(now, then):
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items() if key != "format")
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_run_directory_opens_whole(folder):
    assert holds(codec.encode(RunDirectory(folder).read_report()), json.loads((folder / "report.json").read_text()))
    for form in ("--details", "--html", "--issue"):
        done = command("report", folder, form, "-o", "-", cwd=folder)
        assert (done.returncode, "alpha" in done.stdout) == (1, True), done.stderr


def test_a_released_case_still_runs(tmp_path):
    directory = RunDirectory(Path(__file__).with_name("format-1-with-case"))
    done = python(*manifest.command(directory, directory.read_report().findings[0].case, None), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_report_has_its_details_and_its_directory(tmp_path):
    with torchverdict.watch(tmp_path / "out") as session:
        pass
    assert session.report.directory == tmp_path / "out"
    assert session.report.details.startswith("INCONCLUSIVE")


def test_the_present_format_has_such_a_folder():
    assert f"format-{codec.FORMAT}" in [folder.name for folder in FOLDERS]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_calls_keep_working(name, args, kwargs):
    assert name in torchverdict.__all__
    inspect.signature(getattr(torchverdict, name)).bind(*args, **kwargs)


@pytest.mark.parametrize("line", COMMANDS)
def test_flags_keep_working(line):
    assert callable(cli._parser().parse_args(line.split()).command)
