"""Excuses an element for being what one of the legal choices gives, never for lying somewhere among them."""

import math
import random

import torch

from torchverdict import policy
from torchverdict.judge.allowance.open_elements import OpenElements
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.alternatives.choices import Choice
from torchverdict.judge.reference.replay import Replay
from torchverdict.operators.rule import Freedom, Kind
from torchverdict.tape.model import Step

_HASH_BITS = 48
_TERMS = {Freedom.WRITER: "duplicates", Freedom.SIGNS: "signs"}


class _Search:
    """What the choices tried so far do to the open elements of one tensor."""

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
            # A vector flips whole or not at all.
            stayed = self._history.index_fill(0, elements.open, 0)
            self.matched &= ~torch.isin(self._history[elements.open], stayed[stayed != 0])
        freedoms = sorted({_TERMS.get(step.freedom, "ties") for step in free if step.freedom})
        elements.freedoms += freedoms if self.matched.any() else []
        only_moved = all(step.kind in (Kind.EXACT, Kind.CAST) for step in steps[steps.index(free[0]) + 1 :] if step.op)
        every_option_tried = len(free) == 1 and only_moved and options[free[0]] <= turns and self._history is None
        # Choices combine, so a value that no tried one gives may still be legal.
        extra = self.reach * (0 if every_option_tried else 2 * policy.CLEAR_EXCESS)
        elements.close_or_doubt(self.matched, extra.nan_to_num(0.0, math.inf), freedoms[0])

    def _repeats_a_position(self, steps: list[Step]) -> bool:
        """Each index of a ranking may be legal alone, while the ranking names one position twice."""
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
