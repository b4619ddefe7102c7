"""What was heard of one backward pass through one call, and what a twin needs to make it again."""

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
    """The Python state when a pass came to a call, and when it left."""

    before: Contents = field(default_factory=dict)
    after: Contents = field(default_factory=dict)
    # Code from outside the call may have run in between.
    is_shared: bool = False


@dataclass
class BackwardPass:
    """One backward pass."""

    # By the name of the result, what reached it from the rest of the program.
    cotangents: dict[str, torch.Tensor] = field(default_factory=dict)
    # What this call sent back to each input, and all that reached each of the `heard` results.
    gradients: dict[Key, torch.Tensor] = field(default_factory=dict)
    # Results whose own gradient the program sees.
    heard: set[str] = field(default_factory=set)
    # Inputs whose gradient the pass did not ask for.
    not_wanted: set[Key] = field(default_factory=set)
    # Those of them that are leaves which the call made and kept to itself.
    private: set[int] = field(default_factory=set)
    # Inputs whose `.grad` was None before it, and those that were modified in place since the call.
    without_grad: set[int] = field(default_factory=set)
    modified: set[int] = field(default_factory=set)
    # It has create_graph=True, and so these cotangents can be differentiated too.
    makes_graph: bool = False
    differentiable: set[str] = field(default_factory=set)
    # If there are any, a twin differentiates its gradients again, and these are their cotangents.
    directions: dict[Key, torch.Tensor] = field(default_factory=dict)
    # Nodes of the call that have started and not finished.
    running: int = 0
    # The program's own pass could not be heard, so a compiled twin has to make this one.
    is_made_up: bool = False
    is_unreadable: bool = False
    keeps_graph: bool = False
    leaves: dict[int, torch.Tensor] = field(default_factory=dict)
    problem: Reason | None = None
    exchanges: list[Exchange] = field(default_factory=list)
    internal: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    # The call's tensors that had other values than before it, when the pass came to it.
    at_start: Values = field(default_factory=dict)
    # Those of them that have been given other memory.
    rebound: set[int] = field(default_factory=set)
    writes: Writes = field(default_factory=Writes)
    # Reading a saved tensor may have run the forward pass again, with all that it writes.
    may_recompute: bool = False
    # These two are None if neither side runs Python of the program's in its backward pass.
    later_state: LaterState | None = None
    state_change: StateChange | None = None
    disk: DiskStore = field(default_factory=DiskStore)
    judge: KernelJudge | None = None

    def add(self, totals: dict[Any, torch.Tensor], targets: dict[int, Any], gradients: Gradients) -> None:
        for n, key in targets.items():
            if key not in self.not_wanted and (gradient := gradients[n]) is not None:
                # Copied, because the engine may go on to add to it in place.
                total = totals[key] + gradient.detach() if key in totals else subclasses.copy_of(gradient)
                # Those that are added to again would fill the file with their earlier totals.
                totals[key] = total if key in totals else self.disk.offload(total)
