"""Tensors that keep their values in other tensors: wrapper subclasses, such as DTensor and jagged, and sparse ones."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torchverdict.compat.training import collectives

Parts = dict[str, torch.Tensor]
_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def is_wrapper(value: Any) -> bool:
    """It tells the compiler which tensors it is made of."""
    return is_traceable_wrapper_subclass(value) and not collectives.is_promise(value)


def unwraps_itself(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value)


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_sparse or value.layout in _COMPRESSED)


def parts_of(wrapper: Any) -> Parts:
    named = ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])
    return {name: each for name, each in named if isinstance(each, torch.Tensor)}


def innermost(tensor: torch.Tensor, name: str = "") -> Parts:
    """By their paths from `name`. A tensor that is no wrapper is its own."""
    tensor = collectives.delivered(tensor)
    if not is_wrapper(tensor):
        return {name: tensor}
    # A jagged tensor caches lengths in the shapes of empty tensors, as they happen to be asked for.
    parts = {key: each for key, each in parts_of(tensor).items() if each.numel() or not tensor.is_nested}
    return {path: leaf for key, each in parts.items() for path, leaf in innermost(each, f"{name}.{key}").items()}


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Detached. A wrapper's own `clone` may give a plain tensor, or talk to other ranks."""
    tensor = collectives.delivered(tensor)
    return rebuilt(tensor, parts_of(tensor), copy_of) if is_wrapper(tensor) else tensor.detach().clone()


def rebuilt(wrapper: Any, earlier: Parts, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """One like it, with no autograd history, on what takes the place of its `earlier` parts."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    for name, part in earlier.items():
        parts[name] = replace(part).detach() if part.requires_grad else replace(part)
        _share_ragged_size(part, parts[name])
    with torch.no_grad():
        made: torch.Tensor = type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())
    return made.requires_grad_(False)


def _share_ragged_size(offsets: torch.Tensor, copy: torch.Tensor) -> None:
    """The size of a ragged dimension is an identity, which goes with the tensor of its offsets."""
    sizes = getattr(sys.modules.get("torch.nested._internal.nested_tensor"), "_tensor_symint_registry", {})
    if offsets in sizes:
        sizes[copy] = sizes[offsets]


def placement_of(tensor: torch.Tensor) -> str:
    """What the parts of a DTensor mean. Shards, replicas and partial sums can have one shape."""
    return str(getattr(tensor, "placements", ""))


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its indices, and last its values, on the same memory."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [*(getattr(tensor, name)() for name in _COMPRESSED[tensor.layout]), tensor.values()]


def sparse_maker(like: torch.Tensor) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    """From parts such as `sparse_parts` gives."""
    shape, layout, is_coalesced = like.shape, like.layout, like.is_sparse and like.is_coalesced()

    def make(parts: list[torch.Tensor]) -> torch.Tensor:
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=is_coalesced, check_invariants=False)
        first, second, values = parts
        return torch.sparse_compressed_tensor(first, second, values, shape, layout=layout, check_invariants=False)

    return make
