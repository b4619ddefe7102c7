"""Sees what a real backward pass writes to the program's tensors, and to the gradients that arrive."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import torch

from torchverdict import policy
from torchverdict.checking.state.snapshot import Reached, Snapshot, written_among
from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.runtime import tensors

# Tensor values, by the id of the real tensor.
Values = dict[int, torch.Tensor]


@dataclass
class Writes:
    """What one backward pass wrote to the program's tensors and to the incoming gradients."""

    made: Values = field(default_factory=dict)
    # The names of results whose arriving gradient was overwritten.
    clobbered: list[str] = field(default_factory=list)
    # The names of weights that changed after the scans around each node had stopped.
    unexplained: list[str] = field(default_factory=list)


class WriteWatch:
    """Finds the writes of one backward pass through one call.

    Only writes inside the call's own nodes count, since other nodes write in between.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.writes = Writes()
        self._gradients = {id(each.grad) for each in snapshot.tensors.values() if each.grad is not None}
        # DDP reduces its buckets in the background.
        buckets = {key for key in self._gradients & snapshot.tensors.keys() if _is_in_bucket(snapshot.tensors[key])}
        self._watched = {key: each for key, each in snapshot.tensors.items() if each.copy and key not in buckets}
        self._scans = 0
        self._given: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        # The tensors that no longer had the snapshot's values when the pass reached this call.
        self.at_start = _changed(self._watched)
        self._before_node: Values = {}
        self._accumulates = False
        # The weights that are scanned only once more, at the end, and the values of those that had already changed.
        self._weights: dict[int, Reached] = {}
        self._weights_before: Values = {}

    def enter_node(
        self, names: dict[int, str | None], arriving: Sequence[torch.Tensor | None], has_own_pass: bool
    ) -> None:
        """Record the tensors and the incoming gradients before a node runs.

        A node that `has_own_pass`, as reentrant checkpointing does, is expected to add to `.grad` fields.
        """
        given = {name: each for n, name in names.items() if name and has_values(each := arriving[n])}
        # A gradient in a CUDA graph's pool may have to be freed inside the node, so it is not held.
        self._given = {name: (it, it.detach().clone()) for name, it in given.items() if not cuda_graphs.is_in_pool(it)}
        if self._scans == policy.MOST_FULL_SCANS:
            self._weights = {key: each for key, each in self._watched.items() if each.requires_grad}
            self._weights_before = _changed(self._weights)
            dropped = self._weights.keys() | self._gradients
            self._watched = {key: each for key, each in self._watched.items() if key not in dropped}
        self._scans += 1
        self._before_node, self._accumulates = _changed(self._watched), has_own_pass

    def leave_node(self) -> None:
        self.writes.clobbered += [name for name, sides in self._given.items() if not tensors.same_values(*sides)]
        written = _written_since(self._before_node, self._watched)
        self.writes.made |= {
            key: it for key, it in written.items() if not (self._accumulates and key in self._gradients)
        }
        self._given, self._before_node = {}, {}

    def finish(self) -> None:
        self.writes.unexplained = [
            self._weights[key].name for key in _written_since(self._weights_before, self._weights)
        ]


def has_values(gradient: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return gradient is not None and tensors.is_dense(gradient) and not tensors.is_zero_placeholder(gradient)


def _is_in_bucket(gradient: Reached) -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and tensors.view_base(gradient.live) is not None
    )


def _changed(watched: dict[int, Reached]) -> Values:
    return {key: each.live.detach().clone() for key, each in written_among(watched).items()}


def _written_since(before: Values, watched: dict[int, Reached]) -> Values:
    now = _changed(watched)
    sides = {key: [each.get(key, watched[key].before) for each in (now, before)] for key in now.keys() | before.keys()}
    return {key: values[0] for key, values in sides.items() if not tensors.same_values(*values)}
