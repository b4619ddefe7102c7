"""Plants faults in real Inductor. Exits 1 if a model without one is not harmless."""

import argparse
import bisect
import contextlib
import functools
import itertools
import math
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V, ops

import torchverdict

aten = torch.ops.aten
WIDTH, PRECISIONS = 72, ("bfloat16", "float16", "autocast", "float32")
SIZES = [10.0**power for power in range(-7, 2)]


class Transformer(nn.Module):
    shape = 2, 32, WIDTH

    def __init__(self):
        super().__init__()
        self.n1, self.n2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (4, -1)).transpose(1, 2) for each in self.qkv(self.n1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.n2(x))))


class Convnet(nn.Sequential):
    shape = 2, 8, 12, 20

    def __init__(self):
        super().__init__(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 8, 3))


class Changing(CustomGraphPass):
    """Replaces a constant of the first node that has it."""

    def __init__(self, old, new, backward):
        self.old, self.new, self.backward = old, new, backward

    def __call__(self, graph):
        if any("tangents" in node.name for node in graph.nodes) is self.backward:
            for node in [node for node in graph.nodes if self.old in node.args[1:]][:1]:
                node.args = tuple(self.new if each == self.old else each for each in node.args)

    def uuid(self):
        return None


def in_pass(old, new, backward):
    return config.patch(post_grad_custom_post_pass=Changing(old, new, backward))


def in_lowering(op, change, backward):
    """`change` gets the right result and the operator's arguments."""
    real = lowering.lowerings[op]

    def lower(*args, **kwargs):
        result = real(*args, **kwargs)
        return change(result, *args) if V.graph.is_backward is backward else result

    return mock.patch.dict(lowering.lowerings, {op: lower})


def scale_half(size, backward, starts=lambda shape: [0] * len(shape)):
    """Scales GELU's product with 0.5, from the index that `starts` gives to the end of each dimension."""

    def change(result, _, factor):
        if not isinstance(factor, float) or factor != 0.5:
            return result
        load, shape = result.make_loader(), result.get_size()

        def scaled(index):
            inside = (
                ops.ge(ops.index_expr(position, torch.int64), ops.constant(int(start), torch.int64))
                for position, start in zip(index, starts(shape), strict=True)
            )
            factors = (ops.constant(each, torch.float32) for each in (1 + size, 1.0))
            return ops.mul(load(index), ops.where(functools.reduce(ops.logical_and, inside), *factors))

        return ir.Pointwise.create(device=result.get_device(), dtype=result.get_dtype(), inner_fn=scaled, ranges=shape)

    return in_lowering(aten.mul.Tensor, change, backward)


def larger_eps(_, backward):
    def change(result, variance, term):
        return lowering.add(variance, 1e-4) if isinstance(term, float) and term == 1e-5 else result

    return in_lowering(aten.add.Tensor, change, backward)


SCALES = {
    "pass": lambda size, backward: in_pass(0.5, 0.5 * (1 + size), backward),
    "lowering": scale_half,
    "tail": functools.partial(scale_half, starts=lambda shape: [*[0] * (len(shape) - 1), shape[-1] // 16 * 16]),
    "row": functools.partial(scale_half, starts=lambda shape: [*(size - 1 for size in shape[:-1]), 0]),
    "element": functools.partial(scale_half, starts=lambda shape: [size - 1 for size in shape]),
}
TENFOLD_EPS = {"eps-pass": lambda _, backward: in_pass(1e-5, 1e-4, backward), "eps-lowering": larger_eps}
FAULTS = SCALES | TENFOLD_EPS


def judge(model_class, precision, fault):
    """The verdict, and whether PyTorch's `same` rejects the results."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model, x = model_class().to(dtype), torch.randn(model_class.shape).to(dtype)
    with fault, torch.autocast("cpu", enabled=precision == "autocast"):
        report = torchverdict.check(model, (x,))
    return report.verdict, any(finding.torch_same is False for finding in report.findings)


def smallest_caught(model_class, precision, fault, backward):
    """Among the sizes: ours, and that of `same`."""
    trial = functools.cache(lambda size: judge(model_class, precision, SCALES[fault](size, backward)))
    catchers = lambda size: trial(size)[0] == "bug", lambda size: trial(size)[1]
    return [[*SIZES, math.inf][bisect.bisect(SIZES, False, key=catches)] for catches in catchers]


def rows_of(fault, model_class, precision, options):
    for backward in (False, True) if fault in SCALES else (False,):
        what = f"{fault:14}{'backward' if backward else 'forward':9}"
        if options.smallest and fault in SCALES:
            yield "{}smallest {:<8g}same {:g}".format(what, *smallest_caught(model_class, precision, fault, backward))
        else:
            verdict, rejected = judge(model_class, precision, FAULTS[fault](options.size, backward))
            yield f"{what}{verdict.value:14}same {'rejects' if rejected else 'passes'}"


def main():
    models = {"transformer": Transformer, "convnet": Convnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS[:3])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--size", type=float, default=2e-4, help="of a scale, less 1")
    parser.add_argument("--smallest", action="store_true", help="search for the smallest power of ten that is caught")
    options = parser.parse_args()
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    all_harmless = True
    for name, precision in itertools.product(options.models, options.precisions):
        verdict, _ = judge(models[name], precision, contextlib.nullcontext())
        all_harmless &= verdict.harmless
        print(f"{name:13}{precision:10}{'no fault':23}{verdict}", flush=True)
        for fault in options.faults:
            for row in rows_of(fault, models[name], precision, options):
                print(f"{name:13}{precision:10}{row}", flush=True)
    return not all_harmless


if __name__ == "__main__":
    sys.exit(main())
