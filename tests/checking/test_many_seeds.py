"""Correct models on inputs that once raised a false alarm. benchmarks/many_seeds.py looks for more."""

import pytest
import torch
from torch import nn

import torchverdict


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer)


@pytest.mark.slow
def test_padded_sequences_whose_gradients_are_alike_or_all_zero():
    fast = torch.compile(model := encoder())
    for seed, is_pooled in (1, True), (2, True), (10, False), (14, False):
        torch.manual_seed(seed)
        model.load_state_dict(encoder().state_dict())
        model.zero_grad()
        tokens = torch.randint(1, 50, (4, 40)) * (torch.arange(40) < torch.randint(5, 40, (4, 1)))
        with torchverdict.watch() as session:
            (fast(tokens).mean(1) * (torch.randn(4, 32) if is_pooled else 40)).sum().backward()
        assert session.verdict == "rounding", session
