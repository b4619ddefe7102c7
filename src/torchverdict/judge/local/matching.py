"""Finds, among tensors that the compiled code produced on its way, the one that stands for a value on the tape.

Matching goes by value, so it needs no knowledge of how the compiler rewrote the program. A wrong match clears nothing
that is wrong: whatever is matched still has to pass the judge as a legal result of its step.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from torchverdict import policy
from torchverdict.compat import tensors
from torchverdict.judge.allowance.cancellation import mean_size, size_of_terms
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.reference.pieces import in_memory_order
from torchverdict.judge.reference.precision import Precision
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.tape import spool
from torchverdict.tape.model import Ref, Step

# Knuth's multiplier, which spreads the probes over all rows and columns.
_SCATTER = 2654435761


class Matcher:
    def __init__(self, found: list[torch.Tensor]) -> None:
        self._by_size: dict[int, list[torch.Tensor]] = defaultdict(list)
        for tensor in found:
            if tensors.is_dense(tensor) and tensor.numel() and not tensor.is_complex():
                self._by_size[tensor.numel()].append(tensor.detach())
        self._probes: dict[int, torch.Tensor] = {}
        self._closest: dict[int, float] = {}
        # Steps for which only a mask was found, so that the values are eager mode's and not the compiled code's.
        self.guessed: set[Step] = set()
        # Steps whose terms cancel to mere rounding error, which any other such tensor matches as well.
        self.unsure: set[Step] = set()

    def find(
        self, step: Step, arguments: Arguments, ref: Ref, value: torch.Tensor, precision: Precision
    ) -> torch.Tensor | None:
        """The compiled code's version of `value`, in the shape of `ref` and in the dtype of `value`."""
        if ref.numel not in self._by_size or value.is_complex():
            return None
        # A mean is stored as its sum, and divided where it is used.
        divisors = (
            (1, arguments["self"].numel() / ref.numel) if step.kind is Kind.REDUCTION and step.rule.averages else (1,)
        )
        size = max(mean_size(value), size_of_terms(step, arguments))
        limit = size * precision.ordinary_error * policy.MATCH_GAP if ref.inexact else policy.DISCRETE_MISMATCH
        probed = policy.PROBE_SLACK * limit
        candidates = [
            (stored, (arranged / divisor if divisor != 1 else arranged).to(ref.dtype).to(value.dtype))
            for divisor in divisors
            for stored, arranged in self._nearest(value * divisor if divisor != 1 else value, probed * divisor)
        ]
        gaps = [_mean_gap(candidate, value) for _, candidate in candidates]
        if gaps:
            stored, candidate = candidates[gaps.index(min(gaps))]
            # A later step that changes a value a little, and matches less well, is not the one that made it.
            if min(gaps) <= min(limit, self._closest.get(id(stored), math.inf)):
                self._closest[id(stored)] = min(gaps)
                if ref.inexact and min(gaps) > mean_size(value) * policy.SURE_MATCH:
                    self.unsure.add(step)
                return candidate
        guess = self._from_mask(ref, value) if step.rule.may_save_mask else None
        if guess is not None:
            self.guessed.add(step)
        return guess

    def _from_mask(self, ref: Ref, value: torch.Tensor) -> torch.Tensor | None:
        """For a ReLU's gradient the compiler may keep only which side each element was on."""
        for _, is_off in self._nearest(value <= 0, policy.DISCRETE_MISMATCH):
            if _mean_gap(is_off, value <= 0) <= policy.DISCRETE_MISMATCH:
                return torch.where(is_off.bool(), 0, value.clamp(min=torch.finfo(ref.dtype).tiny))
        return None

    def _nearest(self, value: torch.Tensor, limit: float) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The few tensors that are closest at some places, laid out in the order of indices or of memory."""
        group = self._by_size[value.numel()]
        if value.numel() not in self._probes:
            self._probes[value.numel()] = torch.stack([_probe_spooled(stored) for stored in group])
        mine, theirs = _probe(value), self._probes[value.numel()]
        gaps = distance(theirs, mine.expand_as(theirs)) if value.is_floating_point() else (theirs != mine).double()
        closest = gaps.mean(-1).flatten().sort()
        for gap, position in zip(*(each[: policy.MATCH_CANDIDATES].tolist() for each in closest), strict=True):
            stored = group[position // 2]
            if gap > limit or stored.is_floating_point() != value.is_floating_point():
                continue
            if position % 2 and stored.is_contiguous() and value.is_contiguous():
                continue
            if position % 2 == 0:
                yield stored, stored.reshape(value.shape).to(value.device)
            else:
                arranged = torch.empty_like(value, dtype=stored.dtype)
                target = in_memory_order(arranged, like=value)
                target.copy_(in_memory_order(stored).reshape(target.shape))
                yield stored, arranged


def _probe_spooled(stored: torch.Tensor) -> torch.Tensor:
    spool.release_pages()
    return _probe(stored)


def _probe(values: torch.Tensor) -> torch.Tensor:
    count = values.numel()
    places = torch.arange(min(count, policy.MATCH_PROBES), device=values.device) * _SCATTER % count
    orders = map(torch.atleast_1d, (values, in_memory_order(values)))
    return torch.stack([each[torch.unravel_index(places, each.shape)] for each in orders]).double().cpu()


def _mean_gap(first: torch.Tensor, second: torch.Tensor) -> float:
    if not second.is_floating_point():
        return (first != second).double().mean().item()
    gap = (first - second).abs_().mean().item()
    return gap if math.isfinite(gap) else distance(first, second).mean().item()
