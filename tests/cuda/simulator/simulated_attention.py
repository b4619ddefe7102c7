"""Efficient attention, with the layouts, the seed on the host and the 16-bit roundings of the kernel for CUDA."""

import math

import torch

_library = torch.library.Library("aten", "IMPL")
_ALIGNMENT = 32


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias.float())
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").triu(1)
    return scores.masked_fill(hidden, -math.inf) if is_causal else scores


def _dropout_factors(shape, chance, seed):
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
    return (draws >= chance) / (1 - chance)


def _heads_inside(value, dtype):
    return torch.empty_permuted(value.shape, (0, 2, 1, 3), dtype=dtype, device="cpu").copy_(value)


def forward(query, key, value, bias, saves_totals, chance=0.0, is_causal=False, *, scale=None):
    scores = _scores(query, key, bias, is_causal, scale or query.shape[-1] ** -0.5)
    seed = torch.randint(1 << 62, (), device="cpu") if chance else torch.tensor(0, device="cpu")
    totals = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0.0)
    weights = (scores - totals[..., None]).exp() * _dropout_factors(scores.shape, chance, seed)
    output = weights.to(query.dtype).float() @ value.float()
    saved = torch.nn.functional.pad(totals, (0, -totals.shape[-1] % _ALIGNMENT), value=math.inf)
    return _heads_inside(output, query.dtype), saved if saves_totals else saved[..., :0].clone(), seed, seed * 0


def backward(
    arriving, query, key, value, bias, output, totals, seed, _, chance, wanted, is_causal=False, *, scale=None
):
    scale, dtype = scale or query.shape[-1] ** -0.5, query.dtype
    weights = (_scores(query, key, bias, is_causal, scale) - totals[..., : query.shape[-2], None]).exp()
    factors, arriving = _dropout_factors(weights.shape, chance, seed), arriving.float()
    shared = (arriving * output.float()).sum(-1, keepdim=True)
    of_scores = (weights * (arriving @ value.float().mT * factors - shared)).to(dtype).float()
    # Blocks of keys add to the query's gradient in whatever order they finish.
    order = torch.randperm(key.shape[-2], generator=_orders, device="cpu")
    of_query = of_scores[..., order] @ key.float()[..., order, :] * scale
    of_key, of_value = of_scores.mT @ query.float() * scale, (weights * factors).to(dtype).float().mT @ arriving
    of_bias = None
    if bias is not None and wanted[3]:
        of_bias = torch.nn.functional.pad(of_scores.to(dtype), (0, -bias.shape[-1] % 16))[..., : bias.shape[-1]]
    return *(_heads_inside(each, dtype) for each in (of_query, of_key, of_value)), of_bias


_orders = torch.Generator()


def install():
    _library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    _library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
