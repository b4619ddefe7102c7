"""What a Python process of a watched job does as it starts. Until it compiles, it imports none of torchverdict.

It tells the job's journal when it imports torch and how its children end, and makes its children join the job. The
wrappers that start a child are named `passing_on`, so that a twin's guard attributes the call to the program.
"""

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

# The variables that hold the job's run directory, the address of its journal, and the file of the command's psutil.
JOB, JOURNAL, PSUTIL = "TORCHVERDICT_JOB", "TORCHVERDICT_JOURNAL", "TORCHVERDICT_PSUTIL"
SECONDS_FOR_A_NOTE = 10.0
_STARTUP, _HERE = "TORCHVERDICT_STARTUP", os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def joining(job: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `variables` so that a process joins the job that `job`'s variables describe."""
    rest = _without_startup(variables.get("PYTHONPATH"))
    return {**job, _STARTUP: _HERE, "PYTHONPATH": _HERE if rest is None else _HERE + os.pathsep + rest}


def send_note(journal: str, process: int, event: str, value: object) -> None:
    """Tell a job's journal of an event in a process. This never raises an error."""
    try:
        # Not `socket`, which test suites and gevent patch.
        import _socket

        content = "null" if value is None else importlib.import_module("json").dumps(value)
        password, _, name = journal.partition(":")
        connection = _socket.socket(_socket.AF_INET if name.isdecimal() else _socket.AF_UNIX)
        try:
            connection.settimeout(SECONDS_FOR_A_NOTE)
            connection.connect(("127.0.0.1", int(name)) if name.isdecimal() else f"\0{name}")
            connection.sendall(f'{password}[{process}, "{event}", {content}]'.encode())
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
        self._job = {name: os.environ.pop(name, "") for name in (JOB, JOURNAL, PSUTIL, _STARTUP)} | {JOB: folder}
        if (path := _without_startup(os.environ.pop("PYTHONPATH", None))) is not None:
            os.environ["PYTHONPATH"] = path
        self.variables, self.words, self.arguments = dict(os.environ), sys.orig_argv, list(sys.argv)
        self.cwd = os.getcwd()
        # Runs after the program's own exit handlers.
        self.at_exit: Callable[[], None] = lambda: None
        self._first_use = _load("torchverdict_first_use", "compat", "first_use.py")
        self._first_use.after_import("torch", lambda _: self._has_torch())
        atexit.register(self._exit)
        self._pass_on()
        if sys.platform != "linux":
            self.note("starts")  # outside Linux, a Python process that does not send this counts as unwatched
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._after_fork)
            os.wait, os.waitpid = self._noting_status(os.wait), self._noting_status(os.waitpid)
            os.posix_spawn, os.posix_spawnp = self._spawning(os.posix_spawn), self._spawning(os.posix_spawnp)

    def on_first_compile(self, callback: Callable[[], None]) -> None:
        self._first_use.on_first_compile(callback)

    def note(self, event: str, value: object = None, process: int | None = None) -> None:
        send_note(self._job[JOURNAL], process or os.getpid(), event, value)

    def start_watching(self) -> None:
        """Give this process a session and a run directory of its own. This never raises an error."""
        try:
            # This may be another environment's Python, which has no torchverdict or psutil of its own.
            if not importlib.util.find_spec("psutil"):
                _load("psutil", self._job[PSUTIL])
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

    def _noting_exec(self, replace: Callable[..., Any]) -> Any:
        @functools.wraps(replace)
        def passing_on(path: Any, argv: Any, *variables: Any, **named: Any) -> None:
            self.note("is replaced", True)
            try:
                replace(path, argv, *map(self._joined, [*variables, *named.values()]))
            finally:
                self.note("is replaced", False)

        return passing_on

    def _spawning(self, spawn: Callable[..., int]) -> Any:
        @functools.wraps(spawn)
        def passing_on(*args: Any, **options: Any) -> int:
            return spawn(*args[:2], *map(self._joined, args[2:]), **options)

        return passing_on

    def _joined(self, given: Mapping[str, str] | None) -> Mapping[str, str] | None:
        named = {os.fsdecode(name): os.fsdecode(value) for name, value in (given or {}).items()}
        return given if given is None or JOB in named else named | joining(self._job, named)

    def _pass_on(self) -> None:
        """Make every child process inherit the job's variables.

        The program does not see them in `os.environ`, and may give a child an environment of its own.
        """
        for name, value in joining(self._job, os.environ).items():
            os.putenv(name, value)

        def patch_subprocess(subprocess: ModuleType) -> None:
            start = subprocess.Popen.__init__

            @functools.wraps(start)
            def passing_on(*args: Any, **kwargs: Any) -> None:
                start(*args, **kwargs | ({"env": self._joined(kwargs["env"])} if "env" in kwargs else {}))

            subprocess.Popen.__init__ = passing_on

        self._first_use.after_import("subprocess", patch_subprocess)
        os.execv, os.execve = self._noting_exec(os.execv), self._noting_exec(os.execve)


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
