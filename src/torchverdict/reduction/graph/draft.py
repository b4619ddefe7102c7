"""A repro in the making: a program, the settings that it runs under, and ways to derive a changed one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.runtime import tensors
from torchverdict.graphs.program import Edit, Program


@dataclass(frozen=True, eq=False)
class Draft:
    """A candidate repro: a program, its settings, and whether it runs a backward pass."""

    program: Program
    # The full names and values of the settings that are not at their default.
    settings: dict[str, Any]
    backward: bool
    # The backward pass starts from the sum of the results, and not from random cotangents.
    from_sum: bool = False

    def changing(self, **fields: Any) -> Draft:
        return dataclasses.replace(self, **fields)

    def changing_program(self, **fields: Any) -> Draft:
        return self.changing(program=dataclasses.replace(self.program, **fields))

    def editing(self, edit: Edit, inputs: list[Any] | None = None) -> Draft:
        return self.changing(program=self.program.edited(edit, inputs))

    def with_input(self, position: int, value: torch.Tensor) -> Draft:
        inputs = list(self.program.inputs)
        inputs[position] = value
        return self.changing_program(inputs=inputs)

    @property
    def largest_input(self) -> int:
        return max((value.numel() for value in self.program.inputs if isinstance(value, torch.Tensor)), default=0)


@dataclass
class Base:
    """Values that the repro writes once: either an input itself, or the flat storage that inputs are views of."""

    values: torch.Tensor
    positions: list[int]
    is_storage: bool


def bases_of(inputs: list[Any]) -> list[Base]:
    groups: dict[tensors.StorageKey, list[int]] = {}
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            groups.setdefault(tensors.storage_key(value), []).append(position)
    bases = []
    for positions in groups.values():
        first = inputs[positions[0]].detach()
        count = first.untyped_storage().nbytes() // first.element_size()
        if len(positions) == 1 and is_compact(first):
            bases.append(Base(first, positions, False))
        else:
            bases.append(Base(first.as_strided((count,), (1,), 0).detach(), positions, True))
    return bases


def is_compact(tensor: torch.Tensor) -> bool:
    """Return whether the tensor fills its storage exactly, in any order of dimensions."""
    fills = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    return fills and tensor.permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: torch.Tensor) -> list[int]:
    dims = range(tensor.dim())
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim])


def with_values(inputs: list[Any], base: Base, values: torch.Tensor) -> list[Any]:
    """Return the inputs with `base` replaced by `values`, in the same layouts. The dtype may be another."""
    changed = list(inputs)
    stored = values if base.is_storage else torch.empty_like(base.values, dtype=values.dtype).copy_(values)
    for position in base.positions:
        old = inputs[position]
        new = stored.as_strided(old.shape, old.stride(), old.storage_offset()) if base.is_storage else stored
        changed[position] = new.detach().requires_grad_() if old.requires_grad and _can_need_grad(new) else new
    return changed


def _can_need_grad(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
