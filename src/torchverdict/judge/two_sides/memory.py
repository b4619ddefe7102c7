"""Finds faults in what a candidate does with memory: a write too many or too few, or a read of what nothing wrote."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch

from torchverdict.errors import NoReference
from torchverdict.judge.allowance.dependencies import uninitialised_steps
from torchverdict.judge.pairs import Pair, Ruling, same_bits
from torchverdict.judge.two_sides.side import Side, Unrounded
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Fault
from torchverdict.tape.model import Step


def other_writes(reference: Side, candidate: Side, rulings: list[Ruling]) -> Iterator[Ruling]:
    """Yield a fault for each of these tensors from before the call that only one side has changed."""
    for each in (each for each in rulings if each.name in candidate.refs):
        if _is_untouched(reference, each.name, each.pair.eager):
            yield dataclasses.replace(each, reasons=[Fault.WRITES()])
        elif _is_untouched(candidate, each.name, each.pair.compiled):
            yield dataclasses.replace(each, reasons=[Fault.DOES_NOT_WRITE()])


def _is_untouched(side: Side, name: str, values: torch.Tensor) -> bool:
    ref = side.refs[name]
    storage = side.tape.storages[ref.storage]
    is_written = any(each.storage == ref.storage for step in side.tape.steps for each in step.outputs)
    if is_written or storage.initial is None:
        return False
    return same_bits(storage.initial.view(ref.dtype).as_strided(ref.shape, ref.strides, ref.offset), values)


def unwritten_reads(reference: Side, candidate: Side, pairs: list[Pair]) -> Iterator[Ruling]:
    """Yield a fault for each result that depends on uninitialised memory, which may have held zeros this time."""
    if not uninitialised_steps(candidate.tape):
        return
    unseen = candidate.after_unseen_code()
    seen = (pair for pair in pairs if pair.name in reference.refs and pair.name in candidate.refs)
    by_name = {pair.name: pair for pair in seen if candidate.refs[pair.name].storage not in unseen}
    # Without a replay, only the candidate's real results are judged.
    with contextlib.suppress(NoReference):
        mine = _reached_by_garbage(candidate, list(by_name))
        theirs = _reached_by_garbage(reference, list(mine))
        for name, reached in mine.items():
            if count := int((reached & ~theirs[name] if name in theirs else reached).sum()):
                yield Ruling.on(by_name[name], Fault.UNWRITTEN(count=count, total=reached.numel()))


def _reached_by_garbage(side: Side, names: list[str]) -> dict[str, torch.Tensor]:
    if uninitialised_steps(side.tape).isdisjoint(side.steps_behind(names)):
        return {}
    clean = {name: value.isnan().cpu() for name, value in side.replay(names)}
    found = {name: value.isnan().cpu() & ~clean[name] for name, value in side.replay(names, _WithGarbage(side))}
    return {name: each for name, each in found.items() if each.any()}


class _WithGarbage(Unrounded):
    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = super().outputs(step, arguments)
        if step.rule.leaves_unwritten and step.outputs[0].inexact:
            return [torch.full_like(each, math.nan) for each in values]
        return values
