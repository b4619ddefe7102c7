"""Generates the kernels of a cut-down program, to tell which operators each one stands for."""

from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.candidates.recipes import Level, Recipe, Variant
from torchverdict.checking.runs.twins import Role, role
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.capture import dynamo, provenance
from torchverdict.compat.compiler import inductor, taps
from torchverdict.compat.compiler.lowered import Kernel, Lowered
from torchverdict.compat.training import autograd
from torchverdict.context import holding
from torchverdict.graphs.program import Program
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost


@dataclass
class KernelOutline:
    """A kernel of a cut-down program, with the operators that it computes and its code."""

    is_backward: bool
    is_library_call: bool
    # The operators by their names in eager mode, and by their names after decompositions and passes.
    ops: list[str]
    code: str


def outline_kernels(program: Program, recipe: Recipe, backward: bool) -> list[KernelOutline]:
    """Return the program's kernels, or [] if they cannot be generated.

    They only refine a cause, so without them the report merely shows no code.
    """
    outlines = forks.run(lambda: _outline(program, recipe, backward)) if program.origin.candidate.has_kernels else []
    return [] if isinstance(outlines, Lost) else outlines


class _Graphs(taps.Sink):
    def __init__(self) -> None:
        self.lowered: list[Lowered] = []

    def start(self, graph: Lowered, inputs: list[Any]) -> None:
        self.lowered.append(graph)


def _outline(program: Program, recipe: Recipe, backward: bool) -> list[KernelOutline]:
    graphs = _Graphs()
    compiled = dynamo.compile_apart(program.function(), program.origin.compile_options)
    with quiet(), holding(role, Role.COMPILED_TWIN), program.modes.restored():
        with inductor.building(Recipe(Level.DYNAMO)):
            compiled(*program.arguments())
        with inductor.running(Variant(tapped=True, recipe=recipe)), taps.collecting(graphs), autograd.on_this_thread():
            results = compiled(*program.arguments())
            outputs = [each for each in results if getattr(each, "grad_fn", None) is not None]
            if backward and outputs:
                torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    for lowered in graphs.lowered:
        lowered.add_code()
    return [
        KernelOutline(lowered.is_backward, kernel.is_library_call, _ops_of(kernel), kernel.code)
        for lowered in graphs.lowered
        for kernel in lowered.kernels
    ]


def _ops_of(kernel: Kernel) -> list[str]:
    work = [node for node in kernel.origins if not provenance.is_view(node)]
    names = [*map(provenance.original_op, work), *(provenance.op_name(node.target) for node in work)]
    return list(dict.fromkeys(filter(None, names)))
