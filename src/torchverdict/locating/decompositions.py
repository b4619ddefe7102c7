"""Runs Dynamo's graph in float64 with more and more of Inductor's decompositions, and names the first that matters."""

from typing import Any

import torch
from torch.fx import Node

from torchverdict.candidates.recipes import Level
from torchverdict.checking.state.private_copy import with_history
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import builds
from torchverdict.compat.runtime import dispatch
from torchverdict.graphs.program import Program
from torchverdict.locating.float64 import InFloat64, misfits, wide_copies
from torchverdict.locating.nodes import NodeTracker
from torchverdict.locating.question import Question
from torchverdict.locating.search_result import FaultyStep, SearchResult
from torchverdict.operators import table
from torchverdict.reasons import Cause


def among_decompositions(program: Program, question: Question) -> SearchResult:
    known = builds.decompositions()
    before, with_all = (_Run(program, question.is_backward, each) for each in ({}, known))
    moved = max(misfits(before.results, with_all.results), default=0.0)
    if not question.is_wrong(row := question.row("Dynamo's", f"all {len(with_all.calls)} decompositions", moved)):
        return SearchResult([row])
    # A decomposition may call others, which come after it in this order.
    found, ops = SearchResult(), list(with_all.calls)
    for count, op in enumerate(ops, 1):
        after = _Run(program, question.is_backward, {each: known[each] for each in ops[:count]})
        name = str(provenance.op_name(op))
        moved = max(misfits(before.results, after.results))
        found.misfits.append(row := question.row("Dynamo's", f"decomposition of {name}", moved))
        if question.is_wrong(row):
            most = max(size for size, _ in after.calls[op])
            node = next(node for size, node in after.calls[op] if size >= most / 2)
            stage = program.origin.candidate.stage_at(Level.DECOMPOSED)
            found.faulty = FaultyStep(stage, [Cause.DECOMPOSITION(ops=[name], doing="")], [node], [name], program)
            break
        before = after
    return found


class _Run(InFloat64):
    """One run of a program, in which some operators get the values of their decompositions."""

    def __init__(self, program: Program, is_backward: bool, decompositions: dict[Any, Any]) -> None:
        super().__init__()
        self._decompositions = decompositions
        # For each call of a decomposed operator, how far that moved its results, and the node that it belongs to.
        self.calls: dict[dispatch.Operator, list[tuple[float, Node]]] = {}
        self._nodes = NodeTracker(program.module)
        arguments, leaves = wide_copies(program.inputs), []
        with program.modes.restored(), torch.random.fork_rng(), self:
            for n, real in enumerate(program.inputs):
                if is_backward and getattr(real, "requires_grad", False):
                    leaves.append(arguments[n].detach().requires_grad_())
                    arguments[n] = with_history(leaves[-1])
            self.results = [*self._nodes.run(*arguments), *arguments]
            if is_backward:
                program.backward(self.results[: len(program.outputs)])
                self.results = [leaf.grad for leaf in leaves]

    def call(self, op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().call(op, args, kwargs)
        if op not in self._decompositions or not _has_one_right_result(op):
            return result
        calls = self.calls.setdefault(op, [])
        with self, torch.no_grad():
            decomposed = self._decompositions[op](*args, **kwargs)
        if decomposed is NotImplemented:
            return result
        # Results that nothing reads may be left out or have another shape. The copy keeps eager mode's layout.
        pairs = [
            (own, other)
            for own, other in zip(*map(dispatch.tree_leaves, (result, decomposed)), strict=True)
            if isinstance(own, torch.Tensor) and isinstance(other, torch.Tensor) and own.shape == other.shape
        ]
        calls.append((max(misfits(*zip(*pairs, strict=True))) if pairs else 0.0, self._nodes.current))
        for own, other in pairs:
            own.copy_(other)
        return result


def _has_one_right_result(op: dispatch.Operator) -> bool:
    rule, name = table.rule_of(op), str(provenance.op_name(op))
    is_open = rule.freedom or rule.leaves_unwritten or rule.updates_statistics or table.draws(name)
    return not (is_open or table.is_view(name) or dispatch.declared_writes(op))
