"""What a checked training step of a GPT costs once everything is compiled, in eager steps."""

import argparse
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import torchverdict

VOCABULARY = 1024


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.attend(x).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mix(x)


def gpt(layers, width):
    blocks = (Block(width) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))


def seconds(step, times):
    """The median, after one step that is not timed."""
    taken = []
    for _ in range(times + 1):
        start = time.perf_counter()
        step()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken[1:])


def measure(options, autocast):
    torch.manual_seed(0)
    model, device = gpt(options.layers, options.width), options.device
    ids = torch.randint(VOCABULARY, (4, options.tokens // 4), device=device)
    fast = torch.compile(model.to(device))

    def step(forward):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(forward(ids).flatten(0, 1), ids.roll(-1).flatten())
        loss.backward()
        loss.item()

    eager = seconds(lambda: step(model), 9)
    with torchverdict.watch(check_every=1) as session:
        checked = seconds(lambda: step(fast), 3)
    name = "autocast" if autocast else "float32"
    print(f"{name:10}eager {eager:.4f} s  checked {checked:.2f} s  {checked / eager:.1f} times  {session.verdict}")
    if not session.verdict.harmless:
        print(session)
    return session.verdict.harmless


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="in a batch of four sequences")
    options = parser.parse_args()
    return not all([measure(options, autocast) for autocast in (False, True)])  # noqa: C419  both are to run


if __name__ == "__main__":
    sys.exit(main())
