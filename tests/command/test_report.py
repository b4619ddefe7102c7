"""What the report says, and what the run directory holds."""

import json
import math

import pytest
import torch
from support import changed, command, first_output, flat

import torchverdict
from torchverdict import Report, Verdict, check
from torchverdict.reporters.text import render
from torchverdict.results import Ending, Finding, Region, Stop
from torchverdict.rundir.directory import RunDirectory


def wide_matmul(graph, _):
    return lambda *inputs: [y.float() for y in graph(*(each.double() for each in inputs))]


@pytest.fixture
def args():
    return torch.randn(200, 64) * 100, torch.randn(64, 50)


def test_a_harmless_report_explains_the_frightening_numbers(args):
    text = flat(check(lambda x, w: x @ w, args, backend=wide_matmul))
    assert text.startswith("ROUNDING Harmless")
    for part in (
        "Compiled is closer to float64.",
        "is on an element near zero",
        "comes with large values",
        "torch._dynamo.utils.same, given the float64 reference, says True.",
    ):
        assert part in text


def test_the_suggested_tolerance_passes_and_is_not_lavish(args):
    tolerance = check(lambda x, w: x @ w, args, backend=wide_matmul).findings[0].tolerance
    compiled, eager = (args[0].double() @ args[1].double()).float(), args[0] @ args[1]
    torch.testing.assert_close(compiled, eager, rtol=tolerance.rtol, atol=tolerance.atol)
    assert not torch.allclose(compiled, eager, rtol=tolerance.rtol, atol=tolerance.atol / 20)


def test_the_suggested_tolerance_leaves_room_for_an_element_that_cancels():
    x = 4 + torch.rand(8)
    report = check(lambda x: x * 1.1, x, backend=first_output(lambda y: y.nextafter(2 * y)))
    assert report.findings[0].tolerance.atol == pytest.approx(4e-6)


def test_a_lost_nan_is_not_called_equally_close():
    x = torch.tensor([1.0, math.nan])
    text = flat(check(lambda x: x * 0, x, backend=first_output(torch.nan_to_num)))
    assert ("equally close" in text, "leaves out the elements where the reference is NaN" in text) == (False, True)


def test_the_figures_of_a_bug():
    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    finding = check(lambda x: x * 2, x, backend=first_output(lambda y: changed(y, (1, 1), 10.0))).findings[0]
    measured = finding.differences[0].measurements
    assert vars(measured.largest_absolute) == {"index": [1, 1], "eager": 6.0, "compiled": 10.0, "reference": 6.0}
    assert (measured.eager_error.rms, measured.compiled_error.rms, measured.differing) == (0, 2, 1)
    assert (finding.top1_changed, finding.top1_rows, finding.torch_same, finding.tolerance) == (1, 2, False, None)


@pytest.fixture
def saved_run(tmp_path):
    table = torch.arange(12.0).view(3, 4)
    with (
        torch._dynamo.config.patch(recompile_limit=5),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torchverdict.watch(tmp_path) as session,
    ):
        torch.compile(lambda x: x + 1, backend="eager")(torch.randn(99))
        compiled = torch.compile(
            lambda table, column, gain: table.mul_(gain) + column, backend=first_output(lambda y: y * math.nan)
        )
        compiled(table, table[:, 1:2], 2)
    return session.report


def test_a_run_directory_reads_back_whole(saved_run, tmp_path):
    assert repr(RunDirectory(tmp_path).read_report()) == repr(saved_run)
    done = command("report", ".", "--json", cwd=tmp_path)
    data = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, data["format"], data["verdict"]) == (1, 1, "bug")
    assert {"verdict", "summary", "stage", "ops", "source", "cause", "workaround"} <= data["findings"][0].keys()
    assert command("report", ".", cwd=tmp_path).stdout.startswith("BUG")


def test_settings_are_saved_as_text(saved_run):
    settings = saved_run.findings[0].settings
    assert (settings["torch._dynamo.config.recompile_limit"], settings["torch.backends.mkldnn.enabled"]) == (
        "5",
        "False",
    )


def test_inputs_are_saved_as_they_were_before_the_call(saved_run, tmp_path):
    manifest = json.loads((tmp_path / saved_run.findings[0].inputs).read_text())
    table, column = manifest["tensors"]["table"], manifest["tensors"]["column"]
    data = torch.frombuffer(bytearray((tmp_path / column["file"]).read_bytes()), dtype=getattr(torch, column["dtype"]))
    assert data.as_strided(column["shape"], column["strides"], column["offset"]).tolist() == [[1], [5], [9]]
    assert (table["storage"], manifest["other_arguments"]) == (column["storage"], {"gain": "2"})
    assert len(list(tmp_path.glob("tensors/*"))) == 1


def test_findings_come_worst_first_then_earliest():
    report = Report(ending=Ending(Stop.FINISHED))
    for order, verdict in enumerate(["rounding", "bug", "unspecified", "inconclusive", "bug"]):
        report.add(Finding(Verdict(verdict), "", order=order))
    assert [finding.order for finding in report.findings] == [1, 4, 3, 2, 0]


def test_a_run_that_never_ended_is_not_harmless():
    assert Report(regions=[Region("f", calls=1, calls_checked=1)]).verdict == "inconclusive"


def test_the_programs_text_cannot_act_on_the_terminal():
    text = render(Report(ending=Ending(Stop.EXCEPTION, "\x1b[2Jgone\r")))
    assert ("\x1b" in text, "\\x1b[2Jgone" in text) == (False, True)


def test_calls_with_one_verdict_make_one_finding_that_suits_them_all():
    compiled = torch.compile(lambda x, w: x @ w, backend=wide_matmul)
    with torchverdict.watch() as session:
        for scale in (1, 1000, 1):
            compiled(torch.randn(10, 64) * scale, torch.randn(64, 5))
    (finding,) = session.report.findings
    assert (finding.calls, finding.call, finding.top1_rows, finding.tolerance.atol > 1e-4) == (3, 2, 30, True)
