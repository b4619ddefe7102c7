"""Finds the state that a call can reach, and keeps what it held before the call."""

import inspect
import sys
import types
import weakref
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchverdict import policy
from torchverdict.checking.state import caches, holders, reach
from torchverdict.checking.state.holders import Entries, Holder
from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.peers import Exchange
from torchverdict.compat import subclasses
from torchverdict.compat.capture.dynamo import FunctionModes, wrapped_by
from torchverdict.compat.compiler import cuda_graphs, generators
from torchverdict.compat.runtime import devices, global_state, tensors
from torchverdict.compat.training import autograd, collectives, parallel
from torchverdict.errors import CannotRepeat, NotNow
from torchverdict.reasons import Refusal
from torchverdict.tape import free_memory
from torchverdict.user_code import is_user_file

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MOST_CHARACTERS = 200
# A tensor that needs a gradient takes room for its values, the program's gradient, our copy of that, and a twin's.
_COPIES_WITH_GRADIENTS = 4


class Copy:
    """The bytes that a storage held."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data


# Weights rarely change between calls, and a call's snapshot lives until its backward pass.
_latest_copies: weakref.WeakValueDictionary[tensors.StorageKey, Copy] = weakref.WeakValueDictionary()


@dataclass
class Reached:
    """A tensor as it was before the call."""

    name: str
    live: torch.Tensor
    # Its values, on a private copy of its whole storage.
    before: torch.Tensor
    copy: Copy | None
    requires_grad: bool
    is_leaf: bool
    grad: torch.Tensor | None
    attributes: dict[str, Any]
    storage: tensors.StorageKey | None
    # It is a result of an earlier CUDA graph replay, and the next may overwrite it or make it unreadable.
    is_short_lived: bool
    tangent: torch.Tensor | None
    # The inner tensors of a wrapper subclass. Each is reached separately, and `before` is only the live wrapper.
    parts: subclasses.Parts | None

    def was_written(self) -> bool:
        """Tell whether the tensor still has its shape, but other values than before the call."""
        return bool(written_among({0: self}))


def written_among(reached: dict[int, Reached]) -> dict[int, Reached]:
    """Return the tensors that still have their shapes, but other values than before the call."""
    sides = {
        key: (each.live, each.copy.data)
        for key, each in reached.items()
        if each.copy and not each.is_short_lived and each.live.shape == each.before.shape
        if 0 not in each.before.stride() and not tensors.is_freed(each.live)
    }
    changed = tensors.changed_among(sides)
    return {key: each for key, each in reached.items() if key in changed}


class Snapshot:
    """The objects and tensors that a call can reach, with the contents that they had before the call."""

    def __init__(
        self,
        subject: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        copying: bool = True,
        earlier: dict[tensors.StorageKey, torch.Tensor] | None = None,
        beyond: "Snapshot | None" = None,
        with_gradients: bool = True,
        also: dict[str, Any] | None = None,
    ) -> None:
        """Find the state that `subject` and its arguments lead to, and copy its tensors if `copying` is set.

        `earlier` has the original bytes of storages that the call has changed already. What is in `beyond` is left out.
        `also` has further functions or modules that will be called, by name.
        """
        self.args, self.kwargs, self._with_gradients = args, kwargs, with_gradients
        self.modes, self.function_modes = Modes.current(), FunctionModes()
        self.switches = global_state.read()
        arguments = [*zip(_argument_names(subject, len(args)), args, strict=True), *kwargs.items()]
        self.plain_arguments = {
            name: repr(value)[:_MOST_CHARACTERS] for name, value in arguments if holders.is_atom(value)
        }
        self.contents: dict[Holder, Entries] = {}
        self.tensors: dict[int, Reached] = {}
        self._arrays: list[np.ndarray[Any, Any]] = []
        # Every object that existed before the call, by id. Each is kept alive, so that its id is not reused.
        self.objects: dict[int, tuple[str, Any]] = dict(beyond.objects) if beyond else {}
        self.uses_numpy = False
        self.cached_functions: list[Any] = []
        # What the real call got from other ranks, and by id the tensors here that stand for those that FSDP gathered.
        self.exchanges: list[Exchange] = []
        self.aliases: dict[int, torch.Tensor] = {}
        # The DDP wrappers that the call reaches, and whether each is about to get rank 0's buffers.
        self.replicated: dict[torch.nn.Module, bool] = {}
        # Twins may read the weights of FSDP modules, as an optimizer does, but not call the modules.
        self.has_sharded_modules = False
        # The numbers of the graphs that the real call ran, in order.
        self.graphs: list[int] = []
        self.generator_states: generators.States = []
        self._found: list[tuple[torch.Tensor, str]] = []
        self._copies: dict[tensors.StorageKey, Copy] = {key: Copy(data) for key, data in (earlier or {}).items()}
        self._globals: dict[int, holders.Globals] = {}
        self._entry_globals = getattr(getattr(subject, "forward", subject), "__globals__", None)
        self._queue: deque[tuple[Any, str]] = deque((value, name) for name, value in arguments)
        # Keys and cached values are visited last, because another route may give them a better name.
        self._keys: deque[tuple[Any, str]] = deque()
        self._times_named: Counter[str] = Counter()
        self._queue.append((subject, "self"))
        self._queue.extend((value, name) for name, value in (also or {}).items())
        self._queue.extend((hooks, "global module hooks") for hooks in autograd.global_module_hooks())
        if beyond is None:
            self._hold_random_state()
        while self._queue or self._keys:
            self._visit(*(self._queue or self._keys).popleft())
        self.reached = [tensor for tensor, _ in self._found]
        if copying:
            self._copy_tensors(self._found)

    @classmethod
    def reachable_tensors(cls, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        try:
            return cls(subject, args, kwargs, copying=False).reached
        except CannotRepeat:
            # The caller, which wants to nudge weights, reports that it found none.
            return []

    def adopt_gathered(self, aliases: dict[int, torch.Tensor]) -> None:
        """Copy the parameters that FSDP gathered, whose values were not on this rank until the real call ran."""
        self.aliases = aliases
        self._copy_tensors([(each, self.tensors[id(each)].name) for each in aliases.values()])

    def unchanged_bytes_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the copy of a tensor's storage, or None if there is none or the storage has changed since."""
        copy = self._copies.get(tensors.storage_key(tensor))
        return copy.data if copy and tensors.still_equals(tensor, copy.data) else None

    def arrays_alias_tensors(self) -> bool:
        on_cpu = [each.live for each in self.tensors.values() if each.copy and each.live.device.type == "cpu"]
        return any(tensors.holds_address(tensor, array.ctypes.data) for array in self._arrays for tensor in on_cpu)

    def _visit(self, value: Any, name: str) -> None:
        if holders.is_atom(value) or id(value) in self.objects:
            return
        if len(self.objects) > policy.MOST_OBJECTS:
            raise CannotRepeat(Refusal.TOO_MANY_OBJECTS(most=policy.MOST_OBJECTS))
        self.objects[id(value)] = name, value
        # An OrderedDict can have attributes too, but a module's empty ones for hooks have none.
        if (plain := holders.PLAIN_CONTAINERS.get(type(value))) and not (
            type(value) is OrderedDict and (value or vars(value))
        ):
            self._hold(plain(value, name))
            return
        if collectives.is_promise(value):
            self._queue.append((collectives.delivered(value), name))
            return
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(value, name)
        elif issubclass(kind, tuple | frozenset):
            self._queue.extend((item, f"{name}[{n}]") for n, item in enumerate(value))
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value, name)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif reach.is_handle(value):
            pass  # a twin gets a stand-in that refuses to be used
        elif hidden := reach.hidden_state(value, name):
            self.contents[hidden] = hidden.read()
            if isinstance(value, np.ndarray):
                self._arrays.append(value)
                self.uses_numpy = True
        elif not reach.is_plumbing(kind):
            self._visit_object(value, name)

    def _visit_object(self, value: Any, name: str) -> None:
        if type(value) is caches.CACHED_FUNCTION:
            self.cached_functions.append(value)
            self._keys.extend((each, f"what {value.__name__} has cached") for each in caches.held_by(value))
        if isinstance(value, types.FunctionType):
            name = value.__name__
            self._visit_function(value)
        if (inner := parallel.replicated_module(value)) is not None:
            self.replicated[value] = bool(value.will_sync_module_buffers())
            self._queue.append((inner, f"{name}.module"))
            return
        if isinstance(value, torch.nn.Module):
            if (wrapper := parallel.wrapper_of(value)) == "FSDP":
                self.has_sharded_modules = True
            elif wrapper:
                raise CannotRepeat(Refusal.WRAPPER(wrapper=wrapper))
            for part in filter(lambda part: isinstance(part, dict), map(vars(value).get, _MODULE_PARTS)):
                self.objects[id(part)] = name, part
                self._hold(holders.Attributes(part, name))
        self._queue.extend((part, name) for part in reach.fixed_parts(value))
        self._queue.append((type(value), name))
        for holder in holders.containers_of(value, name):
            self._hold(holder)

    def _hold(self, holder: Holder) -> None:
        entries = self.contents[holder] = holder.read()
        for name, key, value in holder.named(entries) if entries else ():
            if not holders.is_atom(value):
                self._queue.append((value, name))
            if not holder.plain_keys and not holders.is_atom(key):
                self._keys.append((key, f"a key of {holder.name}"))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if inner := wrapped_by(function):
            self._queue.append((inner, "self"))
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.objects:
                self.objects[id(cell)] = name, cell
                self._hold(holders.Cell(cell, name))
        if is_user_file(code.co_filename):
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._queue.extend((value, f"a default of {function.__name__}") for value in defaults)
        if is_user_file(code.co_filename) or (
            function.__globals__ is self._entry_globals and not reach.is_torch(function)
        ):
            holder = self._globals_holder(function.__globals__, "")
            holder.names.update(dict.fromkeys(reach.names_in(code)))
            self._hold(holder)
            # A function may import a module of the program's own, and change that.
            self._queue.extend((sys.modules[name], name) for name in reach.names_in(code) if name in sys.modules)

    def _globals_holder(self, namespace: dict[str, Any], name: str) -> holders.Globals:
        return self._globals.setdefault(id(namespace), holders.Globals(namespace, name))

    def _visit_module(self, module: types.ModuleType, name: str) -> None:
        self.uses_numpy |= module is np
        file = vars(module).get("__file__")
        if isinstance(file, str) and is_user_file(file) and not module.__name__.startswith("torch."):
            holder = self._globals_holder(vars(module), name)
            holder.everything = True
            self._hold(holder)

    def _visit_class(self, kind: type) -> None:
        self._queue.extend((base, base.__name__) for base in kind.__bases__)
        if reach.is_user_class(kind):
            self._hold(holders.ClassAttributes(kind, kind.__name__))
            methods = (value for name, value in vars(kind).items() if name.startswith("__") and callable(value))
            self._queue.extend((method, kind.__name__) for method in methods)
        elif reach.is_library_class(kind):
            self._hold(holders.ClassData(kind, kind.__name__))

    def _visit_tensor(self, tensor: torch.Tensor, name: str) -> None:
        if tensors.is_withdrawn(tensor):
            return
        if torch.nn.parameter.is_lazy(tensor):
            raise NotNow(Refusal.LAZY(name=name))
        if tensors.is_erased(tensor):
            raise NotNow(Refusal.DISCARDED())
        is_wrapper = subclasses.is_wrapper(tensor)
        if not (is_wrapper or tensors.is_dense(tensor) or type(tensor) in tensors.PLAIN_TYPES):
            raise CannotRepeat(Refusal.SUBCLASS(name=name, type=type(tensor).__name__))
        # Results are paired by name, so two tensors must never share one.
        self._times_named[name] += 1
        if self._times_named[name] > 1:
            name += f" ({self._times_named[name]})"
        self._found.append((tensor, name))
        attributes = {key: value for key, value in vars(tensor).items() if not key.startswith("_dynamo")}
        # A wrapper's other attributes are its own bookkeeping.
        attributes = subclasses.parts_of(tensor) if is_wrapper else attributes
        self._queue.append((self._gradient_of(tensor), f"{name}.grad"))
        self._queue.append((autograd.tangent_of(tensor), f"the tangent of {name}"))
        self._queue.extend((value, f"{name}.{key}") for key, value in attributes.items())
        self._queue.extend((hook, f"a hook on {name}") for hook in autograd.hooks_of(tensor))

    def _gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return tensor.grad if tensor.is_leaf and self._with_gradients else None

    def _copy_tensors(self, found: list[tuple[torch.Tensor, str]]) -> None:
        needed: Counter[torch.device] = Counter()
        for tensor in {tensors.storage_key(each): each for each, _ in found if tensors.is_dense(each)}.values():
            copies = _COPIES_WITH_GRADIENTS if tensor.requires_grad and self.modes.grad else 1
            needed[tensor.device] += copies * tensor.untyped_storage().nbytes()
        for device, size in needed.items():
            free_memory.require(size, device)
        for tensor, name in found:
            copy = self._copy_storage(tensor) if tensors.is_dense(tensor) else None
            parts = subclasses.parts_of(tensor) if subclasses.is_wrapper(tensor) else None
            before = tensors.on_storage(copy.data, tensor) if copy else tensor if parts else tensor.detach().clone()
            grad = self._gradient_of(tensor)
            memory = tensors.storage_key(tensor) if copy else None, cuda_graphs.is_in_pool(tensor)
            state = tensor.requires_grad, tensor.is_leaf, grad, dict(vars(tensor))
            tangent = autograd.tangent_of(tensor)
            self.tensors[id(tensor)] = Reached(
                name, tensor, before, copy, *state, *memory, tangent=tangent, parts=parts
            )
        # Twins may run on other streams.
        devices.wait()

    def _copy_storage(self, tensor: torch.Tensor) -> Copy:
        key = tensors.storage_key(tensor)
        if key not in self._copies:
            data, copy = tensors.storage_bytes(tensor), _latest_copies.get(key)
            if copy is None or not tensors.same_bytes(copy.data, data):
                copy = _latest_copies[key] = Copy(data.clone())
            self._copies[key] = copy
        return self._copies[key]

    def _hold_random_state(self) -> None:
        self.torch_random, self.numpy_random, _ = found = holders.global_generators()
        self.contents |= {holder: holder.read() for holder in found}


def _argument_names(subject: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(subject.forward if isinstance(subject, torch.nn.Module) else subject).parameters
    except (TypeError, ValueError):
        return [f"args[{n}]" for n in range(count)]
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"args[{n}]" for n in range(count - len(names))]
