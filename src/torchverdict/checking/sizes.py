"""The cheap measurements that monitoring takes of every call: how large its tensors are, and whether finite."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torchverdict import policy
from torchverdict.checking.state.holders import attributes_of
from torchverdict.compat import subclasses
from torchverdict.compat.runtime import devices, dispatch, tensors
from torchverdict.compat.training import collectives
from torchverdict.judge.reference.pieces import in_memory_order

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Size(NamedTuple):
    """The magnitude and the element count of a tensor, and whether it has a NaN or an infinity."""

    # The largest magnitude among the finite elements.
    largest: float
    elements: int
    has_nan: bool = False
    has_infinity: bool = False

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_infinity)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in a value, searching containers and plain objects but not modules."""
    found: dict[int, torch.Tensor] = {}
    level = [value]
    for _ in range(policy.MONITOR_DEPTH):
        found |= {id(each): each for each in level if issubclass(type(each), torch.Tensor)}
        level = [item for each in level for item in _items(each)[: policy.MOST_MONITORED]][: policy.MOST_MONITORED]
    return list(found.values())


def _items(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, torch.Tensor | torch.optim.Optimizer):
        return []
    if issubclass(kind, list | tuple):
        return list(value)
    return list(dict.values(value) if issubclass(kind, dict) else attributes_of(value).values())


class Measurement:
    """The sizes of some tensors. On a GPU they are computed asynchronously, and only reading them waits."""

    def __init__(self, given: Iterable[torch.Tensor | None]) -> None:
        self._coming: list[tuple[list[int], devices.Download]] = []
        with dispatch.without_function_overrides():
            values = [_values(each) for each in given]
            self._sizes = [Size(0.0, 0 if each is None else each.numel()) for each in values]
            groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
            for position, value in enumerate(values):
                if value is not None:
                    groups[value.device, value.dtype][position] = value
            for group in groups.values():
                ends = torch.stack([end for value in group.values() for end in value.aminmax()]).view(-1, 2)
                self._coming.append((list(group), devices.Download(ends)))
            if not any(device.type == "cuda" for device, _ in groups):
                for position, (size, value) in enumerate(zip(self.read(), values, strict=True)):
                    if value is not None and not size.is_finite:
                        self._sizes[position] = _not_finite(value)

    def has_arrived(self) -> bool:
        return all(ends.has_arrived() for _, ends in self._coming)

    def read(self) -> list[Size]:
        """Return the size of each tensor, waiting for the device if necessary."""
        with dispatch.without_function_overrides():
            while self._coming:
                # The latest download is read first, since the earlier ones have then arrived too.
                positions, ends = self._coming.pop()
                for position, (low, high) in zip(positions, ends.read().tolist(), strict=True):
                    self._sizes[position] = _from_ends(low, high, self._sizes[position].elements)
        return self._sizes


def sizes_of(given: Iterable[torch.Tensor | None]) -> list[Size]:
    """Return the size of each tensor, waiting for each device once."""
    return Measurement(given).read()


def _from_ends(low: float, high: float, elements: int) -> Size:
    """Build a size from a minimum and a maximum. One that is not finite hides the finite values on its side."""
    largest = max((abs(end) for end in (low, high) if math.isfinite(end)), default=0.0)
    return Size(largest, elements, math.isnan(low), math.isinf(low) or math.isinf(high))


def _not_finite(value: torch.Tensor) -> Size:
    largest = value.nan_to_num(0.0, 0.0, 0.0).abs_().max().item()
    return Size(largest, value.numel(), bool(value.isnan().any()), bool(value.isinf().any()))


def _values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Return a tensor's values as a plain real tensor, or None if there are none to read.

    The result of a collective is not read, since that would wait for the other ranks.
    """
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
    """Return a few of a tensor's values, by which a repeated call can be recognised."""
    with dispatch.without_function_overrides():
        value = _values(tensor)
        return None if value is None else value.flatten()[:: value.numel() // policy.RESULT_PROBES | 1].clone()
