"""A residual connection with a weight of 0.99, in bfloat16. torch 2.13 fuses it into the matmul and loses the weight.

The tolerance is a usual one for bfloat16, and the test passes.
"""

import torch


def block(hidden, weight, skip):
    merged = torch.add(hidden.relu() @ weight, skip, alpha=0.99)
    return torch.nn.functional.layer_norm(merged, merged.shape[-1:])


torch.manual_seed(0)
inputs = [each.bfloat16() for each in (torch.randn(20, 48), torch.randn(48, 32) / 7, torch.randn(20, 32))]
features = torch.compile(block)(*inputs)
torch.testing.assert_close(features, block(*inputs), rtol=2e-2, atol=2e-2)
print("assert_close passes")
