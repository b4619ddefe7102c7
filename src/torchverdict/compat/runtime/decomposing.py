"""Runs fused operators, such as a layer norm, as the simpler ones that torch defines them by."""

from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table

from torchverdict.compat.runtime import dispatch

# Makes one call of a simple operator, given the operator and its arguments.
Runner = Callable[[dispatch.Operator, tuple[Any, ...], dict[str, Any]], Any]


class Decomposing(dispatch.TorchDispatchMode):
    """A dispatch mode that decomposes the operators that `is_fused` picks, and passes all others to `run`."""

    def __init__(self, is_fused: Callable[[dispatch.Operator], bool], run: Runner) -> None:
        super().__init__()
        self._is_fused, self._run = is_fused, run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in decomposition_table and self._is_fused(func):
            with self:
                result = decomposition_table[func](*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return self._run(func, args, kwargs or {})
