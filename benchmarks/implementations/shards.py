import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, trained, wrong


def layers():
    return trained(torch.randn(48, 64), torch.randn(64, 256) / 8, torch.randn(256, 64) / 16, torch.randn(64) / 1000)


def matrices():
    return torch.randn(40, 1026), torch.randn(1026, 48) / 32


def wide_rows():
    return trained(torch.randn(32, 2048))


def mlp(x, up, down, bias):
    return F.gelu(x @ up) @ down + bias


def product(a, b):
    return a @ b


def log_softmax(x):
    return x.log_softmax(-1)


def normalised(x):
    return F.layer_norm(x, x.shape[-1:])


@right(mlp, layers)
def tensor_parallel(x, up, down, bias):
    return sum(F.gelu(x @ a) @ b for a, b in zip(up.chunk(8, 1), down.chunk(8), strict=True)) + bias


@right(mlp, layers)
def micro_batches(x, up, down, bias):
    return torch.cat([torch.addmm(bias, F.gelu(part @ up), down) for part in x.chunk(6)])


@wrong(mlp, layers)
def tensor_parallel_that_adds_the_bias_on_each_rank(x, up, down, bias):
    hidden = [F.gelu(x @ part) for part in up.chunk(4, 1)]
    parts = [torch.addmm(bias, each, part) for each, part in zip(hidden, down.chunk(4), strict=True)]  # wrong
    return sum(parts)


@right(product, matrices)
def split_k(a, b):
    return sum(x @ y for x, y in zip(a.tensor_split(16, 1), b.tensor_split(16), strict=True))


@wrong(product, matrices)
def split_k_that_drops_the_remainder(a, b):
    parts = [a[:, start : start + 256] @ b[start : start + 256] for start in range(0, 1024, 256)]  # wrong
    return sum(parts)


@right(log_softmax, wide_rows)
def vocabulary_parallel(x):
    totals = torch.stack([part.float().logsumexp(-1) for part in x.chunk(4, -1)], -1)
    return (x - totals.logsumexp(-1, keepdim=True)).to(x.dtype)


@right(normalised, wide_rows)
def norm_from_sums_of_shards(x):
    mean = sum(part.float().mean(-1, keepdim=True) for part in x.chunk(2, -1)) / 2
    squares = sum(part.float().square().mean(-1, keepdim=True) for part in x.chunk(2, -1)) / 2
    return ((x - mean) * torch.rsqrt(squares - mean**2 + 1e-5)).to(x.dtype)


@wrong(normalised, wide_rows)
def norm_that_averages_the_variances_of_shards(x):
    mean = x.float().mean(-1, keepdim=True)
    variances = [part.float().var(-1, correction=0, keepdim=True) for part in x.chunk(2, -1)]  # wrong
    return ((x - mean) * torch.rsqrt(sum(variances) / 2 + 1e-5)).to(x.dtype)


@kernel(takes_float32=False)
def split_k_kernel(a: Tensor, b: Tensor, depth: int) -> Tensor:
    return sum(x @ y for x, y in zip(a[:, :depth].tensor_split(4, 1), b[:depth].tensor_split(4), strict=True))


@right(product, matrices)
def fused_split_k(a, b):
    return split_k_kernel(a, b, 1026)


@wrong(product, matrices)
def fused_split_k_that_drops_a_term(a, b):
    return split_k_kernel(a, b, 1025)  # wrong
