"""Triton kernels that a program launches itself, which the dispatcher never sees."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torchverdict.compat.redirect import Call

_library = torch.library.Library("torchverdict", "FRAGMENT")
_library.define("triton_kernel(Tensor[] read, Tensor(a!)[] written) -> ()")
_library.define("sparse_operator(Tensor[] read, Tensor(a!)[] written) -> Tensor[]")
# They name steps on a tape, and are never called.
OPERATOR = torch.ops.torchverdict.triton_kernel.default
SPARSE_OPERATOR = torch.ops.torchverdict.sparse_operator.default


def intercepting(
    handler: Callable[[Call, tuple[Any, ...], dict[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Each `kernel[grid](...)`, with its autotuning, is one call of `handler`."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return contextlib.nullcontext()
    with_grid = jit.KernelInterface.__getitem__

    def launch(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        return handler(real, args, kwargs)

    def launcher(kernel: Any, grid: Any) -> Call:
        return functools.partial(launch, with_grid(kernel, grid))

    return mock.patch.object(jit.KernelInterface, "__getitem__", launcher)
