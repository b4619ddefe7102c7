"""Known bugs, JUnit properties and one run directory, under the plugin."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from plugin.test_plugin import run  # noqa: F401
from support import write

from torchverdict.cli import main

BUGS = """
def first(x):
    return x.exp()

def second(x):
    return x.sin()

def has_bug(function, fault=torch.neg):
    torch._dynamo.reset()
    torch.compile(function, backend=first_output(fault))(torch.rand(5) + 1)
"""
TESTS = """
{marker}
def test_first():
    has_bug(first)

{marker}
def test_both():
    has_bug(first)
    has_bug(second)

def test_rounded():
    rounded()
"""


@pytest.fixture
def suite(run, tmp_path, monkeypatch):  # noqa: F811
    """It runs the tests above, or others, and knows the id of the bug in `first`."""
    monkeypatch.chdir(tmp_path)

    def suite(*options, marker="", tests=TESTS):
        sys.modules.pop(f"test_{tmp_path.name}", None)
        return run(BUGS + tests.format(marker=marker), "--torchverdict", "-p", "no:cacheprovider", *options)

    suite.id = re.search(r"test_first \(failed\).* Id (\w+)\.", suite().summary)[1]
    return suite


def test_a_known_bug_does_not_fail_and_does_not_hide_a_new_one(suite, tmp_path):
    write(tmp_path, "pyproject.toml", f'[tool.torchverdict]\nknown = ["{suite.id}", "0123456789"]')
    results = suite("--junitxml", "out.xml", "--torchverdict-out", "all")
    assert results.outcomes == {"first": "passed", "both": "failed", "rounded": "passed"}
    assert "In compiled second" in results.texts["both"]
    assert re.search(r"KNOWN .*test_first \(passed\)", results.summary)
    assert "GONE  0123456789 is listed as known in pyproject.toml" in results.summary
    assert "3 tests: 1 bug, 1 known, 1 rounding." in results.summary

    cases = ElementTree.parse("out.xml").iter("testcase")
    verdicts = [case.find("properties/property[@name='torchverdict']").get("value") for case in cases]
    assert verdicts == ["known", "bug", "rounding"]

    findings = json.loads((tmp_path / "all" / "report.json").read_text())["findings"]
    tests = [(each["region"], each["known"], [it.rpartition("::")[2] for it in each["tests"]]) for each in findings]
    assert tests[:2] == [("second", False, ["test_both"]), ("first", True, ["test_both", "test_first"])]
    assert (main(["report", "all"]), main(["diff", "all", "all"])) == (1, 0)


def test_the_marker_takes_ids(suite):
    results = suite(marker=f"@pytest.mark.torchverdict(known=['{suite.id}', 'abcdef0123'])")
    assert results.outcomes == {"first": "passed", "both": "failed", "rounded": "passed"}
    assert "GONE  abcdef0123 is listed as known in the marker of" in results.summary
    assert "which is no id" in suite(marker="@pytest.mark.torchverdict(known='addmm')").texts["first"]


def test_an_assertion_of_equivalence_is_judged_and_can_be_known(suite):
    tests = """
{marker}
def test_kernel():
    torchverdict.assert_equivalent(first, second, torch.rand(9))
"""
    failed = suite(tests=tests)
    known = re.search(r"test_kernel \(failed\).* Id (\w+)\.", failed.summary)[1]
    accepted = suite(tests=tests, marker=f"@pytest.mark.torchverdict(known='{known}')")
    assert (accepted.outcomes, "1 test: 1 known." in accepted.summary) == ({"kernel": "passed"}, True)
