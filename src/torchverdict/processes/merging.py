"""Makes one report of those of a job's ranks."""

from __future__ import annotations

import dataclasses

from torchverdict.experiments.symptom import Symptom
from torchverdict.results import Ending, Finding, Region, Report, Stop

_COUNTS = [field.name for field in dataclasses.fields(Region) if field.name.startswith(("calls", "gradients"))]
# The job's ending is that of the rank that vouches for least.
_ENDINGS = (Stop.TOOL_ERROR, Stop.INTERRUPT, Stop.RUNNING, Stop.EXCEPTION, Stop.EXIT, Stop.CRASH, Stop.ASSERTION)


def merged(reports: list[Report | None]) -> Report:
    """By rank, with None for one that handed in nothing."""
    parts = [each or Report(ending=Ending(Stop.INTERRUPT, "it handed in no report")) for each in reports]
    whole = dataclasses.replace(parts[0], findings=[], regions=[], not_checked=[], doubts=[], ranks=len(parts))
    groups: dict[object, Finding] = {}
    for rank, part in enumerate(parts):
        numbers = [_add_region(whole.regions, region) for region in part.regions]
        for finding in part.findings:
            number = numbers[finding.region_number]
            # Its inputs stay in the rank's own folder.
            first = dataclasses.replace(finding, region_number=number, ranks=[], calls=0, inputs=None)
            group = groups.setdefault((number, finding.verdict, Symptom.of(finding)), first)
            group.ranks, group.calls = sorted({*group.ranks, rank}), group.calls + finding.calls
        whole.not_checked += [note for note in part.not_checked if note not in whole.not_checked]
        whole.doubts += [_on([rank], doubt) for doubt in _doubts_of(part)]
    if whole.total("calls_checked"):
        idle = [rank for rank, part in enumerate(parts) if not part.total("calls_checked")]
        whole.not_checked += [_on(idle, "No compiled call was checked.")] if idle else []
    for group in groups.values():
        group.summary = _on(group.ranks, group.summary)
        whole.add(group)
    stops = [
        dataclasses.replace(part.ending, detail=f"rank {rank}: {part.ending.detail}")
        for rank, part in enumerate(parts)
        if part.ending.kind is not Stop.FINISHED
    ]
    whole.ending, *others = sorted(stops, key=lambda ending: _ENDINGS.index(ending.kind)) or [whole.ending]
    whole.not_checked += [f"Another rank stopped early too ({ending.detail.rstrip('.')})." for ending in others]
    return whole


def _doubts_of(part: Report) -> list[str]:
    """What differs on one rank does not explain an assertion that failed on another."""
    is_unexplained = part.ending.kind is Stop.ASSERTION and not part.findings
    return part.doubts + ["An assertion failed although nothing that was compared there differed."] * is_unexplained


def _on(ranks: list[int], sentence: str) -> str:
    return f"On rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {sentence[:1].lower()}{sentence[1:]}"


def _add_region(regions: list[Region], region: Region) -> int:
    for number, known in enumerate(regions):
        if known.key == region.key:
            totals = {name: getattr(known, name) + getattr(region, name) for name in _COUNTS}
            regions[number] = dataclasses.replace(known, **totals)
            return number
    regions.append(region)
    return len(regions) - 1
