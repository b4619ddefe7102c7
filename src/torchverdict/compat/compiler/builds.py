"""Builds one of Dynamo's graphs from a recipe. Unless the recipe says so, no graph cache is read or written."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch._functorch import config as aot_config
from torch._inductor import compile_fx, decomposition, graph, lowering

from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe
from torchverdict.compat import probes
from torchverdict.compat.compiler import passes, taps
from torchverdict.compat.redirect import Call, redirected
from torchverdict.compat.runtime import dispatch, settings

_BACKENDS = {Level.AOT: "aot_eager", Level.DECOMPOSED: "aot_eager_decomp_partition"}


def build(
    compile_graph: Call,
    module: torch.fx.GraphModule,
    inputs: list[Any],
    options: dict[str, Any],
    recipe: Recipe,
    apart: bool = False,
) -> Call:
    """Build the graph from `recipe` and return its callable.

    `compile_graph` and `options` are compile_fx and its keywords. With `apart`, every buffer reaches a tap.
    """
    if recipe.level is Level.DYNAMO:
        return module.forward
    patches = (options.get("config_patches") or {}) | {"fx_graph_cache": False} | inductor_settings(recipe)
    inner = options.get("inner_compile", compile_fx.compile_fx_inner)
    if recipe.level is Level.PASSES or recipe.fallbacks:
        probes.require("lowering")
    if recipe.level is Level.PASSES:
        patches["fx_graph_cache"] = False
        inner = _stopping_before_kernels(inner)
    elif apart:
        patches |= taps.SETTINGS_APART
        inner = taps.with_kernels_apart(inner)

    def compile_one(*args: Any, **kwargs: Any) -> Any:
        # A backward graph is compiled when it is first needed, long after `build` has returned.
        with contextlib.nullcontext() if building else _applying_recipe(recipe):
            return inner(*args, **kwargs)

    building = True
    try:
        with _applying_recipe(recipe), aot_config.patch(enable_autograd_cache=False):
            if recipe.level in _BACKENDS:
                with torch._inductor.config.patch(patches):
                    return lookup_backend(_BACKENDS[recipe.level])(module, inputs)
            options = options | {"config_patches": patches, "inner_compile": compile_one}
            built: Call = compile_graph(module, inputs, **options)
            return built
    finally:
        building = False


def decompositions() -> dict[Any, Call]:
    """Return Inductor's decomposition table: the function that AOTAutograd traces in each operator's place."""
    return dict(decomposition.select_decomp_table())


def with_backward_at_once() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a backward graph is compiled with its forward graph, and not when it first runs."""
    patch: contextlib.AbstractContextManager[Any] = aot_config.patch(force_non_lazy_backward_lowering=True)
    return patch


def inductor_settings(recipe: Recipe) -> dict[str, Any]:
    return {name.removeprefix(INDUCTOR): value for name, value in recipe.settings if name.startswith(INDUCTOR)}


@contextlib.contextmanager
def other_settings(recipe: Recipe) -> Iterator[None]:
    """Apply the recipe's settings other than Inductor's. Some of them, such as TF32, are read while the graph runs."""
    with contextlib.ExitStack() as stack:
        for name, value in recipe.settings:
            if not name.startswith(INDUCTOR):
                stack.enter_context(settings.assigned(name, value))
        yield


@contextlib.contextmanager
def _applying_recipe(recipe: Recipe) -> Iterator[None]:
    with other_settings(recipe), passes.skipping(recipe.skipped), _falling_back(recipe.fallbacks):
        yield


@contextlib.contextmanager
def _falling_back(names: frozenset[str]) -> Iterator[None]:
    if not names:
        yield
        return
    tables: list[Any] = [decomposition.decompositions, decomposition.fast_random_decomps(), lowering.lowerings]
    tables += [lowering.fallbacks, lowering.needs_realized_inputs]
    before = [table.copy() for table in tables]
    try:
        for name in names:
            for op in dispatch.overloads_of(name):
                for table in tables[:2]:
                    table.pop(op, None)
            lowering.make_fallback(op.overloadpacket, warn=False, override_decomp=True)
        yield
    finally:
        for table, contents in zip(tables, before, strict=True):
            table.clear()
            table.update(contents)


class _ReachedLowering(BaseException):
    """Stops a build just before lowering. It is not an Exception, which Inductor would report as its own failure."""


def _stopping_before_kernels(inner: Call) -> Call:
    def stop(_: Call, args: tuple[Any, ...], __: dict[str, Any]) -> Any:
        raise _ReachedLowering(args[0].module)

    def compile_passes(*args: Any, **kwargs: Any) -> Any:
        try:
            with redirected({graph.GraphLowering.run: stop}):
                return inner(*args, **kwargs)
        except _ReachedLowering as reached:
            return passes.noting_inputs(reached.args[0], taps.interpreted(reached.args[0]))

    return compile_passes
