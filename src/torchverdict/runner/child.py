"""The child's side: runs the program as plain Python would, and starts watching when it first compiles something.

torch is left for the program to import, because programs set environment variables that torch reads on import.
"""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import zipfile
from types import ModuleType, TracebackType

from torchverdict.errors import TorchVerdictError
from torchverdict.internals import first_use
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.session import Session, ending_after
from torchverdict.user_code import is_own_file

# The exit status that says that the child has printed an error which it could not put in the report.
CANNOT_WRITE_REPORT = 213
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


def main() -> None:
    _, path, *command = sys.argv
    directory = RunDirectory(path)
    run = _Run(directory, directory.read_report())
    # Registered first, so it runs last: threads and exit handlers may still make compiled calls.
    atexit.register(run.finish, os.getpid())
    if sys.platform == "linux" and _HUGE_PAGES not in os.environ:
        # Replays allocate and free large float64 tensors all the time, and spend half their time on page faults.
        os.putenv(_HUGE_PAGES, "1")
    first_use.on_first_compile(run.start_watching)
    try:
        _execute(command)
    except BaseException as error:
        run.error = error
        if isinstance(error, SystemExit):
            raise
        if not isinstance(error, TorchVerdictError):
            _hide_own_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


class _Run:
    def __init__(self, directory: RunDirectory, report: Report) -> None:
        self._directory, self._report = directory, report
        self._session: Session | None = None
        self._failure: TorchVerdictError | None = None
        self.error: BaseException | None = None

    def start_watching(self) -> None:
        try:
            self._session = Session(self._report, self._directory, _progress).__enter__()
        except TorchVerdictError as failure:
            self._failure = failure
            raise

    def finish(self, process: int) -> None:
        if os.getpid() != process:
            return
        try:
            if self._session:
                self._session.__exit__(None, self.error, None)
                return
            self._report.ending = ending_after(self._failure or self.error)
            self._directory.write_report(self._report)
        except TorchVerdictError as failure:
            self._give_up(str(failure))

    def _give_up(self, message: str) -> None:
        self._report.ending = Ending(Stop.TOOL_ERROR, message)
        try:
            self._directory.write_report(self._report)
        except TorchVerdictError:
            _progress(message)
            sys.stdout.flush()
            os._exit(CANNOT_WRITE_REPORT)


def _progress(text: str) -> None:
    # Not sys.stderr, which the program may have replaced in order to capture its own output.
    if sys.__stderr__ and not sys.__stderr__.closed:
        print(f"torchverdict: {text}", file=sys.__stderr__, flush=True)


def _execute(command: list[str]) -> None:
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    vars(main_module).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
    if command[0] == "-m":
        sys.argv[:] = ["-m", *command[2:]]
        _set_first_import_folder(os.getcwd())
        _reject_unrunnable_module(command[1])
        run_as_main(command[1])
        return
    sys.argv[:] = command
    path = os.path.join(os.getcwd(), command[0])
    if os.path.isdir(path) or (os.path.isfile(path) and zipfile.is_zipfile(path)):
        _set_first_import_folder(path)
        run_as_main("__main__", alter_argv=False)
        return
    _set_first_import_folder(os.path.dirname(os.path.realpath(path)))
    vars(main_module).update(
        __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
    )
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main_module))


def _set_first_import_folder(folder: str) -> None:
    if sys.path[0] == "":  # absent under -P and -I
        sys.path[0] = folder


def _reject_unrunnable_module(name: str) -> None:
    try:
        runpy._get_module_details(name, runpy._Error)  # type: ignore[attr-defined]
    except runpy._Error as error:  # type: ignore[attr-defined]
        raise TorchVerdictError(f"Cannot run -m {name}: {error}.") from error
    except SyntaxError as error:
        raise TorchVerdictError(f"{error.filename}, line {error.lineno} has a syntax error: {error.msg}.") from error


def _hide_own_frames(error: BaseException) -> None:
    kept = [entry for entry in _entries(error.__traceback__) if not is_own_file(entry.tb_frame.f_code.co_filename)]
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = trimmed


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries
