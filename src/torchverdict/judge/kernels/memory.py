"""The tensors that one run of a graph has had in memory, for as long as a buffer is still to be judged from them."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import Kernel, Lowered
from torchverdict.compat.runtime import tensors
from torchverdict.judge.kernels.intervals import Interval, Unbounded, register_dtype
from torchverdict.judge.kernels.layout import Buffer
from torchverdict.judge.kernels.plan import plan_of
from torchverdict.judge.kernels.slabs import Slab, slabs_of
from torchverdict.tape import free_memory

_MOST_KEPT_SPLITS = 1 << 14
# Given a tensor, returns bytes that are those of its storage now, and will stay so.
KeepStorage = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Stored:
    """A tensor that a kernel stored, and the node whose value it should hold."""

    node: Node
    value: torch.Tensor
    is_from_library: bool = False
    is_without_bias: bool = False
    # Whether it is known which loop stored it, and so where that loop may round.
    has_loop: bool = True
    # The last node that mutated it, if any did.
    write: Node | None = None


class RunMemory:
    """Holds the program's own memory, by the graph's nodes. A value is copied only before it is overwritten."""

    def __init__(self, graph: Lowered, inputs: list[Any], keep_storage: KeepStorage) -> None:
        self.plan, self.loads, self.rounded = plan_of(graph), graph.loads, graph.rounded
        self.layout = self.plan.layout
        self.values: dict[Node, Any] = dict(graph.constants)
        # The nodes that generated kernels stored, and so may also have kept in a register.
        self.generated: set[Node] = set()
        self.without_bias: dict[Node, torch.Tensor] = {}
        # Whole storages just after a write, by the node that wrote and then by the node that made the storage.
        self.written: dict[Node, dict[Node, torch.Tensor]] = {}
        self.released: set[Node] = set()
        # For each library call that drew random numbers, the state of its generator just before.
        self.random_states: dict[Node, torch.Tensor] = {}
        self.symbols = provenance.symbols_of(self.layout.inputs, inputs)
        self._sizes = tuple(self.symbols.values())
        self.shape_of = functools.cache(functools.partial(provenance.real_shape, symbols=self.symbols))
        self._last_reader = self.plan.last_reader.copy()
        # The estimate of the latest variance and the registers that made it, keyed by its node.
        self.latest_variance: dict[Node, tuple[Any, Any]] = {}
        # The same for the results of the latest flex attention.
        self.latest_attention: dict[Node, Any] = {}
        self._missed: set[Node] = set()
        self._expiring: dict[int, list[Node]] = defaultdict(list)
        self._uncopied: dict[tensors.StorageKey, list[weakref.ref[torch.Tensor]]] = defaultdict(list)
        self._known_to_fit: Counter[torch.device] = Counter()
        self._written_inputs = {node: inputs[number] for node, number in self.layout.written_inputs.items()}
        self._add_inputs(dict(zip(self.layout.inputs, inputs, strict=True)), keep_storage)

    def _add_inputs(self, inputs: dict[Node, Any], keep_storage: KeepStorage) -> None:
        dense = {node: value for node, value in inputs.items() if _has_values(value)}
        self.values |= {node: value for node, value in inputs.items() if not isinstance(value, torch.Tensor)}
        self.generators = {node: value for node, value in inputs.items() if isinstance(value, torch.Generator)}
        self.values |= {node: generator.get_state() for node, generator in self.generators.items()}
        written = {tensors.storage_key(value): value for node, value in dense.items() if self.layout.last_write(node)}
        self._live_inputs = {node: value for node, value in dense.items() if self.layout.last_write(node)}
        copies = {key: keep_storage(value) for key, value in written.items()}
        for node, value in dense.items():
            copy = copies.get(tensors.storage_key(value)) if copies else None
            self._hold(self.values, node, self._alias(value) if copy is None else tensors.on_storage(copy, value))

    def add(self, kernel: Kernel, values: dict[str, torch.Tensor]) -> list[Stored]:
        """Take the buffers that a kernel has just written, and return those that stand for a node."""
        stored = []
        for write, base in self.layout.writes_to_inputs(kernel):
            if write in self.plan.trusted and (live := self._live_inputs.get(base)) is not None:
                now = live.detach() if self.layout.last_write(base) is write else live.detach().clone()
                self._hold(self.written, write, self.written.get(write, {}) | {base: now})
        for buffer in self.layout.buffers.get(kernel, ()):
            value = values.get(buffer.name)
            if value is not None and _has_values(value) and provenance.could_be_value_of(buffer.node, value):
                # A part of a pool or of a concatenation is overwritten without notice.
                is_safe = tensors.fills_storage(value) and not self.layout.last_write(buffer.node)
                stored.append(self._add(buffer, self._alias(value) if is_safe else value.detach().clone()))
            else:
                self._missed.add(buffer.node)
                self._keep_sources(buffer.node)
        return stored

    def _keep_sources(self, missed: Node) -> None:
        """Keep the sources of a buffer that was gone before its tap ran, since its readers will have to compute it."""
        for node in self.plan.needs[missed].read:
            if self._last_reader[node] < self._last_reader[missed]:
                self._last_reader[node] = self._last_reader[missed]
                if node in self._missed:
                    self._keep_sources(node)

    def _add(self, buffer: Buffer, value: torch.Tensor) -> Stored:
        node, is_from_library = buffer.node, buffer.kernel.is_library_call
        if buffer.write:
            if provenance.base_of(node) is node:
                self._hold(self.written, buffer.write, self.written.get(buffer.write, {}) | {node: value})
            return Stored(node, value, write=buffer.write)
        self._hold(self.without_bias if buffer.is_without_bias else self.values, node, value)
        if not is_from_library:
            self.generated.add(node)
        return Stored(node, value, is_from_library or node in self.layout.rearranged, buffer.is_without_bias)

    def at_end(self, outputs: list[Any]) -> list[Stored]:
        """Return the inputs that the graph wrote to, and the outputs that are not one buffer, like a concatenation."""
        found = {node: outputs[number] for node, number in self.layout.loose_outputs.items()} | self._written_inputs
        stored = []
        for node, value in found.items():
            if _has_values(value) and provenance.could_be_value_of(node, value):
                write, has_loop = self.layout.last_write(node), node in self._written_inputs
                is_from_library = not write and provenance.producer_of(node) in self.layout.library_calls
                stored.append(Stored(node, value.detach(), is_from_library, has_loop=has_loop, write=write))
        return stored

    def _hold(self, held: dict[Node, Any], node: Node, value: Any) -> None:
        held[node] = value
        self._expiring[self._last_reader[node]].append(node)

    def _alias(self, value: torch.Tensor) -> torch.Tensor:
        alias = tensors.own_alias(value)
        self._uncopied[tensors.storage_key(value)].append(weakref.ref(alias))
        return alias

    def copy_before_reuse(self, buffer: torch.Tensor) -> None:
        """Move whatever is still held on the buffer's storage to a copy of it."""
        aliases = [
            alias for each in self._uncopied.pop(tensors.storage_key(buffer), ()) if (alias := each()) is not None
        ]
        copy = tensors.storage_bytes(buffer).clone() if aliases else None
        for alias in aliases:
            alias.data = tensors.on_storage(copy, alias)  # type: ignore[arg-type]

    def release_through(self, number: int) -> None:
        """Release the values that are not needed to judge any kernel after this one."""
        for expired in sorted(each for each in self._expiring if each <= number):
            for node in self._expiring.pop(expired):
                if self._last_reader[node] > number:
                    self._expiring[self._last_reader[node]].append(node)
                    continue
                self.released.add(node)
                for held in (self.values, self.without_bias, self.written):
                    held.pop(node, None)

    def slabs_of(self, node: Node, target: Node) -> list[Slab]:
        """Return the slabs in which a node is computed on the way to a stored `target`."""
        key, known = (self._sizes, node, target), self.plan.slabs
        if key not in known:
            if len(known) > _MOST_KEPT_SPLITS:
                known.clear()
            known[key] = slabs_of(node, self._computed_for(target), self.shape_of)
        return known[key]

    def _computed_for(self, target: Node) -> set[Node]:
        needs = self.plan.needs[target]
        missed = (each for each in needs.read & self._missed if self.layout.order[each] < self.layout.order[target])
        return needs.computed.union(*map(self._computed_for, missed))

    def in_registers(self, value: torch.Tensor, bytes_each: int) -> Interval:
        self.require_room(value.numel() * bytes_each, value.device)
        wide = register_dtype(value.dtype)
        return Interval.exactly(value if value.dtype is wide else value.to(wide))

    def require_room(self, size: int, device: torch.device) -> None:
        """Raise Unbounded unless that many bytes more will fit."""
        if size > free_memory.NEGLIGIBLE and size > self._known_to_fit[device]:
            if free_memory.shortage(size, device):
                raise Unbounded
            self._known_to_fit[device] = size


def _has_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_dense(value) and not tensors.is_freed(value)
