"""The smallest fault in a compiled output that the allowance calls a bug, and that torch._dynamo.utils.same rejects.

Sizes are fractions of the output's RMS. A size counts only if it and every larger one are caught.
"""

import argparse
import itertools
import logging
import math
import statistics

import models
import torch

from torchverdict.compat.capture.dynamo import same
from torchverdict.judge.pairs import Pair
from torchverdict.judge.rulings import judge_tensors
from torchverdict.tape.recorder import Recorder

# The default of `same`, and what PyTorch's accuracy minifier passes.
TOLERANCES = (1e-4, 1e-3)


def element(output, amount):
    output.view(-1)[output.numel() // 3] += amount


def channel(output, amount):
    output[..., output.shape[-1] // 3] += amount


def scale(output, amount):
    output *= 1 + amount / rms(output)


def shift(output, amount):
    output += amount


def swap(output, amount):
    """Of one element with the one whose value is nearest to being `amount` away, and not nearer."""
    flat, first = output.view(-1), output.numel() // 3
    gaps = (flat - flat[first]).abs()
    second = int(gaps.masked_fill(gaps < min(amount, gaps.max()), math.inf).argmin())
    flat[[first, second]] = flat[[second, first]]


FAULTS = [element, channel, scale, shift, swap]


def rms(values):
    return values.double().square().mean().sqrt().item()


def planted(compiled, fault, size):
    """The faulty output, and the size that the fault really has once it is rounded to the dtype."""
    wide = compiled.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    fault(wide, size * rms(compiled))
    output = wide.to(compiled.dtype)
    return output, (output.double() - compiled).abs().max().item() / rms(compiled) if fault is swap else size


def smallest(sizes, caught):
    return min(
        (size for size, _ in itertools.takewhile(lambda each: each[1], zip(sizes, caught, strict=True))),
        default=math.inf,
    )


def judge(tape, pairs):
    return {ruling.pair: ruling for ruling in judge_tensors(tape, pairs)}


def measure(name, dtype, faults, grid):
    """Yields each fault with our smallest size, then that of `same` at each tolerance."""
    model, inputs, main = models.load(name, dtype)
    torch._dynamo.reset()
    recorder = Recorder()
    with torch.no_grad():
        compiled = main(torch.compile(model)(**inputs))
        eager = main(model(**inputs))
        with recorder.recording():
            recorded = main(model(**inputs))
    ref = recorder.ref(recorded)
    for ruling in judge(recorder.tape, [Pair("output", eager, compiled, ref)]).values():
        assert ruling.verdict.harmless, ruling.reasons
    # The judge's replays are shared by all the pairs that it is given at once.
    for group in [[fault] for fault in faults] if eager.numel() > 100_000 else [faults]:
        trials = {fault: [planted(compiled, fault, size) for size in grid] for fault in group}
        pairs = {fault: [Pair("output", eager, output, ref) for output, _ in trials[fault]] for fault in group}
        rulings = judge(recorder.tape, list(itertools.chain(*pairs.values())))
        reference = next(iter(rulings.values())).reference
        for fault in group:
            sizes = [size for _, size in trials[fault]]
            ours = smallest(sizes, (pair in rulings and rulings[pair].verdict == "bug" for pair in pairs[fault]))
            theirs = [
                smallest(sizes, (not same(eager, pair.compiled, reference, tol) for pair in pairs[fault]))
                for tol in TOLERANCES
            ]
            yield fault, ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=models.NAMES, help=", ".join(models.NAMES))
    parser.add_argument("--dtypes", nargs="*", default=models.DTYPES)
    parser.add_argument("--faults", nargs="*", default=[fault.__name__ for fault in FAULTS])
    parser.add_argument("--steps", type=int, default=4, help="sizes tried in each factor of ten")
    parser.add_argument("--range", type=int, nargs=2, default=(2, -7), help="the powers of ten to go from and to")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if fault.__name__ in options.faults]
    first, last = (power * options.steps for power in options.range)
    grid = [10 ** (step / options.steps) for step in range(first, last - 1, -1)]
    logging.disable(logging.ERROR)
    print(f"{'':32}{'ours':>10}", *(f"{f'same {tol:g}':>12}" for tol in TOLERANCES))
    advantages = {}
    for dtype, name in itertools.product(options.dtypes, options.models):
        for fault, ours, theirs in measure(name, dtype, faults, grid):
            print(
                f"{name:12}{dtype:10}{fault.__name__:10}{ours:10.1e}", *(f"{size:12.1e}" for size in theirs), flush=True
            )
            advantages.setdefault((dtype, fault.__name__), []).append([size / ours for size in theirs])
    print("\nHow many times smaller ours is, median over the models:")
    for (dtype, fault), rows in advantages.items():
        print(f"{dtype:10}{fault:32}", *(f"{statistics.median(column):12.3g}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
