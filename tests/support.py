"""Ways to put a chosen compiled result in front of the judge, the watcher or the command."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

import torchverdict
from torchverdict.compat.training import autograd
from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.judge.rulings import judge_tensors
from torchverdict.tape.recorder import Recorder

ROOT = Path(__file__).parent.parent
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_real_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or "TRITON_INTERPRET" in os.environ, reason="needs a real GPU"
)


def rule(function, *args, compiled, as_on_gpu=False):
    """The ruling on `compiled` as the result of `function(*args)`. Compiles nothing."""
    recorder = Recorder()
    with recorder.recording():
        eager = function(*args)
    for step in recorder.tape.steps:
        step.on_gpu |= as_on_gpu
    pair = Pair("output", eager.detach(), compiled, recorder.ref(eager))
    (ruling,) = judge_tensors(recorder.tape, [pair])
    return ruling


def replay_errors(function):
    """For each tensor that it returns, how far its float64 replay is from it, as a share of its length."""
    recorder = Recorder()
    with autograd.on_this_thread(), recorder.recording():
        results = function()
    with plain_arithmetic():
        replayed = dict(Replay(recorder.tape).run(Variation(), list(map(recorder.ref, results))))
        return [float((replayed[n] - each).norm() / replayed[n].norm()) for n, each in enumerate(results)]


def codes(thing):
    return [reason.code for reason in thing.reasons]


def found(report):
    """The codes of all the reasons in its findings."""
    return {reason.code for finding in report.findings for each in finding.differences for reason in each.reasons}


def in_float64(function, *args):
    """A legal compiled result: nothing is rounded until the end."""
    dtype = function(*args).dtype
    wide = [
        each.to(torch.complex128 if each.is_complex() else torch.float64)
        if each.is_floating_point() or each.is_complex()
        else each
        for each in args
    ]
    return function(*wide).to(dtype)


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def backend_with(fault):
    """A real Dynamo backend whose graphs return `fault(outputs, inputs)`."""

    def backend(graph, _):
        return lambda *inputs: fault(list(graph(*inputs)), inputs)

    return backend


def first_output(fault):
    return backend_with(lambda outputs, _: [fault(outputs[0]), *outputs[1:]])


def wrong_pass(target, op, number):
    """Returns a graph pass that applies `op` with a number to each result of `target` that has several elements."""

    def rewrite(graph):
        for node in graph.find_nodes(op="call_function", target=target):
            if node.meta["val"].numel() > 1:
                with graph.inserting_after(node):
                    changed = graph.call_function(op, (node, number))
                changed.meta = dict(node.meta)
                node.replace_all_uses_with(changed, lambda user, changed=changed: user is not changed)

    return rewrite


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, value, factor):
        context.factor = factor
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


@contextlib.contextmanager
def without_caches():
    """A planted fault is in no cache key."""
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def watched(program):
    with torchverdict.watch() as session:
        program()
    return session.report


def write(folder, name, source):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def python(*words, cwd, **options):
    # With `pytest -s` it would otherwise have the terminal, and ask questions there.
    options = options if "input" in options else {"stdin": subprocess.DEVNULL} | options
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=600, **options
    )


def command(*words, cwd, **options):
    return python("-m", "torchverdict", *words, cwd=cwd, **options)


def run_script(folder, source, **options):
    """Returns the finished process and report.json."""
    write(folder, "program.py", source)
    done = command("run", "--out", "out", "program.py", cwd=folder, **options)
    report = folder / "out" / "report.json"
    return done, json.loads(report.read_text()) if report.exists() else None


def flat(text):
    """Of a report, all that it has to say."""
    return " ".join(str(getattr(getattr(text, "report", text), "details", text)).split())


def inductor_then(fault):
    def backend(graph, inputs):
        compiled = compile_fx(graph, inputs)
        return lambda *args: [fault(output) for output in compiled(*args)]

    return backend


# The start of a program in which `call(name, factor)` makes one compiled call, which is wrong unless the factor is 1.
NAMED_CALLS = """
import multiprocessing, os, resource, shutil, subprocess, sys, torch
def call(name, factor):
    def function(x):
        return x.sin()
    function.__qualname__ = name
    backend = lambda graph, _: lambda *inputs: [y * factor for y in graph(*inputs)]
    return torch.compile(function, backend=backend)(torch.ones(3))
"""
