from support import flat

from torchverdict import Report, Verdict
from torchverdict.results import Finding, OtherTorch


def test_it_says_between_which_releases_a_bug_begins_and_ends():
    fates = {"2.16.0": True, "2.10.0+cpu": True, "2.12.1": False, "2.14.0": None}
    others = [OtherTorch("python", torch, gone, "") for torch, gone in fates.items()]
    text = flat(Report([Finding(Verdict.BUG, "Wrong.", other_torches=others)]))
    assert "So it begins after torch 2.10.0+cpu, by 2.12.1. So it ends after torch 2.12.1, by 2.16.0." in text
