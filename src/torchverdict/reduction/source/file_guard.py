"""Keeps a cut-down program from harming what the whole program leaves alone.

Taking out a condition or part of a path can turn "save unless it exists" into an overwrite, or widen a removal. So a
trial may change an existing file, or start a command, only as the whole program was seen to. Imports no torch.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from torchverdict.compat import first_use
from torchverdict.user_code import programs_frames

# For each audit event, the positions of the arguments that name the paths that it changes.
_CHANGED_PATHS = {"open": [0], "os.remove": [0], "os.rename": [0, 1], "os.truncate": [0], "shutil.rmtree": [0]}
_COMMANDS = {"os.exec": 1, "os.posix_spawn": 1, "os.system": 0, "subprocess.Popen": 1}


class FileGuard:
    """Logs what the whole program changes, and ends a trial that is about to change anything else.

    Call it in the trial's process, before the program starts.
    """

    def __init__(self, log: Path, is_whole_program: bool) -> None:
        self._log, self._is_whole_program = log, is_whole_program
        self._allowed: set[str] = set()

    def __call__(self) -> None:
        if not self._is_whole_program and self._log.exists():
            self._allowed = set(map(json.loads, self._log.read_text().splitlines()))
        first_use.before_torch_save(lambda path: self._on_change(path, sys._getframe(2)))
        sys.addaudithook(self._on_audit)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _COMMANDS:
            self._require(repr(arguments[_COMMANDS[event]]), sys._getframe(1))
        elif event in _CHANGED_PATHS:
            only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
            # A name with a `dir_fd` comes from `rmtree`, whose own event has named the whole tree.
            is_in_tree = event == "os.remove" and arguments[1] not in (None, -1)
            for position in () if only_reads or is_in_tree else _CHANGED_PATHS[event]:
                self._on_change(arguments[position], sys._getframe(1))

    def _on_change(self, given: object, frame: Any) -> None:
        if isinstance(given, str | bytes | os.PathLike):
            path = os.path.realpath(os.fsdecode(given))
            if not (self._is_whole_program or os.path.isfile(path) or os.path.isdir(path)):
                self._allowed.add(path)  # the trial creates this file itself
            self._require(path, frame)

    def _require(self, change: str, frame: Any) -> None:
        if change in self._allowed or programs_frames(frame) is None:
            return
        if not self._is_whole_program:
            os._exit(1)
        self._allowed.add(change)
        with self._log.open("a") as file:
            print(json.dumps(change), file=file)
