"""Writes through raw pointers, which no dispatch mode sees: those of extensions, of NumPy and of Triton kernels."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.operators.rule import Arguments
from torchverdict.tape.model import Ref

# New memory is filled with this byte. It often holds the last call's results, and rewriting those would go unnoticed.
_FILLER = 0xA5


class Allocations:
    """The last known contents of each storage that no operator has written to yet, keyed by the storage's number."""

    def __init__(self) -> None:
        self._held: dict[int, torch.Tensor | int] = {}

    def add(self, number: int, tensor: torch.Tensor) -> None:
        tensors.storage_bytes(tensor).fill_(_FILLER)
        self._held[number] = _FILLER

    def forget(self, number: int) -> None:
        self._held.pop(number, None)

    def new_contents(self, number: int, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the bytes of a tracked storage if they have changed since they were last read, and otherwise None."""
        if (held := self._held.get(number)) is None:
            return None
        now = tensors.storage_bytes(tensor)
        if (now == held).all() if isinstance(held, int) else tensors.same_bytes(now, held):
            return None
        contents = self._held[number] = now.clone()
        return contents


@dataclass
class Launch:
    """A Triton launch that can be repeated on other tensors.

    It takes whole storages, since a kernel can reach all of one through a pointer to any part.
    """

    kernel: Call
    name: str
    # The launch's arguments, with a Ref in place of each tensor.
    args: list[Any]
    kwargs: dict[str, Any]
    # The numbers of the storages that it is given, in order: those that it reads, then those that it writes.
    storages: list[int]

    def with_arguments(self, change: Callable[[Any], Any]) -> "Launch":
        """Return the same launch, with each of its arguments passed through `change`."""
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return dataclasses.replace(self, args=list(map(change, self.args)), kwargs=kwargs)

    def __call__(self, arguments: Arguments) -> None:
        given = dict(zip(self.storages, (*arguments["read"], *arguments["written"]), strict=True))

        def tensor(item: Any) -> Any:
            if not isinstance(item, Ref):
                return item
            return given[item.storage].view(item.dtype).as_strided(item.shape, item.strides, item.offset)

        self.kernel(*map(tensor, self.args), **{name: tensor(value) for name, value in self.kwargs.items()})
