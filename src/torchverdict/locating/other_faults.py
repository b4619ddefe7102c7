"""Looks for further faults in a call, in what remains of its graphs without the lines that are known to be wrong."""

from collections.abc import Iterator

import torch

from torchverdict import policy
from torchverdict.candidates.recipes import Recipe
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.graphs.cotangents import ready_to_cut
from torchverdict.graphs.program import Program, facts_of, line_key
from torchverdict.judge.reference.precision import unit
from torchverdict.locating.decompositions import among_decompositions
from torchverdict.locating.kernels import among_kernels, kernel_findings
from torchverdict.locating.passes import among_passes
from torchverdict.locating.question import Question
from torchverdict.locating.search_result import FaultyStep


class NotSearched(Exception):
    """Part of the search could not be made. The message says why."""


def other_faults(program: Program, wrong: list[str], is_backward: bool, snapshot: Snapshot) -> Iterator[FaultyStep]:
    """Yield each faulty step of a program, apart from those in the nodes that `wrong` names."""
    whole = ready_to_cut(program, is_backward)
    left_out = {line_key(node) for node in whole.units if node.name in wrong}
    while names := [node.name for node in whole.units if line_key(node) not in left_out]:
        if (faulty := _first_fault(whole.keeping(names), program, is_backward, snapshot)) is None:
            return
        faulty.program = program
        yield faulty
        lines = set(map(line_key, whole.nodes_behind(faulty.nodes)))
        if lines <= left_out:
            return
        left_out |= lines


def _first_fault(part: Program, program: Program, is_backward: bool, snapshot: Snapshot) -> FaultyStep | None:
    if not part.outputs:
        return None
    # No error is there to be explained, so a step counts if it does more than fold a constant in the graph's format.
    formats = {torch.float32, *(facts_of(node).dtype for node in part.units)}
    rounding = max(unit(each) for each in formats if each and each.is_floating_point)
    question = Question(is_backward, False, max(policy.LEAST_OTHER_FAULT, 2 * rounding))
    kernels = kernel_findings(part, Recipe(), is_backward, snapshot)
    if kernels.unseen and not kernels.fault:
        raise NotSearched("its other kernels could not be judged")
    return (
        among_kernels(kernels, is_backward, [program], snapshot).faulty
        or among_passes(part, question, is_part=True).faulty
        or among_decompositions(part, question).faulty
    )
