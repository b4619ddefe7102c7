"""The cheap look that every call gets: how large its tensors are, and whether they are finite."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torchverdict import policy
from torchverdict.checking.state.holders import attributes_of
from torchverdict.compat import collectives, dispatch, subclasses, tensors
from torchverdict.judge.reference.pieces import in_memory_order

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Size(NamedTuple):
    # The largest magnitude among the finite elements.
    largest: float
    elements: int
    has_nan: bool = False
    has_infinity: bool = False

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_infinity)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In containers and plain objects, but not in modules."""
    found: dict[int, torch.Tensor] = {}
    level = [value]
    for _ in range(policy.LOOK_DEPTH):
        found |= {id(each): each for each in level if issubclass(type(each), torch.Tensor)}
        level = [item for each in level for item in _items(each)[: policy.MOST_LOOKED_AT]][: policy.MOST_LOOKED_AT]
    return list(found.values())


def _items(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, torch.Tensor | torch.optim.Optimizer):
        return []
    if issubclass(kind, list | tuple):
        return list(value)
    return list(dict.values(value) if issubclass(kind, dict) else attributes_of(value).values())


def sizes_of(given: Iterable[torch.Tensor | None]) -> list[Size]:
    """One for each. It waits for each device once."""
    with dispatch.without_function_overrides():
        values = [_values(each) for each in given]
        groups = defaultdict(list)
        for position, value in enumerate(values):
            if value is not None:
                groups[value.device, value.dtype].append((position, value))
        sizes = [Size(0.0, 0)] * len(values)
        for group in groups.values():
            ends = torch.stack([end for _, value in group for end in value.aminmax()]).view(-1, 2).tolist()
            for (position, value), (low, high) in zip(group, ends, strict=True):
                is_finite = math.isfinite(low) and math.isfinite(high)
                sizes[position] = Size(max(-low, high), value.numel()) if is_finite else _not_finite(value)
    return sizes


def _not_finite(value: torch.Tensor) -> Size:
    largest = value.nan_to_num(0.0, 0.0, 0.0).abs_().max().item()
    return Size(largest, value.numel(), bool(value.isnan().any()), bool(value.isinf().any()))


def _values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """None if there are none to read. Reading the result of a collective would wait for the other ranks."""
    if tensor is None or collectives.is_promise(tensor):
        return None
    if subclasses.is_wrapper(tensor):
        parts = subclasses.parts_of(tensor).values()
        return _values(next((each for each in parts if each.is_floating_point()), None))
    if subclasses.is_sparse(tensor):
        return _values(subclasses.sparse_parts(tensor)[-1])
    if not (tensors.is_dense(tensor) and tensor.numel()) or tensors.is_freed(tensor):
        return None
    value = tensor.detach()
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if value.dtype.is_signed and value.is_floating_point() and value.element_size() == 1:
        value = value.float()
    if not (value.dtype in _INTEGERS or (value.is_floating_point() and value.element_size() > 1)):
        return None
    return value if value.is_contiguous() else in_memory_order(value)


def sample_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A few of its values, by which a repeated call can be recognised."""
    with dispatch.without_function_overrides():
        value = _values(tensor)
        return None if value is None else value.flatten()[:: value.numel() // policy.RESULT_PROBES | 1].clone()
