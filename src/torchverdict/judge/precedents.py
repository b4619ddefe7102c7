"""What a call that was judged in full says about later ones, in which the same graphs meet the same eager steps.

Whether a graph is the same mathematics as those steps does not depend on the call, unless its values are unusual, and
that shows in the gaps. So a later call needs only its kernels checked.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.compat import tensors
from torchverdict.compat.lowered import Lowered
from torchverdict.judge.gaps import Gaps
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import Precision
from torchverdict.tape.model import Ref, Tape
from torchverdict.verdict import Verdict

_MOST_KEPT = 32


@dataclass
class Precedent:
    graphs: list[Lowered]
    # With their shapes, layouts and numbers, and the bytes of the tensors that Python wrote out.
    steps: list[Any]
    literals: list[torch.Tensor]
    # The largest between compiled and eager that rounding has been shown to explain.
    gaps: dict[tuple[str, Ref | None], Gaps] = field(default_factory=dict)

    def covers(self, pair: Pair, precision: Precision) -> bool:
        legal = self.gaps.get((pair.name, pair.ref))
        return legal is not None and Gaps.between(pair.compiled, pair.eager, precision).are_like(legal)

    def add(self, ruling: Ruling, precision: Precision) -> None:
        pair = ruling.pair
        if ruling.verdict is Verdict.ROUNDING and ruling.smooth:
            gaps = Gaps.between(pair.compiled, pair.eager, precision)
            if math.isfinite(gaps.largest):
                self.gaps[pair.name, pair.ref] = gaps | self.gaps.get((pair.name, pair.ref), gaps)


class Precedents:
    def __init__(self) -> None:
        self._kept: deque[Precedent] = deque(maxlen=_MOST_KEPT)

    def of(self, graphs: list[Lowered], tape: Tape) -> Precedent:
        """A new one covers nothing."""
        steps = [(step.op, step.arguments, step.reduced_precision, step.sums_in_low_precision) for step in tape.steps]
        literals = [each.initial for each in tape.storages if each.is_literal and each.initial is not None]
        for each in self._kept:
            is_alike = each.graphs == graphs and each.steps == steps and len(each.literals) == len(literals)
            if is_alike and all(map(tensors.same_bytes, each.literals, literals)):
                return each
        self._kept.append(Precedent(graphs, steps, literals))
        return self._kept[-1]
