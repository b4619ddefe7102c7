"""Creating, opening and writing a run directory. Imports no torch."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchverdict import redaction
from torchverdict.errors import TorchVerdictError
from torchverdict.results import Report
from torchverdict.rundir import codec

DEFAULT_PARENT = "torchverdict-runs"
REPORT, INPUTS, TENSORS, PATCH = "report.json", "inputs", "tensors", "workaround.patch"
_IGNORE = ".gitignore"
RANKS, PROCESSES = "ranks", "processes"
MOST_TENSOR_BYTES = 2 << 30
REPRO_FOLDER, REPRO, TORCH_TRACE = "repro", "repro/repro.py", "torch_trace.log"
JOURNAL, REPRO_STATE = "minify/trials.jsonl", "minify/state.json"


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # The program may change its working directory.
        self.path = Path(os.path.abspath(path))
        self.given = os.fspath(path)
        # This is called with the JSON of each report before it is written, in case the write fails.
        self.on_report: Callable[[str], None] | None = None

    @classmethod
    def create(cls, path: str | os.PathLike[str] | None) -> RunDirectory:
        """Create a run directory in a new or empty folder, or with no path at the next free name in DEFAULT_PARENT."""
        if path is None:
            directory = cls._create_numbered(Path(DEFAULT_PARENT), f"{datetime.date.today()}-")
            # Runs hold real inputs and weights, which `git add .` should not pick up.
            directory.write(_IGNORE, b"*\n")
            return directory
        directory = cls(path)
        with _explaining(f"create {path}"):
            if directory.path.exists() and not directory.path.is_dir():
                raise TorchVerdictError(f"{path} is a file. Name a new or empty folder for the run.")
            directory.path.mkdir(parents=True, exist_ok=True)
            if any(directory.path.iterdir()):
                holds = "an earlier run" if (directory.path / REPORT).exists() else "other files"
                raise TorchVerdictError(f"{path} holds {holds}. Name a new or empty folder; nothing was overwritten.")
        return directory

    def create_for_process(self) -> RunDirectory:
        return self._create_numbered(self.path / PROCESSES, "")

    def of_process(self, folder: str) -> RunDirectory:
        return RunDirectory(self.path / PROCESSES / folder)

    def process_folders(self) -> list[str]:
        """Return the names of the child processes' run directories, in the order in which they were made."""
        folders = (self.path / PROCESSES).glob("*/")
        inside = (each for each in folders if each.resolve().is_relative_to(self.path.resolve()))
        return sorted((each.name for each in inside if each.name.isdecimal()), key=int)

    @classmethod
    def _create_numbered(cls, parent: Path, prefix: str) -> RunDirectory:
        with _explaining(f"create a folder in {parent}"):
            parent.mkdir(exist_ok=True)
            for number in itertools.count(1):
                path = parent / f"{prefix}{number}"
                with contextlib.suppress(FileExistsError):  # try the next number
                    path.mkdir()
                    break
        return cls(path)

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self._writing(name) as target:
            replace_file(target, content)

    def write_text(self, name: str, text: str) -> None:
        """Write prose or source code, with its secrets redacted."""
        self.write(name, redaction.redacted(text).encode())

    def log(self, name: str, topic: str, entry: list[Any]) -> None:
        # The newline goes first, so that a line which a kill cut short spoils no other.
        content = b"\n" + json.dumps([topic, *redaction.redacted_data(entry)]).encode()
        with self._writing(name) as target, target.open("ab") as file:
            file.write(content)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        with _explaining(f"write {os.path.join(self.given, name)}"):
            # The run directory itself is not made again if someone has removed it.
            if os.path.dirname(name):
                (self.path / name).parent.mkdir(exist_ok=True)
            yield self.path / name

    def logged(self, name: str, topic: str) -> Iterator[list[Any]]:
        file = self.path / name
        for line in file.read_bytes().splitlines() if file.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # a line that a kill cut short
                line_topic, *entry = json.loads(line)
                if line_topic == topic:
                    yield entry

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the run directory, because two commands at once would overwrite each other's results."""
        import fcntl  # not on Windows, where no command that locks can run

        with _explaining(f"open {self.given}"):
            handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TorchVerdictError(f"Another torchverdict command is working on {self.given}.") from None
            except OSError:
                pass  # some network file systems have no locks
            yield
        finally:
            os.close(handle)

    def remove(self, name: str) -> None:
        with _explaining(f"remove {os.path.join(self.given, name)}"):
            (self.path / name).unlink(missing_ok=True)

    def write_report(self, report: Report) -> None:
        text = report_json(report)
        if self.on_report:
            self.on_report(text)
        self.write(REPORT, text.encode())

    def read_report(self) -> Report:
        shown = os.path.join(self.given, REPORT)
        if os.path.islink(self.path / REPORT):
            raise TorchVerdictError(f"{shown} is a link, which could lead out of the folder. Copy the file there.")
        if not os.path.isfile(self.path / REPORT):
            problem = f"has no {REPORT}, so it is not a run directory" if self.path.is_dir() else "is not a folder"
            raise TorchVerdictError(f"{self.given} {problem}. Name a folder that `torchverdict run` wrote.")
        with _explaining(f"read {shown}"):
            content = (self.path / REPORT).read_bytes()
        try:
            data = json.loads(content)
            version = data.get("format") if isinstance(data, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format number")
            if version > codec.FORMAT:
                raise TorchVerdictError(
                    f"{shown} has format {version}, and this torchverdict reads up to {codec.FORMAT}. Upgrade it."
                )
            return codec.decode(data)
        except (ValueError, OverflowError, RecursionError) as error:
            raise TorchVerdictError(f"{shown} is damaged: {error}. Run the program again.") from error

    def discard(self) -> None:
        """Remove the files of a run that never started, so that the same folder can be used again."""
        with contextlib.suppress(OSError):  # what is left over does no harm
            (self.path / REPORT).unlink()
            for folder in (self.path / INPUTS, self.path / TENSORS):
                if folder.exists():
                    folder.rmdir()
            if self.path.parent.name == DEFAULT_PARENT:
                (self.path / _IGNORE).unlink(missing_ok=True)
                self.path.rmdir()

    def remove_unused_inputs(self, report: Report) -> None:
        """Delete the saved inputs that no finding uses. Inputs are saved before a call in case it crashes."""
        findings = filter(None, (*report.findings, report.if_crashed))
        used = {name for finding in findings for name in (finding.inputs, finding.case) if name}
        with _explaining(f"tidy {self.given}"):
            for manifest in list(used):
                content: dict[str, Any] = json.loads((self.path / manifest).read_bytes())
                used.update(entry["file"] for group in ("tensors", "cotangents") for entry in content[group].values())
            for folder in (INPUTS, TENSORS):
                for file in (self.path / folder).glob("*"):
                    if f"{folder}/{file.name}" not in used:
                        file.unlink()


def holds_real_values(directory: RunDirectory) -> str:
    """Return the notice that the user gets when a call's tensors are saved."""
    return f"a call was saved in {directory.given}, which now holds real inputs and weights of yours"


def replace_file(target: Path, content: bytes | memoryview) -> None:
    """Replace a file atomically, so that no reader sees a part of it. Neither step follows a symbolic link."""
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as file:
            file.write(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def report_json(report: Report) -> str:
    return json.dumps(redaction.redacted_data(codec.encode(report)), indent=1, allow_nan=False) + "\n"


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TorchVerdictError(f"Cannot {action}: {error.strerror or error}.") from error
