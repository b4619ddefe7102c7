"""Keeps what Inductor was given, so that the user's own compiled function can run with its graphs built another way.

Calling the same function again, rather than compiling a copy, keeps Dynamo's guards and call history in the picture.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchverdict.internals import settings, taps
from torchverdict.internals.redirect import Call, Redirects


@dataclass(frozen=True)
class Variant:
    """How to build a graph, where that differs from how the user did."""

    eager_random: bool = False
    tapped: bool = False


_variant: ContextVar[Variant | None] = ContextVar("variant", default=None)
_runs: ContextVar[list[Graph] | None] = ContextVar("runs", default=None)
_compiling = threading.local()


class Graph:
    """Stands in for what `compile_fx` returned."""

    def __init__(self, compile_graph: Call, module: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> None:
        patches = options.get("config_patches") or {}
        self.draws_like_eager = patches.get("fallback_random", config.fallback_random)
        self._compile = compile_graph
        self._options = options
        self._settings = settings.changed_in(config)
        self._module = _copy_graph(module)
        self._context = TracingContext.try_get()
        self._symbolic_inputs = self._fake(inputs) if any(isinstance(x, torch.SymInt) for x in inputs) else None
        self.real: Call = compile_graph(module, inputs, **options)
        self._variants = {Variant(): self.real}

    def _fake(self, inputs: list[Any]) -> list[Any] | None:
        context = self._context
        if context is None or context.fake_mode is None:
            return None
        placeholders = self._module.graph.find_nodes(op="placeholder")
        return [node.meta.get("example_value", value) for node, value in zip(placeholders, inputs, strict=True)]

    def run(self, *args: Any) -> Any:
        if (variant := _variant.get()) is None:
            if (runs := _runs.get()) is not None:
                runs.append(self)
            return self.real(*args)
        variant = Variant(variant.eager_random and not self.draws_like_eager, variant.tapped)
        if variant not in self._variants:
            self._variants[variant] = self._recompile(list(args), variant)
        return self._variants[variant](*args)

    def _recompile(self, inputs: list[Any], variant: Variant) -> Call:
        options, changes = dict(self._options), dict[str, Any]()
        if variant.eager_random:
            changes["fallback_random"] = True
        if variant.tapped:
            changes |= taps.SETTINGS
            options["inner_compile"] = taps.with_taps(options.get("inner_compile", compile_fx.compile_fx_inner))
        if self._symbolic_inputs is None:
            fake_mode = FakeTensorMode(shape_env=ShapeEnv())
            options["ignore_shape_env"] = True
        else:
            assert self._context is not None and self._context.fake_mode is not None
            fake_mode = self._context.fake_mode
            inputs = [_refake(fake_mode, value) for value in self._symbolic_inputs]
        # Experiments leave the user's graph caches alone: a cached graph can carry a bug from one program to another.
        patches = self._settings | (self._options.get("config_patches") or {}) | changes | {"fx_graph_cache": False}
        with (
            _inside_compile(),
            torch.utils._python_dispatch._disable_current_modes(),
            torch.random.fork_rng(devices=[]),
            aot_config.patch(enable_autograd_cache=False),
            tracing(TracingContext(fake_mode)),
        ):
            compiled: Call = self._compile(_copy_graph(self._module), inputs, **options | {"config_patches": patches})
        return compiled


def _refake(fake_mode: FakeTensorMode, value: Any) -> Any:
    return fake_mode.from_tensor(value, static_shapes=True) if isinstance(value, torch.Tensor) else value


def _copy_graph(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Inductor rewrites the graph that it is given. Parameters and constants stay shared."""
    return torch.fx.GraphModule(module, copy.deepcopy(module.graph))


@contextlib.contextmanager
def _inside_compile() -> Iterator[None]:
    outer, _compiling.active = getattr(_compiling, "active", False), True
    try:
        yield
    finally:
        _compiling.active = outer


def keep_graphs(redirects: Redirects) -> None:
    def on_compile(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # compile_fx calls itself, and has callers other than Dynamo.
        if getattr(_compiling, "active", False) or len(args) != 2 or TracingContext.try_get() is None:
            return original(*args, **kwargs)
        with _inside_compile():
            graph = Graph(original, *args, **kwargs)

        def run(*inputs: Any) -> Any:
            return graph.run(*inputs)

        # Dynamo's own marks would tell it to look through this wrapper.
        attributes = getattr(graph.real, "__dict__", {})
        vars(run).update({name: value for name, value in attributes.items() if not name.startswith("_torchdynamo")})
        return run

    redirects.add(compile_fx.compile_fx, on_compile)


@contextlib.contextmanager
def running(variant: Variant) -> Iterator[None]:
    """Compiled functions pick among their existing graphs as usual, and run this variant of them."""
    token = _variant.set(variant)
    try:
        with torch.compiler.set_stance("eager_on_recompile"):
            yield
    finally:
        _variant.reset(token)


@contextlib.contextmanager
def graphs_run() -> Iterator[list[Graph]]:
    """Collects the Inductor graphs that run."""
    runs: list[Graph] = []
    token = _runs.set(runs)
    try:
        yield runs
    finally:
        _runs.reset(token)
