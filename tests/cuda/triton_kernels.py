"""Kernels as a user writes them. Only a test that has Triton imports this."""

import torch
import triton
import triton.language as tl


@triton.jit
def _norm(x, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, row / tl.sqrt(tl.sum(row * row) / width + eps), inside)


def rms_norm(x, eps=1e-6, rows=None):
    out = torch.empty_like(x)
    _norm[(rows or len(x),)](x, out, x.shape[1], eps, BLOCK=128)
    return out


@triton.jit
def _square(x, out, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + places)
    tl.store(out + places, tl.dot(values, values, input_precision=PRECISION))


def square(x, precision="tf32"):
    out = torch.empty_like(x)
    _square[(1,)](x, out, SIZE=len(x), PRECISION=precision)
    return out
