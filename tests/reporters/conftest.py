"""Reports built by hand, with everything in them that a report can hold."""

import dataclasses

import pytest

from torchverdict.results import (
    Analysis,
    Culprit,
    Difference,
    DifferenceMap,
    Distance,
    Drift,
    Effect,
    Element,
    Ending,
    ErrorCounts,
    Excerpt,
    Experiment,
    Finding,
    Histogram,
    Intermediate,
    Measurements,
    OtherTorch,
    Region,
    Report,
    Repro,
    Source,
    Stop,
    Timing,
    Trace,
    Workaround,
)
from torchverdict.rundir.directory import PATCH, REPRO, RunDirectory
from torchverdict.verdict import Verdict

FILE = "/home/ada/project/model.py"


def make_trace(length, wrong):
    """One kernel is wrong, and those after it inherit its error."""
    rows = []
    for n in range(length):
        place = Source(FILE, 10 + n % 3, f"blocks.{n // 3}")
        row = Intermediate("forward 1", f"buf{n}", "cpp_fused_add", ["aten.add"], place, "float32", [4, 8], 2.0)
        row.eager_error, row.allowance, row.local_error = 2e-7 * (n + 1) ** 0.5, 4e-6, 0.2 if n == wrong else 1e-7
        row.compiled_error = row.difference = 0.2 if n >= wrong else 1.1 * row.eager_error
        row.local_verdict = Verdict.BUG if n == wrong else Verdict.ROUNDING
        rows.append(row)
    return Trace(rows, matches_real_run=True)


def make_finding(intermediates):
    element = Element([1, 2], 1.0, 1.5, 1.0)
    measured = Measurements("float32", [4, 8], 9, 2.0, Distance(2e-7, 1e-7), Distance(0.5, 0.18), element, element)
    measured.map = DifferenceMap(["..0.....", "7.0...7.", "..1.....", "7.!....8"], 0)
    measured.histogram = Histogram(-26, 7, ErrorCounts(4, [28, 0, 0, 0], 0), ErrorCounts(3, [25, 0, 0, 3], 1))
    trace = make_trace(intermediates, wrong := intermediates * 3 // 5)
    source = trace.intermediates[wrong].source
    experiments = [
        Experiment("stopping after the decompositions", Effect.CURES),
        Experiment("pattern_matcher=False", Effect.CURES),
        Experiment("epilogue_fusion=False", Effect.NONE),
    ]
    cause = "Inductor's pattern addmm rewrites aten.add wrongly."
    culprit = Culprit("inductor", cause, ["aten.add"], source, "x = x + y", "void kernel() {\n\tout[0] = 1;\n}")
    return Finding(
        Verdict.BUG,
        "In compiled Model, output has 4 of 32 elements outside what float32 rounding can explain.",
        "Model",
        ranks=[0, 2],
        source=source,
        excerpt=Excerpt(source.line - 1, ["    y = self.mix(x)", "    x = x + y", "", "    return x"]),
        called_from=Source(FILE, 40),
        differences=[Difference("output", Verdict.BUG, "has 4 of 32 elements outside the allowance", measured)],
        torch_same=False,
        settings={"torch._dynamo.config.recompile_limit": "5"},
        stage="inductor",
        ops=["aten.add"],
        cause=cause,
        analysis=Analysis([dataclasses.replace(culprit, experiments=experiments)], trace, notes=["One note."]),
        workaround=Workaround('options={"pattern_matcher": False}', True, "Set it.", "It is gone.", Timing(1, 0.5)),
        repro=Repro(True, True, 3, 2, 32, depends_on=["alpha"], nearest_passing="import torch  # passes\n"),
        other_torches=[OtherTorch("/home/ada/newer/bin/python", "2.14.1", True, "It is rounding there.")],
    )


def make_report(intermediates):
    losses = [2 / (n + 1) ** 0.5 for n in range(40)]
    compiled, *nudged = ([loss + step * n for n, loss in enumerate(losses)] for step in (4e-3, 1e-7, -3e-7))
    return Report(
        [make_finding(intermediates)],
        [Region("Model", Source(FILE, 5), {"backend": "inductor"}, calls=2, calls_checked=1, calls_left_out=1)],
        ["In Model: a sparse tensor."],
        Ending(Stop.ASSERTION, "AssertionError: not close", Source(FILE, 41), 1),
        command=["model.py"],
        cwd="/home/ada/project",
        environment={"torch": "2.13.0+cpu", "cpu_capability": "AVX2"},
        ranks=4,
        drift=Drift(losses, compiled, nudged, False, "Compiled strays further than rounding does."),
    )


@pytest.fixture(name="make_report")
def report_maker():
    return make_report


@pytest.fixture
def report():
    return make_report(intermediates=30)


@pytest.fixture
def directory(report, tmp_path):
    directory = RunDirectory.create(tmp_path / "run")
    directory.write_report(report)
    directory.write(REPRO, b"import torch\n\nx = torch.ones(4, 8) / 2\n")
    directory.write(PATCH, b"")
    return directory


@pytest.fixture
def with_each():
    """`with_each(value, kind, change)` is a copy in which everything of exactly that type is changed."""

    def changed(value, kind, change):
        if dataclasses.is_dataclass(value):
            value = type(value)(**{name: changed(each, kind, change) for name, each in vars(value).items()})
        elif isinstance(value, list):
            value = [changed(each, kind, change) for each in value]
        elif isinstance(value, dict):
            value = {changed(key, kind, change): changed(each, kind, change) for key, each in value.items()}
        return change(value) if type(value) is kind else value

    return changed
