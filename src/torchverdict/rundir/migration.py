"""Adds to a stored report what its release did not write: ids, and those codes that a command acts on."""

from typing import TypeVar

from torchverdict.identity import finding_id
from torchverdict.reasons import Fault, Misdeclared
from torchverdict.results import Culprit, Difference, Experiment, Finding, Report, Sign

Part = TypeVar("Part")
_OWN_FAULT = "This is yours to fix"
_STOPS = {
    "stopping after Dynamo": "dynamo",
    "stopping after AOTAutograd": "aot",
    "stopping after the decompositions": "decomposed",
    "stopping after Inductor's graph passes": "passes",
}


def with_ids(report: Report) -> Report:
    for finding in report.findings:
        finding.id = finding.id or finding_id(finding, report.region_of(finding))
    return report


def with_codes(part: Part) -> Part:
    """Recover codes from the wording of the first release, which stored only sentences."""
    match part:
        case Difference(reasons=[], sign=Sign.ERROR):
            part.reasons = [Fault.RAISES(error=part.reason.removeprefix("raises ").partition(", where eager")[0])]
        case Difference(reasons=[], sign=Sign.SHARING) if "`" in part.reason:
            code = Fault.SHARES if part.reason.startswith("shares") else Fault.DOES_NOT_SHARE
            part.reasons = [code(other=part.reason.split("`")[1])]
        case Finding(reasons=[], advice=str(text)) | Culprit(reasons=[], cause=text) if text.startswith(_OWN_FAULT):
            part.reasons = [Misdeclared.UNCODED()]
        case Experiment(stopped_after=None):
            part.stopped_after = _STOPS.get(part.change)
    return part
