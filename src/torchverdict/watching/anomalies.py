"""Tells when the sizes of a call's tensors lie beyond those that checked calls have covered."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

from torchverdict import policy
from torchverdict.checking.sizes import Size

INPUTS, RESULTS, WRITES, GRADIENTS = "inputs", "results", "writes", "gradients"
# The sizes of one group's tensors, by position.
Sizes = dict[int, Size]


class Anomaly(IntEnum):
    """How far a call's sizes lie beyond the covered ones, from least to most severe."""

    NONE = 0
    # Ordinary training gives these now and then.
    DRIFT = 1
    LEAP = 2
    NOT_FINITE = 3


@dataclass
class _Range:
    smallest: float
    largest: float
    most_elements: int
    had_nan: bool = False
    had_infinity: bool = False


class Covered:
    """The ranges of tensor sizes that the checked calls of one region have covered."""

    def __init__(self) -> None:
        self._ranges: dict[str, dict[int, _Range]] = {}
        # The groups that were finite in the latest call, and how often each has stopped being so.
        self._finite: set[str] = set()
        self._onsets: Counter[str] = Counter()

    def anomaly(self, group: str, sizes: Sizes) -> Anomaly:
        if (ranges := self._ranges.get(group)) is None:
            return Anomaly.DRIFT if sizes else Anomaly.NONE
        # The program's own NaN at one step says nothing about a later one. Masks come and go in any input.
        onset = self._onsets[group] + 1
        is_due = group != INPUTS and group in self._finite and (onset <= policy.MOST_ONSETS or onset.bit_count() == 1)
        growth = policy.GRADIENT_GROWTH if group == GRADIENTS else policy.GROWTH
        found = (_anomaly(size, ranges[n], growth, is_due) for n, size in sizes.items() if n in ranges)
        return max(found, default=Anomaly.NONE)

    def was_finite(self, group: str) -> bool:
        return group in self._finite

    def saw(self, group: str, sizes: Sizes) -> None:
        """Note whether a group's tensors are all finite in a call, checked or not."""
        if all(size.is_finite for size in sizes.values()):
            self._finite.add(group)
        elif group in self._finite:
            self._finite.remove(group)
            self._onsets[group] += 1

    def cover(self, group: str, sizes: Sizes) -> None:
        for position, size in sizes.items():
            known = self._ranges.setdefault(group, {}).setdefault(position, _Range(size.largest, 0.0, 0))
            known.smallest, known.largest = min(known.smallest, size.largest), max(known.largest, size.largest)
            known.most_elements = max(known.most_elements, size.elements)
            known.had_nan |= size.has_nan
            known.had_infinity |= size.has_infinity


def _anomaly(size: Size, known: _Range, growth: float, any_onset_counts: bool) -> Anomaly:
    is_new = size.has_nan > known.had_nan or size.has_infinity > known.had_infinity
    if is_new or (any_onset_counts and not size.is_finite):
        return Anomaly.NOT_FINITE
    if known.largest and size.largest > policy.LEAP * known.largest:
        return Anomaly.LEAP
    has_grown = size.largest > growth * known.largest or size.elements > policy.GROWTH * known.most_elements
    has_shrunk = size.is_finite and size.elements > 0 and size.largest * policy.SHRINKING < known.smallest
    return Anomaly.DRIFT if has_grown or has_shrunk else Anomaly.NONE
