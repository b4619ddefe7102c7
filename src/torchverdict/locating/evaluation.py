"""Evaluates one version of a graph in float64, and records enough to compare its nodes with another version's."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.history import UNKNOWN, Definition, Version
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.compat.training import autograd
from torchverdict.judge.reference.precision import unit
from torchverdict.locating.float64 import InFloat64, NoFloat64, flat, wide_copies, widened


@dataclass
class Digest:
    """A summary of a node's tensors. Two weighted sums differ by about the distance between the values behind them."""

    shapes: list[torch.Size]
    weighted_sum: float
    length: float
    not_finite: int

    @classmethod
    def of(cls, value: Any) -> "Digest":
        parts = _tensors_in(value)
        values = torch.cat([flat(each).cpu() for each in parts]) if parts else torch.zeros(0)
        finite = values.nan_to_num(0.0, 0.0, 0.0)
        # These weights have no period in common with the rows of a tensor.
        weights = torch.arange(len(values), dtype=finite.dtype).square_().cos_()
        sums = float(finite.dot(weights)), float(torch.linalg.vector_norm(finite))
        return cls([each.shape for each in parts], *sums, int((finite != values).sum()))

    def differs_from(self, other: "Digest", share: float) -> bool:
        is_alike = (self.shapes, self.not_finite) == (other.shapes, other.not_finite)
        return not is_alike or abs(self.weighted_sum - other.weighted_sum) > share * max(self.length, other.length)


@dataclass
class Evaluation:
    """The results of running one version of a graph in float64."""

    # The graph's results, and then its inputs, as they are when it has run.
    results: list[Any]
    # For each result that the program gets, the position of the first input or result that has the same storage.
    sharing: dict[int, int]
    # For each node that could only run in its own dtype, by name, the unit roundoff of that dtype.
    rounded: dict[str, float] = field(default_factory=dict)
    digests: dict[str, Digest] = field(default_factory=dict)
    # By the name of a node or the position of a result, the latest writes to the memory that it reads.
    writers: dict[str | int, set[str]] = field(default_factory=dict)


def evaluate(version: Version, inputs: list[Any], with_digests: bool = False) -> Evaluation:
    """Run a version of a graph in float64, skipping the nodes that depend on an UNKNOWN input.

    Errors that the operators raise are passed on.
    """
    with torch.no_grad(), torch.random.fork_rng():
        return _Evaluator(version, with_digests).run(wide_copies(inputs))


def result_names(version: Version) -> list[str | None]:
    """List the names of the nodes behind `Evaluation.results`."""
    *_, output = (each for each in version.definitions.values() if each.node.op == "output")
    inputs = (name for name, each in version.definitions.items() if each.node.op == "placeholder")
    return [*(each.name if isinstance(each, Node) else None for each in dispatch.tree_leaves(output.args)), *inputs]


def in_order(version: Version) -> list[str]:
    """List the nodes so that each comes after its arguments. A pass may leave that to a later one."""
    order: dict[str, None] = {}

    def visit(name: str) -> None:
        if name not in order:
            for source in version.definitions[name].sources:
                visit(source)
            order[name] = None

    for name in version.definitions:
        visit(name)
    return list(order)


class _Evaluator:
    def __init__(self, version: Version, with_digests: bool) -> None:
        self._version, self._with_digests = version, with_digests
        self._found = Evaluation([], {})
        self._values: dict[str, Any] = {}
        self._last_writer: dict[tensors.StorageKey, str] = {}

    def run(self, inputs: list[Any]) -> Evaluation:
        definitions, names, given = self._version.definitions, result_names(self._version), iter(inputs)
        readers = Counter([*(name for each in definitions.values() for name in each.sources), *names])
        for name in in_order(self._version):
            if (definition := definitions[name]).node.op == "output":
                visible = definition.node.meta.get("user_visible_output_idxs", range(len(names) - len(inputs)))
                continue
            self._values[name] = next(given) if definition.node.op == "placeholder" else self._run(name, definition)
            if self._with_digests and self._values[name] is not UNKNOWN:
                self._found.digests[name] = Digest.of(self._values[name])
            readers.subtract(definition.sources)
            for source in {source for source in definition.sources if not readers[source]}:
                del self._values[source]
        results = self._found.results = [self._values.get(name or "") for name in names]
        self._found.writers |= {n: self._writers_of(each) for n, each in enumerate(results)}
        keys = [_storages_of(each) or n for n, each in enumerate(results)]
        # The inputs come last among the results, and first here.
        self._found.sharing = {n: keys[::-1].index(keys[n]) for n in visible}
        return self._found

    def _run(self, name: str, definition: Definition) -> Any:
        if definition.node.op == "get_attr":
            return wide_copies([self._version.constants[name]])[0]
        if any(self._values[source] is UNKNOWN for source in definition.sources):
            return UNKNOWN
        args, kwargs = map_arg((definition.args, definition.kwargs), lambda each: self._values[each.name])
        self._found.writers[name] = self._writers_of((args, kwargs))
        with self._noting_writes(name, _tensors_in((args, kwargs))):
            if (target := _overwritten_while_read(definition.target, args, kwargs)) is not None:
                # The result then depends on the order of a kernel's loop, so poison it.
                return target.fill_(math.nan) if target.is_floating_point() else target.bitwise_not_()
            try:
                with InFloat64():
                    return self._call(name, args, kwargs)
            except (NoFloat64, RuntimeError):
                return self._in_own_dtypes(name, definition)

    def _call(self, name: str, args: Any, kwargs: Any) -> Any:
        node, target, *_ = self._version.definitions[name]
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        function = self._version.constants[name] if node.op == "call_module" else provenance.as_eager_function(target)
        return function(*args, **kwargs)

    def _in_own_dtypes(self, name: str, definition: Definition) -> Any:
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []

        def narrowed(source: Node) -> Any:
            value = self._values[source.name]
            if isinstance(value, torch.Tensor) and (dtype := provenance.dtype_of(source)) not in (None, value.dtype):
                copies.append((value, value := value.to(dtype)))
            return value

        result = self._call(name, *map_arg((definition.args, definition.kwargs), narrowed))
        for wide, narrow in copies:
            if not tensors.same_values(narrow, wide.to(narrow.dtype)):
                wide.copy_(narrow)
        self._found.rounded[name] = max((unit(narrow.dtype) for _, narrow in copies), default=0.0)
        return map_aggregate(result, widened)

    @contextlib.contextmanager
    def _noting_writes(self, name: str, operands: list[torch.Tensor]) -> Iterator[None]:
        before = list(map(autograd.version_of, operands))
        yield
        written = (each for each, version in zip(operands, before, strict=True) if autograd.version_of(each) != version)
        self._last_writer |= dict.fromkeys(map(tensors.storage_key, written), name)

    def _writers_of(self, value: Any) -> set[str]:
        return {self._last_writer[key] for key in _storages_of(value) if key in self._last_writer}


def _overwritten_while_read(op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Return a tensor that the call writes to, if it reads some of the same memory at other positions."""
    if not isinstance(op, dispatch.Operator) or not dispatch.is_builtin(op):
        return None
    arguments = dispatch.by_name(op, args, kwargs)
    written = _tensors_in([arguments.pop(name, None) for name in dispatch.declared_writes(op)])
    pairs = itertools.product(written, _tensors_in(list(arguments.values())))
    return next((target for target, read in pairs if _overlap_elsewhere(target, read)), None)


def _overlap_elsewhere(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_shared = tensors.storage_key(first) == tensors.storage_key(second)
    return is_shared and tensors.layout_of(first) != tensors.layout_of(second) and tensors.overlap(first, second)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in dispatch.tree_leaves(value) if isinstance(each, torch.Tensor) and tensors.is_dense(each)]


def _storages_of(value: Any) -> list[tensors.StorageKey]:
    return [tensors.storage_key(each) for each in _tensors_in(value) if each.numel()]
