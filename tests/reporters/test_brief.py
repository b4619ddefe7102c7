"""The report on one screen. UPDATE_SNAPSHOTS=1 writes the files in `snapshots` anew."""

import copy
import os
from pathlib import Path

import pytest
from support import flat

from torchverdict.reasons import Detail, Doubt, Fault, Free, Rounding, Skipped
from torchverdict.reporters.text import render
from torchverdict.results import (
    Choices,
    Difference,
    Distance,
    Element,
    Ending,
    Finding,
    KernelCheck,
    Measurements,
    Region,
    Report,
    Source,
    Stop,
    Tolerance,
)
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Evidence

SNAPSHOTS = Path(__file__).parent / "snapshots"
ROUNDS = Rounding.KERNEL_BY_KERNEL(precision="bfloat16")


def run_with(*reasons_of_each, **fields):
    report = Report(ending=Ending(Stop.FINISHED), command=["train.py"], cwd="/project")
    report.regions = [Region("GPT", calls=200, calls_checked=12, calls_left_out=188, gradients_checked=12)]
    report.regions[0].calls_with_gradients = 12
    element = Element([3, 7], 2.5, 2.515625, 2.507)
    measured = Measurements("bfloat16", [4, 8], 9, 0.7, Distance(0.02, 4e-3), Distance(0.01, 3e-3), element, element)
    found = [
        Difference.of(Evidence("output[0]", each), None if each[0].is_a(Free) else measured) for each in reasons_of_each
    ]
    if found:
        summary = f"In compiled GPT, logits {found[0].reason}."
        finding = Finding(found[0].verdict, summary, "GPT", differences=found, names={"output[0]": "logits"}, **fields)
        finding.called_from, finding.reasons = Source("/project/train.py", 31), found[0].reasons
        report.add(finding)
    return report


def rounding():
    choices = Choices("argmax", "logits", Source("/project/train.py", 33), 96, 2, 0.0078, 0.017, 5, are_tokens=True)
    return run_with([ROUNDS], tolerance=Tolerance(0.016, 0.02), kernels=KernelCheck(92, 92, 1e-5), choices=choices)


def stopped_child():
    report = rounding()
    report.add_doubt(Doubt.PROCESS_STOPPED(process="77 (python eval.py)", how="SIGKILL"))
    return report


RUNS = {
    "identical": run_with,
    "rounding": rounding,
    "dropout": lambda: run_with(
        [Free.RANDOM(are_masks=True)], [ROUNDS, Detail.SAME_DRAWS()], kernels=KernelCheck(90, 92, 1e-5), resolution=0.04
    ),
    "ties": lambda: run_with([Free.CHOICE(freedoms=["ties"])]),
    "bug": lambda: run_with([Fault.OUTSIDE_ALLOWANCE(outside=9, total=32, precision="bfloat16", excess=5100)]),
    "inconclusive": lambda: run_with([Doubt.AMPLIFIED(cause="conditioning")]),
    "stopped_child": stopped_child,
}


def assert_matches_snapshot(name, text):
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text + "\n")
    assert text + "\n" == path.read_text()


@pytest.mark.parametrize("name", RUNS)
def test_each_verdict(name):
    assert_matches_snapshot(name, render(RUNS[name](), RunDirectory("runs/1")))


def test_an_analysed_bug(report, directory, monkeypatch):
    monkeypatch.chdir(directory.path.parent)
    report.drift = None
    text = render(report, RunDirectory("run"))
    assert_matches_snapshot("analysed_bug", text.replace(str(directory.path), "/runs/1"))


@pytest.mark.parametrize("width", [80, 100])
@pytest.mark.parametrize("name", ["identical", "rounding", "dropout", "ties"])
def test_a_harmless_run_fits_ten_lines_and_still_says_that_things_were_not_checked(name, width):
    report = RUNS[name]()
    for n in range(5):
        report.note(Skipped.OPERATORS(region="GPT", phase="forward", precision="bfloat16", ops=[f"aten.op{n}"]))
    lines = render(report, RunDirectory("runs/1"), width=width).split("\n")
    assert len(lines) <= 10
    assert "Not checked In GPT, forward: faults" in flat("\n".join(lines))
    assert all(f"aten.op{n}" in render(report, details=True) for n in range(5))


def test_an_untested_device_is_named_however_much_else_there_is():
    report = RUNS["dropout"]()
    report.note(Skipped.RANDOM_BRANCH(region="GPT"))
    report.note(Skipped.UNTESTED_DEVICE(kind="cuda", device="cuda"))
    text = render(report, RunDirectory("runs/1"))
    assert (text.count("\n") < 10, text.count("torchverdict selftest --device cuda")) == (True, 1)


@pytest.mark.parametrize("width", [80, 100])
def test_many_faults_and_a_long_fix_fit_24_lines(report, directory, width):
    first, report.drift = report.findings[0], None
    first.analysis.culprits *= 3
    first.workaround.code = "\n".join(f"line_{n} = {n}" for n in range(9))
    for n in range(1, 9):
        report.add(other := copy.deepcopy(first))
        other.call = other.order = n + 1
    text = render(report, directory, width=width)
    assert text.count("\n") < 24
    assert all(f"\n  {label} " in text for label in ("Place", "Cause", "Fix", "Also", "Not checked", "Patch"))
    details = render(report, directory, details=True)
    assert (details.count("line_8 = 8"), "call 9" in details) == (9, True)


def test_only_the_masks_are_said_to_differ_if_nothing_else_is_free():
    report = run_with([Free.RANDOM(are_masks=True)], [Free.CHOICE(freedoms=["ties"])])
    assert ("dropout" in render(report), "ranked in any order" in flat(render(report))) == (False, True)


def test_gradients_that_differ_much_more_than_the_results_are_shown():
    report = rounding()
    backward = copy.deepcopy(report.findings[0])
    backward.phase, backward.tolerance, backward.differences[0].name = (
        "backward",
        Tolerance(0.016, 0.4),
        "the gradient of x",
    )
    backward.differences[0].measurements.largest_absolute = Element([0], 2.5, 2.75, 2.6)
    report.add(backward)
    text = " ".join(render(report).split())
    assert ("The gradient of x differs by up to 0.25" in text, "atol=0.02) # gradients: 0.4" in text) == (True, True)


def test_dropout_comes_before_strides_and_figures_from_the_same_masks_say_so():
    layout = Free.LAYOUT(compiled="(1, 4)", eager="(8, 1)")
    report = run_with([layout], [Free.RANDOM(are_masks=True)], [ROUNDS, Detail.SAME_DRAWS()], drew_other_numbers=True)
    report.findings[0].choices = rounding().findings[0].choices
    text = " ".join(render(report).split())
    assert ("the dropout masks differ" in text, "strides" in text) == (True, False)
    assert "With the same random numbers, argmax of logits" in text
