"""Which results share memory: with other tensors that were observed, or with those of an earlier call."""

import itertools
import weakref
from collections import defaultdict

import torch

from torchverdict import policy
from torchverdict.checking.comparison.observe import Observation
from torchverdict.checking.runs.twins import Run
from torchverdict.compat import tensors
from torchverdict.reasons import Fault
from torchverdict.verdict import Evidence


def overlapping_names(observation: Observation) -> tuple[set[tuple[str, str]], bool]:
    """The pairs, and whether every view was looked at."""
    run = observation.run
    observed = {name: value for name, value in observation.tensors.items() if not name.startswith("the storage behind")}
    earlier = {each.name: run.stand_in(each.live) for each in observation.lasting}
    by_storage = defaultdict(list)
    for name, tensor in (observed | {name: value for name, value in earlier.items() if name not in observed}).items():
        if tensors.is_dense(tensor) and tensor.numel() and not tensors.is_freed(tensor):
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


# For the storage of each result that eager mode would have allocated anew, some of its bytes.
_returned: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()


def overwritten_results(eager: Run, real: Run) -> list[Evidence]:
    """A constant may be returned again and again, because nothing then changes."""
    reached = [each for each in real.snapshot.tensors.values() if each.copy]
    known = {each.storage for each in reached} | {tensors.storage_key(eager.stand_in(each.live)) for each in reached}
    # A twin returns the real tensor where the snapshot missed it.
    shared = {tensors.storage_key(each) for each in eager.tensors.values() if tensors.is_dense(each)}

    def is_new(tensor: torch.Tensor | None) -> bool:
        return tensor is not None and tensors.is_dense(tensor) and tensors.storage_key(tensor) not in known

    found, samples = [], {}
    for name, result in real.tensors.items():
        is_own = is_new(result) and tensors.storage_key(result) not in shared
        # On a GPU, CUDA graphs do this by design.
        if is_own and result.is_cpu and is_new(eager.tensors.get(name)):
            data, storage = tensors.storage_bytes(result), result.untyped_storage()
            # An odd step comes to every byte of an element in turn.
            sample = samples[storage] = data[:: len(data) // policy.RESULT_PROBES | 1].clone()
            if storage in _returned and not torch.equal(_returned[storage], sample):
                found.append(Evidence(name, [Fault.REUSES_RESULT()]))
    _returned.update(samples)
    return found
