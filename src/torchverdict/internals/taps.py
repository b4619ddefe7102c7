"""Makes Inductor's generated code hand over each buffer when it is done with it. Fusion stays as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from torchverdict.internals.redirect import Call, Redirects

# Every buffer gets memory of its own, so that it still holds its value when it is freed.
SETTINGS = {"inplace_buffers": False, "allow_buffer_reuse": False, "triton.cudagraphs": False}

_TAP = f"__import__('sys').modules[{__name__!r}].tap"
# Not per thread: on a GPU, backward graphs run on a thread of the autograd engine's.
_collectors: list[list[torch.Tensor]] = []


def tap(*values: Any) -> None:
    if _collectors:
        _collectors[-1].extend(value.detach() for value in values if isinstance(value, torch.Tensor))


@contextlib.contextmanager
def collecting(buffers: list[torch.Tensor]) -> Iterator[None]:
    _collectors.append(buffers)
    try:
        yield
    finally:
        _collectors.pop()


def with_taps(compile_graph: Call) -> Call:
    """Wraps the function that compiles one forward or backward graph."""

    def compile_with_taps(*args: Any, **kwargs: Any) -> Any:
        redirects = Redirects()
        redirects.add(PythonWrapperCodegen.make_buffer_free, _tap_before_del)
        redirects.add(PythonWrapperCodegen.make_free_by_names, _tap_before_del)
        redirects.add(PythonWrapperCodegen.generate_return, _tap_before_return)
        try:
            return compile_graph(*args, **kwargs)
        finally:
            redirects.undo()

    return compile_with_taps


def _tap_before_del(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    line: str = original(*args, **kwargs)
    names = [name for name in line.removeprefix("del ").split(", ") if name.startswith("buf")]
    return f"{_TAP}({', '.join(names)}); {line}" if names else line


def _tap_before_return(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args[0].wrapper_call.writeline(f"{_TAP}(*[value for name, value in locals().items() if name.startswith('buf')])")
    return original(*args, **kwargs)
