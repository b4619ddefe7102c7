"""The autograd and autocast modes of a call, for twins that run after the program has left them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict.compat.runtime import devices


@dataclass(frozen=True)
class Modes:
    """The grad mode, and the autocast dtype of each device type, which is None where autocast is off."""

    grad: bool
    autocast: tuple[torch.dtype | None, ...]

    @classmethod
    def current(cls) -> Modes:
        kinds = devices.kinds()
        dtypes = (torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in kinds)
        return cls(torch.is_grad_enabled(), tuple(dtypes))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), contextlib.ExitStack() as stack:
            for device, wanted, now in zip(devices.kinds(), self.autocast, Modes.current().autocast, strict=True):
                if wanted != now:
                    stack.enter_context(torch.autocast(device, wanted, enabled=wanted is not None))
            yield
