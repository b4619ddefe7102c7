"""Which processes of a job had torch: those that said so in its journal, and those that were only seen from outside."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from torchverdict import redaction
from torchverdict.compat.first_use import is_compilers_helper
from torchverdict.processes.journal import Journal

_SECONDS_FOR_STRAGGLERS, _LONGEST_NAME = 10.0, 80
CAN_SEE_LIBRARIES = sys.platform == "linux"


@dataclass
class Process:
    """One program that ran in a process. A process that calls exec has one of these for each, with the same `id`."""

    # None if only its folder is known.
    id: int | None
    # Its command. A fork has its parent's.
    words: list[str]
    is_fork: bool = False
    # Of its own run directory, if it has compiled.
    folder: str | None = None
    rank: tuple[int, int] | None = None
    # multiprocessing ends these with SIGTERM once their work is done.
    is_daemon: bool = False
    # Its name in multiprocessing.
    title: str | None = None
    why_unwatched: str | None = None
    has_exited: bool = False
    was_replaced: bool = False
    # Known only if its parent is a Python process, or the command itself.
    status: int | None = None

    @property
    def name(self) -> str:
        if self.id is None:
            return self.words[0]
        if self.is_fork or "--multiprocessing-fork" in self.words:
            kind = "a fork" if self.is_fork else "a worker of multiprocessing"
            return f"{self.id} ({self.title or kind})"
        words = redaction.with_placeholders([*map(os.path.basename, self.words[:1]), *self.words[1:]], {})
        command = redaction.PLACEHOLDER.sub(redaction.MARK, " ".join(words)).strip().partition("\n")[0]
        return f"{self.id} ({command[:_LONGEST_NAME]})"

    @property
    def matters(self) -> bool:
        """Forks that only load data may be left to end by themselves."""
        return not self.is_fork or self.folder is not None or self.status is not None

    @property
    def is_running(self) -> bool:
        has_ended = self.has_exited or self.was_replaced or self.status is not None
        return not has_ended and self.id is not None and bool(_ask(self.id, "cmdline"))


class Census:
    def __init__(self, journal: Journal) -> None:
        """Make it before the command starts: no process that exists by then is taken for a part of the job."""
        self._journal, self._others = journal, set(psutil.pids())
        self._parents: dict[int, int | None] = {}
        # With the commands of their parents.
        self._descendants: dict[int, list[str]] = {}
        self._with_torch: dict[int, list[str]] = {}

    def look_below(self, root: int) -> None:
        """Importing torch takes far longer than the time between two looks."""
        # psutil's `children` would ask every process of the machine for its parent, at every look.
        self._others &= (present := set(psutil.pids()))
        self._parents = {each: self._parents.get(each) or _ask(each, "ppid") for each in present - self._others}
        # Those whose parents have ended can no longer be reached from the root.
        earlier, self._descendants = self._descendants, {}
        self._visit(root, [])
        for process, parents_words in earlier.items():
            self._visit(process, parents_words)

    def _visit(self, process: int, parents_words: list[str]) -> None:
        if process in self._descendants or not (words := _ask(process, "cmdline")):
            return
        self._descendants[process] = parents_words
        # A fork has its parent's memory, even if it is about to become another program.
        if words not in (parents_words, self._with_torch.get(process)) and _may_have_torch(process):
            self._with_torch[process] = words
        for child in (each for each, parent in self._parents.items() if parent == process):
            self._visit(child, words)

    def close(self, root: int, status: int, patiently: bool) -> list[Process]:
        """Once the command has ended."""
        deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS * patiently
        while any(each.is_running and each.matters for each in self._read()) and time.monotonic() < deadline:
            time.sleep(0.1)
        found = self._read()
        for each in found:
            if each.id == root and not each.was_replaced:
                each.status = status
            if each.was_replaced and sys.platform == "win32":
                each.why_unwatched = "it called exec, which on Windows starts a process that nothing waits for"
        # A process that replaced itself is known only if the program that it became has said so too.
        last = {each.id: each for each in found}
        known = {
            key for key, each in last.items() if not each.was_replaced or each.words == self._with_torch.get(key or 0)
        }
        latest = {process: event for process, event, _ in self._journal.notes if event in ("starts", "is replaced")}
        known |= {process for process, event in latest.items() if event == "starts"}
        unknown = (Process(process, words) for process, words in self._with_torch.items() if process not in known)
        for each in unknown:
            each.why_unwatched = "it was started without torchverdict's variables, with -S, or by a Python before 3.10"
            found += [each] * (not is_compilers_helper(each.words))
        return found

    def _read(self) -> list[Process]:
        found, latest = [], {}
        self._journal.catch_up()
        for process, event, value in list(self._journal.notes):
            if event == "has torch":
                latest[process] = Process(process, **value)
                found.append(latest[process])
            elif (known := latest.get(process)) is None:
                continue
            elif event == "compiles":
                known.folder, known.rank, known.is_daemon = value["folder"], value["rank"], value["is_daemon"]
                known.title = value["title"]
            elif event == "cannot be watched":
                known.why_unwatched = f"torchverdict failed with {value}"
            elif event == "exits":
                known.has_exited = True
            elif event == "is replaced":
                known.was_replaced = value
            elif event == "status":
                # Its number may now be given to another.
                latest.pop(process).status = value
        return [each for each in found if not is_compilers_helper(each.words)]


def _may_have_torch(process: int) -> bool:
    if not CAN_SEE_LIBRARIES:
        # On Windows, a virtual environment's Scripts\python.exe only starts the real one.
        program = Path(_ask(process, "exe") or "")
        return program.name.lower().startswith("python") and program.parent.name != "Scripts"
    # psutil's `memory_maps` has the kernel walk all pages of the process, which takes 18 ms for each gigabyte.
    with contextlib.suppress(OSError):  # it has just ended, or is another user's
        return b"libtorch_python" in Path(f"/proc/{process}/maps").read_bytes()
    return False


def _ask(process: int, fact: str) -> Any:
    with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
        return getattr(psutil.Process(process), fact)()
