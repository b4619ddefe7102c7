"""Tells the user's code from libraries, and finds it on the stack."""

import functools
import itertools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

from torchverdict.results import Excerpt, Source

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
GENERATED_FILE = "<torchverdict>"
_INSTALLED = [f"{os.sep}{kind}-packages{os.sep}" for kind in ("site", "dist")]
# The name of our functions that stand in for Python's own, and only pass the program's call on.
_WRAPPER = "passing_on"
_LONGEST_ERROR = 300
_COMPILERS = tuple(
    """filelock triton torch._dynamo torch._functorch torch._inductor torch._logging torch.fx torch.utils._filelock
    torch.utils.cpp_extension""".split()  # noqa: SIM905
)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages(), *site.getsitepackages()]
    if torch := sys.modules.get("torch"):
        folders.extend(torch.__path__)
    return (_OWN_FOLDER, GENERATED_FILE, "<frozen", "<eval_with_key", *(folder + os.sep for folder in folders))


def is_own_file(path: str) -> bool:
    return path.startswith((_OWN_FOLDER, GENERATED_FILE))


def is_installed_file(path: str) -> bool:
    # An environment may be layered on others, as with `uv run --with`, whose folders it does not list.
    return any(each in path for each in _INSTALLED)


def is_user_file(path: str) -> bool:
    return not (path.startswith(_library_folders()) or is_installed_file(path))


def innermost_user_line(frames: Iterable[tuple[FrameType, int]]) -> Source | None:
    """Return the first line of user code in `frames`, which runs from the innermost frame outwards."""
    for frame, line in frames:
        if is_user_file(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, line)
    return None


def programs_frames(innermost: FrameType) -> list[tuple[FrameType, int]] | None:
    """Return the stack up to torchverdict's own code.

    Return None if the call is made on behalf of torchverdict, a compiler or an import.
    """
    stack = (each for each in traceback.walk_stack(innermost) if each[0].f_code.co_name != _WRAPPER)
    frames = list(itertools.takewhile(lambda each: not is_own_file(each[0].f_code.co_filename), stack))
    caller_module = next((module_of(frame) for frame, _ in frames if not is_standard_library(frame)), None)
    if caller_module is None or any(module_of(frame) == "importlib._bootstrap" for frame, _ in frames):
        return None
    # Dynamo's eval_frame only passes the program's calls on.
    return None if caller_module.startswith(_COMPILERS) and not caller_module.endswith(".eval_frame") else frames


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_standard_library(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in sys.stdlib_module_names and not is_user_file(frame.f_code.co_filename)


def calling_line() -> Source | None:
    return innermost_user_line(traceback.walk_stack(sys._getframe()))


def raising_line(error: BaseException) -> Source | None:
    return innermost_user_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def excerpt_at(source: Source | None) -> Excerpt | None:
    lines = linecache.getlines(source.file) if source else []
    if source is None or not 0 < source.line <= len(lines):
        return None
    first = max(1, source.line - Excerpt.LINES_AROUND)
    return Excerpt(first, [line.rstrip()[:300] for line in lines[first - 1 : source.line + Excerpt.LINES_AROUND]])


def is_interactive() -> bool:
    """Return whether Python is running at a prompt or in a notebook."""
    return hasattr(sys, "ps1")


def notebook_cells() -> dict[str, str]:
    """Return the label of each notebook cell, by the temporary file name that IPython gives its code."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return {file: " ".join(words) for file in list(linecache.cache) if (words := label(file))} if label else {}


def is_own_error(error: BaseException) -> bool:
    """Return whether torchverdict's own code raised the error, and did not merely pass it on."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and is_own_file(files[-1])


def describe_error(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    start = lines[0] if len(lines[0]) <= _LONGEST_ERROR else lines[0][:_LONGEST_ERROR].rsplit(". ", 1)[0]
    return f"{type(error).__name__}: {start}"
