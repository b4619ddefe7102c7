"""Mutable Python objects behind one interface: read the contents as (key, value) pairs, and write them back."""

import contextlib
import contextvars
import io
import random
import re
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from torchverdict.checking.state.caches import CACHED_FUNCTION
from torchverdict.compat.runtime import devices

_HOOKS = re.compile(r"\._(forward|backward|state_dict|load_state_dict)\w*_hooks\w*$")
Entries = list[tuple[Any, Any]]
# A module has a dozen empty containers. A list for each would set off Python's full garbage collection in a deep model.
_NO_ENTRIES: Entries = []

# What Dynamo adds to the globals of the code that it compiles, and Python's own module attributes.
_NOT_THE_PROGRAMS = re.compile(r"__|_\d+_c\d+$")


@dataclass(eq=False)
class Holder:
    """A mutable Python object whose contents can be read as (key, value) pairs and written back."""

    target: Any
    name: str
    # Whether keys are positions or attribute names, rather than objects of the program.
    plain_keys: ClassVar[bool] = True

    def read(self) -> Entries:
        raise NotImplementedError

    def write(self, entries: Entries) -> None:
        raise NotImplementedError

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def named(self, entries: Entries) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name, key and value of each entry. A key that has no name of its own goes by its position."""
        for position, (key, value) in enumerate(entries):
            # A hook's key counts all the hooks that the process has made, those of twins included.
            is_hook = isinstance(key, int) and _HOOKS.search(self.name)
            is_plain = (self.plain_keys or isinstance(key, str | int)) and not is_hook
            yield self.name_of(key) if is_plain else self.name_at(position, key), key, value

    def name_at(self, position: int, key: Any) -> str:
        return f"{self.name}[<{type(key).__name__} {position}>]"

    def restore(self, entries: Entries, now: Entries) -> None:
        if (now or entries) and not same_entries(now, entries):
            self.write(entries)


def same_entries(first: Entries, second: Entries) -> bool:
    if not (first and second):
        return not (first or second)
    return len(first) == len(second) and all(
        value is other
        and (key is other_key or (type(key) in (int, str) and type(other_key) is type(key) and key == other_key))
        for (key, value), (other_key, other) in zip(first, second, strict=True)
    )


class Items(Holder):
    """A dict. Subclasses' own methods are bypassed, because they may do more than store."""

    plain_keys = False

    @property
    def _base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict

    def read(self) -> Entries:
        return list(self._base.items(self.target)) if dict.__len__(self.target) else _NO_ENTRIES

    def write(self, entries: Entries) -> None:
        if [id(key) for key in self._base.keys(self.target)] != [id(key) for key, _ in entries]:
            self._base.clear(self.target)
        for key, value in entries:
            self._base.__setitem__(self.target, key, value)

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]"


class Attributes(Items):
    """An object's `__dict__`, or a module's parameters, buffers or children."""

    plain_keys = True
    name_of = Holder.name_of


@dataclass(eq=False)
class Globals(Holder):
    """The globals of a module that reachable code mentions. The others are Dynamo's, or out of that code's reach."""

    names: dict[str, None] = field(default_factory=dict)
    everything: bool = False

    def read(self) -> Entries:
        names = self.target if self.everything else self.names
        return [
            (name, self.target[name]) for name in names if name in self.target and not _NOT_THE_PROGRAMS.match(name)
        ]

    def write(self, entries: Entries) -> None:
        for name in dict(self.read()).keys() - dict(entries).keys():
            del self.target[name]
        self.target.update(entries)


class Sequence(Holder):
    """A list, a deque or a bytearray."""

    def read(self) -> Entries:
        return list(enumerate(self._base.__iter__(self.target)))

    def write(self, entries: Entries) -> None:
        self._base.clear(self.target)
        self._base.extend(self.target, [value for _, value in entries])

    @property
    def _base(self) -> Any:
        return next(base for base in (list, deque, bytearray) if isinstance(self.target, base))

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key}]"


class Members(Holder):
    """A set, whose members are the keys."""

    plain_keys = False

    def read(self) -> Entries:
        return [(member, True) for member in set.__iter__(self.target)] or _NO_ENTRIES

    def write(self, entries: Entries) -> None:
        set.clear(self.target)
        set.update(self.target, dict(entries))

    def name_of(self, key: Any) -> str:
        return f"{key!r} in {self.name}"

    def name_at(self, position: int, key: Any) -> str:
        return f"a member of {self.name}"  # positions in a set differ from run to run


class Cell(Holder):
    """A closure cell, which has one entry or none."""

    def read(self) -> Entries:
        try:
            return [(0, self.target.cell_contents)]
        except ValueError:
            return []

    def write(self, entries: Entries) -> None:
        if entries:
            self.target.cell_contents = entries[0][1]
        else:
            del self.target.cell_contents

    def name_of(self, key: Any) -> str:
        return self.name


class Variable(Cell):
    """A context variable that has a value. One that has none is not held, since it could not be made unset again."""

    def __init__(self, target: contextvars.ContextVar[Any], name: str) -> None:
        super().__init__(target, name)
        self._first = target.get()

    def read(self) -> Entries:
        return [(0, self.target.get(self._first))]

    def write(self, entries: Entries) -> None:
        self.target.set(entries[0][1])


class Slots(Holder):
    """The `__slots__` of an object."""

    def read(self) -> Entries:
        entries = []
        for name, slot in slots_of(type(self.target)).items():
            with contextlib.suppress(AttributeError):  # an empty slot
                entries.append((name, slot.__get__(self.target)))
        return entries

    def write(self, entries: Entries) -> None:
        slots = slots_of(type(self.target))
        for name in dict(self.read()).keys() - dict(entries).keys():
            slots[name].__delete__(self.target)
        for name, value in entries:
            slots[name].__set__(self.target, value)


def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


class ClassAttributes(Holder):
    """The attributes of a class, except those whose names start with two underscores."""

    def read(self) -> Entries:
        # Dynamo marks nn.Module classes with attributes of its own.
        return [(name, value) for name, value in vars(self.target).items() if not name.startswith("__")]

    def write(self, entries: Entries) -> None:
        now = dict(self.read())
        for name in now.keys() - dict(entries).keys():
            type.__delattr__(self.target, name)
        for name, value in entries:
            if name not in now or now[name] is not value:
                type.__setattr__(self.target, name, value)


class ClassData(ClassAttributes):
    """The attributes of a library's class except its code, which would lead to the whole library."""

    def read(self) -> Entries:
        entries = super().read()
        return [each for each in entries if type(each[1]) is CACHED_FUNCTION or not _is_code(each[1])]


def _is_code(value: Any) -> bool:
    return issubclass(type(value), type) or hasattr(type(value), "__get__")


@dataclass(eq=False)
class Hidden(Holder):
    """State that only a getter and a setter reach. It is restored, but only its effects are compared."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]

    def read(self) -> Entries:
        return [(0, self.get())]

    def write(self, entries: Entries) -> None:
        self.put(entries[0][1])


def memory_file(file: io.StringIO | io.BytesIO, name: str) -> Holder:
    def put(state: tuple[Any, int]) -> None:
        if file.getvalue() != state[0]:
            file.seek(0)
            file.truncate()
            file.write(state[0])
        file.seek(state[1])

    return Hidden(file, name, lambda: (file.getvalue(), file.tell()), put)


def global_generators() -> list[Holder]:
    """Return holders for the global random generators of torch, NumPy and Python."""
    return [
        Hidden(torch, "torch", devices.random_states, devices.set_random_states),
        Hidden(np, "numpy", np.random.get_state, np.random.set_state),
        Hidden(random, "random", random.getstate, random.setstate),
    ]


def is_global_generator(holder: Holder) -> bool:
    return isinstance(holder.target, types.ModuleType)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes of an object that is not callable, without `vars`, which may run the object's code."""
    try:
        return {} if callable(value) else dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def containers_of(value: Any, name: str) -> list[Holder]:
    """Return a holder for each way in which `value` holds other objects."""
    found: list[Holder] = []
    for kinds, holder in ((dict, Items), ((list, deque, bytearray), Sequence), (set, Members)):
        if issubclass(type(value), kinds):
            found.append(holder(value, name))
    with contextlib.suppress(AttributeError):  # it has no __dict__
        base: Any = threading.local if issubclass(type(value), threading.local) else object
        attributes = base.__getattribute__(value, "__dict__")
        if type(attributes) is dict:
            found.append(Attributes(attributes, name))
    if type(value) is contextvars.ContextVar:
        with contextlib.suppress(LookupError):  # it has no value
            found.append(Variable(value, name))
    if slots_of(type(value)):
        found.append(Slots(value, name))
    return found


# The exact container types that make up most of a model.
PLAIN_CONTAINERS: dict[type, type[Holder]] = {dict: Items, OrderedDict: Items, list: Sequence, set: Members}


def is_atom(value: Any) -> bool:
    return type(value) in _ATOMS


_ATOMS: frozenset[type] = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
