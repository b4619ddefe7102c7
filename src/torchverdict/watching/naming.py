"""What to call a compiled region and its arguments in a report."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from torchverdict.compat.dynamo import Compiled
from torchverdict.results import Region, Source


def region_of(compiled: Compiled) -> Region:
    subject = compiled.subject
    name = getattr(subject, "__qualname__", None) or getattr(subject, "__name__", None) or type(subject).__name__
    code = getattr(inspect.unwrap(_entry_point(subject)), "__code__", None)
    source = Source(code.co_filename, code.co_firstlineno) if code else None
    return Region(str(name).rpartition("<locals>.")[2], source, compiled.options)


def argument_names(subject: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(_entry_point(subject)).parameters.values()
    except (TypeError, ValueError):
        return [f"args[{n}]" for n in range(count)]
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{n}]" for n in range(count - len(names))]


def _entry_point(subject: Any) -> Any:
    return subject.forward if isinstance(subject, torch.nn.Module) else subject
