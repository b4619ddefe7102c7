"""A kernel such as a user writes. Importing it needs Triton."""

import torch
import triton
import triton.language as tl

_BLOCK = 256


@triton.jit  # type: ignore[untyped-decorator]
def _cube(source: tl.tensor, target: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets, offsets < count)
    tl.store(target + offsets, values * values * values, offsets < count)


def cubed(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    _cube[(triton.cdiv(x.numel(), _BLOCK),)](x, result, x.numel(), BLOCK=_BLOCK)
    return result
