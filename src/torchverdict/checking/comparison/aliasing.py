"""Which observed tensors share memory, so that writing to one would change another."""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch

from torchverdict import policy
from torchverdict.checking.comparison.observe import Observation
from torchverdict.compat import tensors


def overlapping_names(observation: Observation) -> tuple[set[tuple[str, str]], bool]:
    """The pairs, and whether every view was looked at."""
    run = observation.run
    observed = {name: value for name, value in observation.tensors.items() if not name.startswith("the storage behind")}
    earlier = {each.name: run.stand_in(each.live) for each in run.snapshot.tensors.values()}
    by_storage = defaultdict(list)
    for name, tensor in (observed | {name: value for name, value in earlier.items() if name not in observed}).items():
        if tensors.is_dense(tensor) and tensor.numel():
            by_storage[tensors.storage_key(tensor)].append((name, tensor))
    pairs = {
        (min(first, second), max(first, second))
        for group in by_storage.values()
        for (first, a), (second, b) in itertools.combinations(
            sorted(group, key=lambda each: (each[0] not in observed, each[0]))[: policy.MOST_VIEWS], 2
        )
        if first in observed and _overlap(a, b)
    }
    seen = (group for group in by_storage.values() if any(name in observed for name, _ in group))
    return pairs, all(len(group) <= policy.MOST_VIEWS for group in seen)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()) * tensor.element_size(), tensors.end_of(tensor) * tensor.element_size()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if end <= other_start or other_end <= start:
        return False
    if start == other_start or first.element_size() != second.element_size():
        return True
    # Interleaved views, such as the chunks of a last dimension, span each other without touching.
    marks = torch.zeros(max(end, other_end) // first.element_size(), dtype=torch.bool, device=first.device)
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
