"""Large tensors are worked on in pieces, so that temporaries stay in cache and are never paged in."""

from collections.abc import Iterator

import torch

PIECE = 1 << 17
_SOME = 1 << 12


def pieces(*flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    if len(flat[0]) <= PIECE:
        return iter([flat])
    return zip(*(tensor.split(PIECE) for tensor in flat), strict=True)


def some_of(values: torch.Tensor) -> torch.Tensor:
    """Some thousands of its elements, at a stride that is odd so as to meet most columns."""
    return values.flatten()[:: values.numel() // _SOME | 1]


def in_memory_order(values: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """`values` with its dimensions ordered as those of `like` lie in memory."""
    strides = (values if like is None else like).stride()
    return values.permute(sorted(range(values.dim()), key=lambda dim: -strides[dim]))
