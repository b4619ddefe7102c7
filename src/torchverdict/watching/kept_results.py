"""Notices a program that collects the results of a CUDA graph, each of which the next replay writes over."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchverdict import policy
from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.runtime import tensors


@dataclass
class _Place:
    """One address at which calls have left a result."""

    storages: set[tensors.StorageKey] = field(default_factory=set)
    # The number of references to the result after the latest call, and before that began to grow.
    references: int = 0
    usual: int = 0
    growing_calls: int = 0

    def count(self, result: torch.Tensor) -> int:
        """Count the references to the results at this address.

        A replay returns the same tensor again, or a new one on a storage of its own.
        """
        self.storages = {each for each in self.storages if not each.expired()} | {tensors.storage_key(result)}
        return sys.getrefcount(result) + sum(map(tensors.use_count, self.storages))


class KeptResults:
    """Counts the references to one compiled function's CUDA graph results, to see whether they pile up.

    A variable that holds the previous result until the next one comes does not count.
    """

    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}
        self._calls_needed = policy.KEPT_RESULTS

    def collected(self, results: list[torch.Tensor], let_go: Callable[[], None]) -> int:
        """Return how many earlier results of a call that has just ended are now wrong, once that is certain.

        `let_go` drops the references that the watching itself holds.
        """
        for result in filter(cuda_graphs.is_in_pool, results):
            place = self._places.setdefault(tensors.address_of(result), _Place())
            before, place.references = place.references, place.count(result)
            place.growing_calls = place.growing_calls + 1 if 0 < before < place.references else 0
            place.usual = place.usual if place.growing_calls else place.references
            if place.growing_calls >= self._calls_needed:
                self._calls_needed *= 2
                let_go()
                gc.collect()
                if place.count(result) - place.usual >= place.growing_calls:
                    return place.growing_calls
        return 0
