"""What monitoring has found about one call, and what it keeps for a late check."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchverdict import policy
from torchverdict.checking.sizes import Measurement, tensors_in
from torchverdict.checking.state.rewinding import Footprint, Rewind
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.kept_results import KeptResults


@dataclass
class Memory:
    """The state that monitoring carries from one call of a compiled function to the next."""

    footprint: Footprint = field(default_factory=Footprint)
    kept_results: KeptResults = field(default_factory=KeptResults)

    @property
    def moves_weights(self) -> bool:
        return any(is_weight(each()) for each in self.footprint.tensors)


@dataclass(eq=False)
class MonitoredCall:
    """A call whose tensor sizes are read, with what a late check needs to repeat it."""

    site: CallSite
    compiled: dynamo.Compiled
    real: Call
    memory: Memory
    judged_graphs: JudgedGraphs
    # The numbers of the graphs that were compiled before the watching began.
    older_graphs: set[int]
    first_node: int = field(default_factory=autograd.next_node_number)
    # None if the call cannot be made again, or need not be.
    rewind: Rewind | None = None
    samples: list[torch.Tensor | None] = field(default_factory=list)
    # A signal handler ran during the call, and may have changed what it read.
    had_signal: bool = False
    # By group, the sizes that are still on their way from a GPU, and whether any were when the call ended.
    coming: dict[str, Measurement] = field(default_factory=dict)
    is_late: bool = False
    # Its backward pass is checked as it happens.
    is_tapped: bool = False
    # It gets a late check whatever its sizes are, perhaps because its GPU is short of memory.
    is_due: bool = False
    lacks_room: bool = False

    @property
    def arguments(self) -> list[torch.Tensor]:
        return tensors_in([*self.site.call[1], *self.site.call[2].values()])

    def measure(self, group: str, given: list[torch.Tensor | None] | list[torch.Tensor]) -> None:
        self.coming[group] = Measurement(given)
        self.take_sizes(wait=False)

    def take_sizes(self, wait: bool) -> bool:
        """Give the site the sizes that have arrived from the device, and return whether all have."""
        for group in reversed(list(self.coming)):
            if wait or self.coming[group].has_arrived():
                self.site.sizes[group] = dict(enumerate(self.coming.pop(group).read()))
        return not self.coming

    def leave_pools(self) -> None:
        """Copy or drop the arguments that are in a CUDA graph's memory pool.

        A result that was freed while later graphs were recorded must be freed at each replay too.
        """
        self._copy_arguments(cuda_graphs.is_in_pool)
        if any(map(cuda_graphs.is_in_pool, self.arguments)):
            self.let_go()

    def copy_buffers(self) -> None:
        """Copy the arguments that the program may refill before the sizes of this call have arrived."""
        self._copy_arguments(_may_be_refilled)

    def _copy_arguments(self, is_wanted: Callable[[torch.Tensor], bool]) -> None:
        if self.rewind and any(map(is_wanted, self.arguments)):
            self.rewind.copy_arguments(is_wanted)
            self.site.call = self.rewind.call

    def let_go(self) -> None:
        self.rewind, self.site.call = None, (self.site.call[0], (), {})


def _may_be_refilled(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensors.is_dense(tensor) and not tensor.requires_grad
    return is_plain and tensor.untyped_storage().nbytes() <= policy.MOST_REFILLED_BYTES


def is_weight(tensor: torch.Tensor | None) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
