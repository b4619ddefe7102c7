"""One of Dynamo's graphs with real inputs, as a program that can be cut down and compiled alone."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from torchverdict.checking.single_call import made_up_cotangents
from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.private_copy import with_history
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.capture import dynamo, provenance
from torchverdict.compat.compiler import inductor
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.graphs.keywords import with_keywords
from torchverdict.operators import table
from torchverdict.tape import free_memory
from torchverdict.tape.disk_store import DiskStore

Edit = Callable[[Graph, dict[str, Node]], None]

_FACTS, _DEVICE, _UNUSED = "torchverdict_facts", "torchverdict_device", "torchverdict_unused"
# The gradient that arrived at a node in the program's own backward pass.
COTANGENT = "torchverdict_cotangent"
# How many copies of each value a trial holds: eager, compiled, and float64 with its samples.
_COPIES_IN_A_TRIAL = 8


class Kind(Enum):
    """What a node returns or does."""

    TENSOR = auto()
    SEQUENCE = auto()
    NUMBER = auto()
    # Returns nothing, and writes to a tensor.
    EFFECT = auto()
    # Switches gradients or autocast, for example.
    MODE = auto()


@dataclass(frozen=True)
class Facts:
    """What a node did when it ran in eager mode."""

    kind: Kind
    ops: tuple[str, ...] = ()
    writes: bool = False
    draws: bool = False
    # The dtype of its result in eager mode. Dynamo's example value has the compiler's, which may be the bug.
    dtype: torch.dtype | None = None


def facts_of(node: Node) -> Facts:
    facts: Facts = node.meta.get(_FACTS, Facts(Kind.TENSOR))
    return facts


def line_key(node: Node) -> tuple[Any, ...]:
    """Return a key shared by all nodes that one source expression made, in a loop or in repeated layers."""
    return (*provenance.frames_of(node)[-1:], str(node.target))


@dataclass(frozen=True, eq=False)
class Program:
    """A Dynamo graph with its real inputs, and the grad and autocast modes that it ran under."""

    module: GraphModule
    # Never pass these to the graph, which may mutate them. `arguments` returns copies.
    inputs: list[Any]
    modes: Modes
    origin: inductor.Graph
    # The `line_key` of each node that runs outside the compiled graph.
    left_to_eager: frozenset[tuple[Any, ...]] = frozenset()
    # Where the inputs of its parts are kept, if not in memory.
    disk: DiskStore | None = None
    # Whether its backward pass starts from `cotangents`, and not from random ones.
    uses_cotangents: bool = False

    @classmethod
    def of(cls, graph: inductor.Graph, args: Sequence[Any]) -> Program:
        """Capture a graph's inputs and modes. Call this just before the graph runs, and `surveyed` afterwards."""
        return cls(graph.module, copies_of(args), Modes.current(), graph)

    def surveyed(self) -> Program:
        """Learn what each node does, name its optional arguments, and take plain numbers out of the inputs."""
        program = self.with_numbers_inside()
        with program.modes.restored():
            _Survey(program.module).run(*program.arguments(all_with_history=True))
        program.module.recompile()
        return program

    def offloaded(self, always: bool) -> Program:
        """Return a program that keeps its parts' inputs on disk, if `always` or if its values would crowd memory."""
        fits = _COPIES_IN_A_TRIAL * sum(map(provenance.bytes_of, self.module.graph.nodes)) < free_memory.available()
        return self if fits and not always else dataclasses.replace(self, disk=DiskStore(kept_in_memory=0))

    @cached_property
    def fingerprint(self) -> str:
        how = self.modes, self.unused, sorted(map(repr, self.left_to_eager)), self.uses_cotangents
        digest = hashlib.sha256(repr((self.module.code, *how)).encode())
        storages: dict[tensors.StorageKey, int] = {}
        for node, value in zip(self.placeholders, self.inputs, strict=True):
            if _is_dense(value):
                number = storages.setdefault(tensors.storage_key(value), len(storages))
                layout = value.dtype, value.shape, value.stride(), value.storage_offset(), value.requires_grad
                digest.update(repr((number, layout, provenance.varying_dims(node))).encode())
                digest.update(tensors.readable_bytes(value))
        return digest.hexdigest()

    def runs_eagerly(self) -> bool:
        try:
            with quiet(), self.modes.restored(), _saving_nothing(), torch.random.fork_rng(devices=[]):
                results = self.module(*self.arguments())
        except Exception:  # any error means no: a proposal that eager mode rejects is dropped
            return False
        return all(each.numel() for each in results if isinstance(each, torch.Tensor))

    def device_of(self, position: int) -> torch.device:
        device: torch.device = self.placeholders[position].meta.get(_DEVICE, self.inputs[position].device)
        return device

    @property
    def is_on_cpu(self) -> bool:
        return all(self.device_of(n).type == "cpu" for n, value in enumerate(self.inputs) if _is_dense(value))

    @property
    def outputs(self) -> list[Any]:
        return list(self.module.graph.find_nodes(op="output")[0].args[0])

    @property
    def unused(self) -> list[int]:
        """The positions of the outputs that get no gradient."""
        return [n for n, each in enumerate(self.outputs) if isinstance(each, Node) and _UNUSED in each.meta]

    @property
    def cotangents(self) -> dict[int, torch.Tensor]:
        """The known cotangents, by the position of their output."""
        nodes = {n: each for n, each in enumerate(self.outputs) if isinstance(each, Node)}
        return {n: node.meta[COTANGENT] for n, node in nodes.items() if COTANGENT in node.meta}

    def with_cotangents(self, cotangents: dict[int, torch.Tensor], unused: list[int]) -> Program:
        def mark(_: Graph, nodes: dict[str, Node]) -> None:
            for position in unused:
                nodes[self.outputs[position].name].meta[_UNUSED] = True
            for position, cotangent in cotangents.items():
                nodes[self.outputs[position].name].meta[COTANGENT] = cotangent

        return self.edited(mark) if unused or cotangents else self

    @property
    def draws(self) -> bool:
        return any(facts_of(node).draws for node in self.units)

    @property
    def placeholders(self) -> list[Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @cached_property
    def units(self) -> list[Node]:
        """The call nodes that can be kept or cut. Mode switches and the unpacking of tuples follow them."""
        calls = (node for node in self.module.graph.nodes if node.op.startswith("call"))
        return [node for node in calls if facts_of(node).kind is not Kind.MODE and not unpacks(node)]

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.units]

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(op for node in self.units for op in facts_of(node).ops))

    @property
    def inputs_overlap(self) -> bool:
        keys = [tensors.storage_key(value) for value in self.inputs if _is_dense(value)]
        return len(set(keys)) < len(keys)

    def arguments(self, all_with_history: bool = False) -> list[Any]:
        copies, arguments = _Copies(), []
        for node, value in zip(self.placeholders, self.inputs, strict=True):
            value = copies.of(value, node.meta.get(_DEVICE))
            if isinstance(value, torch.Tensor):
                if value.requires_grad and (all_with_history or any(facts_of(user).writes for user in node.users)):
                    value = with_history(value)
                dynamo.mark_varying(value, provenance.varying_dims(node))
            arguments.append(value)
        return arguments

    def backward(self, results: Sequence[Any]) -> None:
        """Start a backward pass from the results of a run, with the program's own cotangents where they are known."""
        used = {n: each for n, each in enumerate(results) if getattr(each, "grad_fn", None) and n not in self.unused}
        cotangents = dict(zip(used, made_up_cotangents(list(used.values())), strict=True))
        cotangents |= {n: each.to(used[n], copy=True) for n, each in self.cotangents.items() if n in used}
        if used:
            torch.autograd.backward(list(used.values()), list(cotangents.values()))

    def nodes_behind(self, nodes: Sequence[Node]) -> list[Node]:
        """List this graph's nodes that `nodes` originate from. They may belong to any graph derived from this one."""
        wanted = set(map(provenance.origin_call_of, nodes)) - {None}
        return [node for node in self.module.graph.nodes if provenance.origin_call_of(node) in wanted]

    def function(self) -> Callable[..., Any]:
        """Return the graph as a callable. It has a new code object each time, so Dynamo has nothing cached for it."""
        graph = Graph()
        graph.output(graph.graph_copy(self.module.graph, {}))
        for node in graph.nodes:
            if node.op in ("call_function", "call_method") and line_key(node) in self.left_to_eager:
                node.op, node.target = "call_function", outside_the_graph(node.target)
        return GraphModule(self.module, graph)

    def edited(self, edit: Edit, inputs: list[Any] | None = None) -> Program:
        """Return a copy of the program with `edit` applied, without the inputs that are no longer used.

        `edit` gets a copy of the graph, and its nodes by name.
        """
        graph, copies = Graph(), dict[Node, Node]()
        graph.output(graph.graph_copy(self.module.graph, copies))
        edit(graph, {node.name: copy for node, copy in copies.items()})
        kept = []
        for node, value in zip(self.placeholders, inputs or self.inputs, strict=True):
            if copies[node].users:
                kept.append(value)
            else:
                graph.erase_node(copies[node])
        return dataclasses.replace(self, module=GraphModule(self.module, graph), inputs=kept)

    def without_keyword(self, name: str, keyword: str) -> Program:
        def drop(_: Graph, nodes: dict[str, Node]) -> None:
            nodes[name].kwargs = {key: value for key, value in nodes[name].kwargs.items() if key != keyword}

        return self.edited(drop)

    def leaving_to_eager(self, nodes: Collection[Node]) -> Program:
        return dataclasses.replace(self, left_to_eager=self.left_to_eager | set(map(line_key, nodes)))

    def keeping(self, names: Collection[str], modes: bool = True) -> Program:
        """Return a program of only the named units.

        What they took from other nodes becomes an input, with the value that it had in eager mode.
        """
        wanted = set(names)
        kept = {
            node
            for node in self.module.graph.nodes
            if _unit_of(node).name in wanted or (modes and facts_of(node).kind is Kind.MODE)
        }
        cutter = _Cutter(self.module, kept, self.disk)
        # Seeded, so that the same cut has the same inputs when a reduction resumes.
        with self.modes.restored(), _saving_nothing(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            cutter.run(*self.arguments())
        (output,) = self.module.graph.find_nodes(op="output")
        cutter.cut.output(tuple(cutter.copies[node] for node in _results(list(cutter.copies), kept, output)))
        return dataclasses.replace(self, module=GraphModule(self.module, cutter.cut), inputs=cutter.inputs)

    @property
    def python_floats(self) -> dict[Node, float]:
        """Return the values of the inputs that stand for a float. Dynamo wraps each one that may vary in a tensor."""
        given = zip(self.placeholders, self.inputs, strict=True)
        return {node: value.item() for node, value in given if provenance.is_wrapped_float(node)}

    def with_numbers_inside(self) -> Program:
        """Return a program that takes only tensors. Sizes are read from the tensors, and floats become constants."""
        floats = self.python_floats
        graph, copies = Graph(), dict[Node, Any](floats)
        copies |= {item: value for node, value in floats.items() for item in node.users}
        given = [each for each in zip(self.placeholders, self.inputs, strict=True) if each[0] not in floats]
        sizes = [(node, value) for node, value in given if isinstance(value, int)]
        others = [(node, value) for node, value in given if not isinstance(value, int)]
        for node, _ in others:
            copies[node] = _placeholder_like(graph, node)
        dims = {str(size): (node, dim) for node, _ in others for dim, size in enumerate(provenance.shape_of(node))}
        for node, value in sizes:
            owner, dim = dims.get(str(provenance.example_of(node)), (None, 0))
            copies[node] = graph.call_method("size", (copies[owner], dim)) if owner and node.users else value
        graph.output(graph.graph_copy(self.module.graph, copies))
        return dataclasses.replace(self, module=GraphModule(self.module, graph), inputs=[value for _, value in others])


def _saving_nothing() -> Any:
    """Return a context in which autograd saves nothing. Tensors keep `requires_grad`, but are freed once used."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_dense(value)


def unpacks(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and facts_of(source).kind is Kind.SEQUENCE


def _unit_of(node: Node) -> Node:
    return _unit_of(node.all_input_nodes[0]) if unpacks(node) else node


def _placeholder_like(graph: Graph, node: Node) -> Node:
    placeholder = graph.placeholder(node.name)
    placeholder.target = placeholder.name
    provenance.copy_example(node, placeholder)
    return placeholder


def _results(nodes: list[Node], kept: set[Node], output: Node) -> Iterator[Node]:
    """Yield the outputs of a cut graph: the kept original outputs, and values that no kept node reads any more.

    Any other output would change how the rest is fused.
    """
    for node in nodes:
        if node in kept and facts_of(node).kind in (Kind.TENSOR, Kind.SEQUENCE):
            readers = [user for user in node.users if user in kept and facts_of(user).kind is not Kind.NUMBER]
            written_last = readers and facts_of(max(readers)).kind is Kind.EFFECT
            if output in node.users or written_last or (not readers and node.users):
                yield node


def outside_the_graph(target: Any) -> Any:
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    return torch.compiler.disable(run_eagerly)


def copies_of(values: Sequence[Any]) -> list[Any]:
    return list(map(_Copies().of, values))


class _Copies:
    """Copies tensors to leaves on new storages, keeping the strides, offsets and aliasing of the originals."""

    def __init__(self, disk: DiskStore | None = None) -> None:
        self._storages: dict[tensors.StorageKey, torch.Tensor] = {}
        self._copies: dict[tuple[Any, ...], torch.Tensor] = {}
        self._disk = disk

    def of(self, value: Any, device: torch.device | None = None) -> Any:
        if not _is_dense(value):
            return value.detach().clone() if isinstance(value, torch.Tensor) else value
        key = tensors.storage_key(value)
        with torch.inference_mode(False):
            if key not in self._storages and self._disk:
                self._storages[key] = self._disk.keep_storage(value)
            elif key not in self._storages:
                self._storages[key] = tensors.storage_bytes(value).to(device, copy=True)
            base = tensors.plain_base(value)
            if base is not None:
                return self.of(base, device).as_strided(value.shape, value.stride(), value.storage_offset())
            layout = key, value.dtype, value.shape, value.stride(), value.storage_offset(), value.requires_grad
            if layout not in self._copies:
                self._copies[layout] = tensors.on_storage(self._storages[key], value).requires_grad_(
                    value.requires_grad
                )
            return self._copies[layout]


class _Survey(Interpreter):
    def run_node(self, node: Node) -> Any:
        with dispatch.OperatorLog() as log:
            value = self._run_with_keywords(node) if node.op.startswith("call") else super().run_node(node)
        if node.op.startswith("call"):
            names = tuple(dict.fromkeys(filter(None, map(provenance.op_name, log.operators))))
            writes = any(map(dispatch.declared_writes, log.operators))
            draws, dtype = any(map(table.draws, names)), value.dtype if isinstance(value, torch.Tensor) else None
            node.meta[_FACTS] = Facts(_kind_of(node, value), names, writes, draws, dtype)
        return value

    def _run_with_keywords(self, node: Node) -> Any:
        given = node.args, node.kwargs
        node.args, node.kwargs = with_keywords(node)
        try:
            return super().run_node(node)
        except TypeError:  # Python's binding has other names than the schema, and nothing has run yet
            node.args, node.kwargs = given
            return super().run_node(node)


def _kind_of(node: Node, value: Any) -> Kind:
    for kinds, kind in ((torch.Tensor, Kind.TENSOR), (tuple | list, Kind.SEQUENCE)):
        if isinstance(value, kinds):
            return kind
    if any(facts_of(source).kind is not Kind.MODE for source in node.all_input_nodes):
        return Kind.EFFECT if value is None else Kind.NUMBER
    return Kind.MODE


class _Cutter(Interpreter):
    """Runs a graph as far as it must, and copies the kept nodes on the way."""

    def __init__(self, module: GraphModule, kept: set[Node], disk: DiskStore | None) -> None:
        super().__init__(module)
        self.cut = Graph()
        self.copies: dict[Node, Any] = {}
        self.inputs: list[Any] = []
        self._kept, self._values = kept, _Copies(disk)
        self._last = max((node for node in kept if facts_of(node).kind is not Kind.MODE), default=None)

    def run_node(self, node: Node) -> Any:
        if node in self._kept:
            for source in node.all_input_nodes:
                if source not in self.copies:
                    self.copies[source] = self._from_outside(source)
            self.copies[node] = self.cut.node_copy(node, self.copies.__getitem__)
        is_needed = facts_of(node).kind is Kind.MODE or (self._last is not None and node < self._last)
        return super().run_node(node) if is_needed else None

    def _from_outside(self, source: Node) -> Any:
        def as_input(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) and isinstance(value, int | float | bool | None):
                return value
            first_call = next((node for node in self.cut.nodes if node.op != "placeholder"), None)
            self.inputs.append(self._values.of(value))
            with self.cut.inserting_before(first_call) if first_call else contextlib.nullcontext():
                placeholder = _placeholder_like(self.cut, source)
            placeholder.meta[_DEVICE] = getattr(value, "device", None)
            return placeholder

        if source.op == "get_attr":
            return self.cut.node_copy(source)
        return map_aggregate(self.env[source], as_input)
