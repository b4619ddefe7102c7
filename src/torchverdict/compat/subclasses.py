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
    """Tell whether the value is a traceable wrapper subclass other than an `AsyncCollectiveTensor`."""
    return is_traceable_wrapper_subclass(value) and not collectives.is_promise(value)


def unwraps_itself(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value)


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_sparse or value.layout in _COMPRESSED)


def parts_of(wrapper: Any) -> Parts:
    named = ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])
    return {name: each for name, each in named if isinstance(each, torch.Tensor)}


def innermost(tensor: torch.Tensor, name: str = "") -> Parts:
    """Return the tensors inside a wrapper, at any depth, keyed by their attribute paths from `name`.

    A tensor that is not a wrapper is its own only part.
    """
    tensor = collectives.delivered(tensor)
    if not is_wrapper(tensor):
        return {name: tensor}
    # Skip the empty tensors in whose shapes a jagged tensor caches lengths. They exist only once they are asked for.
    parts = {key: each for key, each in parts_of(tensor).items() if each.numel() or not tensor.is_nested}
    return {path: leaf for key, each in parts.items() for path, leaf in innermost(each, f"{name}.{key}").items()}


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy of the tensor.

    A wrapper is copied part by part, since its own `clone` may return a plain tensor or communicate with other ranks.
    """
    tensor = collectives.delivered(tensor)
    return rebuilt(tensor, parts_of(tensor), copy_of) if is_wrapper(tensor) else tensor.detach().clone()


def rebuilt(wrapper: Any, earlier: Parts, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a wrapper like this one, with no autograd history, whose `earlier` parts went through `replace`."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    for name, part in earlier.items():
        parts[name] = replace(part).detach() if part.requires_grad else replace(part)
        _share_ragged_size(part, parts[name])
    with torch.no_grad():
        made: torch.Tensor = type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())
    return made.requires_grad_(False)


def _share_ragged_size(offsets: torch.Tensor, copy: torch.Tensor) -> None:
    """Give a copy of a jagged tensor's offsets the same ragged size as the original.

    That size is a symbol, which torch ties to the identity of the offsets tensor.
    """
    sizes = getattr(sys.modules.get("torch.nested._internal.nested_tensor"), "_tensor_symint_registry", {})
    if offsets in sizes:
        sizes[copy] = sizes[offsets]


def placement_of(tensor: torch.Tensor) -> str:
    """Return a DTensor's placements as text, or "" for any other tensor.

    Shapes alone do not tell shards, replicas and partial sums apart.
    """
    return str(getattr(tensor, "placements", ""))


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse tensor's index tensors followed by its values, all sharing its memory."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [*(getattr(tensor, name)() for name in _COMPRESSED[tensor.layout]), tensor.values()]


def sparse_maker(like: torch.Tensor) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    """Return a function that builds a sparse tensor like this one from the parts that `sparse_parts` returns."""
    shape, layout, is_coalesced = like.shape, like.layout, like.is_sparse and like.is_coalesced()

    def make(parts: list[torch.Tensor]) -> torch.Tensor:
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=is_coalesced, check_invariants=False)
        first, second, values = parts
        return torch.sparse_compressed_tensor(first, second, values, shape, layout=layout, check_invariants=False)

    return make
