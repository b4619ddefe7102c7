"""What was recorded of one backward pass through one call, and what a twin needs to repeat it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.runs.write_watch import Values, Writes
from torchverdict.checking.state.peers import Exchange
from torchverdict.checking.state.since_call import Contents, LaterState
from torchverdict.compat import subclasses
from torchverdict.reasons import Reason
from torchverdict.tape.disk_store import DiskStore

# The id of one of the call's inputs, or the name of one of its results.
Key = int | str
Gradients = tuple[torch.Tensor | None, ...]


@dataclass
class StateChange:
    """The Python state when a backward pass entered a call, and when it left."""

    before: Contents = field(default_factory=dict)
    after: Contents = field(default_factory=dict)
    # Code from outside the call may have run in between.
    is_shared: bool = False


@dataclass
class BackwardPass:
    """The record of one backward pass through one call."""

    # By the name of each result, the gradient that reached it from the rest of the program.
    cotangents: dict[str, torch.Tensor] = field(default_factory=dict)
    # The gradient that this call sent to each input, and the total gradient of each of the `heard` results.
    gradients: dict[Key, torch.Tensor] = field(default_factory=dict)
    # Results whose own gradient the program sees.
    heard: set[str] = field(default_factory=set)
    # Inputs whose gradient the pass did not ask for.
    not_wanted: set[Key] = field(default_factory=set)
    # The part of `not_wanted` that is leaves which the call made and did not expose.
    private: set[int] = field(default_factory=set)
    # Inputs whose `.grad` was None before the pass, and inputs that were modified in place since the call.
    without_grad: set[int] = field(default_factory=set)
    modified: set[int] = field(default_factory=set)
    # The pass has create_graph=True, so the cotangents named in `differentiable` can be differentiated too.
    makes_graph: bool = False
    differentiable: set[str] = field(default_factory=set)
    # If there are any, a twin differentiates its gradients again, and these are their cotangents.
    directions: dict[Key, torch.Tensor] = field(default_factory=dict)
    # The number of the call's nodes that have started and not finished.
    running: int = 0
    # The program's own pass could not be tapped, so a compiled twin has to run this one.
    is_made_up: bool = False
    is_unreadable: bool = False
    keeps_graph: bool = False
    leaves: dict[int, torch.Tensor] = field(default_factory=dict)
    problem: Reason | None = None
    exchanges: list[Exchange] = field(default_factory=list)
    internal: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    # The values at the start of the pass of the tensors that had changed since the snapshot.
    at_start: Values = field(default_factory=dict)
    # The tensors in `at_start` that have been given another storage.
    rebound: set[int] = field(default_factory=set)
    writes: Writes = field(default_factory=Writes)
    # Reading a saved tensor may have run the forward pass again, with all that it writes.
    may_recompute: bool = False
    # These two are None if neither side runs the program's Python in its backward pass.
    later_state: LaterState | None = None
    state_change: StateChange | None = None
    disk: DiskStore = field(default_factory=DiskStore)
    judge: KernelJudge | None = None

    def add(self, totals: dict[Any, torch.Tensor], targets: dict[int, Any], gradients: Gradients) -> None:
        for n, key in targets.items():
            if key not in self.not_wanted and (gradient := gradients[n]) is not None:
                # Copied, because the engine may go on to add to it in place.
                total = totals[key] + gradient.detach() if key in totals else subclasses.copy_of(gradient)
                # Only a first total is offloaded, since repeated additions would fill the disk store with old ones.
                totals[key] = total if key in totals else self.disk.offload(total)
