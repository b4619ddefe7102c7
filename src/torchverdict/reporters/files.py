"""The files that showing a report touches. The folder may be someone else's, so no link in it is followed."""

import contextlib
import os
import shlex
from pathlib import Path

from torchverdict.errors import TorchVerdictError
from torchverdict.results import Report
from torchverdict.rundir.directory import PATCH, REPORT, REPRO, RunDirectory, replace_file

NO_REPRO_TEXT = f"{REPRO} is not shown: it is missing, too large, or not a plain file in the run directory."
_MOST_BYTES = 1 << 20


def patch_command(report: Report, directory: RunDirectory | None) -> str | None:
    if directory is None or not _is_plain_file(directory, PATCH):
        return None
    with contextlib.suppress(OSError):  # the present folder may be gone
        if report.cwd == os.getcwd():
            return f"git apply {shlex.quote(os.path.join(directory.given, PATCH))}"
    return f"cd {shlex.quote(report.cwd)} && git apply {shlex.quote(str(directory.path / PATCH))}"


def repro_text(directory: RunDirectory | None) -> str | None:
    if directory and _is_plain_file(directory, REPRO):
        # The caller says that it is not shown.
        with contextlib.suppress(OSError), (directory.path / REPRO).open("rb") as file:
            if len(content := file.read(_MOST_BYTES + 1)) <= _MOST_BYTES:
                return content.decode(errors="backslashreplace")
    return None


def _is_plain_file(directory: RunDirectory, name: str) -> bool:
    steps = (*reversed(Path(name).parents[:-1]), Path(name))
    return not any(os.path.islink(directory.path / step) for step in steps) and os.path.isfile(directory.path / name)


def write(path: str, text: str, directory: RunDirectory) -> None:
    target = Path(path)
    try:
        if os.path.realpath(target.parent) != os.path.realpath(directory.path):
            # It may be a pipe or a device of the user's own.
            target.write_bytes(text.encode())
        elif target.name == REPORT:
            raise TorchVerdictError(f"{path} is the run itself. Name another file; nothing was overwritten.")
        else:
            replace_file(target, text.encode())
    except OSError as error:
        raise TorchVerdictError(f"Cannot write {path}: {error.strerror or error}.") from error
