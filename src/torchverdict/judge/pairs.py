"""What goes into the judge, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from torchverdict.compat.runtime import devices
from torchverdict.reasons import Reason
from torchverdict.tape.disk_store import release_pages
from torchverdict.tape.model import Ref
from torchverdict.verdict import Evidence

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Pair:
    """An eager and a compiled tensor of one shape and dtype, and where the tape holds the eager one."""

    name: str
    eager: torch.Tensor
    compiled: torch.Tensor
    ref: Ref | None

    @cached_property
    def differs(self) -> bool:
        is_same = same_bits(self.eager, self.compiled)
        release_pages()
        return not is_same

    @property
    def is_discrete(self) -> bool:
        """Whether the elements are integers or booleans."""
        return not (self.eager.is_floating_point() or self.eager.is_complex())


@dataclass
class Ruling(Evidence):
    """The judge's evidence about a pair."""

    pair: Pair
    reference: torch.Tensor | None = None
    # The worst element's error as a multiple of its allowance, if that is more than one.
    excess: float = 0.0
    # Whether no element jumped, so that a tolerance makes sense.
    smooth: bool = False
    # If rounding was sampled, the smallest error that counts as a fault, as a share of a typical element's size.
    resolution: float | None = None

    @classmethod
    def on(cls, pair: Pair, *reasons: Reason, **figures: Any) -> Ruling:
        return cls(pair.name, list(reasons), pair, **figures)


def find_differences(pairs: list[Pair]) -> None:
    """Compute `differs` for all the pairs on a GPU, with a single device sync."""
    unknown = [pair for pair in pairs if not (pair.eager.is_cpu or "differs" in vars(pair))]
    answers = devices.read_all([have_same_bits(pair.eager, pair.compiled) for pair in unknown])
    for pair, is_same in zip(unknown, answers, strict=True):
        pair.differs = not is_same


def as_real(value: torch.Tensor) -> torch.Tensor:
    value = value.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(value) if value.is_complex() else value


def as_bits(value: torch.Tensor) -> torch.Tensor:
    value = as_real(value)
    return value.view(_BITS[value.element_size()])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = as_real(first), as_real(second)
    if not first.is_floating_point():
        return torch.equal(first, second)
    if torch.equal(as_bits(first), as_bits(second)):
        return True
    if first.element_size() > 1 and not first.sum().isnan():
        return False
    return bool(have_same_bits(first, second))


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return as a tensor, with no device sync, whether the bits are equal. All NaNs count as equal."""
    return ((as_bits(first) == as_bits(second)) | (as_real(first).isnan() & as_real(second).isnan())).all()
