"""False alarms that only some inputs raise. Small, correct models are compiled once, and checked on many seeds."""

import argparse
import sys
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import torchverdict


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def pooled(*dims):
    return Apply(lambda x: x.mean(dims))


def convolutions(norm, activation):
    return [each for inputs in (3, 8) for each in (nn.Conv2d(inputs, 8, 3, padding=1), norm(), activation())]


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)


def classes(scores):
    return F.cross_entropy(scores.flatten(0, -2).float(), torch.randint(scores.shape[-1], scores.shape[:-1]).flatten())


def images():
    return torch.randn(4, 3, 12, 12)


def scans():
    """Mostly an even background."""
    return torch.rand(4, 3, 12, 12) * (torch.rand(4, 1, 12, 12) < 0.2) - 0.4242


def tokens():
    """Each sequence ends in padding."""
    return torch.randint(1, 50, (4, 40)) * (torch.arange(40) < torch.randint(5, 40, (4, 1)))


# The layers, an input and a loss.
MODELS = {
    "batch-norm": (
        lambda: [*convolutions(lambda: nn.BatchNorm2d(8), nn.ReLU), pooled(2, 3), nn.Linear(8, 10)],
        images,
        classes,
    ),
    "background": (
        lambda: [*convolutions(lambda: nn.BatchNorm2d(8), nn.ReLU), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 10)],
        scans,
        classes,
    ),
    "group-norm": (lambda: convolutions(lambda: nn.GroupNorm(2, 8), nn.SiLU), scans, torch.mean),
    "pooled-encoder": (lambda: [nn.Embedding(50, 32), encoder(), pooled(1), nn.Linear(32, 5)], tokens, classes),
    "summed-encoder": (lambda: [nn.Embedding(50, 32), encoder()], tokens, torch.sum),
    "gated": (
        lambda: [nn.Embedding(50, 32), nn.RMSNorm(32), nn.Linear(32, 128), nn.GLU(), nn.Linear(64, 50)],
        tokens,
        classes,
    ),
    "regression": (
        lambda: [nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1), nn.Softplus()],
        lambda: torch.randn(300, 6) + 3,
        lambda y: (y - 1).abs().mean(),
    ),
}


def verdicts(name, precision, seeds):
    layers, draw_input, loss = MODELS[name]
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    torch._dynamo.reset()
    model = nn.Sequential(*layers()).to(dtype)
    fast, found = torch.compile(model), Counter()
    for seed in seeds:
        torch.manual_seed(seed)
        model.load_state_dict(nn.Sequential(*layers()).state_dict())
        model.zero_grad()
        x = draw_input()
        with torchverdict.watch() as session:
            with torch.autocast("cpu", enabled=precision == "autocast"):
                result = fast(x.to(dtype) if x.is_floating_point() else x)
            loss(result).backward()
        found[session.verdict] += 1
        if not session.verdict.harmless:
            print(f"  seed {seed}, {session.verdict}: {session.report.summary}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"], help="or float16, or autocast")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(20))
    options = parser.parse_args()
    total = Counter()
    for name in options.models:
        for precision in options.precisions:
            total += (found := verdicts(name, precision, options.seeds))
            print(f"{name:16}{precision:10}", *(f"{count} {each}" for each, count in found.items()), flush=True)
    print(f"{sum(count for each, count in total.items() if each.harmless)} of {total.total()} are harmless")
    return not all(each.harmless for each in total)


if __name__ == "__main__":
    sys.exit(main())
