"""What the random numbers on a tape reach, and whether those that a compiled call returns are in their range."""

from collections.abc import Iterator

import torch

from torchverdict.judge.pairs import Pair
from torchverdict.reasons import Fault
from torchverdict.tape.model import Tape
from torchverdict.verdict import Evidence


def random_storages(tape: Tape) -> set[int]:
    given = {number for number, storage in enumerate(tape.storages) if storage.is_drawn}
    return tape.storages_after(
        lambda step: step.random_state is not None or any(ref.storage in given for ref in step.sources)
    )


def draws_steer(tape: Tape, random: set[int]) -> bool:
    """Whether random numbers reach Python, or the shape of a result."""
    return any(step.steers and any(ref.storage in random for ref in step.inputs) for step in tape.steps)


def out_of_range(tape: Tape, pairs: list[Pair]) -> Iterator[Evidence]:
    """The compiled results that are draws themselves, and have values that their distribution excludes."""
    last_writers = {ref.storage: step for step in tape.steps for ref in step.outputs}
    for pair in pairs:
        step = last_writers.get(pair.ref.storage) if pair.ref else None
        if step and step.rule.drawn_range and not pair.compiled.is_complex():
            low, high = step.rule.drawn_range(step.arguments)
            # A bound may be a tensor, or the draws may fill only part of the result.
            applies = isinstance(high, int | float) and not _outside(pair.eager, low, high)
            if applies and (count := _outside(pair.compiled, low, high)):
                reason = Fault.OUT_OF_RANGE(outside=count, total=pair.compiled.numel(), range=f"[{low}, {high})")
                yield Evidence(pair.name, [reason])


def _outside(values: torch.Tensor, low: float, high: float) -> int:
    wide = values.double() if values.is_floating_point() else values.long()
    return int((~((low <= wide) & (wide < high))).sum())
