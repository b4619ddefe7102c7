"""How well `compare` tells right from wrong implementations in 16 bits, and how well the best single tolerance does.

It needs Triton, whose interpreter it uses where there is no GPU.
"""

import argparse
import collections
import importlib
import itertools
import linecache
import os
import sys

import torch
from implementations.registry import PAIRS

import torchverdict

FAMILIES = ("norms", "activations", "attention", "rotary", "losses", "caches", "shards", "triton_kernels")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
TOLERANCES = [0.0, *(10 ** (exponent / 4) for exponent in range(-32, 1))]


def arguments(pair, dtype, seed):
    torch.manual_seed(seed)
    made = pair.inputs()
    return [
        each.detach().to(dtype).requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for each in made
    ]


def judged(pair, args):
    """Return the report, and whether it is harmless for a right pair, or a bug with its line for a wrong one."""
    report = torchverdict.compare(pair.reference, pair.candidate, args)
    if pair.is_right:
        return report, report.verdict.harmless
    source = report.findings[0].source if report.verdict == "bug" else None
    return report, source is not None and "# wrong" in linecache.getline(source.file, source.line)


def observed(function, args):
    """Return what a test would compare: the result, the arguments after the call, and their gradients."""
    args = [each.detach().clone().requires_grad_(each.requires_grad) for each in args]
    from torchverdict.compat.runtime import launches  # not before Triton has been told to interpret

    with launches.interpreting_like_a_gpu():
        result = function(*args)
    found = [result, *args] if result is not None else args
    if leaves := [each for each in args if each.requires_grad]:
        torch.manual_seed(0)
        found += torch.autograd.grad(result, leaves, torch.randn(result.shape).to(result))
    return torch.cat([each.detach().double().flatten() for each in found])


def passing_tolerances(pair, args):
    """Return the pairs of rtol and atol with which `assert_close` passes."""
    expected, actual = observed(pair.reference, args), observed(pair.candidate, args)
    needed = {rtol: ((actual - expected).abs() - rtol * expected.abs()).max() for rtol in TOLERANCES}
    return {(rtol, atol) for rtol, atol in itertools.product(TOLERANCES, repeat=2) if needed[rtol] <= atol}


def print_best_tolerances(passing):
    def score(tolerance):
        accused = sum(tolerance not in passes for pair, passes in passing if pair.is_right)
        return accused, sum(tolerance not in passes for pair, passes in passing if not pair.is_right)

    scores = {each: score(each) for each in itertools.product(TOLERANCES, repeat=2)}
    safest = max(scores, key=lambda each: (-scores[each][0], scores[each][1]))
    best = max(scores, key=lambda each: scores[each][1] - scores[each][0])
    for label, (rtol, atol) in ("that accuses fewest", safest), ("with the fewest mistakes", best):
        accused, found = scores[rtol, atol]
        print(f"  assert_close {label} (rtol={rtol:.2g}, atol={atol:.2g}): {accused} accused, {found} found")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="families or candidates to run, with their reports")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    torch.set_default_device(options.device)
    for family in FAMILIES:
        importlib.import_module(f"implementations.{family}")
    pairs = [each for each in PAIRS if not options.only or {each.family, each.candidate.__name__} & set(options.only)]

    accused = 0
    for name, dtype in DTYPES.items():
        counts, passing = collections.Counter(), []
        for pair in pairs:
            args = arguments(pair, dtype, options.seed)
            report, is_correct = judged(pair, args)
            outcome = str(report.verdict) + (" with its line" if is_correct and not pair.is_right else "")
            counts["right" if pair.is_right else "wrong", outcome] += 1
            passing.append((pair, passing_tolerances(pair, args)))
            if options.only or not is_correct:
                print(f"{pair.candidate.__name__} in {name}:\n{report}\n")
        print(name)
        for kind in "right", "wrong":
            found = {outcome: count for (own, outcome), count in counts.most_common() if own == kind}
            print(f"  {sum(found.values())} {kind} pairs: {', '.join(f'{count} {it}' for it, count in found.items())}")
        print_best_tolerances(passing)
        accused += counts["right", "bug"]
    return accused > 0


if __name__ == "__main__":
    sys.exit(main())
