"""What a Python process of a watched job does as it starts. Until it compiles, it imports none of torchverdict.

It tells the job's journal when it has torch and how its children end, and passes the job on to its children.
The wrappers that start a child are named `passing_on`, by which a twin's guard knows that the call is the program's.
"""

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

# The variables that hold the job's run directory, and the address of its journal.
JOB, JOURNAL = "TORCHVERDICT_JOB", "TORCHVERDICT_JOURNAL"
SECONDS_FOR_A_NOTE = 10.0
_STARTUP, _HERE = "TORCHVERDICT_STARTUP", os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def joining(folder: str, journal: str, variables: Mapping[str, str]) -> dict[str, str]:
    """What a process needs besides `variables` to be followed into the run directory `folder`."""
    rest = _without_startup(variables.get("PYTHONPATH"))
    path = _HERE if rest is None else _HERE + os.pathsep + rest
    return {JOB: folder, JOURNAL: journal, _STARTUP: _HERE, "PYTHONPATH": path}


def socket_address(name: str) -> str:
    """Turns a leading @, which a variable can hold, into the zero byte that marks a socket with no file."""
    return "\0" + name[1:] if name.startswith("@") else name


def send_note(journal: str, process: int, event: str, value: object) -> None:
    """Tells a job's journal of an event in a process. It never raises an error."""
    try:
        # Not `socket`, which test suites and gevent patch.
        import _socket
        import json

        password, _, name = journal.partition(":")
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(SECONDS_FOR_A_NOTE)
            connection.connect(socket_address(name))
            connection.sendall((password + json.dumps([process, event, value])).encode())
        finally:
            connection.close()
    except (OSError, ImportError):
        pass  # the job is over, or this process will count as not watched


def _without_startup(path: str | None) -> str | None:
    others = [] if path is None else [each for each in path.split(os.pathsep) if each != _HERE]
    return os.pathsep.join(others) if others else None


class Member:
    """This process, or a fork of it, as a part of a job."""

    def __init__(self, folder: str) -> None:
        self.folder, self.is_fork = folder, False
        self._journal = os.environ.pop(JOURNAL, "")
        for name in (JOB, _STARTUP):
            os.environ.pop(name, None)
        if (path := _without_startup(os.environ.pop("PYTHONPATH", None))) is not None:
            os.environ["PYTHONPATH"] = path
        self.variables, self.words, self.arguments = dict(os.environ), sys.orig_argv, list(sys.argv)
        self.cwd = os.getcwd()
        # Called last of all.
        self.at_exit: Callable[[], None] = lambda: None
        self._first_use = _load("torchverdict_first_use", "compat", "first_use.py")
        self._first_use.after_import("torch", lambda _: self._has_torch())
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._exit)
        self._pass_on()
        os.wait, os.waitpid = self._noting_status(os.wait), self._noting_status(os.waitpid)

    def on_first_compile(self, callback: Callable[[], None]) -> None:
        self._first_use.on_first_compile(callback)

    def note(self, event: str, value: object = None, process: int | None = None) -> None:
        send_note(self._journal, process or os.getpid(), event, value)

    def start_watching(self) -> None:
        """Gives this process a session and a run directory of its own. It never raises an error."""
        try:
            # This may be another environment's Python, which has no torchverdict of its own.
            if "torchverdict" not in sys.modules:
                _load("torchverdict", "__init__.py")
            from torchverdict.processes.follower import follow

            follow(self)
        except Exception as error:
            self.note("cannot be watched", f"{type(error).__name__}: {error}")

    def _after_fork(self) -> None:
        self.is_fork, self.at_exit = True, lambda: None
        if "torch" in sys.modules:
            self._has_torch()

    def _has_torch(self) -> None:
        self.note("has torch", {"words": self.words, "is_fork": self.is_fork})

    def _exit(self) -> None:
        self.at_exit()
        if "torch" in sys.modules:
            self.note("exits")

    def _noting_status(self, wait: Callable[..., tuple[int, int]]) -> Any:
        @functools.wraps(wait)
        def noting(*args: int) -> tuple[int, int]:
            process, status = wait(*args)
            if process and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                self.note("status", os.waitstatus_to_exitcode(status), process)
            return process, status

        return noting

    def _noting_exec(self, replace: Callable[..., Any], joined: Callable[[Any], Any]) -> Any:
        @functools.wraps(replace)
        def passing_on(path: Any, argv: Any, *variables: Any, **named: Any) -> None:
            self.note("is replaced", True)
            try:
                replace(path, argv, *map(joined, [*variables, *named.values()]))
            finally:
                self.note("is replaced", False)

        return passing_on

    def _pass_on(self) -> None:
        """The program does not see the variables in `os.environ`, and may give a child any others."""
        for name, value in joining(self.folder, self._journal, os.environ).items():
            os.putenv(name, value)

        def joined(given: Mapping[str, str] | None) -> Mapping[str, str] | None:
            if given is None or JOB in given:
                return given
            return {**given, **joining(self.folder, self._journal, given)}

        def patch_subprocess(subprocess: ModuleType) -> None:
            start = subprocess.Popen.__init__

            @functools.wraps(start)
            def passing_on(*args: Any, **kwargs: Any) -> None:
                start(*args, **kwargs | ({"env": joined(kwargs["env"])} if "env" in kwargs else {}))

            subprocess.Popen.__init__ = passing_on

        self._first_use.after_import("subprocess", patch_subprocess)
        os.execv, os.execve = self._noting_exec(os.execv, joined), self._noting_exec(os.execve, joined)


def follow_if_asked() -> None:
    if folder := os.environ.get(JOB):
        member = Member(folder)
        member.on_first_compile(member.start_watching)


def _load(name: str, *path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
