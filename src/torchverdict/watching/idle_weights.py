"""Sees whether an optimizer moves a weight that only the compiled code gave a gradient, which is all zeros."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.gradients import Idle
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.training import autograd
from torchverdict.reasons import Doubt, Fault
from torchverdict.watching.step_hooks import StepHooks


@dataclass
class _Idle:
    name: str
    weight: torch.Tensor
    zeros: weakref.ref[torch.Tensor] | None
    report: Callable[[Outcome], None]
    values: torch.Tensor

    def distance_moved(self) -> float:
        return float((self.weight.detach() - self.values).abs().nan_to_num_().max()) if self.values.numel() else 0.0


class IdleWeights:
    """Tracks weights that got a zero gradient where eager mode gives None, and reports one that then moves."""

    def __init__(self) -> None:
        self._waiting: dict[int, _Idle] = {}
        self._stepping: list[_Idle] = []
        self.hooks = StepHooks(lambda: self._waiting, self._before, self._after)

    def add(self, weights: dict[str, Idle], roots: list[torch.Tensor], report: Callable[[Outcome], None]) -> None:
        """Start tracking the weights that a backward pass from `roots` left idle.

        A weight that the pass also reaches by another path is left out, since eager mode may give it zeros too.
        """
        edges = (following for node in autograd.nodes_behind(roots) for following, _ in node.next_functions)
        ways = Counter(id(autograd.leaf_of(each)) for each in edges if each is not None)
        for name, (weight, values) in (each for each in weights.items() if ways[id(each[1][0])] == 1):
            idle = _Idle(name, weight, None if weight.grad is None else weakref.ref(weight.grad), report, values)
            # A hook has already made an optimizer step. In eager mode it would not have been called.
            if autograd.hooks_of(weight) and (moved := idle.distance_moved()):
                report(Outcome.of(name, Fault.MOVES_IDLE_WEIGHT(moved=moved)))
            elif idle.zeros:
                self._waiting[id(weight)] = idle
        self.hooks.add_if_needed()

    def clear(self) -> None:
        self._waiting = {}
        self.hooks.remove()

    def review(self, call: Snapshot | None = None) -> None:
        """Report a weight that something other than an eager optimizer has moved, such as the `call` just made."""
        for key, idle in list(self._waiting.items()):
            # A later pass has given it a gradient, in eager mode too.
            if idle.weight.grad is not None and idle.weight.grad.any():
                del self._waiting[key]
            elif moved := idle.distance_moved():
                is_certain = call and key in call.tensors and _has_optimizer(call) and _has_only_zeros(idle)
                reason = Fault.MOVES_IDLE_WEIGHT if is_certain else Doubt.IDLE_WEIGHT_MOVED
                idle.report(Outcome.of(idle.name, reason(moved=moved)))
                self.clear()
                return
            elif not _has_only_zeros(idle):
                del self._waiting[key]

    def _before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = (each for group in optimizer.param_groups for each in group["params"])
        for idle in filter(None, (self._waiting.pop(id(each), None) for each in weights)):
            if _has_only_zeros(idle):
                idle.values = idle.weight.detach().clone()
                self._stepping.append(idle)

    def _after(self, *_: Any) -> None:
        stepping, self._stepping = self._stepping, []
        for idle in stepping:
            if moved := idle.distance_moved():
                idle.report(Outcome.of(idle.name, Fault.MOVES_IDLE_WEIGHT(moved=moved)))
                return


def _has_optimizer(call: Snapshot) -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for _, each in call.objects.values())


def _has_only_zeros(idle: _Idle) -> bool:
    gradient = idle.zeros() if idle.zeros else None
    return gradient is not None and gradient is idle.weight.grad and not gradient.any()
