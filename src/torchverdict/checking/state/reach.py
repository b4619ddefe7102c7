"""What the search for a call's state knows about particular kinds of object."""

import ctypes
import enum
import functools
import io
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import torch

from torchverdict.checking.state import holders
from torchverdict.checking.state.holders import Holder
from torchverdict.user_code import is_installed_file, is_user_file

# Objects of these packages are plumbing, and often shared with other threads.
_NOT_ENTERED = (
    "_pytest", "_thread", "asyncio", "concurrent", "IPython", "ipykernel", "logging", "multiprocessing", "pathlib",
    "re", "sympy", "threading", "torch._", "torch.distributed", "torch.fx.graph", "torch.fx.node",
    "torch.utils.data.dataloader", "torchverdict", "tqdm", "typing", "unittest.result", "unittest.runner", "weakref",
)  # fmt: skip
# Only files, sockets, databases, queues and the like have one of these.
_METHODS_OF_HANDLES = ("commit", "executemany", "fileno", "flush", "put_nowait", "sync")
_SHARED_BETWEEN_PROCESSES = tuple(f"multiprocessing.{each}" for each in ("managers", "pool", "shared", "synchronize"))
SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(reversed([0])))


def hidden_state(value: Any, name: str) -> Holder | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return holders.Hidden(value, name, value.getstate, value.setstate)
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return holders.Hidden(value, name, value.get_state, value.set_state)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return holders.Hidden(value, name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    if kind is np.ndarray and value.flags.writeable:
        return holders.Hidden(value, name, value.copy, functools.partial(np.copyto, value))
    if kind in (io.StringIO, io.BytesIO) and not value.closed:
        return holders.memory_file(value, name)
    return None


def fixed_parts(value: Any) -> list[Any]:
    """Return the objects that `value` refers to through references that cannot be rebound."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, types.MappingProxyType):
        return list(value.values())
    if type(value) in SEQUENCE_ITERATORS:
        return list(shallow_copy(value))
    if type(value) is weakref.ReferenceType:
        return [value()]
    return []


def is_plumbing(kind: type) -> bool:
    if issubclass(kind, torch.nn.Module | threading.local) or kind is weakref.ReferenceType:
        return False
    if issubclass(kind, io.IOBase | enum.Enum | types.FrameType | types.TracebackType):
        return True
    return isinstance(module := getattr(kind, "__module__", None), str) and _is_not_entered(module)


@functools.cache
def _is_not_entered(module: str) -> bool:
    return any(module == name or module.startswith(name if name.endswith("_") else name + ".") for name in _NOT_ENTERED)


def is_handle(value: Any) -> bool:
    """Tell whether an object leads out of the process, or to another thread."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module | torch.Tensor | dict | list | tuple | type | io.StringIO | io.BytesIO):
        return False
    if issubclass(kind, np.ndarray):
        return bool(value.flags.writeable) and _is_on_shared_memory(value)
    if kind is memoryview or issubclass(kind, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        return True
    if str(kind.__module__).startswith(_SHARED_BETWEEN_PROCESSES):
        return True
    # A class of the user's own is looked into, and its handles are found there.
    bases = (base for base in kind.__mro__ if not vars(base).keys().isdisjoint(_METHODS_OF_HANDLES))
    return not all(map(is_user_class, bases))


def _is_on_shared_memory(array: Any) -> bool:
    base = array.base
    return _is_on_shared_memory(base) if isinstance(base, np.ndarray) else base is not None and is_handle(base)


def is_torch(function: types.FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] == "torch"


def is_library_class(kind: type) -> bool:
    """Tell whether a class is written in Python, in an installed package that is neither torch nor plumbing."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    return file.endswith(".py") and is_installed_file(file) and not (is_torchs or is_plumbing(kind))


def is_user_class(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return False
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return is_user_file(file)
    # Defined in a notebook, or by exec.
    methods = (value for value in vars(kind).values() if isinstance(value, types.FunctionType))
    return kind.__module__ == "__main__" or any(is_user_file(method.__code__.co_filename) for method in methods)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
