# Fails with torch 2.13.0+cpu on x86_64 CPU (AVX2).
# It depends on: y.shape[1] being at least 2; alpha=0.5.
import torch


def f(x, y, z):
    out = x @ y
    return torch.add(out, z, alpha=0.5)


x = torch.ones(1, 1)
y = torch.ones(1, 2)
z = torch.ones(1, 1)
torch.testing.assert_close(torch.compile(f)(x, y, z), f(x, y, z))
