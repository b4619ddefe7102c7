"""Operators on sparse tensors. The compiler leaves them to eager mode, so they go on a tape as custom ones do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat import subclasses
from torchverdict.compat.runtime import dispatch
from torchverdict.operators.rule import Arguments
from torchverdict.tape.model import map_nested


def dense_parts(value: Any) -> list[torch.Tensor]:
    """Return all tensors in `value` in order, with each sparse one replaced by its indices and values."""
    found = (leaf for leaf in dispatch.tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return [
        part for each in found for part in (subclasses.sparse_parts(each) if subclasses.is_sparse(each) else [each])
    ]


@dataclass
class _Slot:
    """A placeholder for one tensor among the arguments."""

    parts: int
    is_written: bool
    make: Callable[[list[torch.Tensor]], torch.Tensor]


class SparseCall:
    """A call of a sparse operator that can be repeated on other indices and values."""

    def __init__(self, op: dispatch.Operator, arguments: Arguments) -> None:
        self._op = op
        self._arguments = {
            name: map_nested(functools.partial(self._slot, is_written=name in dispatch.declared_writes(op)), value)
            for name, value in arguments.items()
        }

    @staticmethod
    def _slot(item: Any, is_written: bool) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        make = subclasses.sparse_maker(item) if subclasses.is_sparse(item) else lambda parts: parts[0]
        return _Slot(len(dense_parts(item)), is_written, make)

    def __call__(self, given: Arguments) -> list[torch.Tensor]:
        read, written = iter(given["read"]), iter(given["written"])

        def filled(item: Any) -> Any:
            if not isinstance(item, _Slot):
                return item
            return item.make([next(written if item.is_written else read) for _ in range(item.parts)])

        arguments = {name: map_nested(filled, value) for name, value in self._arguments.items()}
        return dense_parts(dispatch.call(self._op, arguments))
