"""Runs a call's graphs again without Dynamo, whose guards may tie them to the real tensors, as an optimizer's do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import dynamo, inductor, tensors


@dataclass(frozen=True)
class _Slot:
    """Stands for one tensor among the arguments and results of the graphs."""

    number: int


@dataclass
class _Made:
    """A tensor that Python made during the call, as an optimizer makes its state at the first step."""

    values: torch.Tensor
    # Its only value, if it has no other.
    fill: Any

    def again(self) -> torch.Tensor:
        return (
            self.values.clone()
            if self.fill is None
            else torch.empty_strided(
                self.values.shape, self.values.stride(), dtype=self.values.dtype, device=self.values.device
            ).fill_(self.fill)
        )


class GraphCalls:
    """The Python between the graphs is left out, so what it computed is taken as given."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._calls: list[tuple[inductor.Graph, Modes, list[Any], list[_Slot | None]]] = []
        # Until the results have their names: each tensor by its id, with its slot.
        self._met: dict[int, tuple[torch.Tensor, _Slot]] = {}
        self._inputs: dict[_Slot, torch.Tensor | _Made] = {}
        self._named: dict[str, _Slot] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def hear(self, graph: inductor.Graph, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        """Listen to a graph of the real call. Nothing is kept before one has an argument that it is tied to."""
        given = [each for each in args if isinstance(each, torch.Tensor)]
        if not (self._calls or any(map(dynamo.is_tied_to_graphs, given))) or self._snapshot.has_sharded_modules:
            return None
        for tensor in (each for each in given if id(each) not in self._met):
            reached = self._snapshot.tensors.get(id(tensor))
            self._met[id(tensor)] = tensor, (slot := _Slot(len(self._met)))
            self._inputs[slot] = tensor if reached and not reached.was_written() else _made(tensor)
        results: list[_Slot | None] = []
        self._calls.append((graph, Modes.current(), [self._slot_of(each) or each for each in args], results))
        return lambda outputs: results.extend(map(self._slot_of, outputs))

    def name(self, results: dict[str, torch.Tensor]) -> None:
        """Learn the names of the real call's tensors, and let go of those."""
        self._named |= {name: self._met[id(each)][1] for name, each in results.items() if id(each) in self._met}
        self._met = {}

    def repeat(self, stand_in: Callable[[Any], Any]) -> dict[str, torch.Tensor]:
        """Run the graphs on a twin's tensors, and return those that have names."""
        held = {
            slot: each.again() if isinstance(each, _Made) else stand_in(each) for slot, each in self._inputs.items()
        }
        for graph, modes, args, results in self._calls:
            with modes.restored():
                outputs = graph.run(*(held[each] if isinstance(each, _Slot) else each for each in args))
            held |= {slot: output for slot, output in zip(results, outputs, strict=True) if slot}
        return {name: held[slot] for name, slot in self._named.items()}

    def _slot_of(self, value: Any) -> _Slot | None:
        if not isinstance(value, torch.Tensor):
            return None
        return self._met.setdefault(id(value), (value, _Slot(len(self._met))))[1]


def _made(tensor: torch.Tensor) -> _Made:
    values = tensor.detach().clone()
    first = values.flatten()[:1] if tensors.is_dense(values) and values.numel() else None
    return _Made(values, first.item() if first is not None and (values == first).all() else None)
