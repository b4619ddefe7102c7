"""Sums up a call for the report and the schedule. It runs on every call of a long job, so it reads no values."""

import inspect
from typing import Any

import torch

from torchverdict import policy
from torchverdict.checking.state.holders import attributes_of
from torchverdict.checking.state.modes import Modes
from torchverdict.compat.capture.dynamo import Compiled
from torchverdict.results import Region, Source
from torchverdict.user_code import is_user_file
from torchverdict.watching.schedule import Outline


def region_of(compiled: Compiled) -> Region:
    subject = compiled.subject
    name = getattr(subject, "__qualname__", None) or getattr(subject, "__name__", None) or type(subject).__name__
    code = getattr(
        inspect.unwrap(subject.forward if isinstance(subject, torch.nn.Module) else subject), "__code__", None
    )
    source = Source(code.co_filename, code.co_firstlineno) if code else None
    qualified = f"{name}{code.co_varnames + code.co_names}" if code and code.co_name == "<lambda>" else str(name)
    return Region(str(name).rpartition("<locals>.")[2], source, compiled.options, qualified_name=qualified)


def is_the_programs(compiled: Compiled) -> bool:
    """Tell whether the compiled object is a module, or a function of the user's.

    Libraries compile functions of their own as they are imported, which few programs call.
    """
    source = region_of(compiled).source
    return isinstance(compiled.subject, torch.nn.Module) or (source is not None and is_user_file(source.file))


def outline_of(subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline:
    numbers: list[str] = []
    shapes: list[object] = []
    parts = (getattr(subject, "__self__", subject), *args, *kwargs.values())
    forms = tuple(_form(part, numbers, shapes, policy.OUTLINE_DEPTH) for part in parts)
    return Outline((id(subject), Modes.current(), tuple(kwargs), forms), tuple(numbers), tuple(shapes))


def _form(value: Any, numbers: list[str], shapes: list[object], depth: int) -> object:
    kind: type = type(value)
    if issubclass(kind, torch.Tensor):
        if kind not in (torch.Tensor, torch.nn.Parameter) or value.is_nested or value.layout is not torch.strided:
            return kind
        shapes.append((value.shape, value.stride()))
        return value.dim(), value.dtype, value.device, value.requires_grad
    if issubclass(kind, torch.nn.Module):
        return id(value), value.training
    if kind in (int, float, str):
        numbers.append(repr(value))
    if kind is bool:
        return bool(value)
    if not depth:
        return kind
    holder = value if issubclass(kind, dict | list | tuple) else attributes_of(value)
    items = list(holder.values() if isinstance(holder, dict) else holder)
    shapes.append(len(items))
    return kind, tuple(_form(item, numbers, shapes, depth - 1) for item in items[: policy.OUTLINE_ITEMS])
