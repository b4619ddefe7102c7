"""Notices compiled code that returns the same memory again, and so changes a result that the program may still hold."""

from __future__ import annotations

import weakref

import torch

from torchverdict import policy
from torchverdict.checking.runs.twins import Run
from torchverdict.compat import tensors
from torchverdict.reasons import (
    Fault,
)
from torchverdict.verdict import Evidence

# For the storage of each result that eager mode would have allocated anew, some of its bytes.
_returned: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()


def overwritten_results(eager: Run, real: Run) -> list[Evidence]:
    """A constant may be returned again and again, because nothing then changes."""
    reached = (each.live for each in real.snapshot.tensors.values() if each.copy)
    known = {tensors.storage_key(each) for live in reached for each in (live, eager.stand_in(live))}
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
