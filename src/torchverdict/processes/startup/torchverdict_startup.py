"""What a Python process of a watched job does as it starts. Until it compiles, it imports none of torchverdict.

It tells the job's journal when it has torch and how its children end, and passes the job on to its children.
"""

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

JOB, JOURNAL = "TORCHVERDICT_JOB", ".processes.jsonl"
_STARTUP, _HERE = "TORCHVERDICT_STARTUP", os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def joining(folder: str, variables: Mapping[str, str]) -> dict[str, str]:
    """What a process needs besides `variables` to be followed into the run directory `folder`."""
    rest = _without_startup(variables.get("PYTHONPATH"))
    return {JOB: folder, _STARTUP: _HERE, "PYTHONPATH": _HERE if rest is None else _HERE + os.pathsep + rest}


def _without_startup(path: str | None) -> str | None:
    others = [] if path is None else [each for each in path.split(os.pathsep) if each != _HERE]
    return os.pathsep.join(others) if others else None


class Member:
    """This process, or a fork of it, as a part of a job."""

    def __init__(self, folder: str) -> None:
        self.folder, self.is_fork = folder, False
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
        import json

        try:
            handle = os.open(os.path.join(self.folder, JOURNAL), os.O_WRONLY | os.O_APPEND)
            try:
                os.write(handle, b"\n" + json.dumps(["process", process or os.getpid(), event, value]).encode())
            finally:
                os.close(handle)
        except OSError:
            pass  # the job is over, or this process will count as not watched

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

    def _pass_on(self) -> None:
        """The program does not see the variables in `os.environ`, and may give a child any others."""
        for name, value in joining(self.folder, os.environ).items():
            os.putenv(name, value)

        def joined(given: Mapping[str, str] | None) -> Mapping[str, str] | None:
            if given is None or JOB in given:
                return given
            return {**given, **joining(self.folder, given)}

        def patch_subprocess(subprocess: ModuleType) -> None:
            start = subprocess.Popen.__init__

            @functools.wraps(start)
            def start_joined(*args: Any, **kwargs: Any) -> None:
                start(*args, **kwargs | ({"env": joined(kwargs["env"])} if "env" in kwargs else {}))

            subprocess.Popen.__init__ = start_joined

        self._first_use.after_import("subprocess", patch_subprocess)
        execve: Any = os.execve
        os.execve = functools.wraps(execve)(lambda path, argv, env: execve(path, argv, joined(env)))


def follow_if_asked() -> None:
    if folder := os.environ.get(JOB):
        member = Member(folder)
        member.on_first_compile(functools.partial(_watch, member))


def _watch(member: Member) -> None:
    try:
        # This may be another environment's Python, which has no torchverdict of its own.
        if "torchverdict" not in sys.modules:
            _load("torchverdict", "__init__.py")
        from torchverdict.processes.follower import follow

        follow(member)
    except Exception as error:
        member.note("cannot be watched", f"{type(error).__name__}: {error}")


def _load(name: str, *path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
