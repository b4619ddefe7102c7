"""Finds a running sum that the compiler keeps in 16 bits, where eager mode rounds once.

Without rounding both are the same mathematics, and among a model's other roundings the extra error hardly shows.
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

# The L2 and L1 norms of a value. They identify it whatever its layout.
Mark = tuple[float, float]


def added_roundings(eager: Tape, wanted: list[Ref], compiled: Tape, refs: list[Ref]) -> Reason | None:
    """Return a fault if the compiled tape rounds a running sum far more often than eager mode does.

    Raise NoReference if a tape cannot be replayed.
    """
    if not _may_add_roundings(eager, compiled):
        return None
    eager_norms, compiled_norms = _StepNorms(eager, wanted), _StepNorms(compiled, refs)
    count, dtype = compiled_norms.longest_sum(eager_norms)
    if (
        count < policy.ADDED_ROUNDINGS
        or eager_norms.longest_sum(compiled_norms)[0] > count * policy.EAGER_ROUNDINGS_SHARE
    ):
        return None
    return Fault.ADDED_ROUNDINGS(count=count, dtype=dtype_name(dtype))


def _may_add_roundings(eager: Tape, compiled: Tape) -> bool:
    """Tell from the steps alone whether there may be such a sum. Their values would cost two replays."""
    compiled_steps, eager_steps = ([step for step in each.steps if _has_rounding(step)] for each in (compiled, eager))
    more_sums = sum(step.kind in SUMS for step in compiled_steps) - sum(step.kind in SUMS for step in eager_steps)
    if max(more_sums, len(compiled_steps) - len(eager_steps)) < policy.ADDED_ROUNDINGS - 1:
        return False
    adding = {step for step in compiled.steps if step.rule.operation == "+" or _bias_of(step)}
    return _longest_sum([step for step in compiled.steps if step.outputs], adding, set())[0] >= policy.ADDED_ROUNDINGS


def _longest_sum(steps: Iterable[Step], adding: set[Step], shared: set[Step]) -> tuple[int, torch.dtype]:
    """Return how often the longest running sum is rounded, and to which dtype. A sum restarts at a `shared` step."""
    # For each storage, how many additions and roundings the sum that it holds has been through.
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


class _StepNorms(Variation):
    """Replays a tape without rounding, and records the norms of each step's first result."""

    def __init__(self, tape: Tape, wanted: list[Ref]) -> None:
        self._norms: dict[Step, Mark] = {}
        # Additions, other than those that only put disjoint pieces together.
        self._adding: set[Step] = set()
        for _ in Replay(tape, runs_once=True).run(self, wanted):
            pass
        self._sorted = sorted(self._norms.values())

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = evaluate(step, arguments)
        if step.outputs[0].inexact:
            finite = as_real(values[0]).nan_to_num(0.0, 0.0, 0.0)
            self._norms[step] = float(finite.norm()), float(finite.abs().sum())
        terms = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
        overlaps = step.rule.operation == "+" and len(terms) == 2 and ((terms[0] != 0) & (terms[1] != 0)).any()
        if overlaps or _bias_of(step):
            self._adding.add(step)
        return values

    def has(self, mark: Mark) -> bool:
        low, high = ([each * (1 + sign * policy.SAME_MATHEMATICS) for each in mark] for sign in (-1, 1))
        first, last = bisect.bisect_left(self._sorted, (low[0],)), bisect.bisect_right(self._sorted, tuple(high))
        return any(low[1] <= each[1] <= high[1] for each in self._sorted[first:last])

    def longest_sum(self, other: "_StepNorms") -> tuple[int, torch.dtype]:
        """Return the roundings and dtype of the longest running sum whose partial sums the other tape lacks."""
        return _longest_sum(self._norms, self._adding, {step for step, mark in self._norms.items() if other.has(mark)})


def _bias_of(step: Step) -> list[Ref]:
    bias = step.arguments.get(step.rule.bias) if step.kind is Kind.MATMUL else None
    return [bias] if isinstance(bias, Ref) else []
