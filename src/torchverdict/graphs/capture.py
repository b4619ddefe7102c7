"""Gets the graphs that a checked call runs, with their inputs."""

from collections.abc import Callable
from typing import Any

from torchverdict.candidates.recipes import Level, Recipe, Variant
from torchverdict.checking.forward_check import ForwardCheck
from torchverdict.checking.runs.backward_tap import BackwardPass
from torchverdict.checking.runs.twins import CompiledTwin
from torchverdict.compat import autograd, dynamo, inductor
from torchverdict.graphs.program import Program

# A graph that runs once for each layer is the same program each time, on other values.
_MOST_RUNS_OF_A_GRAPH = 4


def graph_runs(check: ForwardCheck, real_pass: BackwardPass | None, may_trace: bool) -> list[Program]:
    """In order, from a twin in which eager mode runs them. Tracing adds to Dynamo's cache, so it is for reruns."""
    runs: dict[Program, list[Any]] = {}

    def keep(graph: inductor.Graph, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        if sum(run.origin is graph for run in runs) == _MOST_RUNS_OF_A_GRAPH:
            return None
        nodes = runs.setdefault(Program.of(graph, args), [])
        return lambda results: nodes.extend(getattr(each, "grad_fn", None) for each in results)

    with inductor.listening(keep):
        twin = CompiledTwin(check.snapshot, check.untracked, Variant(recipe=Recipe(Level.DYNAMO)))
        twin.call(check.compiled_function)
        if may_trace and not twin.graphs:
            # Its graphs are tied to the real tensors, as an optimizer's are.
            with inductor.building(Recipe(Level.DYNAMO)), dynamo.without_recompile_limit():
                CompiledTwin(check.snapshot, check.untracked, None).call(check.compiled_function)
    if real_pass is None or twin.error or not twin.graphs:
        return list(runs)
    results = check.results_of(twin)
    used = {None, *autograd.nodes_behind(results[name] for name in real_pass.cotangents if name in results)}
    return [run.with_unused([n for n, node in enumerate(nodes) if node not in used]) for run, nodes in runs.items()]
