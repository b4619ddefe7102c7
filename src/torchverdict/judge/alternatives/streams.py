"""Finds what depends on a tape's random numbers, and whether those that a compiled call returns are in range."""

from collections.abc import Iterator

import torch

from torchverdict.judge.pairs import Pair
from torchverdict.operators.rule import Arguments, Rule
from torchverdict.reasons import Fault, Reason
from torchverdict.tape.model import Tape
from torchverdict.verdict import Evidence


def random_storages(tape: Tape) -> set[int]:
    given = {number for number, storage in enumerate(tape.storages) if storage.is_drawn}
    return tape.storages_after(
        lambda step: step.random_state is not None or any(ref.storage in given for ref in step.sources)
    )


def draws_steer(tape: Tape, random: set[int]) -> bool:
    """Tell whether random numbers reach Python code or decide the shape of a result."""
    return any(step.steers and any(ref.storage in random for ref in step.inputs) for step in tape.steps)


def out_of_range(tape: Tape, pairs: list[Pair]) -> Iterator[Evidence]:
    """Yield evidence for each compiled result that is a random draw and has values outside its distribution's range."""
    last_writers = {ref.storage: step for step in tape.steps for ref in step.outputs}
    for pair in pairs:
        step = last_writers.get(pair.ref.storage) if pair.ref else None
        # The draws may fill only part of the result.
        is_draw = step is not None and not outside_range(step.rule, step.arguments, pair.eager)
        if step and is_draw and (fault := outside_range(step.rule, step.arguments, pair.compiled)):
            yield Evidence(pair.name, [fault])


def outside_range(rule: Rule, arguments: Arguments, values: torch.Tensor) -> Reason | None:
    """Return a fault if an operator with these arguments could not have drawn some of these values."""
    if rule.drawn_range is None or values.is_complex():
        return None
    low, high = rule.drawn_range(arguments)
    wide = values.double() if values.is_floating_point() else values.long()
    count = int((~((low <= wide) & (wide < high))).sum()) if isinstance(high, int | float) else 0
    return Fault.OUT_OF_RANGE(outside=count, total=values.numel(), range=f"[{low}, {high})") if count else None
