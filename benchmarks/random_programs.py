"""Are correct kernels accused? Judges random 16-bit programs, and prints those that are not harmless."""

import argparse
import random
import sys
from collections import Counter

import torch
import torch.nn.functional as F

import torchverdict

STEPS = """{a} * 0.3; {a} + 0.1; 1.7 - {a}; {a} / 3; {a}.tanh(); {a}.sigmoid(); F.gelu({a}); F.silu({a}); {a}.relu();
{a}.sin(); ({a}.abs() + 0.2).log(); ({a} * {a} + 1).rsqrt(); {a}.clamp(-0.7, 1.3); {a}.softmax(-1); {a}.log_softmax(0);
F.layer_norm({a}, (n,)); F.rms_norm({a}, (n,), eps=1e-6); {a}.t(); {a}.flip(0); {a}.float(); {a}.to(dtype); {a}[order];
{a} - {a}.mean(0, keepdim=True); {a} + {a}.sum(-1, keepdim=True) / n; {a} - {a}.amax(1, keepdim=True); {a}.pow(2);
{a}.masked_fill(mask, -2.3); F.pad({a}[:, 2:], (1, 1), value=0.3); F.leaky_relu({a}, 0.2); F.softplus({a});
{a}.roll(3, 1); {a} * torch.arange(n) / n; {a} + torch.full_like({a}, 0.3) / 7; F.normalize({a}); {a}.clone().mul_(1.3);
{a} / ({a}.std(1, keepdim=True) + 1); F.batch_norm({a}, None, None, training=True); {a} * torch.tensor(0.37);
({a} + torch.where(mask, float("-inf"), 0.0).to(dtype)).softmax(-1); {a} + {b}; {a} * {b}; {a} - {b}; {a} + {b}[0];
torch.add({a}, {b}, alpha=0.3); {a} / ({b}.abs() + 0.5); torch.maximum({a}, {b}); torch.where(mask, {a}, {b} * 0.9);
torch.cat([{a}[:, :8], -{b}[:, 8:]], 1); torch.lerp({a}, {b}.to({a}.dtype), 0.3); {a}.to(dtype) @ {b}.to(dtype) / n;
torch.addcmul({a}, {b}, {a}, value=0.6)""".split(";")  # noqa: SIM905


def source_of(draw):
    names, lines = ["x", "y"], []
    for number in range(draw.randint(6, 14)):
        step = draw.choice(STEPS).strip().format(a=draw.choice(names[-2:]), b=draw.choice(names))
        names.append(f"v{number}")
        lines.append(f"    {names[-1]} = {step}\n")
    return f"def f(x, y):\n{''.join(lines)}    return {names[-1]}, {draw.choice(names[2:])}\n"


def judge(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    dtype, n, source = draw.choice([torch.bfloat16, torch.float16]), draw.choice([18, 40, 64]), source_of(draw)
    scope = {"torch": torch, "F": F, "n": n, "dtype": dtype, "mask": torch.rand(n, n) > 0.7, "order": torch.randperm(n)}
    exec(source, scope)
    training, dynamic, emulate = (draw.random() < share for share in (0.5, 0.15, 0.15))
    inputs = [torch.randn(n, n).to(dtype).requires_grad_(training) for _ in range(2)]
    return source, torchverdict.check(scope["f"], inputs, dynamic=dynamic, options={"emulate_precision_casts": emulate})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=50)
    options, counts = parser.parse_args(), Counter()
    for seed in range(options.first, options.first + options.count):
        source, report = judge(seed)
        counts[report.verdict.value] += 1
        print(seed, report.verdict, "" if report.verdict.harmless else f"{report.summary}\n{source}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts["bug"] > 0


if __name__ == "__main__":
    sys.exit(main())
