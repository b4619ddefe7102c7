"""Merges the reports of several processes into one."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from torchverdict.reasons import Doubt, Reason, Skipped
from torchverdict.results import Ending, Finding, Region, Report, Stop, wider
from torchverdict.rundir.directory import RANKS
from torchverdict.sentences import placed

_COUNTS = [field.name for field in dataclasses.fields(Region) if field.name.startswith(("calls", "gradients"))]
# The job takes the worst ending among its ranks. The worst is listed first.
_ENDINGS = (Stop.TOOL_ERROR, Stop.INTERRUPT, Stop.RUNNING, Stop.EXCEPTION, Stop.EXIT, Stop.CRASH, Stop.ASSERTION)


@dataclass
class Part:
    report: Report
    # The path of its run directory inside the job's, or None if it is the job's own.
    folder: str | None = None
    rank: int | None = None
    # None for the program's main process.
    name: str | None = None
    # The test's id, if the part is one test of a pytest run and not a process.
    test: str | None = None

    @property
    def place(self) -> dict[str, Any]:
        return {"ranks": [self.rank]} if self.rank is not None else {"processes": [self.name]} if self.name else {}

    def placing(self, reason: Reason) -> Reason:
        return reason.adding(**self.place)


def combined(parts: list[Part], reruns_first_alone: bool = False) -> Report:
    """Merge the parts into one report. The fields that are not about calls come from the first part."""
    whole = dataclasses.replace(parts[0].report, findings=[], regions=[])
    whole.not_checked, whole.not_checked_reasons, whole.doubts, whole.doubt_reasons = [], [], [], []
    whole.remarks, whole.remark_reasons, whole.environment = [], [], {}
    groups: dict[object, list[tuple[Part, Finding]]] = {}
    called = {region.name for part in parts for region in part.report.regions}
    for part in parts:
        numbers = [_add_region(whole.regions, region) for region in part.report.regions]
        for finding in part.report.findings:
            finding = dataclasses.replace(finding, region_number=numbers[finding.region_number])
            groups.setdefault((finding.region_number, finding.id), []).append((part, finding))
        for reason in part.report.not_checked_reasons:
            # One process may compile what only its forks call.
            if not (reason.is_a(Skipped.NEVER_CALLED) and reason.facts["region"] in called):
                whole.note(reason)
        whole.doubt_reasons += map(part.placing, part.report.doubt_reasons)
        whole.doubts += (placed(doubt, part.place) for doubt in part.report.doubts)
        for reason in part.report.remark_reasons:
            whole.remark(part.placing(reason))
        whole.environment = part.report.environment | whole.environment
    for group in groups.values():
        finding = _standing_for(group)
        finding.in_other_process |= reruns_first_alone and group[0][0] is not parts[0]
        whole.add(finding)
    return whole


def _standing_for(group: list[tuple[Part, Finding]]) -> Finding:
    part, first = group[0]
    if part.folder:
        # Its inputs stay in its own folder.
        first.inputs, first.case = None, first.case and f"{part.folder}/{first.case}"
    first.calls = sum(finding.calls for _, finding in group)
    first.tolerance = functools.reduce(wider, (finding.tolerance for _, finding in group))
    first.top1_rows = sum(finding.top1_rows for _, finding in group)
    first.top1_changed = sum(finding.top1_changed for _, finding in group)
    first.ranks = sorted({each.rank for each, _ in group if each.rank is not None})
    first.processes = first.processes or list(dict.fromkeys(each.name for each, _ in group if each.name))
    first.tests = list(dict.fromkeys(each.test for each, _ in group if each.test))
    first.summary = placed(first.summary, {"ranks": first.ranks, "processes": first.processes if part.name else []})
    return first


def merged(reports: list[Report | None]) -> Report:
    """Merge the reports of the ranks that torchrun started. None stands for a rank that left no report."""
    parts = [each or Report(ending=Ending(Stop.INTERRUPT, "it handed in no report")) for each in reports]
    whole = combined([Part(report, f"{RANKS}/{rank}", rank) for rank, report in enumerate(parts)])
    whole.ranks, whole.processes = len(parts), sum(each.processes for each in parts)
    for rank, part in enumerate(parts):
        # What differs on one rank does not explain an assertion that failed on another.
        if part.ending.kind is Stop.ASSERTION and not part.findings:
            whole.add_doubt(Doubt.ASSERTION_ON_RANK(ranks=[rank]))
    idle = [rank for rank, part in enumerate(parts) if not part.total("calls_checked")]
    if idle and whole.total("calls_checked"):
        whole.note(Skipped.IDLE_RANKS(ranks=idle))
    stops = [
        dataclasses.replace(part.ending, detail=f"rank {rank}: {part.ending.detail}")
        for rank, part in enumerate(parts)
        if part.ending.kind is not Stop.FINISHED
    ]
    whole.ending, *others = sorted(stops, key=lambda ending: _ENDINGS.index(ending.kind)) or [whole.ending]
    for ending in others:
        whole.note(Skipped.STOPPED_RANK(detail=ending.detail.rstrip(".")))
    return whole


def _add_region(regions: list[Region], region: Region) -> int:
    for number, known in enumerate(regions):
        if known.key == region.key:
            totals = {name: getattr(known, name) + getattr(region, name) for name in _COUNTS}
            totals["calls_since_check"] = max(known.calls_since_check, region.calls_since_check)
            regions[number] = dataclasses.replace(known, **totals)
            return number
    regions.append(region)
    return len(regions) - 1
