"""Sorts the findings of two runs of one program into those that are new, fixed and unchanged."""

from dataclasses import dataclass, field

from torchverdict.identity import fault_of, name_of, symptoms_of
from torchverdict.reasons import Doubt, Same
from torchverdict.results import Finding, Region, Report
from torchverdict.verdict import Verdict, decide


@dataclass
class Changes:
    # Findings of the new run.
    new: list[Finding] = field(default_factory=list)
    # Findings of the old run. A harmless one that is gone counts as fixed.
    fixed: list[Finding] = field(default_factory=list)
    # Each of the old run with the one that it has become.
    unchanged: list[tuple[Finding, Finding]] = field(default_factory=list)
    # Findings of the old run about which the new one says nothing, each with the reason.
    unsettled: list[tuple[Finding, str]] = field(default_factory=list)
    # What else keeps the new run from showing that it has no new bug.
    doubts: list[str] = field(default_factory=list)

    @classmethod
    def between(cls, old: Report, new: Report) -> "Changes":
        changes = cls(doubts=_doubts(old, new))
        for finding in old.findings:
            if same := [each for each in new.findings if _is_same(old, finding, new, each)]:
                changes.unchanged += ((finding, each) for each in same)
            elif why := _why_unsettled(old, finding, new):
                changes.unsettled.append((finding, why))
            else:
                changes.fixed.append(finding)
        changes.new = [each for each in new.findings if all(each is not now for _, now in changes.unchanged)]
        return changes

    @property
    def verdict(self) -> Verdict:
        """Return `bug` for a new bug that is not known, `inconclusive` if one may be hidden, or else a harmless one."""
        parts = [each.verdict for each in self.new if not each.known]
        is_open = self.doubts or any(not finding.verdict.harmless for finding, _ in self.unsettled)
        return decide([Doubt.UNCODED() if is_open else Same.RUN()], parts)


def _is_same(old: Report, before: Finding, new: Report, now: Finding) -> bool:
    """Tell whether two findings are one, although another release may blame other operators of the same line."""
    if before.id and before.id == now.id:
        return True
    if not _are_one(old.region_of(before), new.region_of(now)):
        return False
    lines = {fault[2] for each in (before, now) if each.verdict is Verdict.BUG and (fault := fault_of(each))}
    shows_alike = (before.phase, before.verdict, symptoms_of(before)) == (now.phase, now.verdict, symptoms_of(now))
    # Had the new run found the old finding as it was, this would be a further one.
    return shows_alike and len(lines) < 2 and not any(each.id and each.id == before.id for each in new.findings)


def _are_one(old: Region, new: Region) -> bool:
    if old.qualified_name and new.qualified_name:
        return name_of(old) == name_of(new)
    return (name_of(old)[0], old.name) == (name_of(new)[0], new.name)


def _why_unsettled(old: Report, finding: Finding, new: Report) -> str | None:
    before = old.region_of(finding)
    there = [each for each in new.findings if _are_one(before, new.region_of(each)) and each.phase == finding.phase]
    hiding = (each for each in there if not (each.verdict.harmless or (each.others_searched and finding.suspect)))
    if not finding.verdict.harmless and (worse := next(hiding, None)):
        is_covered = worse.verdict is Verdict.BUG and finding.verdict is not Verdict.BUG
        return None if is_covered else f"Another finding there may hide it: {worse.summary}"
    regions = [each for each in new.regions if _are_one(before, each)]
    if any(_has_judged(each, finding) for each in regions):
        return None
    ending = f" ({new.ending.detail})" if new.ending.detail else ""
    return f"The program did not get as far as that compiled call{ending}."


def _has_judged(region: Region, finding: Finding) -> bool:
    # The counts do not say whose gradients were judged, so it has to be everyone's.
    has_all_gradients = 0 < region.calls_with_gradients == region.gradients_checked
    judged = has_all_gradients if finding.phase == "backward" else region.calls_checked
    return bool(judged) and region.calls >= finding.call and not region.calls_not_compiled


def _doubts(old: Report, new: Report) -> list[str]:
    known = {each.code for each in old.doubt_reasons}
    found = [text for reason, text in new.about_the_run() if not decide([reason]).harmless and reason.code not in known]
    if found and not new.ending.is_regular:
        found = ["The program did not run to its end, or was not watched that far."]
    checked = [each for each in new.regions if each.calls_checked]
    missed = (each for each in old.regions if each.calls_checked and not any(_are_one(each, it) for it in checked))
    return found + [f"No call of {each.name} was checked." for each in missed]
