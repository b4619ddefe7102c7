"""Finds the steps of a candidate whose results have bits that the reference never computes."""

import torch

from torchverdict.judge.two_sides.checksums import Checksums
from torchverdict.judge.two_sides.side import Side, is_kernel
from torchverdict.locating.parting import Match, steps_apart
from torchverdict.operators.rule import Kind
from torchverdict.tape.model import Ref, Step

ByStep = dict[Step, Checksums]


def steps_with_other_bits(theirs: ByStep, mine: ByStep, candidate: Side, name: str) -> list[Step]:
    """List the candidate's steps behind this result whose bits the reference never computes.

    A step's result has the same bits if the reference has each of its rows, or each of its columns.
    """
    rows = torch.cat([each.rows.cpu() for each in theirs.values()]).sort().values
    columns = torch.cat([each.columns.cpu() for each in theirs.values()]).sort().values

    def is_larger_batch(step: Step) -> bool:
        """Tell whether the step's result has all the rows that the same operator gave in the reference, and more."""
        own = mine[step].rows.cpu().sort().values
        others = (each.rows.cpu() for other, each in theirs.items() if other.op is step.op)
        return any(len(each) < len(own) and _has_all(own, each) for each in others)

    def match(step: Step, _: Ref) -> Match:
        if step not in mine or (step.kind is Kind.EXACT and not is_kernel(step)):
            return Match.MOVED
        own = mine[step]
        if _has_all(rows, own.rows.cpu()) or _has_all(columns, own.columns.cpu()) or is_larger_batch(step):
            return Match.SAME
        only_widens = step.kind is Kind.CAST and step.outputs[0].dtype.itemsize >= step.inputs[-1].dtype.itemsize
        return Match.MOVED if only_widens else Match.APART

    return steps_apart(candidate, name, match)


def _has_all(ordered: torch.Tensor, wanted: torch.Tensor) -> bool:
    return torch.equal(ordered[torch.searchsorted(ordered, wanted).clamp_(max=len(ordered) - 1)], wanted)
