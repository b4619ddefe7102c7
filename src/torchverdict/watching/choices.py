"""Answers "does it change my predictions?" where the program picks among a result. It never affects a verdict.

A program scales, slices and masks its scores before it picks, so they are recognised by where their largest entries
are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.outcome import Outcome
from torchverdict.compat.runtime import tensors
from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference.pieces import piece_on
from torchverdict.operators.choosing import Choice
from torchverdict.results import RESULT, Choices, Finding, Source

# Scores come first among the results, and a KV cache after them.
_MOST_RESULTS = 4
# A repetition penalty, or a mask of classes, gives some rows another winner.
_SHARE_ALIKE = 0.75
_ALL, _LAST, _ALL_BUT_LAST = (...,), (..., slice(-1, None)), (..., slice(-1))


@dataclass
class Scores:
    """A result that differs, read as scores along one dimension. Its tensors have an entry for each row."""

    name: str
    alternatives: int
    # Where the largest entry is in eager mode, in the compiled result that was judged, and in the one that the program
    # got, which may have other dropout masks.
    eager: torch.Tensor
    compiled: torch.Tensor
    received: torch.Tensor
    # In log-probability: by how much eager mode prefers its choice to the compiled one, and the largest difference.
    lead: torch.Tensor
    gap: torch.Tensor

    def under(self, choice: Choice, call: int, source: Source | None) -> Choices | None:
        """Return how a choice differs between the two sides, or None if it is not a choice among these scores."""
        if choice.scores.shape[-1] != self.alternatives or not choice.scores.numel():
            return None
        parts = (_ALL, _LAST, _ALL_BUT_LAST) if self.eager.dim() else (_ALL,)
        if (rows := next((each for each in parts if self._wins_in(each, choice.scores)), None)) is None:
            return None
        counted = slice(None) if choice.counted is None else choice.counted.flatten().cpu()
        changed, lead, gap = (
            each[rows].flatten()[counted] for each in (self.eager != self.compiled, self.lead, self.gap)
        )
        if not len(changed):
            return None
        is_of_last_position = self.eager.dim() == 2 and self.eager[rows].shape[-1] == 1
        return Choices(
            choice.way,
            self.name,
            source,
            total=len(changed),
            changed=int(changed.sum()),
            widest_lead=float(lead.max()),
            largest_gap=float(gap.max()),
            first_changed_call=call if changed.any() else None,
            are_tokens=is_of_last_position and choice.way != "cross-entropy",
        )

    def _wins_in(self, rows: Any, given: torch.Tensor) -> bool:
        if self.eager[rows].numel() * self.alternatives != given.numel():
            return False
        largest = given.amax(-1, keepdim=True)
        winners = (each[rows].reshape(largest.shape).to(given.device) for each in (self.received, self.eager))
        return any((given.gather(-1, each) == largest).float().mean() >= _SHARE_ALIKE for each in winners)


class ChoiceLog:
    """Adds to a finding what the program then picks among the results of its calls."""

    def __init__(self) -> None:
        # By region, the number, the finding and the scores of its latest call.
        self._waiting: dict[str, tuple[int, Finding, list[Scores]]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def expect(self, region: str, call: int, finding: Finding, outcome: Outcome, got: dict[str, torch.Tensor]) -> None:
        pairs = (each.pair for each in outcome.rulings if each.name.startswith(RESULT))
        usable = [each for each in pairs if each.eager.is_floating_point() and each.eager.dim() and each.eager.numel()]
        if scores := [each for pair in usable[:_MOST_RESULTS] for each in _readings(pair, got.get(pair.name))]:
            self._waiting[region] = call, finding, scores

    def forget(self, region: str) -> None:
        self._waiting.pop(region, None)

    def saw(self, choice: Choice, source: Source | None) -> None:
        for region, (call, finding, scores) in reversed(self._waiting.items()):
            if found := next(filter(None, (each.under(choice, call, source) for each in scores)), None):
                found.name = finding.known_as(found.name)
                finding.choices = _added(finding.choices, found)
                self.forget(region)
                return


def _readings(pair: Pair, received: torch.Tensor | None) -> Iterator[Scores]:
    if received is None or not tensors.is_dense(received) or received.shape != pair.eager.shape:
        received = pair.compiled
    # A segmentation model has its classes in the channel dimension.
    for dim in (-1, 1) if pair.eager.dim() == 4 else (-1,):
        sides = [each.detach().movedim(dim, -1) for each in (pair.eager, pair.compiled, received)]
        *rows, alternatives = sides[0].shape
        if alternatives > 1:
            size = max(1, piece_on(received.device) // alternatives)
            pieces = zip(*(each.reshape(-1, alternatives).split(size) for each in sides), strict=True)
            columns = zip(*(_compared(*each) for each in pieces), strict=True)
            yield Scores(pair.name, alternatives, *(torch.cat(each).cpu().view(rows) for each in columns))


def _compared(*sides: torch.Tensor) -> tuple[torch.Tensor, ...]:
    sides = tuple(each if each.element_size() > 2 else each.float() for each in sides)
    winners = [each.argmax(-1) for each in sides]
    are_probabilities = sides[0].min() >= 0 and (sides[0].sum(-1) - 1).abs().max() < 0.02
    eager, compiled = (each.log() if are_probabilities else each.log_softmax(-1) for each in sides[:2])
    lead = eager.amax(-1) - eager.gather(-1, winners[1][:, None])[:, 0]
    # Both sides mask an alternative with -inf.
    return *winners, lead.nan_to_num_(0.0), compiled.sub_(eager).abs_().nan_to_num_(0.0, torch.inf).amax(-1)


def _added(so_far: Choices | None, new: Choices) -> Choices:
    """Add new choices to those so far, if they are of the same kind.

    Predictions replace choices made by cross-entropy, since they say more than what the loss would have picked.
    """
    if so_far is None or (so_far.way == "cross-entropy" and new.way != so_far.way):
        return new
    if (so_far.way, so_far.name) != (new.way, new.name):
        return so_far
    so_far.total, so_far.changed = so_far.total + new.total, so_far.changed + new.changed
    so_far.widest_lead = max(so_far.widest_lead, new.widest_lead)
    so_far.largest_gap = max(so_far.largest_gap, new.largest_gap)
    so_far.first_changed_call = so_far.first_changed_call or new.first_changed_call
    so_far.are_tokens &= new.are_tokens
    return so_far
