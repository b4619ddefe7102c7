"""Tests whether the reference and the candidate compute the same once nothing is rounded."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.judge import rewrite
from torchverdict.judge.allowance.noise import Noise, NoiseByValue
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.pairs import Pair, Ruling, as_bits, as_real
from torchverdict.judge.reference.precision import Precision, precision_of, unit
from torchverdict.judge.reference.replay import Variation
from torchverdict.judge.two_sides.errors import share_of_error
from torchverdict.judge.two_sides.side import Side, Unrounded
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.reasons import Caveat, Fault, Reason
from torchverdict.tape.disk_store import DiskStore
from torchverdict.tape.model import Step, Storage


@dataclass
class Deviation:
    """A result that is not plainly the same on both sides without rounding."""

    # The candidate's result without rounding.
    value: torch.Tensor
    # The reasons why it is wrong. Empty if it may come from rounding that no replay can leave out.
    fault: list[Reason]
    # Whether the error changed at random with the inputs, as rounding does.
    is_rounding: bool = False
    # Whether the error is small enough to come from a float32 table that only one side has.
    may_be_from_table: bool = False


def find_deviations(
    reference: Side, candidate: Side, rulings: list[Ruling], precisions: dict[Pair, Precision]
) -> dict[Pair, Deviation]:
    """Return the deviations among these results, whose float64 references must be set. May raise NoReference."""
    by_name, disk, suspects = {each.name: each for each in rulings}, DiskStore(), []
    for name, value in candidate.replay(list(by_name)):
        if not rewrite.is_plainly_same(by_name[name], value):
            suspects.append((by_name[name], disk.keep(value)))
    narrow = [(side.refs, side.after_narrow_kernels()) for side in (reference, candidate)]
    found = {
        ruling.pair: Deviation(value, [])
        for ruling, value in suspects
        if any(refs[ruling.name].storage in storages for refs, storages in narrow)
    }
    suspects = [each for each in suspects if each[0].pair not in found]
    statuses = rewrite.statuses_of(reference.tape, suspects, precisions)
    found |= {
        ruling.pair: Deviation(value, [status] if status.is_a(Fault) else [])
        for ruling, value in suspects
        if (status := statuses[ruling.pair])
    }
    for ruling, value in suspects:
        if ruling.pair in found and _may_be_from_table(reference, candidate, ruling, value):
            found[ruling.pair] = Deviation(value, [], may_be_from_table=True)
    if accused := {pair.name: each for pair, each in found.items() if each.fault}:
        _clear_what_rounding_explains(reference, candidate, accused, by_name)
    if reference.control_flow_varies or candidate.control_flow_varies:
        for each in (each for each in found.values() if each.fault):
            each.fault.append(Caveat.BRANCH())
    return found


def _clear_what_rounding_explains(
    reference: Side, candidate: Side, accused: dict[str, Deviation], rulings: dict[str, Ruling]
) -> None:
    names, sides = list(accused), (reference, candidate)
    exact = {name: value for name in names if (value := rulings[name].reference) is not None}
    errors = {
        name: _flat(accused[name].value) - _flat(exact[name]) for name in names if exact[name].is_floating_point()
    }

    def errors_with(vary: Callable[[Side], Variation]) -> dict[str, torch.Tensor]:
        theirs, mine = (dict(side.replay(list(errors), vary(side))) for side in sides)
        return {name: _flat(mine[name]) - _flat(theirs[name]) for name in errors}

    def lengths(others: dict[str, torch.Tensor]) -> dict[str, tuple[float, float]]:
        """Return the norm of each error, and of its change. Skip results whose NaNs or infinities do not match."""
        finite = (name for name in errors if _is_finite_alike(accused[name].value, exact[name]))
        return {
            name: (gap_norm(errors[name], 0 * errors[name]), gap_norm(others[name], errors[name])) for name in finite
        }

    own = _own_constants(reference, candidate, names)
    for name, (error, change) in lengths(errors_with(lambda side: _WithOwnRounding(side, own))).items():
        if error <= policy.LIKE_LEGAL_ERRORS * change:
            accused[name].fault = []
    if any(side.rounds_when_replayed(names) for side in sides):
        for name, (error, change) in lengths(errors_with(_WithNudgedInputs)).items():
            if change > policy.STEADY_ERROR * error:
                accused[name].fault, accused[name].is_rounding = [], True


def _may_be_from_table(reference: Side, candidate: Side, ruling: Ruling, value: torch.Tensor) -> bool:
    """Tell whether a precomputed table may explain the error. A sine table has the error of its largest angle."""
    assert ruling.reference is not None
    if share_of_error(value, ruling.reference) > precision_of(torch.float32).ordinary_error:
        return False
    own = _own_constants(reference, candidate, [ruling.name]) - candidate.arguments
    storages = (each for side in (reference, candidate) for each in side.tape.storages if id(each.initial) in own)
    tables = (
        each.initial.view(each.dtype).double()
        for each in storages
        if each.initial is not None and each.dtype.is_floating_point
    )
    return any((each != each.round()).sum() >= policy.SHORTEST_TABLE for each in tables)


def _own_constants(reference: Side, candidate: Side, names: list[str]) -> set[int]:
    """Return the ids of the tensors that only one side reads, such as a table that the other works out each time.

    They are as inexact as their dtype, unless they are only the other side's values in another arrangement.
    """
    theirs, mine = (
        {_sums_of_bits(side.tape.storages[n]): each for n, each in side.constants_behind(names).items()}
        for side in (reference, candidate)
    )
    own = [[key for key in one if key not in other] for one, other in ((theirs, mine), (mine, theirs))]
    if list(map(sum, zip(*own[0], strict=True))) == list(map(sum, zip(*own[1], strict=True))):
        return set()
    return {id(theirs[key]) for key in own[0]} | {id(mine[key]) for key in own[1]}


def _sums_of_bits(storage: Storage) -> tuple[int, int, int]:
    """Return a checksum that does not depend on the order of the values, and that adds up over parts of a tensor."""
    assert storage.initial is not None
    bits = as_bits(storage.initial.view(storage.dtype)).long().remainder_(policy.CHECKSUM_PRIME)
    return len(bits), int(bits.sum()), int(bits.square_().sum())


class _WithOwnRounding(Unrounded):
    """A replay that adds float32 rounding to each step, and their own dtype's to constants that only one side has."""

    def __init__(self, side: Side, own: set[int]) -> None:
        super().__init__(side)
        self._own, self._noise = own, Noise(seed=len(side.tape.steps))

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        if id(storage.initial) not in self._own:
            return values
        # Constants that are all equal, or few, have errors of one sign.
        share = unit(storage.dtype) * 0.5
        return _unless_whole(
            values, self._noise.scale(values, share) if values.min() < values.max() else values * (1 + share)
        )

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = super().outputs(step, arguments)
        if step.kind is Kind.EXACT:
            return values
        shares = (min(unit(ref.dtype), unit(torch.float32)) for ref in step.outputs)
        return [
            _unless_whole(value, self._noise.scale(value, share)) if value.is_floating_point() else value
            for value, share in zip(values, shares, strict=True)
        ]


class _WithNudgedInputs(Unrounded):
    """A replay that moves all inputs a little, and equal ones alike.

    A wrong formula keeps its error, and rounding gets a new one.
    """

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        return _unless_whole(values, NoiseByValue(seed=0).scale(values, policy.NUDGE) * (1 - policy.NUDGE))


def _unless_whole(values: torch.Tensor, changed: torch.Tensor) -> torch.Tensor:
    """Return `changed`, but keep the whole numbers in `values`, since they may be masks, counts or positions."""
    return torch.where(values == values.round(), values, changed)


def _is_finite_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.isfinite().cpu(), second.isfinite().cpu())


def _flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value).flatten().cpu()
