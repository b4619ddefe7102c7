"""Keeps the secrets of a recorded command in a private file of the user's, outside the run directory.

The file is named after the whole command. So a run directory that was changed to run something else finds no secrets.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from torchverdict import redaction
from torchverdict.results import Report

_SECONDS_KEPT = 30 * 24 * 3600
# The secrets, by file name. With this copy, `run --analyze --rerun` works where the home folder is read-only.
_in_this_process: dict[str, dict[str, str]] = {}


def record_command(report: Report, words: list[str], variables: Mapping[str, str], is_launcher: bool = False) -> None:
    """Record a command and its variables in the report with placeholders for their secrets, and store the secrets."""
    secrets: dict[str, str] = {}
    hidden = redaction.with_placeholders(words, secrets)
    report.command, report.launcher = ([], hidden) if is_launcher else (hidden, [])
    report.launched_with = {name: redaction.with_placeholders([value], secrets)[0] for name, value in variables.items()}
    if not secrets:
        return
    redaction.learn(secrets.values())
    _in_this_process[name := _name_for(report)] = secrets
    with contextlib.suppress(OSError, RuntimeError):  # a later rerun then asks the user for them
        (folder := _folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(folder / name, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(secrets, file)
        for each in folder.iterdir():
            if time.time() - each.stat().st_mtime > _SECONDS_KEPT:
                each.unlink()


def secrets_of(report: Report) -> dict[str, str | None]:
    """Return the value of each placeholder in the report's command, from the environment or the store, or None."""
    words = [*(report.command or report.launcher), *report.launched_with.values()]
    names = [name for word in words for name in redaction.PLACEHOLDER.findall(word)]
    stored = _in_this_process.get(_name_for(report), {})
    if names and not stored:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # the run was made elsewhere, or long ago
            stored = json.loads((_folder() / _name_for(report)).read_bytes())
    secrets = {name: os.environ.get(name, stored.get(name)) for name in names}
    redaction.learn(filter(None, secrets.values()))
    return secrets


def filled_in(word: str, secrets: Mapping[str, str | None]) -> str:
    """Return a recorded word with its secrets back in place."""
    return redaction.PLACEHOLDER.sub(lambda found: secrets.get(found[1]) or "", word)


def _name_for(report: Report) -> str:
    recorded = json.dumps([report.command or report.launcher, report.cwd, report.launched_with], sort_keys=True)
    return f"{hashlib.sha256(recorded.encode()).hexdigest()}.json"


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "torchverdict", "secrets")
