"""Sees whether a backward pass behaves differently because a compiled call left different version counters.

Autograd raises if a tensor that it saved has a new version. A write through `.data` makes none in eager mode, nor
does batch norm's update of its statistics, but compiled code may. That matters only once such a tensor has been saved.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchverdict import policy
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.reasons import Doubt, Fault


@dataclass
class _Counter:
    name: str
    # A tensor that shares the real one's version counter, and none of its memory.
    tensor: torch.Tensor
    report: Callable[[Outcome], None]
    # The number of the first autograd node that was made after the call.
    next_node: int = field(default_factory=autograd.next_node_number)
    # For each version that only the compiled code made, the one before.
    earlier: dict[int, int] = field(default_factory=dict)

    def was_only_advanced_by_compiled_code(self, since: int) -> bool:
        version = autograd.version_of(self.tensor)
        while version is not None and version > since:
            version = self.earlier.get(version)
        return version == since


class VersionCounters:
    """Tracks tensors whose version advanced on one side only, and reports one that affects a backward pass."""

    def __init__(self) -> None:
        self._advanced: dict[tensors.StorageKey, _Counter] = {}
        self._left_behind: dict[tensors.StorageKey, _Counter] = {}

    def clear(self) -> None:
        self._advanced, self._left_behind = {}, {}

    def add(self, call: CheckedCall, report: Callable[[Outcome], None]) -> None:
        """Note the tensors whose version has advanced on one side of the call only."""
        for counters, compiled_side in ((self._advanced, True), (self._left_behind, False)):
            for storage in [each for each in counters if each.expired()]:
                del counters[storage]
            for reached in call.new_versions_on_one_side(compiled_side):
                assert reached.storage is not None
                counter = _Counter(reached.name, autograd.version_counter_of(reached.live), report)
                if compiled_side:
                    before, after = call.real.new_versions[id(reached.live)]
                    known = counters[reached.storage].earlier if reached.storage in counters else {}
                    counter.earlier = dict(list(known.items())[-policy.MOST_VERSIONS :]) | {after: before}
                counters[reached.storage] = counter

    def before_pass(self, roots: list[torch.Tensor]) -> None:
        nodes = autograd.nodes_behind(roots) if self._left_behind else []
        for storage, counter in list(self._left_behind.items()):
            older = [node for node in nodes if autograd.node_number(node) < counter.next_node]
            complaints = autograd.modified_since_saved(older)
            with autograd.as_if_modified([counter.tensor]):
                would_raise = autograd.modified_since_saved(older) != complaints
            if would_raise:
                self._left_behind.pop(storage).report(Outcome.of(counter.name, Fault.SAME_VERSION()))

    def after_failed_pass(self, roots: list[torch.Tensor]) -> None:
        """Find the tensor that autograd complains of, by giving each its earlier version back for a moment."""
        behind = autograd.nodes_behind(roots) if self._advanced else []
        nodes = [node for node in behind if autograd.modified_since_saved([node])]
        for now, saved in set(complaints := autograd.modified_since_saved(nodes)):
            for counter in (each for each in self._advanced.values() if autograd.version_of(each.tensor) == now):
                with autograd.at_version(counter.tensor, saved):
                    is_the_one = autograd.modified_since_saved(nodes) != complaints
                if is_the_one:
                    is_certain = counter.was_only_advanced_by_compiled_code(since=saved)
                    counter.report(Outcome.of(counter.name, (Fault if is_certain else Doubt).NEW_VERSION()))
                    return
