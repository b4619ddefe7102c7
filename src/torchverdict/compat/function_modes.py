"""The stack of torch function modes, which is how a default device works. Dynamo guards on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._dynamo.utils import get_torch_function_mode_stack, set_torch_function_mode_stack
from torch.utils import _device


class FunctionModes:
    """As they are now. In a backward pass they are off, because `backward` itself went through them."""

    def __init__(self) -> None:
        self._stack, self._device = get_torch_function_mode_stack(), _device.CURRENT_DEVICE

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        outside = FunctionModes()
        self._install()
        try:
            yield
        finally:
            outside._install()

    def _install(self) -> None:
        set_torch_function_mode_stack(self._stack)
        _device.CURRENT_DEVICE = self._device
