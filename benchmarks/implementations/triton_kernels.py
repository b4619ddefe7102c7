"""Without a GPU, these run in Triton's interpreter."""

import torch
import triton
import triton.language as tl

from . import activations, norms, shards
from .registry import right, wrong


@triton.jit
def norm_kernel(x, weight, out, width, count, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(row * row) / count + eps)
    tl.store(out + places, row * scale * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def softmax_kernel(x, out, width, padding, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.where(inside, tl.load(x + places, inside, 0.0).to(tl.float32), padding)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), inside)


@triton.jit
def matmul_kernel(a, b, out, rows, columns, depth, summed, BLOCK: tl.constexpr):
    down, across, total = (
        tl.arange(0, BLOCK)[:, None],
        tl.arange(0, BLOCK)[None, :],
        tl.zeros((BLOCK, BLOCK), tl.float32),
    )
    for block in tl.static_range(17):
        start = block * BLOCK
        left = tl.load(a + down * depth + start + across, (down < rows) & (start + across < summed), 0.0)
        top = tl.load(b + (start + down) * columns + across, (start + down < summed) & (across < columns), 0.0)
        total += tl.dot(left.to(tl.float32), top.to(tl.float32), input_precision="ieee")
    tl.store(out + down * columns + across, total, (down < rows) & (across < columns))


@right(norms.rms_norm, norms.small_rows)
def triton_rms_norm(x, weight):
    out = torch.empty_like(x)
    norm_kernel[(len(x),)](x, weight, out, 256, 256, 1e-6, BLOCK=256)
    return out


@wrong(norms.rms_norm, norms.small_rows)
def triton_rms_norm_with_other_epsilon(x, weight):
    out = torch.empty_like(x)
    norm_kernel[(len(x),)](x, weight, out, 256, 256, 2e-6, BLOCK=256)  # wrong
    return out


@wrong(norms.rms_norm, norms.small_rows)
def triton_rms_norm_without_its_last_row(x, weight):
    out = torch.zeros_like(x)
    norm_kernel[(len(x) - 1,)](x, weight, out, 256, 256, 1e-6, BLOCK=256)  # wrong
    return out


@right(activations.softmax, activations.scores)
def triton_softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, 250, float("-inf"), BLOCK=256)
    return out


@wrong(activations.softmax, activations.scores)
def triton_softmax_that_pads_with_zeros(x):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, 250, 0.0, BLOCK=256)  # wrong
    return out


@right(shards.product, shards.matrices)
def triton_matmul(a, b):
    out = a.new_empty(40, 48)
    matmul_kernel[(1,)](a, b, out, 40, 48, 1026, 1026, BLOCK=64)
    return out


@wrong(shards.product, shards.matrices)
def triton_matmul_without_its_tail(a, b):
    out = a.new_empty(40, 48)
    matmul_kernel[(1,)](a, b, out, 40, 48, 1026, 1024, BLOCK=64)  # wrong
    return out
