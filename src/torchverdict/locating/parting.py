"""Finds the step at which a candidate diverges from the reference, by which of its values the reference has too.

Values are recognised without rounding, in any layout and in parts, and also inside the reference's fused operators.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch

from torchverdict import policy
from torchverdict.judge.allowance.noise import Noise
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.inside import evaluate_inside
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import unit
from torchverdict.judge.two_sides.side import Side, Unrounded, is_kernel
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.tape.model import Ref, Step, Storage

# At most this many single values are kept, and they are looked up with this relative tolerance.
_MOST_VALUES, _SAME_VALUE = 1 << 24, 1e-9
# Below this share of its tensor's size, a value is what cancellation has left.
_NEGLIGIBLE = 1e-4


class Match(Enum):
    SAME = auto()
    # The step only moves values that the reference has, which does not show that it moves the right ones.
    MOVED = auto()
    APART = auto()


def steps_apart(side: Side, name: str, match: Callable[[Step, Ref], Match]) -> list[Step]:
    """List the steps that lead to this result by values that the reference does not have.

    A right implementation has such values too, but they end in values that it does have.
    """
    needed, found = {side.refs[name].storage}, []
    for step in reversed(side.steps_behind([name])):
        matches = {ref: match(step, ref) for ref in step.outputs if ref.storage in needed}
        needed -= {ref.storage for ref, each in matches.items() if each is Match.SAME and side.tape.fills_storage(ref)}
        if set(matches.values()) - {Match.SAME}:
            needed |= {ref.storage for ref in step.sources}
            found += [step] if Match.APART in matches.values() else []
    return found[::-1]


def steps_with_other_values(reference: Side, candidate: Side, name: str) -> list[Step]:
    """List the candidate's steps behind this result whose unrounded values the reference lacks.

    May raise NoReference.
    """
    known = _KnownValues(reference)
    dict(reference.replay([name], known))
    dict(candidate.replay([name], matching := _Matching(candidate, known)))
    return steps_apart(candidate, name, lambda step, ref: matching.found[step, ref.storage])


@dataclass(order=True)
class _Mark:
    """A fingerprint of a tensor, made of sums of its values. Only `weighted` depends on their order."""

    length: float
    sizes: float
    total: float
    weighted: float
    shape: tuple[int, ...]
    is_moved: bool

    @classmethod
    def of(cls, values: torch.Tensor, is_moved: bool) -> "_Mark":
        flat = _ordinary(values)
        sums = torch.stack([flat.norm(), flat.abs().sum(), flat.sum(), flat.dot(Noise(seed=0).like(flat))])
        return cls(*sums.tolist(), tuple(size for size in values.shape if size > 1), is_moved)  # type: ignore[call-arg]


def _ordinary(values: torch.Tensor) -> torch.Tensor:
    """Return the values flattened, with zeros for masked entries, which each implementation fills in its own way."""
    flat = as_real(values).flatten().double().nan_to_num(0.0, 0.0, 0.0)
    return flat.masked_fill_(flat <= -policy.MASK_SIZE, 0)


class _KnownValues(Unrounded):
    """A replay of the reference that records every value that it computes."""

    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self._marks: list[_Mark] = []
        self._parts: list[torch.Tensor] = []
        self._room, self._table = _MOST_VALUES, torch.empty(0)

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        return self._add(values)

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if is_kernel(step):
            return list(map(self._add, super().outputs(step, arguments)))
        values = evaluate_inside(
            step, arguments, lambda each, _: self._add(each), on_moved=lambda each: self._add(each, is_moved=True)
        )
        return [self._add(each, is_moved=step.kind is Kind.EXACT) for each in values]

    def _add(self, values: torch.Tensor, is_moved: bool = False) -> torch.Tensor:
        bisect.insort(self._marks, mark := _Mark.of(values, is_moved))
        is_new = sum(each.length == mark.length for each in self.like(mark, 0.0)) == 1
        if is_new and not is_moved and values.numel() <= self._room:
            self._parts.append(_ordinary(values).cpu())
            self._room -= values.numel()
        return values

    def like(self, mark: _Mark, tolerance: float) -> list[_Mark]:
        """List the tensors that have the same values, in any order."""
        first = bisect.bisect_left(self._marks, mark.length * (1 - tolerance), key=lambda each: each.length)
        last = bisect.bisect_right(self._marks, mark.length * (1 + tolerance), key=lambda each: each.length)
        near = self._marks[first:last]
        return [
            each
            for each in near
            if max(abs(each.sizes - mark.sizes), abs(each.total - mark.total)) <= tolerance * mark.sizes
        ]

    def has_shape(self, mark: _Mark) -> bool:
        return any(each.shape == mark.shape for each in self._marks)

    def has_each_of(self, values: torch.Tensor) -> bool:
        if not len(self._table):
            self._table, self._parts = torch.cat([*self._parts, torch.tensor([torch.inf])]).sort().values, []
        flat = _ordinary(values).cpu()
        flat = flat[flat.abs() > _NEGLIGIBLE * flat.abs().mean()]
        for part in some_of(flat, 64), flat:
            above = self._table[torch.searchsorted(self._table, part - part.abs() * _SAME_VALUE)]
            if (above > part + part.abs() * _SAME_VALUE).any():
                return False
        return True


class _Matching(Unrounded):
    def __init__(self, side: Side, known: _KnownValues) -> None:
        super().__init__(side)
        self._known = known
        self._rounded = side.after_narrow_kernels()
        self.found: dict[tuple[Step, int], Match] = {}

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = super().outputs(step, arguments)
        for ref, value in zip(step.outputs, values, strict=True):
            tolerance = unit(torch.bfloat16) * 0.5 if ref.storage in self._rounded else policy.SAME_MATHEMATICS
            self.found[step, ref.storage] = self._match(step, value, tolerance)
        return values

    def _match(self, step: Step, values: torch.Tensor, tolerance: float) -> Match:
        only_moves = step.kind in (Kind.EXACT, Kind.CAST) and not is_kernel(step)
        if not values.numel() or (only_moves and not step.sources and values.min() == values.max()):
            return Match.MOVED
        mark = _Mark.of(values, only_moves)
        rivals = self._known.like(mark, tolerance)
        if any(abs(each.weighted - mark.weighted) <= 4 * tolerance * mark.length for each in rivals):
            return Match.SAME if mark.length or not only_moves else Match.MOVED
        if rivals:
            # The reference arranges the same values in another way.
            return (
                Match.APART
                if any((each.is_moved and only_moves) or each.shape == mark.shape for each in rivals)
                else Match.SAME
            )
        if values.is_floating_point() and self._known.has_each_of(values):
            if only_moves:
                return Match.MOVED
            # Zeros may stand for values that it has left out.
            return Match.APART if (values == 0).any() and self._known.has_shape(mark) else Match.SAME
        return Match.APART
