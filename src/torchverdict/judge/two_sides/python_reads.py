"""Finds the steps that may use a number which Python has worked out from a rounded tensor, as after `.item()`."""

import math

import torch

from torchverdict import policy
from torchverdict.tape.model import Step, Tape


def mark_steps_after_reads(tape: Tape, other: Tape) -> None:
    """Set `after_python_read` only where a number may stem from such a read, and the `other` side does not have it."""
    shared = {number for step in other.steps for number in _numbers_in(step)}
    has_read = has_read_short_number = False
    for step in tape.steps:
        if reads_rounded_values(step):
            assert step.eager_results is not None
            has_read = True
            values = step.eager_results[0]
            has_read_short_number |= values.numel() != 1 or values.is_complex() or _is_short(values.item())
        own = [
            each for each in _numbers_in(step) if each not in shared and (has_read_short_number or not _is_short(each))
        ]
        step.after_python_read = has_read and bool(own)


def reads_rounded_values(step: Step) -> bool:
    """Tell whether Python reads floats here. Whole numbers, such as an optimizer's step counts, are taken as exact."""
    if step.op is not None or not step.inputs[0].inexact or not step.eager_results:
        return False
    values = step.eager_results[0]
    return (
        values.is_complex() or values.element_size() < torch.float32.itemsize or not torch.equal(values, values.round())
    )


def _numbers_in(step: Step) -> list[float]:
    given = [*step.arguments.values(), *getattr(step.run, "args", ()), *getattr(step.run, "kwargs", {}).values()]
    items = (item for value in given for item in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in items if type(each) is float and math.isfinite(each)]


def _is_short(number: float) -> bool:
    """Tell whether the number has as few digits as a literal in source code."""
    return float(f"{number:.{policy.TYPED_DIGITS}g}") == number
