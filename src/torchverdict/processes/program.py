"""Runs a script or module in this process as plain Python would, perhaps with other text for some of its files."""

import builtins
import importlib.machinery
import linecache
import os
import runpy
import sys
import zipfile
from types import CodeType, ModuleType, TracebackType

from torchverdict.errors import TorchVerdictError
from torchverdict.user_code import is_own_file


def execute(command: list[str], edited: dict[str, str]) -> None:
    """Run the script or module that `command` names as `__main__`.

    `edited` maps real paths to the text to run in their place. The files themselves stay as they are.
    """
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    vars(main_module).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
    if edited:
        _import_from(edited)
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
        code = _edited_code(path, edited) or compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main_module))


def _edited_code(path: str, edited: dict[str, str]) -> CodeType | None:
    if (text := edited.get(os.path.realpath(path))) is None:
        return None
    text = text.removeprefix("\ufeff")
    # With no modification time, the entry is never refreshed from the file.
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    return compile(text, path, "exec", dont_inherit=True)


def _import_from(edited: dict[str, str]) -> None:
    loader = importlib.machinery.SourceFileLoader
    from_file = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, fullname: str) -> CodeType | None:
        return _edited_code(self.path, edited) or from_file(self, fullname)

    loader.get_code = get_code  # type: ignore[method-assign, assignment]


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


def hide_own_frames(error: BaseException) -> None:
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not is_own_file(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for each in reversed(kept):
        error.__traceback__ = TracebackType(error.__traceback__, each.tb_frame, each.tb_lasti, each.tb_lineno)
