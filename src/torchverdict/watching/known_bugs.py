"""Keeps a known bug from hiding another one in the same call, whose results are wrong in either case."""

from pathlib import Path

from torchverdict.cases.saving import Case, other_cases, why_no_case
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.config import known_ids
from torchverdict.errors import TorchVerdictError
from torchverdict.identity import fault_of, finding_id
from torchverdict.reasons import Skipped
from torchverdict.results import Finding, Report


def bugs_beside(
    bug: Finding, report: Report, project: Path, check: CheckedCall, real: BackwardPass | None
) -> list[tuple[Finding, Case | None]]:
    """In a project with known bugs, return the other bugs of a call that the report lacks, each with its case.

    If this bug is known and others cannot be looked for, the report gets a note.
    """
    try:
        if not (known := known_ids(project)):
            return []
    except TorchVerdictError:  # then nothing is known, and whoever reads the table for the verdict reports the error
        return []
    try:
        others = other_cases(bug, check, real)
    except Exception as error:
        why = why_no_case(error)
        if bug.id in known:
            report.note(Skipped.BESIDE_KNOWN(region=bug.region, why=why))
        return []
    in_region = [each for each in report.findings if each.region_number == bug.region_number]
    bug.others_searched = True
    for other, _ in others:
        other.id, other.calls, other.others_searched = finding_id(other, report.region_of(bug)), 1, True
    return [(other, case) for other, case in others if fault_of(other) not in map(fault_of, in_region)]
