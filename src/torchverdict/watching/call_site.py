"""One call of a compiled region, as the watcher and the collectors know it."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from torchverdict.checking.state.rewinding import Invocation
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.runtime import settings
from torchverdict.judge.kernels.draws import GraphDraws
from torchverdict.reasons import Reason
from torchverdict.results import Region, Source
from torchverdict.user_code import calling_line
from torchverdict.watching.anomalies import Sizes
from torchverdict.watching.result_names import result_names
from torchverdict.watching.schedule import Outline


@dataclass
class CallSite:
    region: Region
    compiled_at: Source | None
    call: Invocation
    outline: Outline
    # These four take time to find, so only a checked call has them.
    names: dict[str, str] = field(default_factory=dict)
    called_from: Source | None = None
    settings: dict[str, str] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    # The numbers of the graphs that it ran, in order.
    graphs: list[int] = field(default_factory=list)
    # Which call of its region this is, by the count of each collector that saw it.
    numbers: dict[object, int] = field(default_factory=dict)
    # By group, what the cheap look saw.
    sizes: dict[str, Sizes] = field(default_factory=dict)
    is_checked: bool = False
    # How much there was to check, as the schedule counts it.
    work: float = 0.0
    # By GPU, the bytes that were allocated after its check and not before.
    held: dict[torch.device, int] = field(default_factory=dict)
    # It has a look, by which it can be checked afterwards if its GPU has no room now.
    may_wait_for_room: bool = False
    why_no_late_check: Reason | None = None
    # It stands for one graph of a call that is judged graph by graph.
    is_one_graph: bool = False
    # What each of its graphs drew, in order. Their sites share this too.
    draws: list[list[GraphDraws]] = field(default_factory=list)
    # What the call has been counted in. The sites of its graphs share this.
    counted: set[Hashable] = field(default_factory=set)

    def counts_in(self, *total: Hashable) -> bool:
        """Returns True the first time that it is asked about this total, so that a call is counted once."""
        is_new = total not in self.counted
        self.counted.add(total)
        return is_new

    def without_tensors(self) -> "CallSite":
        return dataclasses.replace(self, call=(None, (), {}), snapshot=None)

    def begin_check(self) -> None:
        self.called_from, self.settings = calling_line(), settings.non_default_settings()
        self.names = self.names or result_names(self.region.source)
