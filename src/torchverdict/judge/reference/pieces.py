"""Large tensors are worked on in pieces, so that temporaries stay in cache and are never paged in."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from torchverdict import policy
from torchverdict.tape.disk_store import release_pages

PIECE = 1 << 17
_PIECE_ON_GPU = 1 << 24
_SAMPLE_SIZE = 1 << 12
_ELEMENTS_AT_ONCE = 1 << 22

Item = TypeVar("Item")


def piece_on(device: torch.device) -> int:
    """Return the number of elements in a piece. It is larger on a GPU, where kernel launches take the time."""
    return PIECE if device.type == "cpu" else _PIECE_ON_GPU


def pieces(*flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    if len(flat[0]) <= (size := piece_on(flat[0].device)):
        return iter([flat])
    return zip(*(tensor.split(size) for tensor in flat), strict=True)


def in_batches(
    items: Iterable[Item], elements: Callable[[Item], int], most: int = _ELEMENTS_AT_ONCE
) -> Iterator[list[Item]]:
    """Yield the items in batches of about `most` elements, since judging takes several float64 copies of each."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and size + elements(item) > most:
            yield batch
            release_pages()
            batch, size = [], 0
        batch.append(item)
        size += elements(item)
    if batch:
        yield batch


def some_of(values: torch.Tensor, count: int = _SAMPLE_SIZE) -> torch.Tensor:
    """Return about `count` of the elements, at a stride that is odd so as to reach most columns."""
    return values.flatten()[:: values.numel() // count | 1]


def typical_size(values: torch.Tensor) -> float:
    return median_size(values).item()


def median_size(values: torch.Tensor, count: int = _SAMPLE_SIZE) -> torch.Tensor:
    """Return the median magnitude without zeros and mask values, which may be many, or 0 if nothing is left."""
    return _ordinary_sizes(values, count).nanmedian().nan_to_num_(0.0)


def mean_size(values: torch.Tensor) -> float:
    """Return the mean magnitude without zeros and mask values.

    Where most values are nearly zero, the median says nothing about the size of their sum.
    """
    return _ordinary_sizes(values).nanmean().nan_to_num_(0.0).item()


def _ordinary_sizes(values: torch.Tensor, count: int = _SAMPLE_SIZE) -> torch.Tensor:
    """Return sampled magnitudes, with NaN for zeros and mask values. Dropping those would need a device sync."""
    some = some_of(values, count)
    sizes = (some if some.dtype is torch.float64 or some.is_complex() else some.float()).abs()
    return sizes.where((sizes > 0) & (sizes < policy.MASK_SIZE), torch.nan)


def in_memory_order(values: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """Permute `values` into the order in which the dimensions of `like`, or else its own, lie in memory."""
    strides = (values if like is None else like).stride()
    return values.permute(sorted(range(values.dim()), key=lambda dim: -strides[dim]))
