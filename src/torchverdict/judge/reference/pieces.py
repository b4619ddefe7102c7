"""Large tensors are worked on in pieces, so that temporaries stay in cache and are never paged in."""

from collections.abc import Iterator

import torch

from torchverdict import policy

PIECE = 1 << 17
_PIECE_ON_GPU = 1 << 24
_SOME = 1 << 12


def piece_on(device: torch.device) -> int:
    """In elements. On a GPU it is the number of kernels that takes the time."""
    return PIECE if device.type == "cpu" else _PIECE_ON_GPU


def pieces(*flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    if len(flat[0]) <= (size := piece_on(flat[0].device)):
        return iter([flat])
    return zip(*(tensor.split(size) for tensor in flat), strict=True)


def some_of(values: torch.Tensor) -> torch.Tensor:
    """Some thousands of its elements, at a stride that is odd so as to meet most columns."""
    return values.flatten()[:: values.numel() // _SOME | 1]


def typical_size(values: torch.Tensor) -> float:
    """The median of those that are neither zero nor a mask's, of which there may be more than of the rest. Else 0."""
    sizes = _ordinary_sizes(values)
    return sizes.median().item() if len(sizes) else 0.0


def mean_size(values: torch.Tensor) -> float:
    """Of the same. Where most are nearly zero, as after a GELU, the median says nothing of what a sum of them needs."""
    sizes = _ordinary_sizes(values)
    return sizes.mean().item() if len(sizes) else 0.0


def _ordinary_sizes(values: torch.Tensor) -> torch.Tensor:
    sizes = some_of(values).abs()
    return sizes[(sizes > 0) & (sizes < policy.MASK_SIZE)]


def in_memory_order(values: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """`values` with its dimensions ordered as those of `like` lie in memory."""
    strides = (values if like is None else like).stride()
    return values.permute(sorted(range(values.dim()), key=lambda dim: -strides[dim]))
