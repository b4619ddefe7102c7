"""`torchverdict report` in every form, also on a folder that cannot be trusted."""

import dataclasses
import json
import math
import os
import shutil

import pytest
from support import flat, python

from torchverdict.cli import main
from torchverdict.reporters import command as report_command
from torchverdict.reporters import files
from torchverdict.results import Source
from torchverdict.rundir.directory import PATCH, REPRO

FORMS = [[], *([f"--{name}"] for name in report_command.FORMS)]


@pytest.fixture
def show(directory, capsys):
    def show(*words):
        status = main(["report", directory.given, *map(str, words)])
        return (status, *capsys.readouterr())

    return show


@pytest.fixture
def everything(show):
    def everything():
        results = [show(*form, "-o", "-") for form in FORMS]
        assert [(status, error) for status, _, error in results] == [(1, "")] * len(FORMS)
        return "".join(text for _, text, _ in results)

    return everything


def test_the_page_goes_into_the_run_directory(show, directory):
    page = directory.path / "report.html"
    assert show("--html") == (1, f"{page}\n", "")
    assert page.read_text().startswith("<!doctype html>")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_form_goes_to_a_file_or_to_stdout(show, directory, tmp_path, form):
    assert show(*form, "-o", tmp_path / "copy") == (1, f"{tmp_path / 'copy'}\n", "")
    assert show(*form, "-o", "-") == (1, (tmp_path / "copy").read_text(), "")
    assert not (directory.path / "report.html").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("none/a", "Cannot write"), ("repro", "Cannot write"), ("report.json", "the run itself")]
)
def test_an_output_that_cannot_be_written(show, directory, name, message):
    before = {path: path.is_file() and path.read_bytes() for path in directory.path.iterdir()}
    status, text, error = show("--html", "-o", directory.path / name)
    assert (status, text, message in error, error.count("\n")) == (2, "", True, 1)
    assert {path: path.is_file() and path.read_bytes() for path in directory.path.iterdir()} == before


def test_no_form_imports_torch(directory):
    program = f"""if True:
        import sys
        from torchverdict.cli import main
        statuses = [main(["report", ".", *form]) for form in {FORMS}]
        print(statuses, "torch" in sys.modules)
    """
    assert python("-c", program, cwd=directory.path).stdout.endswith(f"{[1] * len(FORMS)} False\n")


@pytest.mark.parametrize("words", [[], ["-o", "report.html"]])
def test_the_page_is_not_written_through_a_link(show, directory, tmp_path, monkeypatch, words):
    monkeypatch.chdir(directory.path)
    (outside := tmp_path / "outside").write_text("mine")
    (page := directory.path / "report.html").symlink_to(outside)
    show("--html", *words)
    assert (outside.read_text(), page.is_symlink(), "BUG" in page.read_text()) == ("mine", False, True)


@pytest.mark.parametrize("trap", ["link", "linked folder", "pipe", "huge"])
def test_nothing_outside_is_read(everything, report, directory, tmp_path, with_each, trap):
    (outside := tmp_path / "outside").mkdir()
    (secret := outside / "repro.py").write_text("password\n" * 20)
    report = with_each(report, Source, lambda source: dataclasses.replace(source, file=str(secret)))
    report.findings[0].inputs, report.findings[0].repro.data = str(secret), ["../../outside/repro.py"]
    directory.write_report(report)
    directory.remove(REPRO)
    directory.remove(PATCH)
    (directory.path / PATCH).symlink_to(secret)
    if trap == "link":
        (directory.path / REPRO).symlink_to(secret)
    elif trap == "linked folder":
        shutil.rmtree(directory.path / "repro")
        (directory.path / "repro").symlink_to(outside)
    elif trap == "pipe":
        os.mkfifo(directory.path / REPRO)
    else:
        directory.write(REPRO, b"password" * 200_000)
    text = everything()
    assert ("password" in text, "git apply" in text, text.count(files.NO_REPRO_TEXT)) == (False, False, 2)


def test_no_text_can_act_on_a_terminal(everything, report, directory, with_each):
    controls = "\x1b[2J\x9b\r\0\u202e\ud800"
    directory.write_report(with_each(report, str, lambda text: text + controls))
    directory.write(REPRO, controls.encode(errors="surrogatepass"))
    text = everything()
    assert (text.replace("\n", "").isprintable(), "&#8238;" in text, r"\x1b[2J" in text) == (True, False, True)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((float, each) for each in (math.nan, math.inf, -math.inf, 0.0, -1.0, 5e-324, 1.7e308)),
        *((int, each) for each in (0, -1, 2**63 - 1)),
        (str, ""),
    ],
)
def test_any_values_can_be_shown(everything, report, directory, with_each, kind, value):
    for stride in (1, 2, 3):
        turns = iter(range(10**9))
        directory.write_report(with_each(report, kind, lambda old: old if next(turns) % stride else value))  # noqa: B023
        paths = [part.partition('"')[0] for part in everything().split(' d="')[1:]]
        assert not any("nan" in path or "inf" in path for path in paths)


def test_lists_of_any_length_can_be_shown(everything, report, directory):
    measured = report.findings[0].differences[0].measurements
    measured.shape, measured.map.rows[1], measured.histogram.compiled.bins = [2**62] * 300, "?" * 70, [1]
    report.drift.compiled, report.drift.nudged = [1.0], [[], [math.nan] * 99]
    directory.write_report(report)
    assert "Errors against float64" in everything()
    for part in (measured, measured.map, report.drift, report.findings[0].excerpt, report.findings[0].analysis):
        vars(part).update({name: [] for name, value in vars(part).items() if isinstance(value, list)})
    directory.write_report(report)
    assert "Where the elements differ" not in everything()


def test_the_json_has_the_pictures(show):
    measured = json.loads(show("--json")[1])["findings"][0]["differences"][0]["measurements"]
    assert (measured["map"]["rows"][0], measured["histogram"]["compiled"]["not_finite"]) == ("..0.....", 1)


def test_only_buffers_that_went_into_a_ruling_are_called_checked(show, report, directory):
    rows = report.findings[0].analysis.trace.intermediates
    for row in rows[:3]:
        row.local_verdict = None
    rows[0].is_partial_result = True
    directory.write_report(report)
    assert "of the kernels that use them: 1. Not checked: 2." in flat(show("--details")[1])


@pytest.mark.parametrize(
    ("trap", "message"),
    [("link", "is a link"), ("pipe", "not a run directory"), ("number", "is damaged"), ("key", "is damaged")],
)
def test_a_report_file_that_cannot_be_used_gives_one_line(show, directory, tmp_path, trap, message):
    path = directory.path / "report.json"
    data = json.loads(path.rename(tmp_path / "outside").read_text())
    if trap == "link":
        path.symlink_to(tmp_path / "outside")
    elif trap == "pipe":
        os.mkfifo(path)
    elif trap == "number":
        path.write_text(json.dumps(data | {"drift": data["drift"] | {"eager": [10**400]}}))
    else:
        path.write_text(json.dumps(data | {"environment": {"\x1b[2J\n": 1}}))
    status, text, error = show("--html")
    assert (status, text, message in error, error.rstrip().isprintable()) == (2, "", True, True)
