"""A residual connection with a weight of 0.999. torch 2.13 fuses it into the matmul and loses the weight."""

import torch


def block(hidden, weight, skip):
    merged = torch.add(hidden.relu() @ weight, skip, alpha=0.999)
    return torch.nn.functional.layer_norm(merged, merged.shape[-1:])


torch.manual_seed(0)
hidden, weight, skip = torch.randn(20, 48), torch.randn(48, 32) / 7, torch.randn(20, 32)
torch.testing.assert_close(torch.compile(block)(hidden, weight, skip), block(hidden, weight, skip))
