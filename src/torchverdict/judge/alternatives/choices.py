"""Replays that take another of the results that PyTorch allows for one and the same input."""

import math

import torch

from torchverdict import policy
from torchverdict.judge.allowance.noise import Noise
from torchverdict.judge.reference import signs
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.replay import Variation
from torchverdict.operators.rule import Arguments, Freedom
from torchverdict.tape.model import Step


class Choice(Variation):
    """Takes option number `turn` wherever there is a choice. Counting up to `options[step]` visits every one."""

    def __init__(self, turn: int) -> None:
        self._turn = turn
        self._noise = Noise(turn)
        self.options: dict[Step, int] = {}

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = evaluate(step, arguments)
        freedom = step.freedom
        if freedom is None or not values[0].numel():
            return values
        if freedom is Freedom.SIGNS:
            values, options = self._other_signs(step, values)
        elif freedom is Freedom.WRITER:
            values, options = self._other_writer(step, arguments, values[0])
        elif freedom is Freedom.POOLING:
            values, options = self._other_maximum(step, arguments, values)
        else:
            values, options = self._other_ranking(step, arguments, values)
        if options > 1:
            self.options[step] = options
        return values

    def _other_signs(self, step: Step, values: list[torch.Tensor]) -> tuple[list[torch.Tensor], int]:
        columns = signs.columns_of(step, values)
        if columns is None:
            return values, 1
        return signs.with_signs(step, values, self._noise.like(columns[..., 0, :]).sgn()), policy.RANDOM_CHOICES

    def _other_maximum(
        self, step: Step, arguments: Arguments, values: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], int]:
        relative, absolute = policy.TIE_BREAKERS
        nudged = self._noise.add(self._noise.scale(arguments["self"].double(), relative), absolute)
        indices = evaluate(step, arguments | {"self": nudged})[1]
        return [values[0], indices], policy.RANDOM_CHOICES

    def _other_ranking(
        self, step: Step, arguments: Arguments, values: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], int]:
        source, dim = arguments["self"], arguments.get("dim", -1)
        if source.dim() == 0:
            return values, 1
        chosen, indices = values
        swap, options = _rotate_equals(source.movedim(dim, -1), self._turn)
        full = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
        indices = swap.movedim(-1, dim).gather(dim, full).view_as(indices)
        if not arguments.get("sorted", True):
            count = chosen.shape[dim]
            return [chosen.roll(self._turn, dim), indices.roll(self._turn, dim)], math.lcm(options, count)
        return [chosen, indices], options

    def _other_writer(self, step: Step, arguments: Arguments, result: torch.Tensor) -> tuple[list[torch.Tensor], int]:
        assert step.rule.writes is not None
        positions = torch.arange(result.numel(), device=result.device).view(result.shape)
        targets, written = (each.flatten() for each in step.rule.writes(positions, arguments))
        if not len(targets):
            return [result], 1
        swap, options = _rotate_equals(targets, self._turn)
        first = torch.full((result.numel(),), len(targets), device=result.device)
        first.scatter_reduce_(0, targets, torch.arange(len(targets), device=result.device), "amin")
        flat = result.flatten().clone()
        flat[targets] = written[swap[first[targets]]].to(flat.dtype)
        return [flat.view(result.shape)], options


def _rotate_equals(values: torch.Tensor, turn: int) -> tuple[torch.Tensor, int]:
    """Maps each position on the last dimension to the `turn`-th next that holds the same value, in a cycle."""
    ordered, order = values.sort(dim=-1, stable=True)
    place = torch.arange(values.shape[-1], device=values.device).expand(values.shape)
    same_as_previous = (ordered == ordered.roll(1, -1)) | (ordered.isnan() & ordered.roll(1, -1).isnan())
    same_as_previous[..., 0] = False
    start = place.masked_fill(same_as_previous, 0).cummax(-1).values
    size = torch.zeros_like(start).scatter_add_(-1, start, torch.ones_like(start)).gather(-1, start)
    swap = torch.empty_like(order).scatter_(-1, order, order.gather(-1, start + (place - start + turn) % size))
    return swap, int(size.max())


class Garbage(Variation):
    """Fills memory that is allocated but not initialised. The reference has zeros there."""

    def __init__(self, allocations: set[Step], filler: float) -> None:
        self._allocations, self._filler = allocations, filler

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = evaluate(step, arguments)
        if step in self._allocations:
            values[0].fill_(self._filler if step.outputs[0].inexact else 1)
        return values
