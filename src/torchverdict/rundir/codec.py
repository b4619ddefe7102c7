"""Converts a report to strict JSON and back. Reading checks every type, because the file may be damaged."""

import dataclasses
import enum
import functools
import math
import types
import typing
from typing import Any

from torchverdict.results import Report
from torchverdict.rundir.migration import with_codes, with_ids

FORMAT = 1
_NOT_FINITE = ("nan", "inf", "-inf")
_hints = functools.cache(typing.get_type_hints)


def encode(report: Report) -> dict[str, Any]:
    reasons, summary = report.grounds()
    opening = {"format": FORMAT, "verdict": report.verdict.value, "summary": summary, "reasons": plain(reasons)}
    return {**opening, **plain(report)}


def decode(data: dict[str, Any]) -> Report:
    """Build a report from JSON data. Raise ValueError, naming the field, if `data` is not a whole report."""
    return with_ids(typed(Report, data, "report"))


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def typed(kind: Any, value: Any, where: str) -> Any:
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else typed(parameters[0], value, where)
    if origin is list and isinstance(value, list):
        return [typed(parameters[0], item, f"{where}[{n}]") for n, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: typed(parameters[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        # A report that had lost its findings must not read as one that has none, so only later fields may be absent.
        if missing := [each.name for each in dataclasses.fields(kind) if not each.kw_only and each.name not in value]:
            raise ValueError(f"{where}.{min(missing)} is missing")
        names = [each.name for each in dataclasses.fields(kind) if each.name in value]
        return with_codes(kind(**{name: typed(_hints(kind)[name], value[name], f"{where}.{name}") for name in names}))
    if kind is float and (type(value) in (int, float) or value in _NOT_FINITE):
        return float(value)
    if isinstance(kind, enum.EnumMeta) and value in [member.value for member in kind]:  # type: ignore[var-annotated]
        return kind(value)
    if type(value) is kind:
        return value
    raise ValueError(f"{where} has an invalid value")
