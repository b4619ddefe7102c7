"""Finds a running sum that the compiler keeps in 16 bits, where eager mode rounds once.

Without rounding that is the same mathematics, and among a model's other roundings its error hardly shows.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable

import torch

from torchverdict import policy
from torchverdict.judge.allowance.rounding import casts_with_rounding
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import dtype_name, is_narrow
from torchverdict.judge.reference.replay import Replay, Variation
from torchverdict.operators.rule import SUMS, Arguments, Kind
from torchverdict.reasons import Fault, Reason
from torchverdict.tape.model import Ref, Step, Tape

# A value's two norms, which its layout does not change.
Mark = tuple[float, float]


def added_roundings(eager: Tape, wanted: list[Ref], compiled: Tape, refs: list[Ref], is_fused: bool) -> Reason | None:
    """Where the compiled graph `is_fused`, only library calls are sure to round. Raises NoReference."""

    def is_real(step: Step) -> bool:
        return _rounds(step) and (step.kind in SUMS or not is_fused)

    if sum(map(is_real, compiled.steps)) - sum(map(is_real, eager.steps)) < policy.ADDED_ROUNDINGS - 1:
        return None
    theirs, mine = _Marks(eager, wanted), _Marks(compiled, refs)
    count, dtype = mine.longest_sum(theirs, is_real)
    if count < policy.ADDED_ROUNDINGS or theirs.longest_sum(mine, _rounds)[0] > count * policy.EAGER_ROUNDINGS_SHARE:
        return None
    return Fault.ADDED_ROUNDINGS(count=count, dtype=dtype_name(dtype))


def _rounds(step: Step) -> bool:
    is_exact = step.kind is Kind.EXACT or (step.kind is Kind.CAST and not casts_with_rounding(step))
    return not is_exact and is_narrow(step.outputs[0].dtype)


class _Marks(Variation):
    """Of each step's first result, without rounding."""

    def __init__(self, tape: Tape, wanted: list[Ref]) -> None:
        self._marks: dict[Step, Mark] = {}
        # Additions, other than those that only put disjoint pieces together.
        self._adding: set[Step] = set()
        for _ in Replay(tape, runs_once=True).run(self, wanted):
            pass
        self._sorted = sorted(self._marks.values())

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = evaluate(step, arguments)
        if step.outputs[0].inexact:
            finite = as_real(values[0]).nan_to_num(0.0, 0.0, 0.0)
            self._marks[step] = float(finite.norm()), float(finite.abs().sum())
        terms = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
        overlaps = step.rule.operation == "+" and len(terms) == 2 and ((terms[0] != 0) & (terms[1] != 0)).any()
        if overlaps or _bias_of(step):
            self._adding.add(step)
        return values

    def has(self, mark: Mark) -> bool:
        low, high = ([each * (1 + sign * policy.SAME_MATHEMATICS) for each in mark] for sign in (-1, 1))
        first, last = bisect.bisect_left(self._sorted, (low[0],)), bisect.bisect_right(self._sorted, tuple(high))
        return any(low[1] <= each[1] <= high[1] for each in self._sorted[first:last])

    def longest_sum(self, other: "_Marks", rounds: Callable[[Step], bool]) -> tuple[int, torch.dtype]:
        """How often it rounds partial sums that the other tape does not have, and to what."""
        # By the storage, the additions and the roundings of the sum that it holds.
        chains: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
        longest = 0, torch.float32
        for step, mark in self._marks.items():
            goes_on = step.kind in (Kind.EXACT, Kind.CAST) or step.rule.operation == "+"
            sources = (step.sources if goes_on else _bias_of(step)) if not other.has(mark) else []
            additions, roundings = max((chains[ref.storage] for ref in sources), key=min, default=(0, 0))
            chain = chains[step.outputs[0].storage] = additions + (step in self._adding), roundings + rounds(step)
            if rounds(step) and min(chain) > longest[0]:
                longest = min(chain), step.outputs[0].dtype
        return longest


def _bias_of(step: Step) -> list[Ref]:
    bias = step.arguments.get(step.rule.bias) if step.kind is Kind.MATMUL else None
    return [bias] if isinstance(bias, Ref) else []
