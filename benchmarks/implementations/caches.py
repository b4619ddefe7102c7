import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, wrong


def sequence():
    return [torch.randn(2, 20, 32) for _ in range(3)]


def cache_and_update():
    return torch.randn(2, 64, 32), torch.randn(2, 3, 16), torch.randn(16, 32) / 4, torch.tensor([40, 41, 42])


def signal():
    return torch.randn(2, 16, 24), torch.randn(16, 1, 4) / 2


def full_pass(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attend(query, keys, values):
    return (query @ keys.mT * 32**-0.5).softmax(-1) @ values


@right(full_pass, sequence)
def decoding_with_a_growing_cache(q, k, v):
    keys, values, rows = k[:, :0], v[:, :0], []
    for t in range(20):
        keys, values = torch.cat([keys, k[:, t : t + 1]], 1), torch.cat([values, v[:, t : t + 1]], 1)
        rows.append(attend(q[:, t : t + 1], keys, values))
    return torch.cat(rows, 1)


@right(full_pass, sequence)
def decoding_with_a_static_cache(q, k, v):
    keys, values, rows = k.new_zeros(2, 32, 32), v.new_zeros(2, 32, 32), []
    for t in range(20):
        keys[:, t], values[:, t] = k[:, t], v[:, t]
        scores = (q[:, t : t + 1] @ keys.mT * 32**-0.5).masked_fill(torch.arange(32) > t, -math.inf)
        rows.append(scores.softmax(-1) @ values)
    return torch.cat(rows, 1)


@right(full_pass, sequence)
def prefill_and_then_decoding(q, k, v):
    rows = [attend(q[:, t : t + 1], k[:, : t + 1], v[:, : t + 1]) for t in range(12, 20)]
    return torch.cat([full_pass(q[:, :12], k[:, :12], v[:, :12]), *rows], 1)


@wrong(full_pass, sequence)
def decoding_that_sees_an_empty_slot(q, k, v):
    keys, values, rows = k.new_zeros(2, 32, 32), v.new_zeros(2, 32, 32), []
    for t in range(20):
        keys[:, t], values[:, t] = k[:, t], v[:, t]
        scores = (q[:, t : t + 1] @ keys.mT * 32**-0.5).masked_fill(torch.arange(32) > t + 1, -math.inf)  # wrong
        rows.append(scores.softmax(-1) @ values)
    return torch.cat(rows, 1)


@wrong(full_pass, sequence)
def chunked_prefill_with_a_misaligned_mask(q, k, v):
    first = full_pass(q[:, :12], k[:, :12], v[:, :12])
    second = F.scaled_dot_product_attention(q[:, 12:], k, v, is_causal=True)  # wrong
    return torch.cat([first, second], 1)


@wrong(full_pass, sequence)
def decoding_with_a_cache_one_too_short(q, k, v):
    rows = []
    for t in range(20):
        kept = slice(max(0, t - 18), t + 1)
        rows.append((q[:, t : t + 1] @ k[:, kept].mT * 32**-0.5).softmax(-1) @ v[:, kept])  # wrong
    return torch.cat(rows, 1)


def update(cache, x, weight, positions):
    cache.index_copy_(1, positions, x @ weight)


@right(update, cache_and_update)
def update_in_two_halves(cache, x, weight, positions):
    cache[:, positions] = x[..., :8] @ weight[:8] + x[..., 8:] @ weight[8:]


@wrong(update, cache_and_update)
def update_one_slot_late(cache, x, weight, positions):
    keys = x @ weight
    cache[:, positions + 1] = keys  # wrong


def causal_convolution(x, taps):
    return F.conv1d(F.pad(x, (3, 0)), taps, groups=16)


@right(causal_convolution, signal)
def convolution_with_a_state(x, taps):
    state, columns = x.new_zeros(2, 16, 4), []
    for t in range(24):
        state = torch.cat([state[..., 1:], x[..., t : t + 1]], -1)
        columns.append((state * taps[:, 0]).sum(-1))
    return torch.stack(columns, -1)


@kernel(takes_float32=False)
def paged_kernel(q: Tensor, k: Tensor, v: Tensor, longest: int) -> Tensor:
    ends = (min(t + 1, longest) for t in range(20))
    rows = [attend(q[:, t : t + 1].float(), k[:, :end].float(), v[:, :end].float()) for t, end in enumerate(ends)]
    return torch.cat(rows, 1).to(q.dtype)


@right(full_pass, sequence)
def paged_decoding(q, k, v):
    return paged_kernel(q, k, v, 32)


@wrong(full_pass, sequence)
def paged_decoding_without_its_last_page(q, k, v):
    return paged_kernel(q, k, v, 16)  # wrong
