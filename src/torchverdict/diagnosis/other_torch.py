"""Runs the program under another environment's Python and torch, to see what is new and what is gone there."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torchverdict.cases import manifest
from torchverdict.changes import Changes
from torchverdict.compat import probes
from torchverdict.errors import TorchVerdictError
from torchverdict.experiments.tasks import judging, verifying
from torchverdict.processes.consent import Consent
from torchverdict.processes.rerun import Reruns
from torchverdict.reasons import Doubt
from torchverdict.results import Finding, NewFinding, OtherTorch, Report
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict, decide

# Whether a finding is gone, or None if that cannot be told, and a sentence.
Fate = tuple[bool | None, str]
_AGREE = "Compiled and eager agree bit for bit."
_PROBE = (
    "import importlib.metadata as m, importlib.util as u, json, sys;"
    "lacking = [name for name in ('numpy', 'psutil') if not u.find_spec(name)];"
    "print(json.dumps([sys.version_info[:2], u.find_spec('torch') and m.version('torch'), lacking]))"
)


class OtherPython:
    def __init__(self, given: str) -> None:
        """Check `given`, an interpreter or a virtual environment. torchverdict need not be installed there."""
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
                if reruns.has_program:
                    there = reruns.run(judging(report.findings)).report
                    changes = Changes.between(report, there)
                    fates = [(each, fate_of(each, changes)) for each in report.findings]
                    self._keep_what_is_new(report, there, changes)
                else:
                    fates = [(each, _fate_of_case(directory, each, reruns)) for each in findings if each.case]
        for finding, fate in fates:
            earlier = [each for each in finding.other_torches if each.python != self._given]
            finding.other_torches = [*earlier, OtherTorch(self._given, self.torch, *fate)]

    def _keep_what_is_new(self, report: Report, there: Report, changes: Changes) -> None:
        kept = [each for each in report.new_with_other_torch if each.python != self._given]
        new = (each for each in changes.new if not (each.verdict.harmless or there.follows_from_forward(each)))
        kept += (NewFinding(self._given, self.torch, it.verdict, it.summary, it.id, it.source) for it in new)
        kept += (NewFinding(self._given, self.torch, decide([Doubt.UNCODED()]), text) for text in changes.doubts)
        report.new_with_other_torch = kept


def _fate_of_case(directory: RunDirectory, finding: Finding, reruns: Reruns) -> Fate:
    if not (finding.case and finding.analysis and finding.analysis.culprits):
        return None, "Its case does not show it with this torch either."
    replayed, widest = manifest.as_replayed(finding), manifest.read(directory, finding.case).case.scopes(False)[-1]
    there = reruns.run(verifying([replayed]), command=manifest.command(directory, finding.case, widest)).report
    # A case makes one call, so any finding on its pass is about the same thing.
    alike = [each for each in there.findings if each.phase == finding.phase]
    if alike and (alike[0].verdict is finding.verdict or not alike[0].verdict.harmless):
        return None if alike[0].verdict is Verdict.INCONCLUSIVE else False, alike[0].summary
    if not there.total("gradients_checked" if finding.phase == "backward" else "calls_checked"):
        return None, f"Its case did not get as far as the compiled call ({there.ending.detail or there.summary})."
    return True, alike[0].summary if alike else _AGREE


def fate_of(finding: Finding, changes: Changes) -> Fate:
    for before, now in changes.unchanged:
        if before is finding:
            return False, now.summary
    for before, why in changes.unsettled:
        if before is finding:
            return None, why
    now_there = [each for each in changes.new if (each.region, each.phase) == (finding.region, finding.phase)]
    if now_there and not now_there[0].verdict.harmless:
        return None, now_there[0].summary
    return True, now_there[0].summary if now_there else _AGREE
