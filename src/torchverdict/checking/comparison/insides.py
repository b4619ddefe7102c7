"""Looks into objects that hold others without being containers: closures, iterators, views, and types written in C."""

import contextvars
import copy
import functools
import io
import threading
import types
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import torch

from torchverdict.checking.runs.twins import Run
from torchverdict.checking.state import holders, reach
from torchverdict.compat.capture import dynamo

_CONTAINERS = (dict, list, tuple, set, deque, bytearray, types.SimpleNamespace, threading.local)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def remaining_items(value: Any, run: Run) -> list[Any] | None:
    """Return what an iterator has yet to give, if that can be told without using it up."""
    return list(copy.copy(value)) if type(value) in reach.SEQUENCE_ITERATORS else run.taken.get(id(value))


def is_native_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not holders.containers_of(value, "")


def parts_of(value: Any, run: Run) -> dict[str, Any] | None:
    """Return what an object holds besides its items and attributes, or None if that is unknown.

    Each key is the suffix that the part adds to the object's name.
    """
    kind = type(value)
    if kind is types.FunctionType:
        is_torchs = reach.is_torch(value) or dynamo.wrapped_by(value)
        return {} if is_torchs else _closure_of(value, run) | _own(value) | {".__defaults__": value.__defaults__}
    if issubclass(kind, type):
        return _own(value) if reach.is_user_class(value) or "<locals>" in value.__qualname__ else {}
    if issubclass(kind, defaultdict):
        return {".default_factory": value.default_factory}
    if kind in (io.StringIO, io.BytesIO) and not value.closed:
        return {".getvalue()": value.getvalue()}
    if kind is torch.UntypedStorage:
        return {"[:]": torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)}
    if kind is functools.partial:
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if kind is types.GeneratorType:
        return {f".{name}": held for name, held in (value.gi_frame.f_locals if value.gi_frame else {}).items()}
    if kind is types.MappingProxyType:
        return {f"[{key!r}]": held for key, held in value.items()}
    if kind is frozenset:
        members = sorted(repr(each) if holders.is_atom(each) else type(each).__name__ for each in value)
        return None if any(isinstance(each, torch.Tensor) for each in value) else {".<members>": repr(members)}
    if kind is weakref.ReferenceType:
        return {"()": held} if isinstance(held := value(), torch.Tensor) else {}
    if not _has_native_state(value) or _is_only_a_handle(value):
        return {}
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return {f"[{n}]": held for n, held in enumerate(value)}
    parts = reach.fixed_parts(value) or _pickled_state(value)
    return {f".<part {n}>": held for n, held in enumerate(parts)} or None


def reads_program_state(iterator: Any, run: Run) -> bool:
    """Tell whether an iterator's later items can depend on what the program changes in the meantime."""
    if not (frame := getattr(iterator, "gi_frame", None)):
        return False
    named = (frame.f_globals[name] for name in reach.names_in(frame.f_code) if name in frame.f_globals)
    if not all(callable(each) or isinstance(each, types.ModuleType) for each in named):
        return True
    return any(id(each) in run.snapshot.objects and holders.containers_of(each, "") for each in frame.f_locals.values())


def _own(value: Any) -> dict[str, Any]:
    """Return the data that the program has put on a function or a class."""
    return {f".{name}": held for name, held in vars(value).items() if not (name.startswith("_") or callable(held))}


def _closure_of(function: types.FunctionType, run: Run) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # The program's cells have their real contents back by now, so a twin's are read from its record.
        swapped = (entries for holder, entries in run.contents.items() if holder.target is cell)
        found |= {f".<closure>.{variable}": held for _, held in next(swapped, holders.Cell(cell, variable).read())}
    return found


def _has_native_state(value: Any) -> bool:
    if issubclass(type(value), _CONTAINERS):
        return False
    bases = [base for base in type(value).__mro__ if base.__basicsize__ > object.__basicsize__]
    is_written_in_c = any(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE for base in bases)
    return is_written_in_c or any(base.__name__ == "pybind11_object" for base in bases)


def _is_only_a_handle(value: Any) -> bool:
    """Tell whether an object stands for something that no graph computes, such as a lock, a file or a stream."""
    kinds = types.ModuleType, contextvars.Token, torch.Stream, torch.Event, torch.autograd.graph.Node
    is_function = isinstance(value, types.BuiltinFunctionType) and not isinstance(value.__self__, torch.Tensor)
    return is_function or isinstance(value, kinds) or reach.is_plumbing(type(value)) or reach.is_handle(value)


def _pickled_state(value: Any) -> list[Any]:
    """Return the arguments and the state that pickle would rebuild an object from, or nothing if it cannot."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return list(value.__reduce_ex__(2)[1:3])
    except Exception:  # it then counts as not compared
        return []
