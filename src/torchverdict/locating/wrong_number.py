"""Looks for one number in the candidate, such as a scale or an epsilon, whose change makes the two sides agree."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.errors import NoReference
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.pairs import as_real
from torchverdict.judge.two_sides.side import Side, Unrounded, is_kernel
from torchverdict.operators.rule import Arguments
from torchverdict.tape.model import Step
from torchverdict.tape.raw_writes import Launch

_MOST_NUMBERS, _MOST_STEPS, _FEWEST_FITTED = 8, 12, 8
# A number is first moved by this share. It is the wrong one if changing it leaves this share of the error.
_FIRST_MOVE, _LEFT_OVER = 1 / 64, 1 / 32
# The search goes on while each step leaves no more than this share.
_PROGRESS = 0.97


@dataclass
class WrongNumber:
    step: Step
    wrong: float
    right: float


def find_wrong_number(
    candidate: Side, name: str, exact: torch.Tensor, suspects: list[Step], reference: Side
) -> WrongNumber | None:
    """Return a number in the `suspects` whose change makes the result match `exact`, or None.

    A line in a loop has its number changed in every iteration.
    """
    if not (exact.is_floating_point() or exact.is_complex()):
        return None
    first_steps = {(_line_of(step), number): step for step in reversed(suspects) for number in _numbers_of(step)}
    theirs, mine = ({it for step in side.tape.steps for it in _numbers_of(step)} for side in (reference, candidate))
    likely = [0.0, *sorted(theirs - mine)[:_MOST_NUMBERS]]
    in_order = sorted(first_steps.items(), key=lambda each: suspects.index(each[1]))
    for (source, number), step in in_order[:_MOST_NUMBERS]:
        steps = {each for each in candidate.tape.steps if _line_of(each) == source and number in _numbers_of(each)}

        def error_with(value: float, steps: set[Step] = steps, number: float = number) -> torch.Tensor:
            changed = dict(candidate.replay([name], _WithNumber(candidate, steps, number, value)))[name]
            mine, theirs = (as_real(each).flatten().to(exact.device) for each in (changed, exact))
            return (mine - theirs).masked_fill_(distance(mine, theirs) == 0, 0)

        try:
            right = _solve(error_with, number, likely)
        except NoReference:
            continue
        # Almost any number can be tuned to give one right loss, so a small result only counts with a likely value.
        if right is not None and (exact.numel() >= _FEWEST_FITTED or right in likely):
            return WrongNumber(step, number, right)
    return None


def _solve(error_with: Callable[[float], torch.Tensor], start: float, likely: list[float]) -> float | None:
    """Return the number that makes the error vanish, by the secant method. The `likely` ones are preferred."""
    best = start, error_with(start)
    other = start * (1 + _FIRST_MOVE), error_with(start * (1 + _FIRST_MOVE))
    size = best[1].norm()
    for _ in range(_MOST_STEPS):
        slope = (other[1] - best[1]) / (other[0] - best[0])
        guess = best[0] - (slope.dot(best[1]) / slope.dot(slope)).item()
        # Few numbers are meant to have the other sign, and an epsilon cannot.
        guess = guess if 0 < guess * start < math.inf else best[0] / _MOST_STEPS
        if guess == best[0] or not (error := error_with(guess)).norm() <= _PROGRESS * best[1].norm():
            break
        best, other = (guess, error), best
    if not best[1].norm() < _LEFT_OVER * size:
        return None
    # Further digits would only fit the rounding.
    rounder = (float(f"{best[0]:.{digits}g}") for digits in range(1, 8))
    enough = max(2 * best[1].norm(), _LEFT_OVER**2 * size)
    return next((each for each in (*likely, *rounder) if error_with(each).norm() <= enough), best[0])


def _line_of(step: Step) -> object:
    """Return the step's file and line without its module, since every layer of a model runs the same line."""
    return step.source and (step.source.file, step.source.line)


def _numbers_of(step: Step) -> list[float]:
    if isinstance(step.run, Launch):
        found = [each for each in (*step.run.args, *step.run.kwargs.values()) if type(each) is float]
    else:
        found = [value for name, value in step.arguments.items() if _is_number(step, name, value)]
    return [each for each in found if each and math.isfinite(each)]


def _is_number(step: Step, name: str, value: Any) -> bool:
    if step.op is None or not step.outputs[0].inexact:
        return False
    return type(value) is float or (type(value) is int and not is_kernel(step) and dispatch.is_scalar(step.op, name))


class _WithNumber(Unrounded):
    def __init__(self, side: Side, steps: set[Step], old: float, new: float) -> None:
        super().__init__(side)
        self._steps, self._old, self._new = steps, old, new

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step not in self._steps:
            return super().outputs(step, arguments)
        if isinstance(step.run, Launch):
            run = step.run.with_arguments(lambda each: self._new if type(each) is float and each == self._old else each)
            self._takes_float32[changed := dataclasses.replace(step, run=run)] = self._takes_float32.get(step, False)
            return super().outputs(changed, arguments)
        names = (name for name, value in step.arguments.items() if _is_number(step, name, value) and value == self._old)
        return super().outputs(step, arguments | dict.fromkeys(names, self._new))
