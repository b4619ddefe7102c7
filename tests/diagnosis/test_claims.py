"""`analyze` claims only the cures that it saw. The reruns here are scripted, and nothing is compiled."""

import pytest

from torchverdict import Report, Verdict
from torchverdict.diagnosis.command import _Analyst, analyze, investigating
from torchverdict.diagnosis.remedies import Diagnosis, Remedy, RemedyKind
from torchverdict.processes.consent import Consent
from torchverdict.processes.rerun import Rerun
from torchverdict.reasons import Refusal
from torchverdict.results import Analysis, Culprit, Ending, Finding, Region, Source, Stop
from torchverdict.rundir.directory import RunDirectory


def analyzed(folder, bugs, *investigations):
    """Each investigation is how the program ended and the diagnoses that it handed in. Every patched rerun is clean."""
    (folder / "program.py").write_text("import torch\n\nfast = torch.compile(torch.sin)\n")
    source, remaining = Source(str(folder / "program.py"), 3), list(investigations)
    regions = [Region(f"f{n}", source, calls=1, calls_checked=1) for n in range(bugs)]
    findings = [Finding(Verdict.BUG, "", f"f{n}", n, compiled_at=source) for n in range(bugs)]

    class Reruns:
        has_program = True

        def run(self, task, *_, **__):
            stop, diagnoses = remaining.pop(0) if task.func is investigating([]).func else (Stop.FINISHED, [])
            return Rerun(Report([], regions, ending=Ending(stop)), dict(enumerate(diagnoses)), 0, False)

    report = Report(findings, regions, cwd=str(folder))
    _Analyst(RunDirectory.create(folder / "out"), report, {}, Reruns(), lambda _: None).analyze(findings)
    return findings


def test_a_bug_that_did_not_recur_inherits_no_workaround(tmp_path):
    remedy = Remedy(RemedyKind.SETTINGS, {"torch._inductor.config.pattern_matcher": "False"})
    culprit = Culprit("inductor", "A pattern.", source=Source(str(tmp_path / "program.py"), 3))
    diagnosis = Diagnosis(Analysis([culprit]), [[remedy]])
    cured, unseen = analyzed(tmp_path, 2, (Stop.FINISHED, [diagnosis]))
    assert (cured.workaround.verified, unseen.workaround) == (True, None)
    assert cured.analysis.culprits[0].source_text == "fast = torch.compile(torch.sin)"


@pytest.mark.parametrize(("stop", "claimed"), [(Stop.FINISHED, True), (Stop.CRASH, False)])
def test_empty_caches_are_a_cure_only_if_the_program_got_through_with_them(tmp_path, stop, claimed):
    diagnosis = Diagnosis(Analysis([Culprit("aot_autograd", "A cache.")]), blames_a_cache=True)
    (finding,) = analyzed(tmp_path, 1, (Stop.FINISHED, [diagnosis]), (stop, []))
    assert ("With empty graph caches the program is right" in finding.cause) is claimed


def test_a_call_that_could_not_be_checked_is_not_run_again(tmp_path):
    refused = Finding(Verdict.INCONCLUSIVE, "", reasons=[Refusal.UNKNOWN_PACKAGE()])
    (directory := RunDirectory.create(tmp_path / "out")).write_report(Report([refused], command=["program.py"]))
    said = []
    report = analyze(directory, [], said.append, Consent(is_given=True))
    assert (report.findings[0].analysis, said) == (
        None,
        ["these calls could not be checked, so there is nothing to analyze"],
    )
