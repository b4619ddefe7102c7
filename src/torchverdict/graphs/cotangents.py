"""Uses the program's real cotangents, for a bug that needs their magnitudes or zeros and that random ones miss."""

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.runtime import tensors
from torchverdict.graphs.program import COTANGENT, Program
from torchverdict.tape.disk_store import DiskStore


def traced_back(program: Program) -> Program:
    """Record on each node its gradient in eager mode, so that any subgraph can start from its real cotangents."""
    traced, cotangents = program.edited(lambda *_: None), program.cotangents
    with quiet(), program.modes.restored(), torch.random.fork_rng(devices=[]):
        results = _GradientRecorder(traced.module).run(*traced.arguments())
    torch.autograd.backward([results[n] for n in cotangents], [each.clone() for each in cotangents.values()])
    return dataclasses.replace(traced, uses_cotangents=True)


def ready_to_cut(program: Program, is_backward: bool) -> Program:
    """Return a program whose parts have their real inputs, and for a backward pass their real cotangents."""
    surveyed = program.surveyed()
    return traced_back(surveyed) if is_backward and surveyed.cotangents else surveyed


def as_weights(program: Program) -> Program:
    """Return a program that multiplies each result by its cotangent.

    The cotangent is then an input, which can be cut down and written out like any other.
    """
    graph, inputs = Graph(), list(program.inputs)
    results = list(graph.graph_copy(program.module.graph, {}))  # type: ignore[arg-type]
    for position, cotangent in program.cotangents.items():
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            weight = graph.placeholder(f"cotangent{position or ''}")
        results[position] = graph.call_function(operator.mul, (results[position], weight))
        inputs.append(cotangent.to(program.device_of(0), copy=True))
    graph.output(tuple(results))
    return dataclasses.replace(program, module=GraphModule(program.module, graph), inputs=inputs, uses_cotangents=False)


class _GradientRecorder(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._disk = DiskStore()

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op.startswith("call") and isinstance(value, torch.Tensor) and value.requires_grad:
            value.register_hook(functools.partial(self._note, node))
        return value

    def _note(self, node: Node, gradient: torch.Tensor | None) -> None:
        if COTANGENT not in node.meta and gradient is not None and tensors.is_dense(gradient):
            node.meta[COTANGENT] = self._disk.keep(gradient)
