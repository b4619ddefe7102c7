"""Legal executions of an opaque kernel: the reference's formula, rounded to 16 bits at any point."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch

from torchverdict import policy
from torchverdict.judge.allowance.noise import Noise, finite_size
from torchverdict.judge.allowance.rounding import casts_with_rounding
from torchverdict.judge.reference.inside import evaluate_inside
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import is_narrow, unit
from torchverdict.judge.two_sides.side import Side, Unrounded, is_kernel
from torchverdict.operators.rule import SUMS, Arguments, Kind
from torchverdict.tape.model import Ref, Step, map_nested


class RoundingAnywhere(Unrounded):
    """A replay that rounds every value, those inside fused operators too, to a grid that is stretched at random.

    Values that depend on no 16-bit value, such as the angles of a rotary embedding, are not rounded.
    """

    def __init__(self, side: Side, roundoff: float, seed: int | None) -> None:
        """Set up the replay. Without a seed, it rounds to the format's real grid."""
        super().__init__(side)
        self._roundoff, self._random = roundoff, None if seed is None else random.Random(seed)
        self._narrow = _after_narrow_values(side)
        # On the real grid, some step has rounded only a few values, or many equal ones. Such errors do not average out.
        self.has_common_error = False

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step.outputs[0].storage not in self._narrow or (step.kind is Kind.CAST and not casts_with_rounding(step)):
            return super().outputs(step, arguments)
        if is_kernel(step):
            values = [self._round(each, self._roundoff) for each in super().outputs(step, arguments)]
        else:
            given = arguments if step.kind is Kind.EXACT else self._with_rounded_operands(step, arguments)
            values = evaluate_inside(step, given, self._after_operator)
        both = zip(values, (unit(ref.dtype) for ref in step.outputs), strict=True)
        return [self._round(value, own) if own > self._roundoff else value for value, own in both]

    def _with_rounded_operands(self, step: Step, arguments: Arguments) -> Arguments:
        """Round the wide operands, since a kernel may round a float32 table or weight that meets 16-bit values."""

        def rounded(ref: Any, value: Any) -> Any:
            is_wide = isinstance(ref, Ref) and ref.storage not in self._narrow and not is_narrow(ref.dtype)
            return self._round(value, self._roundoff) if is_wide else value

        return {name: map_nested(rounded, step.arguments[name], value) for name, value in arguments.items()}

    def _after_operator(self, values: torch.Tensor, kind: Kind | None) -> torch.Tensor:
        if kind in SUMS and self._random and values.dim() and values.shape[-1] > 1:
            # A sum's terms and its running total may be rounded. They stay large even where the sum cancels.
            sizes = finite_size(values)
            typical = sizes.where(sizes < policy.MASK_SIZE, 0).square().mean(-1, keepdim=True).sqrt()
            spread = typical * (sizes > 0) * (math.sqrt(2) * policy.ROUNDING_SPREAD * self._roundoff)
            values = Noise(self._random.getrandbits(torch.iinfo(torch.int32).bits)).add(values, spread)
        return self._round(values, self._roundoff)

    def _round(self, values: torch.Tensor, roundoff: float) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        rounded = _to_nearest(values, roundoff)
        if self._random is None:
            self.has_common_error |= _err_alike(values, rounded)
            return rounded
        stretch = 0.5 + 0.5 * self._random.random()
        return torch.where(rounded == values, values, _to_nearest(values * stretch, roundoff).div_(stretch))


def _err_alike(values: torch.Tensor, rounded: torch.Tensor) -> bool:
    some, some_rounded = some_of(values), some_of(rounded)
    counts = some_rounded[(some != some_rounded) & (some.abs() < policy.MASK_SIZE)].unique(return_counts=True)[1]
    return bool(len(counts)) and bool(counts.sum() < policy.FEWEST_SLICES or counts.max() > counts.sum() * 0.5)


def _to_nearest(values: torch.Tensor, roundoff: float) -> torch.Tensor:
    """Round by Veltkamp's splitting, which has no 16-bit overflow: a kernel keeps large sums in float32."""
    large = values * (roundoff / torch.finfo(torch.float64).eps * 2 + 1)
    return torch.where(large.isfinite(), large - (large - values), values)


def _after_narrow_values(side: Side) -> set[int]:
    return side.after(lambda step: any(is_narrow(ref.dtype) for ref in (*step.sources, *step.outputs)))


class WithOtherNumbers(Unrounded):
    """A replay that changes the constants of the formula, such as an epsilon or the scale inside attention."""

    def __init__(self, side: Side, change: Callable[[float], float], within: set[int] | None = None) -> None:
        """Apply `change` to each constant. With `within`, do so only in the steps that write to these storages."""
        super().__init__(side)
        self._change, self._within = change, within
        # The constants that the replay has met, in order.
        self.numbers: dict[float, None] = {}

    @classmethod
    def rounded(cls, side: Side, roundoff: float) -> "WithOtherNumbers":
        def change(number: float) -> float:
            return _to_nearest(torch.tensor(number, dtype=torch.float64, device="cpu"), roundoff).item()

        return cls(side, change, _after_narrow_values(side))

    @classmethod
    def nudged(cls, side: Side, number: float | None) -> "WithOtherNumbers":
        return cls(side, lambda each: each * (1 + policy.NUDGE) if each == number else each)

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if is_kernel(step) or (self._within is not None and step.outputs[0].storage not in self._within):
            return super().outputs(step, arguments)
        return evaluate_inside(step, arguments, on_number=self._changed)

    def _changed(self, number: float) -> float:
        if math.isfinite(number) and abs(number) not in (0, 1):
            self.numbers[number] = None
        return self._change(number)
