"""What `diff` prints: the findings that are new, fixed and unchanged between two runs."""

from torchverdict.changes import Changes
from torchverdict.reporters.page import Page, count
from torchverdict.results import Finding, Report
from torchverdict.verdict import Verdict


def page_of(changes: Changes, old: Report, new: Report) -> Page:
    page = Page(new)
    page.heading(changes.verdict, _headline(changes), label="OK" if changes.verdict.harmless else None)
    page.row("Runs", f"From {_release(old)} to {_release(new)}.")
    page.rows("New", [_about(each, page) for each in changes.new if not new.follows_from_forward(each)])
    for label, is_harmless in ("Fixed", False), ("Gone", True):
        gone = (each for each in changes.fixed if each.verdict.harmless is is_harmless)
        page.rows(label, [_about(each, Page(old)) for each in gone if not old.follows_from_forward(each)])
    page.rows("Unchanged", [_about(now, page) for _, now in changes.unchanged if not new.follows_from_forward(now)])
    page.rows("Not settled", [f"{_about(each, Page(old))}. {why}" for each, why in changes.unsettled] + changes.doubts)
    return page


def _headline(changes: Changes) -> str:
    new, fixed, unchanged = (
        sum(each.verdict is Verdict.BUG for each in findings)
        for findings in (changes.new, changes.fixed, [now for _, now in changes.unchanged])
    )
    opening = f"{count(new, 'new bug')}" if new else "No new bug was found"
    doubt = " But the new run leaves something open." if changes.verdict is Verdict.INCONCLUSIVE else ""
    return f"{opening}; {count(fixed, 'bug')} fixed, {unchanged:,} unchanged.{doubt}"


def _release(report: Report) -> str:
    return f"torch {report.environment['torch']}" if "torch" in report.environment else "an unknown torch"


def _about(finding: Finding, page: Page) -> str:
    place = f" at {page.place(finding.source)}" if finding.source else ""
    opening = f"{finding.verdict.value.upper()} {finding.id}{' (known)' if finding.known else ''}"
    where = f"{opening}, {finding.phase} pass of {finding.region}{place}"
    return where if finding.verdict.harmless else f"{where}: {(finding.cause or finding.summary).rstrip('.')}"
