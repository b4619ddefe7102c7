"""Puts a call in front of the experiments without rerunning a program, and plants faults in Inductor's stages."""

import contextlib
import functools
import inspect
import types

import torch
from torch._inductor import config, decomposition
from torch._inductor.custom_graph_pass import CustomGraphPass

from torchverdict import Report, Verdict
from torchverdict.candidates.candidate import DEFAULT
from torchverdict.compat.compiler import inductor
from torchverdict.diagnosis.causes import bugs, harmless
from torchverdict.experiments.call import Call
from torchverdict.graphs.program import Program
from torchverdict.reduction.graph.draft import Draft
from torchverdict.watching.collector import Collector
from torchverdict.watching.session import Session

aten = torch.ops.aten
WRONG_RELU = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}


def investigate(program, phase="forward", thorough=False):
    """The finding of the first call of `program` that differs in `phase`, and its diagnosis."""
    found = []

    class Curious(Collector):
        def judged(self, site, seen_phase, outcome, check, real_pass):
            super().judged(site, seen_phase, outcome, check, real_pass)
            if seen_phase == phase and outcome.verdict is not Verdict.IDENTICAL and not found:
                finding = next(each for each in self.report.findings if each.phase == phase)
                call = Call(finding, check, real_pass, outcome, lambda _: None)
                is_bug = finding.verdict is Verdict.BUG
                found.extend([finding, bugs.explain_bug(call, thorough) if is_bug else harmless.explain_harmless(call)])

    # Planted faults are in no cache key.
    with (
        config.patch(fx_graph_cache=False),
        Session(Report(), make_collector=Curious),
        inductor.keeping_every_backend(),
    ):
        program()
    return found


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (n for n, line in enumerate(lines) if text in line)
    return first + offset


def effects(culprit):
    return {each.change: each.effect for each in culprit.experiments}


def swapping(old, new):
    """A Dynamo backend that calls `new` where the program calls `old`."""

    def backend(graph, _):
        for node in graph.graph.nodes:
            node.target = new if node.target is old else node.target
        graph.recompile()
        return graph.forward

    return backend


class SwappingPass(CustomGraphPass):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=self.old):
            node.target = self.new

    def uuid(self):
        return None


@contextlib.contextmanager
def decomposing(op, function):
    tables = decomposition.decompositions, decomposition.fast_random_decomps()
    before = [table.copy() for table in tables]
    for table in tables:
        table[op] = function
    try:
        yield
    finally:
        for table, contents in zip(tables, before, strict=True):
            table.clear()
            table.update(contents)


def draft_of(function, *args, settings=None, backward=False, **options):
    """Dynamo's graph of `function`, as a reduction starts from it. Nothing is compiled."""
    programs = []

    def backend(module, _):
        origin = types.SimpleNamespace(module=module, candidate=DEFAULT)
        return functools.partial(keep, origin)

    def keep(origin, *inputs):
        programs.append(Program.of(origin, inputs))
        return origin.module(*inputs)

    torch._dynamo.reset()
    torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
    program = programs[0].surveyed()
    return Draft(program.keeping(program.names), settings or {}, backward)
