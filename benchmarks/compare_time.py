"""What `compare` costs for one transformer block, with sdpa against attention by hand, in eager runs of that block."""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from checked_step import Block

import torchverdict


class BlockByHand(Block):
    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.attend(x).chunk(3, -1))
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        weights = F.softmax((q @ k.mT / 8).masked_fill(future, -torch.inf), -1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.drop(self.mix(x))


def seconds(function, device):
    start = time.perf_counter()
    function()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure(reference, candidate, x, repeats):
    def eager():
        result = reference(x)
        if result.requires_grad:
            torch.autograd.grad(result, list(reference.parameters()), torch.ones_like(result))

    def compare():
        assert torchverdict.compare(reference, candidate, x).verdict == "rounding"

    times = [[seconds(each, x.device.type) for each in (eager, compare)] for _ in range(repeats + 1)]
    return [statistics.median(each) for each in zip(*times[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    options = parser.parse_args()
    torch.manual_seed(0)
    for name in options.dtypes:
        reference = Block(options.width, 0.0).to(options.device, getattr(torch, name))
        candidate = copy.deepcopy(reference)
        candidate.__class__ = BlockByHand
        x = torch.randn(options.batch, options.length, options.width).to(reference.out.weight)
        for has_gradients in False, True:
            with torch.set_grad_enabled(has_gradients):
                eager, compare = measure(reference, candidate, x, options.repeats)
            what = "forward and backward" if has_gradients else "forward"
            print(f"{name}, {what}: {compare:.2f} s, which is {compare / eager:.1f} eager runs of {eager:.3f} s")


if __name__ == "__main__":
    main()
