"""Evaluates each graph before and after each of Inductor's passes, and names the first that changes its results."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import passes
from torchverdict.compat.compiler.history import History, Version
from torchverdict.graphs.program import Program, copies_of
from torchverdict.locating.changes import Change
from torchverdict.locating.evaluation import Evaluation, evaluate
from torchverdict.locating.float64 import misfits
from torchverdict.locating.question import Question
from torchverdict.locating.search_result import FaultyStep, SearchResult
from torchverdict.reasons import Cause


def among_passes(program: Program, question: Question, is_part: bool = False) -> SearchResult:
    """Find the first pass that changes the program's results.

    This builds the program once more, up to its last pass, which needs no C++ or Triton compiler.
    """
    found = SearchResult()
    for label, versions, inputs in _graphs_of(_history_of(program, question.is_backward, is_part)):
        evaluations = zip(versions, (evaluate(each, inputs) for each in versions), strict=True)
        for (old, before), (new, after) in itertools.pairwise(evaluations):
            moved = 1.0 if question.is_about_sharing and before.sharing != after.sharing else 0.0
            moved = max([moved, *misfits(before.results, after.results)])
            name = new.made_by or next((each.pattern for each in new.matches), "graph passes")
            found.misfits.append(row := question.row(label, name, moved, _rounding_misfit(before, after)))
            if question.is_wrong(row):
                found.faulty = _faulty(program, new, Change(old, new, inputs, moved).faulty_nodes())
                row.name = found.faulty.reasons[0].facts["rewrite"] or name
                return found
    return found


def _history_of(program: Program, is_backward: bool, is_part: bool) -> History:
    # Each version must draw the same numbers, and Inductor's own generator exists only in its kernels.
    recipe = Recipe(Level.PASSES, ((f"{INDUCTOR}fallback_random", True),))
    # Only Dynamo can hand over a float whose value may vary.
    history, is_fixed = History(copies_of), bool(program.python_floats)
    program = program.with_numbers_inside() if is_fixed else program
    with passes.keeping(history), program.modes.restored(), torch.random.fork_rng():
        arguments = program.arguments(all_with_history=True)
        history.add_inputs(program.module, arguments)
        built = program.origin.built_alone(arguments, recipe, program.module if is_fixed or is_part else None)
        # Eager mode may refuse a wrongly rewritten graph.
        with contextlib.suppress(RuntimeError):  # the graph's inputs have been recorded by then
            results = built(*arguments)
            if is_backward:
                program.backward(results)
    return history


def _graphs_of(history: History) -> Iterator[tuple[str, list[Version], list[Any]]]:
    """Yield each graph that a pass has changed, with a name for it, its versions and its inputs."""
    dynamo_graph, *executed = history.inputs
    labels = dict(zip(executed, ("forward", "backward"), strict=False))
    for graph, versions in history.versions.items():
        if len(versions) > 1 and (inputs := history.inputs_for(graph)) is not None:
            yield labels.get(graph, "Dynamo's" if str(graph) == str(dynamo_graph) else "joint"), versions, inputs


def _rounding_misfit(before: Evaluation, after: Evaluation) -> float:
    """Return the misfit that rounding can give, where a pass has added or removed a node that has no float64 form."""
    units = before.rounded | after.rounded
    return math.sqrt(max((units[name] for name in before.rounded.keys() ^ after.rounded.keys()), default=0.0))


def _faulty(program: Program, version: Version, nodes: list[Node]) -> FaultyStep:
    match = next((each for each in reversed(version.matches) if nodes and nodes[0] in each.nodes), None)
    rewrite, nodes = (match.pattern, [nodes[0], *match.nodes]) if match else (version.made_by, nodes)
    work = [node for node in nodes if not provenance.is_view(node)] or nodes
    ops = list(dict.fromkeys(map(provenance.op_of, work if match else work[:1])))
    cause = Cause.CUSTOM_PASS if passes.is_custom(rewrite) else Cause.REWRITE if rewrite else Cause.PASSES
    stage = program.origin.candidate.stage_at(Level.PASSES)
    return FaultyStep(stage, [cause(rewrite=rewrite, ops=ops or ["the graph"])], nodes, ops, program)
