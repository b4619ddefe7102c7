"""Gives each finding an id that stays the same across runs, inputs and edits elsewhere in the file."""

import hashlib
import json

from torchverdict.reasons import Detail
from torchverdict.results import Finding, Region
from torchverdict.verdict import Verdict

ID_LENGTH = 10


def finding_id(finding: Finding, region: Region) -> str:
    """Return a hash of the function, the pass, how it fails, and the faulty operators with the text of their line."""
    fault = fault_of(finding) if finding.verdict is Verdict.BUG else None
    parts = [
        name_of(region),
        region.options.get("backend"),
        finding.phase,
        finding.verdict.value,
        symptoms_of(finding),
        fault,
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:ID_LENGTH]


def name_of(region: Region) -> tuple[str, str, str | None]:
    """Return what tells a compiled function from others, wherever its project lies and whichever line it is on."""
    path = region.source.file if region.source else ""
    return path.replace("\\", "/").rpartition("/")[2], region.qualified_name or region.name, region.reference


def symptoms_of(finding: Finding) -> list[tuple[str, str]]:
    """List the ways in which a finding shows, without their figures."""
    if finding.verdict.harmless:
        return []
    if finding.verdict is Verdict.BUG:
        return sorted({(each.sign.value, each.error) for each in finding.differences if each.verdict is Verdict.BUG})
    return [(each.code, "") for each in finding.reasons if not each.is_a(Detail)][:1]


def fault_of(finding: Finding) -> tuple[str | None, list[str], str] | None:
    """Return the stage, the operators and the line's text that the check has blamed, if it has blamed any."""
    if (suspect := finding.suspect) is None:
        return None
    return suspect.stage, suspect.ops, "".join(suspect.source_text.partition("#")[0].split())
