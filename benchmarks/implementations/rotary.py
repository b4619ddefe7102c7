import torch
from torch import Tensor

from .registry import kernel, right, trained, wrong


def heads():
    return trained(torch.randn(2, 4, 300, 32))


def heads_for_inference():
    return (torch.randn(2, 4, 300, 32),)


def angles(length, base=10000.0):
    return torch.outer(torch.arange(length).float(), base ** (-torch.arange(0, 32, 2).float() / 32))


def rotary(x):
    turns = torch.cat([angles(x.shape[-2])] * 2, -1)
    first, second = x.chunk(2, -1)
    return x * turns.cos().to(x.dtype) + torch.cat([-second, first], -1) * turns.sin().to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@right(rotary, heads)
def rotary_by_halves(x):
    turns = angles(x.shape[-2])
    return rotated(x, turns.cos(), turns.sin())


@right(rotary, heads)
def rotary_with_complex_numbers(x):
    turns = angles(x.shape[-2])
    product = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(turns), turns)
    return torch.cat([product.real, product.imag], -1).to(x.dtype)


TABLES = {
    dtype: (angles(512).cos().to(dtype), angles(512).sin().to(dtype)) for dtype in (torch.bfloat16, torch.float16)
}


@right(rotary, heads)
def rotary_from_a_16_bit_table(x):
    cos, sin = TABLES[x.dtype]
    return rotated(x, cos[:300], sin[:300])


@wrong(rotary, heads)
def rotary_with_another_base(x):
    exponents = -torch.arange(0, 32, 2).float() / 32
    frequencies = 10010.0**exponents  # wrong
    turns = torch.outer(torch.arange(300).float(), frequencies)
    return rotated(x, turns.cos(), turns.sin())


@wrong(rotary, heads)
def rotary_that_counts_from_one(x):
    frequencies = 10000.0 ** (-torch.arange(0, 32, 2).float() / 32)
    positions = torch.arange(1, 301).float()  # wrong
    turns = torch.outer(positions, frequencies)
    return rotated(x, turns.cos(), turns.sin())


@wrong(rotary, heads)
def rotary_that_turns_the_other_way(x):
    turns = torch.cat([angles(x.shape[-2])] * 2, -1)
    first, second = x.chunk(2, -1)
    swapped = torch.cat([second, -first], -1)  # wrong
    return x * turns.cos().to(x.dtype) + swapped * turns.sin().to(x.dtype)


@kernel(takes_float32=False)
def rotary_kernel(x: Tensor, base: float, longest: int) -> Tensor:
    turns = angles(x.shape[-2], base)[torch.arange(x.shape[-2]).clamp(max=longest)]
    return rotated(x, turns.cos(), turns.sin())


@right(rotary, heads_for_inference)
def fused_rotary(x):
    return rotary_kernel(x, 10000.0, 4096)


@wrong(rotary, heads_for_inference)
def fused_rotary_with_a_short_table(x):
    return rotary_kernel(x, 10000.0, 298)  # wrong


@wrong(rotary, heads_for_inference)
def fused_rotary_with_another_base(x):
    return rotary_kernel(x, 10002.0, 4096)  # wrong
