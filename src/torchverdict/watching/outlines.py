"""Sums up a call for the report and the schedule. It runs on every call of a long job, so it reads no values."""

import inspect
from typing import Any

import torch

from torchverdict import policy
from torchverdict.checking.state.modes import Modes
from torchverdict.compat.dynamo import Compiled
from torchverdict.results import Region, Source
from torchverdict.watching.schedule import Outline


def region_of(compiled: Compiled) -> Region:
    subject = compiled.subject
    name = getattr(subject, "__qualname__", None) or getattr(subject, "__name__", None) or type(subject).__name__
    code = getattr(
        inspect.unwrap(subject.forward if isinstance(subject, torch.nn.Module) else subject), "__code__", None
    )
    source = Source(code.co_filename, code.co_firstlineno) if code else None
    return Region(str(name).rpartition("<locals>.")[2], source, compiled.options)


def outline_of(subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline:
    numbers: list[str] = []
    parts = (getattr(subject, "__self__", subject), *args, *kwargs.values())
    outlines = tuple(_outline(part, numbers, policy.OUTLINE_DEPTH) for part in parts)
    return Outline((id(subject), Modes.current(), tuple(kwargs), outlines), tuple(numbers))


def _outline(value: Any, numbers: list[str], depth: int) -> object:
    kind: type = type(value)
    if issubclass(kind, torch.Tensor):
        if kind not in (torch.Tensor, torch.nn.Parameter) or value.is_nested or value.layout is not torch.strided:
            return kind
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if issubclass(kind, torch.nn.Module):
        return id(value), value.training
    if kind in (int, float, str):
        numbers.append(repr(value))
    if kind is bool:
        return bool(value)
    if not depth:
        return kind
    holder = value if issubclass(kind, dict | list | tuple) else _attributes(value)
    items = list(holder.values() if isinstance(holder, dict) else holder)
    return kind, len(items), tuple(_outline(item, numbers, depth - 1) for item in items[: policy.OUTLINE_ITEMS])


def _attributes(value: Any) -> dict[str, Any]:
    try:
        # Not `vars`, which may run the object's own code.
        return {} if callable(value) else dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
