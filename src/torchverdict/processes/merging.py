"""Makes one report of those of a job's ranks."""

import dataclasses

from torchverdict.reasons import Doubt, Skipped
from torchverdict.results import Ending, Finding, Region, Report, Stop
from torchverdict.rundir.directory import RANKS
from torchverdict.sentences import on_ranks, say

_COUNTS = [field.name for field in dataclasses.fields(Region) if field.name.startswith(("calls", "gradients"))]
# The job's ending is that of the rank that vouches for least.
_ENDINGS = (Stop.TOOL_ERROR, Stop.INTERRUPT, Stop.RUNNING, Stop.EXCEPTION, Stop.EXIT, Stop.CRASH, Stop.ASSERTION)


def merged(reports: list[Report | None]) -> Report:
    """By rank, with None for one that handed in nothing."""
    parts = [each or Report(ending=Ending(Stop.INTERRUPT, "it handed in no report")) for each in reports]
    whole = dataclasses.replace(parts[0], findings=[], regions=[], ranks=len(parts))
    whole.not_checked, whole.not_checked_reasons, whole.doubts, whole.doubt_reasons = [], [], [], []
    groups: dict[object, Finding] = {}
    for rank, part in enumerate(parts):
        numbers = [_add_region(whole.regions, region) for region in part.regions]
        for finding in part.findings:
            number = numbers[finding.region_number]
            # Its inputs stay in the rank's own folder.
            first = dataclasses.replace(finding, region_number=number, ranks=[], calls=0, inputs=None)
            first.case = finding.case and f"{RANKS}/{rank}/{finding.case}"
            signs = frozenset(
                (each.sign, each.error) for each in finding.differences if each.verdict is finding.verdict
            )
            group = groups.setdefault((number, finding.verdict, finding.phase, signs), first)
            group.ranks, group.calls = sorted({*group.ranks, rank}), group.calls + finding.calls
        for reason in part.not_checked_reasons:
            whole.note(reason)
        whole.doubts += [on_ranks([rank], doubt) for doubt in part.doubts]
        whole.doubt_reasons += [reason.adding(ranks=[rank]) for reason in part.doubt_reasons]
        # What differs on one rank does not explain an assertion that failed on another.
        if part.ending.kind is Stop.ASSERTION and not part.findings:
            whole.doubt_reasons.append(Doubt.ASSERTION_ON_RANK(ranks=[rank]))
            whole.doubts.append(say(whole.doubt_reasons[-1]))
    idle = [rank for rank, part in enumerate(parts) if not part.total("calls_checked")]
    if idle and whole.total("calls_checked"):
        whole.note(Skipped.IDLE_RANKS(ranks=idle))
    for group in groups.values():
        group.summary = on_ranks(group.ranks, group.summary)
        whole.add(group)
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
            regions[number] = dataclasses.replace(known, **totals)
            return number
    regions.append(region)
    return len(regions) - 1
