"""Finds the processes of a job that imported torch, from the job's journal and by polling the process tree."""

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

    # The process ID, or None if only the process's run directory is known.
    id: int | None
    # The command line. A fork has its parent's.
    words: list[str]
    is_fork: bool = False
    # The name of the process's own run directory, if it has compiled anything.
    folder: str | None = None
    rank: tuple[int, int] | None = None
    # multiprocessing ends daemons with SIGTERM once their work is done.
    is_daemon: bool = False
    # The name that multiprocessing gave the process.
    title: str | None = None
    why_unwatched: str | None = None
    has_exited: bool = False
    was_replaced: bool = False
    # The exit status. It is known only for the root process and for children of Python processes.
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
        """Whether the report must account for this process. Forks that only load data may end by themselves."""
        return not self.is_fork or self.folder is not None or self.status is not None

    @property
    def is_running(self) -> bool:
        has_ended = self.has_exited or self.was_replaced or self.status is not None
        return not has_ended and self.id is not None and bool(_ask(self.id, "cmdline"))


class Census:
    """Keeps track of the processes of a job, including those that imported torch but were not watched."""

    def __init__(self, journal: Journal) -> None:
        """Create this before the command starts: no process that exists by then counts as part of the job."""
        self._journal, self._others = journal, set(psutil.pids())
        self._parents: dict[int, int | None] = {}
        # The command line of each descendant's parent, by the descendant's process ID.
        self._descendants: dict[int, list[str]] = {}
        self._with_torch: dict[int, list[str]] = {}

    def look_below(self, root: int) -> None:
        """Poll the descendants of `root`, and record those that have loaded torch.

        Polling is enough, because importing torch takes far longer than the time between two polls.
        """
        # psutil's `children` would ask every process of the machine for its parent, at every poll.
        self._others &= (present := set(psutil.pids()))
        self._parents = {each: self._parents.get(each) or _ask(each, "ppid") for each in present - self._others}
        # Processes whose parents have ended can no longer be reached from the root.
        earlier, self._descendants = self._descendants, {}
        self._visit(root, [])
        for process, parents_words in earlier.items():
            self._visit(process, parents_words)

    def _visit(self, process: int, parents_words: list[str]) -> None:
        if process in self._descendants or not (words := _ask(process, "cmdline")):
            return
        self._descendants[process] = parents_words
        # Skip forks: they have their parent's libraries mapped, even if they are about to exec another program.
        if words not in (parents_words, self._with_torch.get(process)) and _may_have_torch(process):
            self._with_torch[process] = words
        for child in (each for each, parent in self._parents.items() if parent == process):
            self._visit(child, words)

    def close(self, root: int, status: int, patiently: bool) -> list[Process]:
        """Return the job's processes after the command has ended. With `patiently`, wait briefly for stragglers."""
        deadline = time.monotonic() + (_SECONDS_FOR_STRAGGLERS if patiently else 0.0)
        while any(each.is_running and each.matters for each in self._read()) and time.monotonic() < deadline:
            time.sleep(0.1)
        found = self._read()
        for each in found:
            if each.id == root and not each.was_replaced:
                each.status = status
            if each.was_replaced and sys.platform == "win32":
                each.why_unwatched = "it called exec, which on Windows starts a process that nothing waits for"
        # A process that called exec counts as watched only if its new program has reported to the journal too.
        last = {each.id: each for each in found}
        known = {
            key for key, each in last.items() if not each.was_replaced or each.words == self._with_torch.get(key or 0)
        }
        latest = {process: event for process, event, _ in self._journal.notes if event in ("starts", "is replaced")}
        known |= {process for process, event in latest.items() if event == "starts"}
        unknown = (Process(process, words) for process, words in self._with_torch.items() if process not in known)
        for each in unknown:
            each.why_unwatched = "it was started without torchverdict's variables, with -S, or by a Python before 3.10"
            if not is_compilers_helper(each.words):
                found.append(each)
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
                # The system may now reuse this process ID.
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
    """Return the result of the `psutil.Process` method named `fact`, or None if the process cannot be queried."""
    with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
        return getattr(psutil.Process(process), fact)()
