"""Which results share memory: with other tensors that were observed, or with those of an earlier call."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from torchverdict import policy
from torchverdict.checking.comparison.observe import Observation
from torchverdict.checking.runs.twins import Run
from torchverdict.compat.runtime import tensors
from torchverdict.reasons import Doubt, Fault
from torchverdict.results import RESULT
from torchverdict.verdict import Evidence

Group = list[tuple[str, torch.Tensor]]


def other_aliasing(eager: Observation, compiled: Observation) -> Iterator[Evidence]:
    """Yield evidence for each pair of tensors that overlap in memory on one side only."""
    sides = [_groups_of(each) for each in (eager, compiled)]
    # Views with the same layouts on both sides overlap in the same way, however many there are.
    expected, actual = ([side[form] for form in side if not all(form in each for each in sides)] for side in sides)
    if crowded := next((group for group in expected + actual if len(group) > policy.MOST_VIEWS), None):
        yield Evidence(crowded[0][0], [Doubt.MANY_VIEWS(count=len(crowded) - 1)])
        return
    overlapping = [_overlapping(groups, side) for groups, side in ((expected, eager), (actual, compiled))]
    for pair in sorted(overlapping[0] ^ overlapping[1]):
        name, other = sorted(pair, key=lambda each: not each.startswith(RESULT))
        yield Evidence(name, [(Fault.SHARES if pair in overlapping[1] else Fault.DOES_NOT_SHARE)(other=other)])


def _groups_of(observation: Observation) -> dict[object, Group]:
    """Group the tensors that share a storage. A group's key holds their names, dtypes and layouts."""
    observed = {name: value for name, value in observation.tensors.items() if not name.startswith("the storage behind")}
    earlier = {each.name: observation.run.stand_in(each.live) for each in observation.lasting}
    by_storage: dict[tensors.StorageKey, Group] = defaultdict(list)
    for name, tensor in sorted((earlier | observed).items(), key=lambda each: each[0]):
        if tensors.is_dense(tensor) and tensor.numel() and not tensors.is_freed(tensor):
            by_storage[tensors.storage_key(tensor)].append((name, tensor))
    groups = (group for group in by_storage.values() if group[1:] and any(name in observed for name, _ in group))
    return {tuple((name, it.dtype, tensors.layout_of(it)) for name, it in group): group for group in groups}


def _overlapping(groups: list[Group], observation: Observation) -> set[tuple[str, str]]:
    pairs = (pair for group in groups for pair in itertools.combinations(group, 2))
    observed = observation.values.keys()
    return {
        (first, second) for (first, a), (second, b) in pairs if observed & {first, second} and tensors.overlap(a, b)
    }


# For the storage of each result that eager mode would have allocated anew, a checksum of its bytes.
_returned: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def overwritten_results(eager: Run, real: Run) -> list[Evidence]:
    """Return a fault for each result that overwrote the result of an earlier call.

    A constant may be returned again and again, because its bytes do not change.
    """
    reached = [each for each in real.snapshot.tensors.values() if each.copy]
    known = {each.storage for each in reached} | {tensors.storage_key(eager.stand_in(each.live)) for each in reached}
    # A twin returns the real tensor where the snapshot missed it.
    shared = {tensors.storage_key(each) for each in eager.tensors.values() if tensors.is_dense(each)}

    def is_new(tensor: torch.Tensor | None) -> bool:
        return tensor is not None and tensors.is_dense(tensor) and tensors.storage_key(tensor) not in known

    found, sums = [], {}
    for name, result in real.tensors.items():
        is_own = is_new(result) and tensors.storage_key(result) not in shared
        # On a GPU, CUDA graphs do this by design.
        if is_own and result.is_cpu and is_new(eager.tensors.get(name)):
            if (storage := result.untyped_storage()) not in sums:
                sums[storage] = tensors.checksum_of_storage(storage)
            if _returned.get(storage, sums[storage]) != sums[storage]:
                found.append(Evidence(name, [Fault.REUSES_RESULT()]))
    _returned.update(sums)
    return found
