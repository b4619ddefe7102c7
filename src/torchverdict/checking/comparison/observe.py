"""Lists everything that a caller can see after a run, under names that are the same for every run of one call."""

import enum
import io
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchverdict.checking.runs.twins import Run
from torchverdict.checking.state import holders
from torchverdict.checking.state.holders import Entries, Hidden, Holder, same_entries
from torchverdict.checking.state.rewinding import Changes
from torchverdict.checking.state.snapshot import Reached, Snapshot
from torchverdict.compat import autograd, subclasses, tensors
from torchverdict.reasons import Reason, Skipped
from torchverdict.results import RESULT

REPLACED = "the tensor that was"
_VALUE_TYPES = (enum.Enum, torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, slice)
_OPAQUE_TYPES = (types.FunctionType, types.MethodType, types.ModuleType, type)
_MISSING = object()


@dataclass(frozen=True)
class Described:
    """What kind of thing is at a name, where its contents have names of their own or are not looked at."""

    description: str

    def __repr__(self) -> str:
        return self.description


@dataclass
class Numbers:
    """Floats that live outside torch: in Python or in a NumPy array."""

    values: torch.Tensor
    description: str


class Observation:
    def __init__(
        self, run: Run, changes: dict[Holder, set[Any]], changed_tensors: list[Reached], spent: Sequence[Reached] = ()
    ) -> None:
        """The `spent` tensors are not looked at, because CUDA graphs may have taken back their memory."""
        self.run = run
        self._spent = {id(each.live) for each in spent}
        self.lasting = [each for key, each in run.snapshot.tensors.items() if key not in self._spent]
        self.values: dict[str, Any] = {}
        # By the name of a dict, its keys.
        self.orders: dict[str, list[str]] = {}
        # For results whose contents cannot be looked at.
        self.opaque: list[Reason] = [Skipped.CUDA_GRAPH_MEMORY(name=each.name) for each in spent[:1]]
        self._seen: dict[int, str] = {}
        self._add(RESULT, run.result)
        if run.modes_after:
            self.values["grad mode after the call"] = Described("on" if run.modes_after.grad else "off")
            self.values["autocast after the call"] = Described("on" if any(run.modes_after.autocast) else "off")
        for holder, keys in changes.items():
            self._add_order(holder, run.contents[holder])
            for name, key, value in holder.named(run.contents[holder]):
                if _identity(run, key) in keys:
                    self._add(name, value)
        for reached in changed_tensors:
            self._add_reached(reached)
        for holder, entries in run.contents.items():
            if isinstance(holder.target, np.ndarray):
                self._add(holder.name, entries[0][1])

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.values.items() if isinstance(value, torch.Tensor)}

    def _add_reached(self, reached: Reached) -> None:
        tensor = self.run.stand_in(reached.live)
        if _grad_of(tensor) is not None:
            self._add(f"{reached.name}.grad", tensor.grad)
        for key, value in _attributes(tensor).items():
            self._add(f"{reached.name}.{key}", value)
        is_replaced = reached.name in self.values and self.values[reached.name] is not tensor
        self._add_tensor(f"{REPLACED} {reached.name}" if is_replaced else reached.name, tensor)
        count = tensor.untyped_storage().nbytes() // tensor.element_size() if tensors.is_dense(tensor) else 0
        if count > tensor.numel() and not tensor.is_conj():
            self.values[f"the storage behind {reached.name}"] = tensor.detach().as_strided((count,), (1,), 0)

    def _add(self, name: str, value: Any) -> None:
        while name in self.values:
            name += "'"
        if isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
        elif isinstance(value, float | complex | np.ndarray | np.generic):
            self._add_array(name, value)
        elif holders.is_atom(value) or isinstance(value, _VALUE_TYPES):
            self.values[name] = self.run.original(value)
        elif not isinstance(value, tuple) and (known := self.run.snapshot.objects.get(id(self.run.original(value)))):
            self.values[name] = Described(f"the object `{known[0]}`")
        elif not isinstance(value, tuple) and id(value) in self._seen:
            self.values[name] = Described(f"the object `{self._seen[id(value)]}`")
        else:
            self._seen[id(value)] = name
            self._add_new_object(name, value)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if id(self.run.original(tensor)) in self._spent or tensors.is_withdrawn(tensor):
            self.values[name] = Described("an earlier result of a CUDA graph")
        elif tensors.is_dense(tensor) and tensors.is_freed(tensor):
            self.values[name] = Described("a tensor whose storage has been freed")
        else:
            self.values[name] = tensor
            if (tangent := autograd.tangent_of(tensor)) is not None:
                self.values[f"the tangent of {name}"] = tangent

    def _add_new_object(self, name: str, value: Any) -> None:
        kind = type(value).__name__
        if type(value) in (list, tuple) and len(value) > 1 and all(type(item) is float for item in value):
            self.values[name] = Numbers(torch.tensor(value, dtype=torch.float64), f"a {kind} of {len(value)} floats")
            return
        if isinstance(value, Iterator) and not holders.containers_of(value, name):
            # Dynamo hands back the same items in an iterator of another type.
            kind = "Python iterator"
        self.values[name] = Described(
            f"a {kind} of {len(value)}" if type(value) in (list, tuple, dict, set) else f"a {kind}"
        )
        if isinstance(value, types.FunctionType):
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                # A twin's contents of the program's own cells have been swapped out again.
                swapped = (entries for holder, entries in self.run.contents.items() if holder.target is cell)
                for _, held in next(swapped, holders.Cell(cell, variable).read()):
                    if isinstance(held, torch.Tensor):
                        self._add(f"{name}.<closure>.{variable}", held)
        if isinstance(value, _OPAQUE_TYPES):
            return
        containers = holders.containers_of(value, name)
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", None)
            for n, item in enumerate(value):
                self._add(f"{name}.{fields[n]}" if fields else f"{name}[{n}]", item)
        elif not containers:
            self.opaque.append(Skipped.OPAQUE(name=name, type=kind))
        mirrored = dict(containers[0].read()) if isinstance(value, dict) else {}
        for holder in containers:
            self._add_order(holder, holder.read())
            for item_name, key, item in holder.named(holder.read()):
                # Hugging Face outputs keep each field both as an item and as an attribute.
                if holder is containers[0] or mirrored.get(key, _MISSING) is not item:
                    self._add(item_name, item)

    def _add_order(self, holder: Holder, entries: Entries) -> None:
        if type(holder) is holders.Items and len(entries) > 1:
            self.orders[holder.name] = [self._name_of_key(key) for key, _ in entries]

    def _name_of_key(self, key: Any) -> str:
        key = self.run.original(key)
        known = self.run.snapshot.objects.get(id(key))
        return repr(key) if holders.is_atom(key) else known[0] if known else f"a {type(key).__name__}"

    def _add_array(self, name: str, value: Any) -> None:
        array = np.array(value)
        description = f"a {type(value).__name__}" + (f" of {array.dtype}" if isinstance(value, np.ndarray) else "")
        if array.dtype.kind in "biufc" and np.can_cast(array.dtype, np.complex128):
            self.values[name] = Numbers(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))), description)
        else:
            self.values[name] = Described(f"{description}: {array!r}")


def observe(runs: Sequence[Run]) -> list[Observation]:
    """Looks at whatever any of the runs changed."""
    snapshot = runs[0].snapshot
    touched = (
        holder
        for holder, before in snapshot.contents.items()
        if not (isinstance(holder, Hidden) or all(same_entries(before, run.contents[holder]) for run in runs))
    )
    changes = {holder: _changed_keys(holder, runs) for holder in touched}
    written: dict[tensors.StorageKey, bool] = {}
    # The first run is eager mode's.
    spent = [
        each for each in snapshot.tensors.values() if each.is_short_lived and not _has_changed(runs[0], each, written)
    ]
    skipped = set(map(id, spent))
    lasting = (each for each in snapshot.tensors.values() if id(each) not in skipped)
    changed = [each for each in lasting if any(_has_changed(run, each, written) for run in runs)]
    observations = [Observation(run, changes, changed, spent) for run in runs]
    for observation in observations:
        observation.values |= {name: sent for name, sent in observation.run.sent.items() if name in runs[0].sent}
        observation.run.tensors = observation.tensors
    return observations


def changes_by(run: Run, written: set[int]) -> Changes:
    """`written` has the ids of real tensors that it writes to, if only with the values that they had."""
    snapshot = run.snapshot
    known: dict[tensors.StorageKey, bool] = {}

    def may_change(holder: Holder, before: Entries) -> bool:
        if isinstance(holder.target, np.ndarray):
            return bool(run.contents[holder][0][1].tobytes() != before[0][1].tobytes())
        if isinstance(holder, Hidden):
            return not isinstance(holder.target, io.IOBase)
        return not same_entries(before, run.contents[holder]) and bool(_changed_keys(holder, [run]))

    return Changes(
        [holder for holder, before in snapshot.contents.items() if may_change(holder, before)],
        [each.live for key, each in snapshot.tensors.items() if key in written or _has_changed(run, each, known)],
    )


def tensors_in_result(result: Any, snapshot: Snapshot) -> list[torch.Tensor]:
    run = Run(snapshot)
    run.result = result
    return list({id(tensor): tensor for tensor in Observation(run, {}, []).tensors.values()}.values())


def _identity(run: Run, key: Any) -> Any:
    """Comparable between runs. A key that a run created is like no other."""
    return run.original(key) if holders.is_atom(key) else ("object", id(run.original(key)))


def _changed_keys(holder: Holder, runs: Sequence[Run]) -> set[Any]:
    before = runs[0].snapshot.contents[holder]
    changed: set[Any] = set()
    for run in (run for run in runs if before or run.contents[holder]):
        old = {_identity(run, key): value for key, value in before}
        new = {_identity(run, key): run.original(value) for key, value in run.contents[holder]}
        # Freezing drops the weights if it is asked to.
        new |= {key: old.get(key) for key, value in new.items() if tensors.is_erased(value)}
        changed.update(key for key in old.keys() | new.keys() if old.get(key, _MISSING) is not new.get(key, _MISSING))
    return {key for key in changed if not _is_compiler_note(key)}


def _is_compiler_note(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(("_dynamo", "_torchdynamo", "__dynamo"))


def _grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    if subclasses.is_wrapper(tensor):
        return {}
    return {key: value for key, value in vars(tensor).items() if not key.startswith("_")}


def _has_changed(run: Run, reached: Reached, written: dict[tensors.StorageKey, bool]) -> bool:
    tensor, before = run.stand_in(reached.live), reached.before
    if run.original(_grad_of(tensor)) is not reached.grad or tensor.requires_grad != reached.requires_grad:
        return True
    if any(
        run.original(value) is not reached.attributes.get(key, _MISSING) for key, value in _attributes(tensor).items()
    ):
        return True
    if reached.parts:
        now = subclasses.parts_of(tensor)
        return any(run.original(now.get(key)) is not it for key, it in reached.parts.items() if not it.requires_grad)
    if reached.copy is None:
        sides = (subclasses.sparse_parts(each) for each in (tensor, before))
        return subclasses.is_sparse(tensor) and not all(map(tensors.same_values, *sides))
    if tensors.layout_of(tensor) != tensors.layout_of(before):
        return True
    key = tensors.storage_key(tensor)
    if key not in written:
        written[key] = not tensors.still_equals(tensor, reached.copy.data)
    return written[key]
