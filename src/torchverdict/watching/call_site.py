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
    """One call of a compiled region: where it was made, with what, and how far it has been checked."""

    region: Region
    compiled_at: Source | None
    call: Invocation
    outline: Outline
    # These four take time to find, so only a checked call has them.
    names: dict[str, str] = field(default_factory=dict)
    called_from: Source | None = None
    settings: dict[str, str] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    # The numbers of the graphs that the call ran, in order.
    graphs: list[int] = field(default_factory=list)
    # Which call of its region this is, by the count of each collector that saw it.
    numbers: dict[object, int] = field(default_factory=dict)
    # By group, the tensor sizes that monitoring read.
    sizes: dict[str, Sizes] = field(default_factory=dict)
    is_checked: bool = False
    # How much there was to check, as the schedule counts it.
    work: float = 0.0
    # By GPU, how many more bytes were allocated after the check than before it.
    held: dict[torch.device, int] = field(default_factory=dict)
    # The call is monitored, so it can get a late check if its GPU has no room now.
    may_wait_for_room: bool = False
    why_no_late_check: Reason | None = None
    # This site stands for one graph of a call that is judged graph by graph.
    is_one_graph: bool = False
    # The random draws of each graph, in order. The sites of the call's graphs share this list.
    draws: list[list[GraphDraws]] = field(default_factory=list)
    # The totals that the call has been counted in. The sites of its graphs share this set.
    counted: set[Hashable] = field(default_factory=set)

    def counts_in(self, *total: Hashable) -> bool:
        """Return True only the first time for each total, so that a call is counted in it once."""
        is_new = total not in self.counted
        self.counted.add(total)
        return is_new

    def without_tensors(self) -> "CallSite":
        return dataclasses.replace(self, call=(None, (), {}), snapshot=None)

    def begin_check(self) -> None:
        self.called_from, self.settings = calling_line(), settings.non_default_settings()
        self.names = self.names or result_names(self.region.source)
