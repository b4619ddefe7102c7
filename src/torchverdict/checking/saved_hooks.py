"""Tells whether the program's saved-tensor hooks are lossy, as those that compress activations are."""

import contextlib
from collections.abc import Iterator

import torch

from torchverdict.checking.runs.twins import Twin
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.compat.training.autograd import SavingHooks
from torchverdict.errors import CannotRepeat

Saved = list[tuple[SavingHooks, torch.Tensor]]


@contextlib.contextmanager
def saving_exactly(outer: SavingHooks | None) -> Iterator[Saved]:
    """Bypass saved-tensor hooks, and yield a list of the saved tensors with the hooks that would have packed each.

    The `outer` hooks apply wherever the block sets none of its own.
    """
    saved: Saved = []

    def noting(hooks: SavingHooks) -> SavingHooks:
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            if own := outer if hooks == autograd.NO_HOOKS else hooks:
                saved.append((own, tensor.detach()))
            return tensor.detach()

        return pack, autograd.NO_HOOKS[1]

    with autograd.replacing_saving_hooks(noting), torch.autograd.graph.saved_tensors_hooks(*autograd.NO_HOOKS):
        yield saved


def lose_values(saved: Saved) -> bool | None:
    """Tell whether the hooks change any saved tensor, or return None if they cannot be tried on a twin."""
    try:
        twin = Twin(Snapshot(None, (saved,), {}), [])
        twin.call(_any_changes)
    except CannotRepeat:
        return None
    return None if twin.error else bool(twin.result)


def _any_changes(saved: Saved) -> bool:
    dense = (each for each in saved if tensors.is_dense(each[1]))
    return any(not tensors.same_values(unpack(pack(it.clone())).to(it.device), it) for (pack, unpack), it in dense)
