"""What a call that was judged in full says about later calls with the same graphs and the same eager steps.

Whether a graph is the same mathematics as those steps does not depend on the call, unless its values are unusual, and
that shows in the gaps. So a later call needs only its kernels checked.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat.runtime import tensors
from torchverdict.judge.gaps import Gaps
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import Precision
from torchverdict.tape.model import Ref, Tape
from torchverdict.verdict import Verdict

_MOST_KEPT = 32


@dataclass
class JudgedPass:
    """A backward pass whose gradients were compared with eager mode's, and differed only by rounding."""

    precision: str
    # The largest magnitude in each gradient.
    sizes: list[float]
    passes_since: int = 0

    def stands_for(self, sizes: list[float]) -> bool:
        """Count a later pass, and tell whether it can do without an eager twin. Every few passes, one gets a twin."""
        self.passes_since += 1
        both = zip(sizes, self.sizes, strict=True)
        is_alike = all(then / policy.SHRINKING <= now <= then * policy.GRADIENT_GROWTH < math.inf for now, then in both)
        return is_alike and self.passes_since < policy.PASSES_BETWEEN_TWINS


@dataclass
class JudgedGraph:
    """A call's graphs and eager steps, with the differences between them that are known to be rounding."""

    # The numbers of Dynamo's graphs.
    graphs: list[int]
    # The eager steps with their shapes, layouts and scalars, and the bytes of the tensors built from Python values.
    steps: list[Any]
    literals: list[torch.Tensor]
    # The backward passes after these steps, keyed by which results had gradients and which inputs got them.
    passes: dict[object, JudgedPass] = field(default_factory=dict)
    # For each result, the largest gaps between compiled and eager that rounding has been shown to explain.
    gaps: dict[tuple[str, Ref | None], Gaps] = field(default_factory=dict)

    def covered(self, precisions: dict[Pair, Precision]) -> list[Pair]:
        """List the pairs whose gaps are like those that rounding has been shown to explain."""
        known = [pair for pair in precisions if (pair.name, pair.ref) in self.gaps]
        gaps = Gaps.of_each([(pair.compiled, pair.eager, precisions[pair]) for pair in known])
        return [pair for pair, own in zip(known, gaps, strict=True) if own.are_like(self.gaps[pair.name, pair.ref])]

    def add(self, ruling: Ruling, precision: Precision) -> None:
        pair = ruling.pair
        if ruling.verdict is Verdict.ROUNDING and ruling.smooth:
            gaps = Gaps.between(pair.compiled, pair.eager, precision)
            if math.isfinite(gaps.largest):
                self.gaps[pair.name, pair.ref] = gaps | self.gaps.get((pair.name, pair.ref), gaps)


class JudgedGraphs:
    """The most recently added judged graphs."""

    def __init__(self) -> None:
        self._kept: deque[JudgedGraph] = deque(maxlen=_MOST_KEPT)
        # The latest compiled value of each result that differs between eager runs, by the call's graphs and its name.
        self.unrepeatable: dict[tuple[tuple[int, ...], str], object] = {}

    def of(self, graphs: list[int], tape: Tape) -> JudgedGraph:
        """Return the judged graph for these graphs and this tape. If there is none, add one that covers nothing yet."""
        steps = steps_of(tape)
        literals = [each.initial for each in tape.storages if each.is_literal and each.initial is not None]
        for each in self._kept:
            is_alike = each.graphs == graphs and each.steps == steps and len(each.literals) == len(literals)
            if is_alike and all(map(tensors.same_bytes, each.literals, literals)):
                return each
        self._kept.append(JudgedGraph(list(graphs), steps, literals))
        return self._kept[-1]

    def explain_rounding_in(self, tape: Tape) -> bool:
        """Tell whether a call with these eager steps has been shown to differ only by rounding."""
        steps = steps_of(tape)
        return any(each.gaps and each.steps == steps for each in self._kept)


def steps_of(tape: Tape) -> list[Any]:
    """List the tape's steps in a form that is equal for two runs that do the same operations on different values."""
    return [(step.op, step.arguments, step.reduced_precision, step.sums_in_low_precision) for step in tape.steps]
