"""What a backward pass does besides giving gradients: it may write to the program's tensors, and to those it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import torch

from torchverdict import policy
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import tensors

# By the id of the real tensor.
Values = dict[int, torch.Tensor]


@dataclass
class Writes:
    made: Values = field(default_factory=dict)
    # The names of results whose arriving gradient was overwritten.
    clobbered: list[str] = field(default_factory=list)
    saw_all: bool = True


class WriteWatch:
    """On one real backward pass. Only what happens inside the call's own nodes counts: others write in between."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.writes = Writes()
        # DDP reduces those in the background.
        gradients = {id(each.grad) for each in snapshot.tensors.values()}
        self._watched = {key: each for key, each in snapshot.tensors.items() if each.copy and key not in gradients}
        self._looks = 0
        self._given: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        # Those that no longer had the snapshot's values when the pass came to this call.
        self.at_start = self._changed()
        self._before_node: Values = {}

    def enter_node(self, names: dict[int, str | None], arriving: Sequence[torch.Tensor | None]) -> None:
        given = ((name, arriving[n]) for n, name in names.items())
        self._given = {name: (each, each.detach().clone()) for name, each in given if name and has_values(each)}
        if self._looks == policy.MOST_FULL_LOOKS:
            self.writes.saw_all = not any(each.requires_grad for each in self._watched.values())
            self._watched = {key: each for key, each in self._watched.items() if not each.requires_grad}
        self._looks += 1
        self._before_node = self._changed()

    def leave_node(self) -> None:
        self.writes.clobbered += [name for name, sides in self._given.items() if not tensors.same_values(*sides)]
        now, before = self._changed(), self._before_node
        for key in now.keys() | before.keys():
            first = self._watched[key].before
            if not tensors.same_values(now.get(key, first), before.get(key, first)):
                self.writes.made[key] = now.get(key, first)
        self._given, self._before_node = {}, {}

    def _changed(self) -> Values:
        return {key: each.live.detach().clone() for key, each in self._watched.items() if each.was_written()}


def has_values(gradient: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return gradient is not None and tensors.is_dense(gradient) and not tensors.is_zero_placeholder(gradient)
