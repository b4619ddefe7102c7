"""Column totals of a long table. Compiled code adds in another order, and `assert_close` objects."""

import torch


def totals(amounts, rates):
    return (amounts * rates).sum(dim=0)


torch.manual_seed(0)
amounts, rates = 500 * torch.randn(20_000, 12), 0.5 + torch.rand(20_000, 1)
torch.testing.assert_close(torch.compile(totals)(amounts, rates), totals(amounts, rates))
