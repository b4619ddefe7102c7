"""Replays that pick another of the results that PyTorch allows for the same input.

An element is excused only if it equals what one of those gives, never for lying somewhere between them.
"""

import math
import random

import torch

from torchverdict import policy
from torchverdict.judge.allowance.noise import Noise
from torchverdict.judge.allowance.open_elements import OpenElements
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.reference.evaluate import columns_of, evaluate, with_signs
from torchverdict.judge.reference.replay import Replay, Variation
from torchverdict.operators.rule import Arguments, Freedom, Kind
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
        columns = columns_of(step, values)
        if columns is None:
            return values, 1
        return with_signs(step, values, self._noise.like(columns[..., 0, :]).sgn()), policy.RANDOM_CHOICES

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
    """Map each position on the last dimension to the `turn`-th next that holds the same value, in a cycle.

    Also return the size of the largest group of equal values.
    """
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


_HASH_BITS = 48
_FREEDOM_NAMES = {Freedom.WRITER: "duplicates", Freedom.SIGNS: "signs"}


class _Search:
    """Tracks how the choices tried so far move the open elements of one tensor."""

    def __init__(self, elements: OpenElements, steps: list[Step]) -> None:
        self.elements, self._steps = elements, steps
        self.matched = torch.zeros_like(elements.open, dtype=torch.bool)
        self.reach = torch.zeros_like(elements.excess)
        # For every element, a hash of the turns in which it moved. The elements of one basis vector share it.
        has_signs = any(step.freedom is Freedom.SIGNS for step in steps)
        self._history = torch.zeros_like(elements.spread.centre, dtype=torch.long) if has_signs else None

    def add(self, turn: int, flat: torch.Tensor) -> None:
        elements, values = self.elements, flat[self.elements.open]
        moved = distance(values, elements.centre)
        slack = elements.allowance.clamp(min=elements.allowance.median()) + 2 * elements.last_bits(values)
        near = distance(elements.compiled, values) <= slack.minimum(elements.ordinary_gap(values))
        self.matched |= near & (moved > 0)
        self.reach = torch.maximum(self.reach, moved)
        if self._history is not None:
            clearly = distance(flat, elements.spread.centre) > policy.SIGN_CHANGE * elements.ordinary_gap(values).max()
            self._history += clearly * random.Random(turn).getrandbits(_HASH_BITS)

    def conclude(self, options: dict[Step, int], turns: int) -> None:
        elements, steps = self.elements, self._steps
        free = [step for step in steps if step in options]
        if not free or self._repeats_a_position(free):
            return
        if self._history is not None:
            # A basis vector changes sign as a whole or not at all.
            stayed = self._history.index_fill(0, elements.open, 0)
            self.matched &= ~torch.isin(self._history[elements.open], stayed[stayed != 0])
        freedoms = sorted({_FREEDOM_NAMES.get(step.freedom, "ties") for step in free if step.freedom})
        elements.freedoms += freedoms if self.matched.any() else []
        only_moved = all(step.kind in (Kind.EXACT, Kind.CAST) for step in steps[steps.index(free[0]) + 1 :] if step.op)
        every_option_tried = len(free) == 1 and only_moved and options[free[0]] <= turns and self._history is None
        # Choices combine, so a value that none of those tried gives may still be legal.
        extra = self.reach * (0 if every_option_tried else 2 * policy.CLEAR_EXCESS)
        elements.close_or_doubt(self.matched, extra.nan_to_num(0.0, math.inf), freedoms[0])

    def _repeats_a_position(self, steps: list[Step]) -> bool:
        """Tell whether a compiled ranking names one position twice, although each index may be legal by itself."""
        for step in steps:
            if step.freedom is Freedom.ORDER and self.elements.ref == step.outputs[1]:
                dim = step.arguments.get("dim", -1)
                return bool((self.elements.pair.compiled.sort(dim).values.diff(dim=dim) == 0).any())
        return False


def try_choices(replay: Replay, tensors: list[OpenElements]) -> None:
    refs = [elements.ref for elements in tensors]
    if not any(step.freedom for step in replay.tape.steps_behind(refs)):
        return
    searches = [_Search(elements, replay.tape.steps_behind([elements.ref])) for elements in tensors]
    options: dict[Step, int] = {}
    most, patience = replay.tape.tries(policy.CHOICES), replay.tape.tries(policy.FRUITLESS_CHOICES)
    for turn in range(most):
        choice = Choice(turn)
        for n, value in replay.run(choice, refs):
            searches[n].add(turn, tensors[n].flatten(value))
        options |= choice.options
        nothing_moves = not any(search.reach.any() for search in searches)
        all_matched = all(search.matched.all() for search in searches)
        if turn + 1 >= max(options.values(), default=1) or (turn >= patience and (nothing_moves or all_matched)):
            break
    for search in searches:
        search.conclude(options, most)
