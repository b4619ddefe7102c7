import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, trained, wrong


def heads():
    return trained(*(torch.randn(2, 4, 40, 48) for _ in range(3)))


def heads_for_inference():
    return [torch.randn(2, 4, 40, 48) for _ in range(3)]


def shared_heads():
    return trained(torch.randn(2, 4, 40, 48), torch.randn(2, 2, 40, 48), torch.randn(2, 2, 40, 48))


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def windowed(q, k, v):
    distance = torch.arange(40)[:, None] - torch.arange(40)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(distance >= 0) & (distance < 32))


@right(causal, heads)
def attention_by_hand(q, k, v):
    scores = q @ k.mT / math.sqrt(48)
    future = torch.ones(40, 40, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


@right(causal, heads)
def attention_with_additive_mask(q, k, v):
    mask = torch.full((40, 40), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    scores = (q * 48**-0.5) @ k.mT + mask
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


@wrong(causal, heads)
def attention_that_sees_the_next_token(q, k, v):
    scores = q @ k.mT / math.sqrt(48)
    future = torch.ones(40, 40, dtype=torch.bool).triu(2)  # wrong
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


@wrong(causal, heads)
def attention_with_a_weak_mask(q, k, v):
    scores = (q * 48**-0.5) @ k.mT
    future = torch.ones(40, 40, dtype=torch.bool).triu(1)
    scores = scores.masked_fill(future, -12.0)  # wrong
    return scores.softmax(-1) @ v


@wrong(causal, heads)
def attention_with_epsilon_in_its_softmax(q, k, v):
    future = torch.ones(40, 40, dtype=torch.bool).triu(1)
    scores = (q @ k.mT * 48**-0.5).masked_fill(future, -math.inf).float()
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    totals = powers.sum(-1, keepdim=True) + 1e-3  # wrong
    return (powers / totals).to(q.dtype) @ v


@right(grouped, shared_heads)
def attention_that_repeats_keys(q, k, v):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@wrong(grouped, shared_heads)
def attention_that_tiles_keys(q, k, v):
    k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)  # wrong
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@right(windowed, heads)
def window_from_triangles(q, k, v):
    allowed = torch.ones(40, 40, dtype=torch.bool).tril().triu(-31)
    return (q @ k.mT * 48**-0.5).masked_fill(~allowed, -math.inf).softmax(-1) @ v


@wrong(windowed, heads)
def window_that_is_one_too_wide(q, k, v):
    scores = q @ k.mT * 48**-0.5
    allowed = torch.ones(40, 40, dtype=torch.bool).tril().triu(-32)  # wrong
    return scores.masked_fill(~allowed, -math.inf).softmax(-1) @ v


def online_softmax(q, k, v, scale):
    """Goes through the keys in blocks, and rounds the weights for the second product, as flash attention does."""
    largest, total = q.new_full((*q.shape[:-1], 1), -math.inf, dtype=torch.float32), 0
    result, positions = 0, torch.arange(q.shape[-2])
    for block in positions.split(16):
        scores = (q.float() @ k[..., block, :].float().mT * scale).masked_fill(block > positions[:, None], -math.inf)
        earlier, largest = largest, largest.maximum(scores.amax(-1, keepdim=True))
        weights, shrink = (scores - largest).exp(), (earlier - largest).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        result = result * shrink + weights.to(q.dtype).float() @ v[..., block, :].float()
    return (result / total).to(q.dtype)


@right(causal, heads)
def attention_in_blocks(q, k, v):
    return online_softmax(q, k, v, 48**-0.5)


@kernel(takes_float32=False)
def flash_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return online_softmax(q, k, v, scale)


@right(causal, heads_for_inference)
def flash_attention(q, k, v):
    return flash_kernel(q, k, v, 48**-0.5)


@wrong(causal, heads_for_inference)
def flash_attention_with_a_rounded_scale(q, k, v):
    return flash_kernel(q, k, v, 0.145)  # wrong
