"""Finds a running sum that the compiler keeps in 16 bits, where eager mode rounds once.

Without rounding that is the same mathematics, and among a model's other roundings its error hardly shows.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable

import torch

from torchverdict import policy
from torchverdict.judge.allowance.rounding import casts_with_rounding
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import dtype_name, is_narrow
from torchverdict.judge.reference.replay import Replay, Variation
from torchverdict.operators.rule import SUMS, Arguments, Bounds, Kind
from torchverdict.reasons import Fault, Reason
from torchverdict.tape.model import Ref, Step, Tape

# A value's two norms, which its layout does not change.
Mark = tuple[float, float]


def added_roundings(eager: Tape, wanted: list[Ref], compiled: Tape, refs: list[Ref]) -> Reason | None:
    """Raises NoReference."""
    if not _is_possible(eager, compiled):
        return None
    theirs, mine = _Marks(eager, wanted), _Marks(compiled, refs)
    count, dtype = mine.longest_sum(theirs)
    if count < policy.ADDED_ROUNDINGS or theirs.longest_sum(mine)[0] > count * policy.EAGER_ROUNDINGS_SHARE:
        return None
    return Fault.ADDED_ROUNDINGS(count=count, dtype=dtype_name(dtype))


def _is_possible(eager: Tape, compiled: Tape) -> bool:
    """As far as the steps tell without their values, which cost two replays."""
    mine, theirs = ([step for step in each.steps if _has_rounding(step)] for each in (compiled, eager))
    more_sums = sum(step.kind in SUMS for step in mine) - sum(step.kind in SUMS for step in theirs)
    if max(more_sums, len(mine) - len(theirs)) < policy.ADDED_ROUNDINGS - 1:
        return False
    adding = {step for step in compiled.steps if step.rule.operation == "+" or _bias_of(step)}
    return _longest_sum([step for step in compiled.steps if step.outputs], adding, set())[0] >= policy.ADDED_ROUNDINGS


def _longest_sum(steps: Iterable[Step], adding: set[Step], shared: set[Step]) -> tuple[int, torch.dtype]:
    """How often its partial sums are rounded, and to what. A sum starts anew at each of the `shared` steps."""
    # By the storage, the additions and the roundings of the sum that it holds.
    chains: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    longest = 0, torch.float32
    for step in steps:
        is_cast = step.kind is Kind.CAST or step.rule.bounds is Bounds.CAST
        goes_on = is_cast or step.kind is Kind.EXACT or step.rule.operation == "+"
        sources = [] if step in shared else step.sources if goes_on else _bias_of(step)
        additions, roundings = max((chains[ref.storage] for ref in sources), key=min, default=(0, 0))
        rounds = _has_rounding(step) and not step.may_skip_rounding
        chain = chains[step.outputs[0].storage] = additions + (step in adding), roundings + rounds
        if rounds and min(chain) > longest[0]:
            longest = min(chain), step.outputs[0].dtype
    return longest


def _has_rounding(step: Step) -> bool:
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

    def longest_sum(self, other: "_Marks") -> tuple[int, torch.dtype]:
        """Of partial sums that the other tape does not have."""
        return _longest_sum(self._marks, self._adding, {step for step, mark in self._marks.items() if other.has(mark)})


def _bias_of(step: Step) -> list[Ref]:
    bias = step.arguments.get(step.rule.bias) if step.kind is Kind.MATMUL else None
    return [bias] if isinstance(bias, Ref) else []
