"""report.json can gain fields, and has codes beside its text."""

import dataclasses
import json

import pytest
import torch
from support import ROOT, codes, first_output

import torchverdict
from torchverdict.experiments.answers import Symptom
from torchverdict.reporters import issue
from torchverdict.results import Difference, Finding, Report
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RunDirectory


@pytest.fixture
def released():
    return json.loads((ROOT / "tests/released/format-1/report.json").read_text())


def test_a_field_that_is_added_needs_no_migration(released):
    @dataclasses.dataclass
    class Later(Report):
        _: dataclasses.KW_ONLY
        resolution: float = 0.5

    assert codec.typed(Later, released, "report").resolution == 0.5


def test_a_report_that_has_lost_its_findings_is_damaged_and_not_harmless(released):
    del released["findings"]
    with pytest.raises(ValueError, match=r"report\.findings is missing"):
        codec.decode(released)


def test_fields_of_a_later_release_are_passed_over(released):
    assert codec.decode(released | {"resolution": 0.5}).verdict == "bug"


def test_codes_stand_beside_the_text(tmp_path):
    with torchverdict.watch(tmp_path):
        torch.compile(lambda x: (x * 2, torch.compiler.disable(lambda: print(1))()), backend=first_output(torch.neg))(
            torch.ones(65)
        )
    report = json.loads((tmp_path / "report.json").read_text())
    (difference,) = report["findings"][0]["differences"]
    (reason,) = difference["reasons"]
    assert (reason["code"], reason["facts"]["outside"]) == ("fault.outside_allowance", 65)
    assert difference["reason"].startswith("has 65 of 65 elements outside")
    assert report["reasons"] == report["findings"][0]["reasons"] == [reason]
    assert [each["code"] for each in report["not_checked_reasons"]] == ["skipped.text"]
    assert report["not_checked"] == ["In <lambda>: the text that it prints, logs or writes."]


def test_the_error_of_a_released_finding_still_identifies_it():
    reason = "raises RuntimeError: size 12 is not valid, where eager mode does not"
    stored = {"name": "the call", "verdict": "bug", "reason": reason, "measurements": None, "sign": "error"}
    difference = codec.typed(Difference, stored, "difference")
    assert (
        Symptom.of(Finding(difference.verdict, "", differences=[difference])).error == "RuntimeError: size is not valid"
    )


def test_a_released_report_still_knows_its_stages_and_whose_fault_it_is(released, tmp_path):
    assert "| `aot_eager_decomp_partition` | right |" in issue.render(codec.decode(released), RunDirectory(tmp_path))
    released["findings"][0]["analysis"]["culprits"][0]["cause"] = "This is yours to fix, not PyTorch's: the custom op"
    report = codec.decode(released)
    assert codes(report.findings[0].analysis.culprits[0]) == ["misdeclared.uncoded"]
    assert issue.render(report, RunDirectory(tmp_path)).startswith("There is nothing to file with PyTorch")
