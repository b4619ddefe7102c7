"""Runs a finished repro as its reader will: with plain Python, in another folder, with empty graph caches."""

from __future__ import annotations

import re

from torchverdict.processes.rerun import Reruns
from torchverdict.results import Repro, Sign, Stop
from torchverdict.rundir.directory import REPRO, REPRO_FOLDER, RunDirectory


def problem_with(repro: Repro, directory: RunDirectory, reruns: Reruns) -> str | None:
    """None if it fails as it should, and passes with compilation off."""
    plain = reruns.run(None, command=[str(directory.path / REPRO)], compiling=False).report.ending
    if plain.kind is not Stop.FINISHED:
        return f"it fails with compilation off too ({plain.detail})"
    status, errors = reruns.run_freshly(directory.path / REPRO_FOLDER, "repro.py")
    if status == 0:
        return "it passes"
    asserted = bool(re.search(r"^AssertionError", errors, re.M))
    expected = {Sign.CRASH: status < 0, Sign.ERROR: status > 0}.get(repro.sign, asserted)
    return None if expected else f"it fails in another way ({_last_error(errors) or f'exit status {status}'})"


def _last_error(errors: str) -> str:
    return next(iter(reversed(re.findall(r"^[\w.]*(?:Error|Exception)\b.*", errors, re.M))), "")[:200]
