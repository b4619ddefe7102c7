"""Lists everything that a caller can see after a run, under names that are the same for every run of one call."""

import enum
import io
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchverdict.checking.comparison import insides
from torchverdict.checking.runs.twins import Run
from torchverdict.checking.sizes import tensors_in
from torchverdict.checking.state import holders
from torchverdict.checking.state.holders import Entries, Hidden, Holder, same_entries
from torchverdict.checking.state.rewinding import Changes
from torchverdict.checking.state.since_call import place_of
from torchverdict.checking.state.snapshot import Copy, Reached, Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.reasons import Skipped
from torchverdict.results import RESULT

REPLACED = "the tensor that was"
_VALUE_TYPES = (enum.Enum, torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, slice)
_CODE_TYPES = (types.FunctionType, types.MethodType, types.ModuleType, type, torch.autograd.graph.Node)
_MISSING = object()


@dataclass(frozen=True)
class Described:
    """A placeholder that describes a value whose contents have names of their own, or are not compared."""

    description: str

    def __repr__(self) -> str:
        return self.description


@dataclass
class Numbers:
    """Floats that live outside torch: in Python or in a NumPy array."""

    values: torch.Tensor
    description: str


class Observation:
    """The values that one run has left, by name."""

    def __init__(self, run: Run, spent: Sequence[Reached] = (), eager: "Observation | None" = None) -> None:
        """Start an empty observation. The `spent` tensors are not read: CUDA graphs may have reused their memory."""
        self.run, self._eager = run, eager
        self._spent = {id(each.live) for each in spent}
        self.lasting = [each for key, each in run.snapshot.tensors.items() if key not in self._spent]
        self.values: dict[str, Any] = {}
        # By the name of a dict, its keys.
        self.orders: dict[str, list[str]] = {}
        # By name, the types of the objects whose contents cannot be looked at.
        self.opaque: dict[str, str] = {}
        # By name, the iterators whose items are not known yet, and those whose items are.
        self.lazy: dict[str, Iterator[Any]] = {}
        self.listed: dict[str, Iterator[Any]] = {}
        # The containers that the run has made.
        self.made: list[Holder] = []
        self.skipped = [Skipped.CUDA_GRAPH_MEMORY(name=each.name) for each in spent[:1]]
        self._known = run.snapshot.objects
        # Each object is kept alive, so that its id is not reused.
        self._seen: dict[int, tuple[str, Any]] = {}

    @classmethod
    def by_contents(cls, run: Run, value: Any) -> "Observation":
        """Observe one value by its contents, even those of the program's own objects.

        The run's state must be swapped in.
        """
        observation = cls(run)
        observation._known = {}
        observation._add(RESULT, value)
        return observation

    def add_call(self, changes: dict[Holder, set[Any]], changed_tensors: list[Reached]) -> None:
        run = self.run
        self._add(RESULT, run.result)
        if run.error is not None:
            for n, tensor in enumerate(tensors_in([run.error.args, vars(run.error)])):
                self._add(f"tensor {n} of the error", tensor)
        if run.modes_after:
            self.values["grad mode after the call"] = Described("on" if run.modes_after.grad else "off")
            self.values["autocast after the call"] = Described("on" if any(run.modes_after.autocast) else "off")
        for holder, keys in changes.items():
            self.add_entries(holder, run.contents[holder], keys)
        for reached in changed_tensors:
            self._add_reached(reached)
        for holder, entries in run.contents.items():
            if isinstance(holder.target, np.ndarray):
                self._add(holder.name, entries[0][1])

    def add_entries(self, holder: Holder, entries: Entries, keys: set[Any]) -> None:
        self._add_order(holder, entries)
        for name, key, value in holder.named(entries):
            if _identity(self.run, key) in keys:
                self._add(name, value)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.values.items() if isinstance(value, torch.Tensor)}

    def _add_reached(self, reached: Reached) -> None:
        tensor = self.run.stand_in(reached.live)
        if _grad_of(tensor) is not None:
            self._add(f"{reached.name}.grad", tensor.grad)
        self._add_attributes(reached.name, tensor)
        self.values[f"the number of hooks on {reached.name}"] = _new_hooks(self.run, reached)
        is_replaced = reached.name in self.values and self.values[reached.name] is not tensor
        self._add_tensor(f"{REPLACED} {reached.name}" if is_replaced else reached.name, tensor)
        count = tensor.untyped_storage().nbytes() // tensor.element_size() if tensors.is_dense(tensor) else 0
        if count > tensor.numel() and not tensor.is_conj():
            self.values[f"the storage behind {reached.name}"] = tensor.detach().as_strided((count,), (1,), 0)

    def _add_attributes(self, name: str, tensor: torch.Tensor) -> None:
        for key, value in _attributes(tensor).items():
            self._add(f"{name}.{key}", value)

    def _add(self, name: str, value: Any) -> None:
        while name in self.values:
            name += "'"
        if isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
            if id(self.run.original(value)) not in self.run.snapshot.tensors and id(value) not in self._seen:
                self._seen[id(value)] = name, value
                self._add_attributes(name, value)
        elif isinstance(value, float | complex | np.ndarray | np.generic):
            self._add_array(name, value)
        elif holders.is_atom(value) or isinstance(value, _VALUE_TYPES):
            self.values[name] = self.run.original(value)
        elif not isinstance(value, tuple) and (known := self._known.get(id(self.run.original(value)))):
            self.values[name] = Described(f"the object `{known[0]}`")
        elif not isinstance(value, tuple) and id(value) in self._seen:
            self.values[name] = Described(f"the object `{self._seen[id(value)][0]}`")
        else:
            self._seen[id(value)] = name, value
            self._add_new_object(name, value)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        # A CUDA graph returns the same tensor at each replay, so only eager mode can tell an old result from a new one.
        is_new = self._eager is not None and isinstance(self._eager.values.get(name), torch.Tensor)
        if (id(self.run.original(tensor)) in self._spent and not is_new) or tensors.is_withdrawn(tensor):
            self.values[name] = Described("an earlier result of a CUDA graph")
        elif tensors.is_dense(tensor) and tensors.is_freed(tensor):
            self.values[name] = Described("a tensor whose storage has been freed")
        else:
            self.values[name] = tensor
            if (tangent := autograd.tangent_of(tensor)) is not None:
                self.values[f"the tangent of {name}"] = tangent

    def _add_new_object(self, name: str, value: Any) -> None:
        # Each of eager mode's autograd nodes has a class of its own.
        kind = "node" if isinstance(value, torch.autograd.graph.Node) else type(value).__name__
        if type(value) in (list, tuple) and len(value) > 1 and all(type(item) is float for item in value):
            self.values[name] = Numbers(torch.tensor(value, dtype=torch.float64), f"a {kind} of {len(value)} floats")
            return
        if insides.is_native_iterator(value):
            self._add_iterator(name, value)
            return
        self.values[name] = Described(
            f"a {kind} of {len(value)}" if type(value) in (list, tuple, dict, set) else f"a {kind}"
        )
        self._add_parts(name, value)
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", None)
            for n, item in enumerate(value):
                self._add(f"{name}.{fields[n]}" if fields else f"{name}[{n}]", item)
        containers = [] if isinstance(value, _CODE_TYPES) else holders.containers_of(value, name)
        self.made += containers
        mirrored = dict(containers[0].read()) if isinstance(value, dict) else {}
        for holder in containers:
            self._add_order(holder, holder.read())
            for item_name, key, item in holder.named(holder.read()):
                # Hugging Face outputs keep each field both as an item and as an attribute.
                if holder is containers[0] or mirrored.get(key, _MISSING) is not item:
                    self._add(item_name, item)
                if isinstance(key, torch.Tensor) and id(self.run.original(key)) not in self.run.snapshot.tensors:
                    self._add_key(holder, item_name, key)

    def _add_key(self, holder: Holder, name: str, key: torch.Tensor) -> None:
        if isinstance(holder, holders.Members) and len(holder.target) > 1:
            self.opaque[holder.name] = "set of new tensors"  # their order differs from run to run
        else:
            self._add(f"the key of {name}", key)

    def _add_iterator(self, name: str, iterator: Iterator[Any]) -> None:
        """Add an iterator by its items alone, since Dynamo returns them in an iterator of another type."""
        if (items := insides.remaining_items(iterator, self.run)) is None:
            self.values[name], self.lazy[name] = Described("an iterator"), iterator
            self._add_parts(name, iterator)
            return
        self.values[name], self.listed[name] = Described(f"an iterator of {len(items)} items"), iterator
        for n, item in enumerate(items):
            self._add(f"{name}[{n}]", item)

    def _add_parts(self, name: str, value: Any) -> None:
        if (parts := insides.parts_of(value, self.run)) is None:
            self.opaque[name] = type(value).__name__
        for ending, part in (parts or {}).items():
            self._add(name + ending, part)

    def _add_order(self, holder: Holder, entries: Entries) -> None:
        if type(holder) is holders.Items and len(entries) > 1:
            self.orders[holder.name] = [self._name_of_key(key) for key, _ in entries]

    def _name_of_key(self, key: Any) -> str:
        key = self.run.original(key)
        known = self.run.snapshot.objects.get(id(key))
        return repr(key) if holders.is_atom(key) else known[0] if known else f"a {type(key).__name__}"

    def _add_array(self, name: str, value: Any) -> None:
        if isinstance(value, np.ma.MaskedArray):
            self._add_array(f"{name}.mask", np.ma.getmaskarray(value))
        array = np.array(value)
        description = f"a {type(value).__name__}" + (f" of {array.dtype}" if isinstance(value, np.ndarray) else "")
        if array.dtype.kind in "biufc" and np.can_cast(array.dtype, np.complex128):
            self.values[name] = Numbers(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))), description)
        else:
            self.values[name] = Described(f"{description}: {array!r}")


def observe(runs: Sequence[Run], counts: Callable[[Holder | Reached], bool] = lambda _: True) -> list[Observation]:
    """Observe each run's results, and whatever state any of the runs has changed and `counts` accepts."""
    snapshot = runs[0].snapshot
    touched = (
        holder
        for holder, before in snapshot.contents.items()
        if not (isinstance(holder, Hidden) or all(same_entries(before, run.contents[holder]) for run in runs))
    )
    programs = (holder for holder in touched if not dynamo.is_compilers_own(holder.target) and counts(holder))
    changes = {holder: _changed_keys(holder, runs) for holder in programs}
    written = set().union(*map(_written_storages, runs))
    # The first run is eager mode's.
    spent = [
        each for each in snapshot.tensors.values() if each.is_short_lived and not _has_changed(runs[0], each, written)
    ]
    skipped = set(map(id, spent))
    lasting = (each for each in snapshot.tensors.values() if id(each) not in skipped)
    changed = [each for each in lasting if any(_has_changed(run, each, written) for run in runs) and counts(each)]
    observations = [Observation(runs[0], spent)]
    observations += [Observation(run, spent, observations[0]) for run in runs[1:]]
    for observation in observations:
        observation.add_call(changes, changed)
        observation.values |= {name: sent for name, sent in observation.run.sent.items() if name in runs[0].sent}
        observation.run.tensors, observation.run.made = observation.tensors, observation.made
        observation.run.iterators = observation.listed
    return observations


def changes_by(run: Run, written: set[int]) -> Changes:
    """Return the containers and tensors that a run has changed, or may have.

    `written` has the ids of the real tensors that it wrote to, even if their values stayed the same.
    """
    snapshot = run.snapshot
    known = _written_storages(run)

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
    run.result, observation = result, Observation(run)
    observation.add_call({}, [])
    return list({id(tensor): tensor for tensor in observation.tensors.values()}.values())


def _identity(run: Run, key: Any) -> Any:
    """Return a key in a form that is comparable between runs. An object that a run created equals no other."""
    return place_of(run.original(key))


def _changed_keys(holder: Holder, runs: Sequence[Run]) -> set[Any]:
    before = runs[0].snapshot.contents[holder]
    return {key for run in runs for key in changed_keys(run, before, run.contents[holder])}


def changed_keys(run: Run, before: Entries, after: Entries) -> set[Any]:
    """Return the keys whose values differ, in a form that is the same for every run."""
    old, new = ({_identity(run, key): run.original(value) for key, value in each} for each in (before, after))
    # Inductor's freezing discards the weights if it is asked to.
    new |= {key: old.get(key) for key, value in new.items() if tensors.is_erased(value)}
    changed = (key for key in old.keys() | new.keys() if old.get(key, _MISSING) is not new.get(key, _MISSING))
    return {key for key in changed if not _is_compiler_note(key)}


def _is_compiler_note(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(("_dynamo", "_torchdynamo", "__dynamo"))


def _grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    if subclasses.is_wrapper(tensor):
        return {}
    return {key: value for key, value in vars(tensor).items() if not key.startswith("_")}


def _new_hooks(run: Run, reached: Reached) -> int:
    return run.new_hooks.get(id(reached.live), 0)


def _has_changed(run: Run, reached: Reached, written: set[tuple[tensors.StorageKey, Copy]]) -> bool:
    tensor, before = run.stand_in(reached.live), reached.before
    if run.original(_grad_of(tensor)) is not reached.grad or tensor.requires_grad != reached.requires_grad:
        return True
    if _new_hooks(run, reached) or any(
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
    return (tensors.storage_key(tensor), reached.copy) in written


def _written_storages(run: Run) -> set[tuple[tensors.StorageKey, Copy]]:
    """Return the storages of the run's tensors that differ from a copy in the snapshot, each with that copy."""
    copied = ((run.stand_in(each.live), each.copy) for each in run.snapshot.tensors.values() if each.copy)
    dense = (each for each in copied if tensors.is_dense(each[0]))
    return tensors.changed_among({(tensors.storage_key(it), copy): (it, copy.data) for it, copy in dense})
