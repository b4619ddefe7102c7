"""Tries remedies on a case, where there is no program to try a patch on."""

from collections.abc import Iterator
from typing import Any

from torchverdict.candidates.candidate import DEFAULT
from torchverdict.cases import manifest
from torchverdict.diagnosis import patches
from torchverdict.diagnosis.remedies import Diagnosis, RemedyKind
from torchverdict.experiments.tasks import verifying
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Workaround
from torchverdict.rundir.directory import RunDirectory

_MOST_TRIES = 4


def workaround_on_case(directory: RunDirectory, case: str, diagnosis: Diagnosis, reruns: Reruns) -> Workaround | None:
    for change, description, code in list(_changes(diagnosis))[:_MOST_TRIES]:
        report = reruns.run(verifying([]), command=manifest.command(directory, case, change)).report
        if report.ending.is_regular and not report.doubts and all(each.verdict.harmless for each in report.findings):
            left = "" if report.total("calls_checked") else ", though nothing of it is compiled any more"
            result = f"The saved case was run with it, and the bug is gone{left}. The program itself was not run."
            return Workaround(code, False, f"{description}.", result, tested_on_case=True)
    return None


def _as_setting(settings: dict[str, str]) -> tuple[dict[str, Any], str, str]:
    description, code = patches.describe_settings(settings)
    if all(map(DEFAULT.option_for, settings)):
        code = f"torch.compile(..., {DEFAULT.options_keyword(settings)})"
    return {"settings": settings}, description, code


def _changes(diagnosis: Diagnosis) -> Iterator[tuple[dict[str, Any], str, str]]:
    """A setting comes first: it can be used without the source at hand."""
    remedies = [remedy for each in diagnosis.remedies for remedy in each]
    for remedy in remedies:
        if remedy.kind is RemedyKind.SETTINGS and not remedy.is_broad:
            yield _as_setting(remedy.settings)
    for source in dict.fromkeys(each.source for each in remedies if each.kind is RemedyKind.EXPRESSION and each.source):
        code = f"{patches.RUN_EAGERLY}... = run_eagerly(lambda: ...)"
        yield {"eager": [source.file, source.line]}, f"Leave the expression on line {source.line} to eager mode", code
    for remedy in remedies:
        if remedy.kind is RemedyKind.SETTINGS and remedy.is_broad:
            yield _as_setting(remedy.settings)
