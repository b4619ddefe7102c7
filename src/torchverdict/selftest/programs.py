"""The correct programs for any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchverdict.selftest.case import GAIN, Case, Place, Step

Tensor = torch.Tensor


def inference(model: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Step:
    fast = torch.compile(lambda *inputs: model(*inputs) * GAIN, **options)
    return torch.no_grad()(lambda: fast(*inputs))


def training(model: Callable[..., Tensor], first: Tensor, *others: Tensor, **options: Any) -> Step:
    """Build a training step that applies `GAIN` to the input, so that a fault has to show through the whole model."""
    fast = torch.compile(lambda first, *others: model(first * GAIN, *others), **options)

    def step() -> None:
        result = fast(first.requires_grad_(), *others)
        result.backward(torch.randn_like(result))

    return step


class Block(nn.Module):
    """A small transformer block with causal attention."""

    def __init__(self, width: int = 64, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        heads = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.project(self.norm(x)).chunk(3, -1))
        query, key, value = heads
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        result: Tensor = x + self.out(mixed.transpose(1, 2).flatten(2))
        return result


def transformer(dtype: torch.dtype) -> Step:
    return training(Block().to(dtype), torch.randn(2, 32, 64, dtype=dtype))


def functions() -> Step:
    return inference(lambda x: torch.stack([(10 * x).sigmoid(), (4 * x).exp(), x.tanh(), x.sin()]), torch.randn(4096))


def long_sums() -> Step:
    return inference(lambda x: x.square().mean(-1) + x.sum(-1) / 100, torch.randn(64, 3000))


def convnet(dtype: torch.dtype, channels: int = 8) -> Step:
    model = nn.Sequential(nn.Conv2d(channels, channels, 3), nn.BatchNorm2d(channels), nn.SiLU())
    return training(model.to(dtype), torch.randn(4, channels, 12, 12, dtype=dtype))


def with_dropout() -> Step:
    return training(nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.2)), torch.randn(16, 32))


def mixed_precision() -> Step:
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16)), torch.randn(32, 64)
    fast, labels = torch.compile(lambda x: model(x) * GAIN), torch.randint(16, (32,))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(x.device.type, init_scale=1024)

    def steps() -> None:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.float16):
                loss = F.cross_entropy(fast(x), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return steps


CASES = [
    Case("bfloat16 transformer", functools.partial(transformer, torch.bfloat16), {Place.GRAPH: 1e-4}),
    Case("float16 convnet", functools.partial(convnet, torch.float16), {Place.KERNEL: 1e-4}),
    Case("float32 transformer", functools.partial(transformer, torch.float32), {Place.BACKWARD_KERNEL: 1e-4}),
    Case("autocast with GradScaler", mixed_precision, {Place.BACKWARD_KERNEL: 1e-4}),
    Case("dropout", with_dropout, {Place.KERNEL: 1e-4}),
    Case("maths functions", functions, {Place.KERNEL: 1e-4}),
    Case("long sums", long_sums, {Place.KERNEL: 1e-4}),
]
