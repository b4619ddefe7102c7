"""The function that decides, and the reasons that it is given."""

import itertools
import string

import pytest

from torchverdict import Report, results, sentences
from torchverdict.reasons import (
    Advice,
    Caveat,
    Code,
    Detail,
    Doubt,
    Fault,
    Free,
    Gap,
    Reason,
    Refusal,
    Rounding,
    Same,
    Skipped,
)
from torchverdict.results import Ending, Finding, Region, Stop
from torchverdict.verdict import Verdict, decide

CODES = [code for kind in Code.__subclasses__() for code in kind]


@pytest.mark.parametrize(
    ("codes", "verdict"),
    [
        ([], "inconclusive"),
        ([Detail.SAME_DRAWS, Skipped.OPAQUE, Advice.OPCHECK], "inconclusive"),
        ([Same.BITS], "identical"),
        ([Same.BITS, Rounding.ZERO_SIGNS, Detail.CLOSE_CALLS], "rounding"),
        ([Rounding.ZERO_SIGNS, Free.RANDOM], "unspecified"),
        ([Fault.DETACHED, Same.BITS], "bug"),
        ([Fault.DETACHED, Doubt.UNFINISHED], "bug"),
        ([Fault.DETACHED, Caveat.BRANCH], "inconclusive"),
    ],
)
def test_what_reasons_show(codes, verdict):
    assert {decide(code() for code in order) for order in itertools.permutations(codes)} == {verdict}


def test_nothing_harmless_outweighs_a_check_that_failed():
    harmless = [code() for code in (*Same, *Rounding, *Free)]
    failed = (*Caveat, *Doubt, *Gap, *Refusal)
    assert {decide([*harmless, code()], [Verdict.IDENTICAL]) for code in failed} == {"inconclusive"}


def test_a_caveat_about_the_whole_does_not_undo_a_bug_in_a_part():
    assert decide([Caveat.BRANCH()], [Verdict.BUG]) == "bug"


def test_a_code_of_a_later_release_is_known_by_its_class():
    assert decide([Same.BITS(), Reason("doubt.not_yet_invented")]) == "inconclusive"


def test_a_run_gets_its_worst_finding_in_whatever_order_they_stand():
    findings = [Finding(Verdict.ROUNDING, "Fine."), Finding(Verdict.BUG, "Wrong.")]
    report = Report(findings, [Region("f", calls=1, calls_checked=1)], ending=Ending(Stop.FINISHED))
    assert (report.verdict, report.summary) == ("bug", "Wrong.")


def test_every_fault_says_how_it_shows():
    assert sorted(code.code for codes in results._SIGNS.values() for code in codes) == sorted(
        code.code for code in Fault
    )


def test_no_two_codes_share_a_wording():
    """An Enum would make one an alias of the other."""
    assert sum(len(kind.__members__) for kind in Code.__subclasses__()) == len({code.code for code in CODES})


@pytest.mark.parametrize("code", CODES, ids=lambda code: code.code)
def test_every_code_has_a_sentence(code):
    examples = {"t": "ties", "l": ["a", "b"], "w": "it is on", "x": 12.5, "p": {"file": "model.py", "line": 3}}
    examples |= {"e": examples["p"], "f": {"kind": "slice", "index": 1, "dim": 0}}
    fields = [each[1:] for each in string.Formatter().parse(code.value) if each[1]]
    facts = {name: examples.get(conversion, 3 if spec else "{it}") for name, spec, conversion in fields}
    text = sentences.say(code(**facts))
    assert text.replace("{It}", "").replace("{it}", "").count("{") == 0
    assert len(text) > 10
