"""A private copy of the program's state, which can be swapped in while a twin runs.

Python objects keep their identity, so closures, globals and `is` work as usual: only their contents are swapped.
Tensors are replaced by stand-ins, so that a twin never touches real memory, version counters or autograd history.
"""

import contextlib
import copy
import functools
import io
import itertools
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.autograd.forward_ad import make_dual
from torch.autograd.graph import Node

from torchverdict.checking.state.caches import CACHED_FUNCTION, CachedCall, Caches, private_cache
from torchverdict.checking.state.holders import PLAIN_CONTAINERS, Entries, Hidden, Holder, is_atom
from torchverdict.checking.state.quiet import Muted
from torchverdict.checking.state.reach import SEQUENCE_ITERATORS, is_handle
from torchverdict.checking.state.since_call import LaterState, place_of
from torchverdict.checking.state.snapshot import Copy, Reached, Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd, collectives
from torchverdict.errors import CannotRepeat, OutsideEffect
from torchverdict.reasons import Refusal


class PrivateCopy:
    """One twin's copy of the state in a snapshot: stand-ins for tensors, and its own contents for containers."""

    def __init__(self, snapshot: Snapshot, caches: Caches = Caches.REAL) -> None:
        self.snapshot, self._caches = snapshot, caches
        self.cached_calls: list[CachedCall] = []
        self.muted = Muted()
        self._stand_ins: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._storages: dict[Copy, torch.Tensor] = {}
        self._bases: dict[int, torch.Tensor] = {}
        # For each real tensor that needs a gradient, by id, the leaf where its stand-in's gradient arrives.
        self.leaves: dict[int, torch.Tensor] = {}
        self._tensors: dict[int, Reached] = {}
        self.contents: dict[Holder, Entries] = {}
        self._add(snapshot)

    def _add(self, snapshot: Snapshot) -> None:
        self._tensors |= snapshot.tensors
        with torch.inference_mode(False), torch.enable_grad(), autograd.without_saved_tensor_hooks():
            self.contents |= {holder: self._translated(holder, it) for holder, it in snapshot.contents.items()}
            for reached in snapshot.tensors.values():
                self.stand_in(reached.live)

    def follow(self, later: LaterState, made: list[Holder]) -> None:
        """Apply the changes that the program has made since the call. `made` has the twin's own new containers."""
        leaves = dict(self.leaves)
        for key in later.snapshot.tensors:
            self._stand_ins.pop(key, None)
        self._add(later.snapshot)
        self.leaves = leaves
        by_name = {each.name: each for each in made}
        for where, (entries, places) in later.changes.items():
            if not isinstance(where, str):
                self.contents[where] = self._merged(self.contents[where], self._translated(where, entries), places)
            elif holder := by_name.get(where):
                holder.write(self._merged(holder.read(), self._translated(holder, entries), places))

    def _merged(self, own: Entries, programs: Entries, changed: set[Any]) -> Entries:
        kept = {place: value for key, value in own if (place := place_of(self.original(key))) not in changed}
        return [(key, kept.get(place_of(self.original(key)), value)) for key, value in programs]

    def stand_in(self, value: Any) -> Any:
        if is_atom(value) and not (type(value) is int and value in self._tensors):
            return value
        if id(value) not in self._stand_ins:
            self._remember(value, self._make_stand_in(value))
        return self._stand_ins[id(value)]

    def clear_hooks(self) -> None:
        for key in self.leaves:
            autograd.clear_hooks(self._stand_ins[key])

    def contents_of_tensors(self) -> dict[int, torch.Tensor]:
        """Return copy-on-write copies of the stand-ins' storages, by the id of the real tensor."""
        dense = (key for key, each in self.snapshot.tensors.items() if each.copy)
        return {key: tensors.copy_on_write(tensors.storage_bytes(self._stand_ins[key])) for key in dense}

    def written_since(self, contents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        changed = tensors.changed_among({key: (self._stand_ins[key], data) for key, data in contents.items()})
        return {key: self._stand_ins[key] for key in contents if key in changed}

    def original(self, value: Any) -> Any:
        if id(value) not in self._originals and type(value) is int and value in self._originals:
            return id(self._originals[value])
        return self._originals.get(id(value), value)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outside = {holder: holder.read() for holder in self.contents}
        try:
            for holder, entries in self.contents.items():
                holder.restore(entries, outside[holder])
            yield
        finally:
            try:
                self._leave(outside)
            except KeyboardInterrupt:
                # The program may catch it, and save a checkpoint.
                self._leave(outside)
                raise

    def refuse_if_caused_by_stand_in(self, error: Exception) -> None:
        """Raise OutsideEffect if a C function has rejected the stand-in for a file or another handle by its type."""
        if any(kind.__name__ in str(error) for kind in (_Refusing, _Sink)):
            raise OutsideEffect(Refusal.EFFECT(action="uses an open file or connection", source=None))

    def _leave(self, outside: dict[Holder, Entries]) -> None:
        self.contents = {holder: holder.read() for holder in self.contents}
        for holder, entries in outside.items():
            holder.restore(entries, self.contents[holder])

    def _remember(self, value: Any, stand_in: Any) -> None:
        self._stand_ins[id(value)] = stand_in
        self._originals[id(stand_in)] = value

    def _translated(self, holder: Holder, entries: Entries) -> Entries:
        if not entries or isinstance(holder, Hidden):
            return entries
        return [(self.stand_in(key), self.stand_in(value)) for key, value in entries]

    def _make_stand_in(self, value: Any) -> Any:
        if (kind := type(value)) in PLAIN_CONTAINERS:
            return value
        if reached := self._tensors.get(id(value)):
            return self._tensor(reached)
        if collectives.is_promise(value):
            return self.stand_in(collectives.delivered(value))
        if kind is int:
            # The integer is the id of a tensor, so it becomes the id of that tensor's stand-in.
            return id(self.stand_in(self._tensors[value].live))
        if issubclass(kind, tuple | frozenset):
            items = [self.stand_in(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return value._make(items) if hasattr(kind, "_fields") else kind(items)
        if kind is CACHED_FUNCTION and self._caches is not Caches.REAL:
            calls = self.cached_calls if self._caches is Caches.COPIED else None
            return private_cache(value, self.stand_in, self.original, calls)
        if type(inner := dynamo.wrapped_by(value)) is CACHED_FUNCTION and self._caches is not Caches.REAL:
            return lambda *args, **kwargs: self.stand_in(inner)(*args, **kwargs)
        if kind is functools.partial:
            function, args = self.stand_in(value.func), self.stand_in(value.args)
            if function is not value.func or args is not value.args:
                return kind(function, *args, **{name: self.stand_in(item) for name, item in value.keywords.items()})
        elif kind in (types.MethodType, types.BuiltinMethodType):
            if (owner := self.stand_in(value.__self__)) is not value.__self__:
                is_refused = type(owner) is _Refusing or (type(owner) is _Sink and value.__name__ not in vars(_Sink))
                return _refusing_use(value.__self__, value.__name__) if is_refused else getattr(owner, value.__name__)
        elif kind is weakref.ReferenceType and id(value()) in self._tensors:
            return weakref.ref(self.stand_in(value()))
        return self._stream_stand_in(value)

    def _stream_stand_in(self, value: Any) -> Any:
        """Return a stand-in for a file, an iterator or a handle, since using the real one could not be undone.

        Any other value is returned as it is.
        """
        kind = type(value)
        name = self.snapshot.objects.get(id(value), (kind.__name__,))[0]
        if kind in (io.StringIO, io.BytesIO):
            return value
        if issubclass(kind, io.IOBase):
            if value.closed or not value.writable():
                return value if value.closed else _Refusing(OutsideEffect(Refusal.READS_FILE(name=name)))
            return _Sink(value, self.muted)
        if any(base.__module__ == "tqdm.std" and base.__name__ == "tqdm" for base in kind.__mro__):
            silent = object.__new__(kind)
            vars(silent).update(
                vars(value), disable=True, iterable=_Refusing(CannotRepeat(Refusal.ITERATES(name=name)))
            )
            return silent
        if kind is type(iter(range(1))):
            return copy.copy(value)
        if kind in SEQUENCE_ITERATORS:
            return iter([self.stand_in(item) for item in copy.copy(value)])
        if kind is itertools.count:
            start, _, step = repr(value).removeprefix("count(").removesuffix(")").partition(", ")
            with contextlib.suppress(ValueError):  # a count of floats is refused below
                return itertools.count(int(start), int(step or 1))
        if is_handle(value):
            return _refusing_use(value, name)
        is_foreign_iterator = hasattr(kind, "__next__") and (
            not isinstance(kind.__next__, types.FunctionType) or kind.__module__.startswith("torch.")
        )
        if is_foreign_iterator:
            return _Refusing(CannotRepeat(Refusal.CANNOT_REWIND(name=name, type=kind.__name__)))
        return value

    def _tensor(self, reached: Reached) -> torch.Tensor:
        if reached.parts:
            plain = subclasses.rebuilt(reached.live, reached.parts, self.stand_in)
        elif reached.copy is None:
            plain = reached.before.clone()
        else:
            if reached.copy not in self._storages:
                # A lazy copy cannot be resized, and weights are not.
                is_weight = reached.requires_grad or isinstance(reached.live, torch.nn.Parameter)
                data = reached.copy.data
                self._storages[reached.copy] = tensors.copy_on_write(data) if is_weight else data.clone()
            plain = self._on_storage(self._storages[reached.copy], reached)
        tensor = tensors.as_leaf_of_type(
            plain, torch.Tensor if reached.parts else type(reached.live), reached.requires_grad
        )
        if reached.requires_grad:
            self.leaves[id(reached.live)] = tensor
            if reached.is_leaf and reached.live.is_leaf:
                tensors.copy_gradient_dtype(reached.live, tensor)
            tensor = tensor if reached.is_leaf else with_history(tensor)
            autograd.copy_hooks(reached.live, tensor)
        if reached.tangent is not None and autograd.tangent_of(reached.live) is not None:
            tensor = make_dual(tensor, self.stand_in(reached.tangent))
        self._remember(reached.live, tensor)
        lacking = (each for each in reached.attributes.items() if not (reached.parts and each[0] in vars(tensor)))
        vars(tensor).update({name: self.stand_in(value) for name, value in lacking})
        if reached.grad is not None:
            tensor.grad = self.stand_in(reached.grad)
        return tensor

    def _on_storage(self, data: torch.Tensor, reached: Reached) -> torch.Tensor:
        """Rebuild a tensor on the copied storage `data`, keeping a view a view of its base.

        AOTAutograd builds different graphs for inputs that merely share a storage.
        """
        base, like = tensors.plain_base(reached.live), reached.before
        if base is None:
            return tensors.on_storage(data, like)
        if id(base) not in self._bases:
            is_reached = id(base) in self._tensors
            self._bases[id(base)] = self.stand_in(base) if is_reached else tensors.on_storage(data, base)
        return self._bases[id(base)].as_strided(like.shape, like.stride(), like.storage_offset())


def is_stand_in_history(node: Node) -> bool:
    return node.name() == f"{_WithHistory.__name__}Backward"


def with_history(leaf: torch.Tensor) -> torch.Tensor:
    """Return a non-leaf tensor on a leaf's memory, which can be modified in place like any computed tensor."""
    computed: torch.Tensor = _WithHistory.apply(leaf)
    return computed


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


class _Refusing:
    """Stands in for something that a twin must not use, and stops the twin if it does."""

    _refusal: CannotRepeat

    def __init__(self, refusal: CannotRepeat) -> None:
        vars(self)["_refusal"] = refusal

    def _trip(self, *_: Any, **__: Any) -> NoReturn:
        raise type(self._refusal)(self._refusal.reason)

    __iter__ = __next__ = __getattr__ = __setattr__ = __enter__ = __call__ = _trip
    __getitem__ = __setitem__ = __delitem__ = __contains__ = __len__ = _trip

    def __bool__(self) -> bool:
        return True


def _refusing_use(handle: object, name: str) -> _Refusing:
    return _Refusing(OutsideEffect(Refusal.CANNOT_REWIND(name=name, type=type(handle).__name__)))


class _Sink:
    """Stands in for an open file, and discards what is written to it."""

    def __init__(self, file: Any, muted: Muted) -> None:
        self._muted = muted
        self.name = getattr(file, "name", os.devnull)
        self.closed = False

    def write(self, data: Any) -> int:
        self._muted.has_text = True
        return len(data)

    def flush(self, *_: Any) -> None:
        pass

    writelines = flush

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise OutsideEffect(Refusal.USES_FILE(method=name, name=str(self.name)))
