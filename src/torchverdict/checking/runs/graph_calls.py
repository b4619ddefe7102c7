"""Runs Inductor's graphs again on a twin's tensors, where Dynamo has tied them to real ones, as for an optimizer."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler import taps
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.compat.runtime import tensors


@dataclass(frozen=True)
class _Slot:
    """Stands for one tensor among the inputs and outputs of the graphs, by its place in memory."""

    place: Hashable


@dataclass
class _Made:
    """A tensor that Python made during the call, as an optimizer makes its state at the first step."""

    values: torch.Tensor
    # The value of every element, or None if they differ.
    fill: Any

    def again(self) -> torch.Tensor:
        if self.fill is None:
            return self.values.clone()
        like = self.values
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).fill_(self.fill)


class GraphCalls:
    """Records the graphs that a real call ran and their inputs, so that a twin can run them again.

    The Python between the graphs is left out, so what it computed is taken as given.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._calls: list[tuple[Lowered, list[Any], list[_Slot | None]]] = []
        self._inputs: dict[_Slot, torch.Tensor | _Made] = {}
        self._known: set[_Slot | None] = set()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        """Record a forward graph of the real call. Recording begins at the first graph that is tied to an input."""
        if graph.is_backward or not (self._calls or any(map(dynamo.is_tied_to_graphs, inputs))):
            return
        reached = {_slot_of(each.live): each for each in self._snapshot.tensors.values()}
        for tensor in inputs:
            if (slot := _slot_of(tensor)) and slot not in self._known:
                is_as_before = slot in reached and not reached[slot].was_written()
                self._inputs[slot] = reached[slot].live if is_as_before else _made(tensor)
        self._calls.append((graph, [_slot_of(each) or each for each in inputs], []))
        self._known |= self._inputs.keys()

    def finish(self, outputs: list[Any]) -> None:
        if self._calls:
            self._calls[-1][2].extend(map(_slot_of, outputs))
            self._known.update(self._calls[-1][2])

    def repeat(self, sink: taps.Sink, stand_in: Callable[[Any], Any], real: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Have the sink run the graphs, and return by name what then stands for each of the `real` tensors."""
        held = {
            slot: each.again() if isinstance(each, _Made) else stand_in(each) for slot, each in self._inputs.items()
        }
        for graph, inputs, outputs in self._calls:
            with torch.no_grad():
                results = sink.run(graph, [held[each] if isinstance(each, _Slot) else each for each in inputs])
            held |= {slot: result for slot, result in zip(outputs, results, strict=True) if slot}
        return {name: held[slot] for name, each in real.items() if (slot := _slot_of(each)) and slot in held}


def _slot_of(value: Any) -> _Slot | None:
    if not (isinstance(value, torch.Tensor) and tensors.is_dense(value)):
        return None
    return _Slot((tensors.storage_key(value), value.dtype, tensors.layout_of(value)))


def _made(tensor: torch.Tensor) -> _Made:
    values = tensor.detach().clone()
    first = values.flatten()[:1]
    return _Made(values, first.item() if values.numel() and (values == first).all() else None)
