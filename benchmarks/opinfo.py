"""PyTorch's own samples of its operators through `check`, forward and backward. Exits 1 on a tool error."""

import argparse
import logging
import os
import sys
import traceback
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torchverdict

DTYPES = (torch.float32, torch.bfloat16)
SAMPLES_CONSIDERED = 20


def samples_of(op, dtype, count):
    """The largest of its first samples, as they have the most to get wrong."""
    torch.manual_seed(0)
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = zip(range(SAMPLES_CONSIDERED), op.sample_inputs("cpu", dtype, requires_grad=gradients), strict=False)

    def size(numbered):
        return sum(each.numel() for each in tree_leaves(numbered[1].input) if isinstance(each, torch.Tensor))

    return sorted(found, key=size, reverse=True)[:count]


def judge(op, sample):
    function = op.get_op()
    torch._dynamo.reset()
    try:
        with torch.no_grad():
            function(*tree_map_only(torch.Tensor, torch.clone, (sample.input, *sample.args)), **sample.kwargs)
    except Exception as error:
        return "raises in eager", repr(error)
    try:
        report = torchverdict.check(
            lambda *args, **kwargs: function(*args, **kwargs), (sample.input, *sample.args), sample.kwargs
        )
    except Exception:
        return "tool error", traceback.format_exc()
    return report.verdict.value, report.summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, by their full names in op_db")
    parser.add_argument("--ops", type=int, default=160, help="without names, this many, evenly spread")
    parser.add_argument("--samples", type=int, default=1, help="for each operator and dtype")
    options = parser.parse_args()
    os.environ["TORCHVERDICT_DEBUG"] = "1"  # a failure of ours then raises
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    ops = [op for op in op_db if all(dtype in op.supported_dtypes("cpu") for dtype in DTYPES)]
    spread = dict.fromkeys(ops[n * len(ops) // options.ops].full_name for n in range(options.ops))
    ops, counts = [op for op in ops if op.full_name in (options.names or spread)], Counter()
    for op in ops:
        for dtype in DTYPES:
            for number, sample in samples_of(op, dtype, options.samples):
                verdict, summary = judge(op, sample)
                counts[verdict] += 1
                detail = "" if verdict in ("identical", "rounding") else summary
                print(f"{op.full_name:44}{dtype!s:16}sample {number:<4}{verdict:14}{detail}", flush=True)
    print(f"{len(ops)} operators:", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts["tool error"] > 0


if __name__ == "__main__":
    sys.exit(main())
