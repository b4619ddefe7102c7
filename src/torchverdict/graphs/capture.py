"""Gets the graphs that a checked call runs, with their inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchverdict.candidates.recipes import Level, Recipe, Variant
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler import inductor
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.graphs.program import Program

# A graph that runs once for each layer is the same program each time, on other values.
_MOST_RUNS_OF_A_GRAPH = 4


def graph_runs(check: CheckedCall, real_pass: BackwardPass | None, may_trace: bool) -> list[Program]:
    """List the call's graph runs in order, captured from a twin that runs Dynamo's graphs in eager mode.

    Tracing adds to Dynamo's cache, so `may_trace` is only for reruns.
    """
    runs: dict[Program, list[GradientEdge | None]] = {}

    def keep(graph: inductor.Graph, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        if sum(run.origin is graph for run in runs) == _MOST_RUNS_OF_A_GRAPH:
            return None
        edges = runs.setdefault(Program.of(graph, args), [])
        return lambda results: edges.extend(map(_edge_to, results))

    with inductor.listening(keep):
        twin = CompiledTwin(check.snapshot, check.untracked, Variant(recipe=Recipe(Level.DYNAMO)))
        twin.call(check.compiled_function)
        if may_trace and not twin.graphs:
            # Its graphs are tied to the real tensors, as an optimizer's are.
            with inductor.building(Recipe(Level.DYNAMO)), dynamo.without_recompile_limit():
                CompiledTwin(check.snapshot, check.untracked, None).call(check.compiled_function)
    if real_pass is None or twin.error or not twin.graphs:
        return list(runs)
    observe([check.eager.plain, twin])
    results = twin.tensors
    starts = {name: results[name] for name in real_pass.cotangents if name in results and results[name].requires_grad}
    used = set(autograd.nodes_behind(starts.values()))
    arriving = _gradients_at([edge for edges in runs.values() for edge in edges if edge], twin, starts, real_pass)
    return [
        run.with_cotangents(
            {n: arriving[edge] for n, edge in enumerate(edges) if edge in arriving},
            unused=[n for n, edge in enumerate(edges) if edge and edge.node not in used],
        )
        for run, edges in runs.items()
    ]


def _edge_to(result: Any) -> GradientEdge | None:
    """Return a result's gradient edge. Call this at once, since the program may go on to mutate the result."""
    return get_gradient_edge(result) if getattr(result, "grad_fn", None) else None


def _gradients_at(
    edges: list[GradientEdge], twin: CompiledTwin, starts: dict[str, torch.Tensor], real_pass: BackwardPass
) -> dict[GradientEdge | None, torch.Tensor]:
    """Return the gradient that the program's own backward pass sends to each edge, computed in eager mode."""
    cotangents = [subclasses.copy_of(real_pass.cotangents[name]) for name in starts]
    try:
        with twin.isolated():
            found = torch.autograd.grad(list(starts.values()), edges, cotangents, allow_unused=True)
    except (RuntimeError, ValueError, CannotRepeat):  # random cotangents expose most bugs too
        return {}
    pairs = zip(edges, found, strict=True)
    return {edge: each.clone() for edge, each in pairs if each is not None and tensors.is_dense(each)}
