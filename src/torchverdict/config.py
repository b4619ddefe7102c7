"""Reads the table `[tool.torchverdict]` of a project's pyproject.toml, for the command and the pytest plugin alike."""

import dataclasses
import difflib
import re
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchverdict.errors import TorchVerdictError
from torchverdict.identity import ID_LENGTH
from torchverdict.policy import FIRST_CALLS

_KINDS = {
    "check-first": (int, "a whole number, 1 or more"),
    "check-every": (int, "a whole number, 1 or more"),
    "out": (str, "the name of a folder, in quotes"),
    **dict.fromkeys(("analyze", "minify", "strict-accuracy", "rerun", "pytest", "strict"), (bool, "true or false")),
}
# The ids that the running test accepts, which include those of its markers.
known_in_test: ContextVar[tuple[str, ...] | None] = ContextVar("known_in_test", default=None)


@dataclass(frozen=True)
class Config:
    """The settings of a project. An option on the command line takes the place of the same one here."""

    # None if no table was found.
    file: Path | None = None
    known: tuple[str, ...] = ()
    out: str | None = None
    check_first: int = FIRST_CALLS
    check_every: int | None = None
    analyze: bool = False
    minify: bool = False
    strict_accuracy: bool = False
    rerun: bool | None = None
    pytest: bool = False
    strict: bool = False

    @classmethod
    def find(cls, folder: Path) -> "Config":
        """Read the nearest table, in this folder or above it. Raises TorchVerdictError."""
        for file in (each / "pyproject.toml" for each in (folder, *folder.parents)):
            if file.is_file() and (table := _table_in(file)) is not None:
                return cls._of(table, file)
        return cls()

    @classmethod
    def _of(cls, table: Any, file: Path) -> "Config":
        where = f"[tool.torchverdict] in {file}"
        if not isinstance(table, dict):
            raise TorchVerdictError(f"{where} must be a table.")
        config = cls(file)
        for written, value in table.items():
            if (key := written.replace("_", "-")) == "known":
                value = checked_ids(value, f"`known` of {where}")
            elif key not in _KINDS:
                raise TorchVerdictError(
                    f"{where} has an unknown key `{written}`. Its keys are {', '.join(['known', *_KINDS])}."
                )
            elif type(value) is not _KINDS[key][0] or (type(value) is int and value < 1):
                raise TorchVerdictError(f"`{written}` of {where} must be {_KINDS[key][1]}, not {value!r}.")
            config = dataclasses.replace(config, **{key.replace("-", "_"): value})
        return config


def known_ids(folder: Path) -> tuple[str, ...]:
    """Return the ids that the running test accepts, or else those of a folder's project. Raises TorchVerdictError."""
    in_test = known_in_test.get()
    return Config.find(folder).known if in_test is None else in_test


def checked_ids(given: Any, where: str) -> tuple[str, ...]:
    """Return the ids in a list, or the single one in a string. Raises TorchVerdictError, which begins with `where`."""
    items = given if isinstance(given, list | tuple) else [given]
    ids = tuple(each.strip().lower() if isinstance(each, str) else each for each in items)
    for each in ids:
        if not (isinstance(each, str) and re.fullmatch(f"[0-9a-f]{{{ID_LENGTH}}}", each)):
            raise TorchVerdictError(
                f"{where} has {each!r}, which is no id. Copy the {ID_LENGTH} characters of an Id line, in quotes."
            )
    return ids


def _table_in(file: Path) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise TorchVerdictError(f"{file} is not UTF-8, as TOML must be. Save it in that encoding.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise TorchVerdictError(f"Cannot read {file}: {error}.") from error
    if not isinstance(tools, dict):
        return None
    # A misspelt table would turn the judging off without a word.
    for name in tools.keys() - {"torchverdict"}:
        if difflib.SequenceMatcher(None, name.lower(), "torchverdict").ratio() > 0.9:
            raise TorchVerdictError(f"{file} has a table [tool.{name}]. Its name must be [tool.torchverdict].")
    return tools.get("torchverdict")
