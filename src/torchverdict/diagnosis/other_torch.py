"""Runs the program under another environment's Python and torch, to see whether a finding is gone there."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torchverdict.cases import manifest
from torchverdict.compat import probes
from torchverdict.errors import TorchVerdictError
from torchverdict.experiments.tasks import verifying
from torchverdict.processes.consent import Consent
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Finding, OtherTorch, Report
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict

_PROBE = (
    "import importlib.metadata as m, importlib.util as u, json, sys;"
    "lacking = [name for name in ('numpy', 'psutil') if not u.find_spec(name)];"
    "print(json.dumps([sys.version_info[:2], u.find_spec('torch') and m.version('torch'), lacking]))"
)


class OtherPython:
    def __init__(self, given: str) -> None:
        """`given` is an interpreter or a virtual environment. torchverdict need not be installed there."""
        found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
        if found is None:
            raise TorchVerdictError(f"Cannot find the Python {given}. Name an interpreter or a virtual environment.")
        self._given, self._python = given, os.path.abspath(found)
        try:
            answer = subprocess.run([self._python, "-c", _PROBE], capture_output=True, text=True, timeout=120)
            version, self._torch, self._lacking = json.loads(answer.stdout.splitlines()[-1])
        except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError) as error:
            raise TorchVerdictError(f"{given} does not work as a Python interpreter.") from error
        if version < [3, 10] or not self._torch:
            raise TorchVerdictError(f"{given} needs to be Python 3.10 or newer, with torch installed.")
        if "numpy" in self._lacking and tuple(version) != sys.version_info[:2]:
            raise TorchVerdictError(f"{given} has no numpy, which torchverdict needs. Install it there.")
        probes.verify_version(self._torch)

    @property
    def torch(self) -> str:
        return str(self._torch)

    def replay(self, directory: RunDirectory, report: Report, findings: list[Finding], consent: Consent) -> None:
        with tempfile.TemporaryDirectory(prefix="torchverdict-") as lent:
            for package in ("torchverdict", *self._lacking):
                spec = importlib.util.find_spec(package)
                assert spec is not None and spec.origin is not None
                folder = Path(spec.origin).parent
                for each in (folder, *folder.parent.glob(f"{package}.libs")):
                    Path(lent, each.name).symlink_to(each)
            with Reruns(report, consent, loud=False, python=self._python, path=lent) as reruns:
                if not reruns.has_program:
                    findings = [each for each in findings if each.case]
                    fates = [_fate_of_case(directory, each, reruns) for each in findings]
                else:
                    there = reruns.run(verifying(findings)).report
                    fates = [fate_of(each, there) for each in findings]
        for finding, fate in zip(findings, fates, strict=True):
            earlier = [each for each in finding.other_torches if each.python != self._given]
            finding.other_torches = [*earlier, OtherTorch(self._given, self.torch, *fate)]


def _fate_of_case(directory: RunDirectory, finding: Finding, reruns: Reruns) -> tuple[bool | None, str]:
    if not (finding.case and finding.analysis and finding.analysis.culprits):
        return None, "Its case does not show it with this torch either."
    replayed, widest = manifest.as_replayed(finding), manifest.read(directory, finding.case).case.scopes(False)[-1]
    command = manifest.command(directory, finding.case, widest)
    return fate_of(replayed, reruns.run(verifying([replayed]), command=command).report)


def fate_of(finding: Finding, there: Report) -> tuple[bool | None, str]:
    """Whether it is gone in the other report, if that can be told, and a sentence."""
    alike = [
        each for each in there.findings if (each.region_number, each.phase) == (finding.region_number, finding.phase)
    ]
    for each in alike:
        if each.verdict is finding.verdict or each.verdict is Verdict.BUG:
            return False, each.summary
    if doubt := next((each for each in alike if each.verdict is Verdict.INCONCLUSIVE), None):
        return None, doubt.summary
    region = there.regions[finding.region_number] if finding.region_number < len(there.regions) else None
    judged = region and region.calls_checked
    if region and finding.phase == "backward":
        # The counts do not say whose gradients were judged, so it has to be everyone's.
        judged = 0 < region.calls_with_gradients == region.gradients_checked
    if region is None or not judged or region.calls < finding.call or region.calls_not_compiled:
        ending = f" ({there.ending.detail})" if there.ending.detail else ""
        return None, f"The program did not get as far as that compiled call{ending}."
    return True, alike[0].summary if alike else "Compiled and eager agree bit for bit."
