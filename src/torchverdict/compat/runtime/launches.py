"""Triton kernels that a program launches itself, which the dispatcher never sees."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import dispatch

_library = torch.library.Library("torchverdict", "FRAGMENT")
_library.define("triton_kernel(Tensor[] read, Tensor(a!)[] written) -> ()")
_library.define("sparse_operator(Tensor[] read, Tensor(a!)[] written) -> Tensor[]")
# These operators only name steps on a tape, and are never called.
OPERATOR = torch.ops.torchverdict.triton_kernel.default
SPARSE_OPERATOR = torch.ops.torchverdict.sparse_operator.default


def intercepting(
    handler: Callable[[Call, str, tuple[Any, ...], dict[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Route each Triton launch `kernel[grid](...)`, autotuning included, through one call of `handler`.

    The handler gets the real launcher, the kernel's name and the arguments.
    """
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return contextlib.nullcontext()
    with_grid = jit.KernelInterface.__getitem__

    def launch(real: Call, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return handler(real, name, args, kwargs)

    def launcher(kernel: Any, grid: Any) -> Call:
        # An autotuner wraps the kernel, and that wraps the function.
        function = kernel
        while hasattr(function, "fn"):
            function = function.fn
        return functools.partial(launch, with_grid(kernel, grid), getattr(function, "__name__", "a Triton kernel"))

    return mock.patch.object(jit.KernelInterface, "__getitem__", launcher)


def is_interpreting() -> bool:
    return "triton" in sys.modules and bool(sys.modules["triton"].knobs.runtime.interpret)


def interpreting_like_a_gpu() -> contextlib.AbstractContextManager[Any]:
    """Make Triton's interpreter round to bfloat16 as a GPU does, where it would truncate."""
    if (interpreter := sys.modules.get("triton.runtime.interpreter")) is None:
        return contextlib.nullcontext()
    convert = interpreter._convert_float

    def rounding(values: Any, source: Any, target: Any, mode: Any) -> Any:
        if mode is not None or not (source.is_fp32() and target.is_bf16()):
            return convert(values, source, target, mode)
        with dispatch.without_modes():
            return torch.asarray(values, copy=True, device="cpu").bfloat16().view(torch.uint16).numpy()

    return mock.patch.object(interpreter, "_convert_float", rounding)
