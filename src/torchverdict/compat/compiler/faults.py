"""Plants a fault in Inductor: a multiplication by one constant is made with another."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as aot_config
from torch._inductor import config, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import is_big_gpu
from torch._inductor.virtualized import V

scaled_mm, has_triton_matmuls = torch._scaled_mm, is_big_gpu
_MULTIPLY = torch.ops.aten.mul.Tensor


@dataclass
class WrongFactor(CustomGraphPass):
    """A planted fault that multiplies by `wrong` in place of `right`, as a graph pass or as a lowering."""

    right: float
    wrong: float
    backward: bool
    is_planted: bool = False

    @contextlib.contextmanager
    def in_graph(self) -> Iterator[None]:
        with config.patch(post_grad_custom_post_pass=self):
            yield

    @contextlib.contextmanager
    def in_kernel(self) -> Iterator[None]:
        multiply = lowering.lowerings[_MULTIPLY]

        def lower(value: Any, factor: Any) -> Any:
            return multiply(value, self._factor(factor, V.graph.is_backward))

        with mock.patch.dict(lowering.lowerings, {_MULTIPLY: lower}):
            yield

    def __call__(self, graph: torch.fx.Graph) -> None:
        is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
        for node in graph.find_nodes(op="call_function", target=_MULTIPLY):
            node.update_arg(1, self._factor(node.args[1], is_backward))

    def uuid(self) -> None:
        return None

    def __deepcopy__(self, _: Any) -> "WrongFactor":
        """Return this same object, so that `is_planted` is still set on it after Inductor copies its settings."""
        return self

    def _factor(self, factor: Any, is_backward: bool) -> Any:
        if not (isinstance(factor, float) and factor == self.right and is_backward == self.backward):
            return factor
        self.is_planted = True
        return self.wrong


def compile_from_scratch() -> None:
    """Turn off the graph caches and reset Dynamo, so that no graph is reused from here on.

    A planted fault is in no cache key, and must never reach the user's cache.
    """
    config.fx_graph_cache = config.fx_graph_remote_cache = False
    aot_config.enable_autograd_cache = aot_config.enable_remote_autograd_cache = False
    torch.compiler.reset()
