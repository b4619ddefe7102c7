"""Keeps what the backend was given, so that the user's own compiled function can run with its graphs built another way.

Calling the same function again, rather than compiling a copy, keeps Dynamo's guards and call history in the picture.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._guards import CompileContext, TracingContext, tracing
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchverdict.candidates.candidate import DEFAULT, Candidate, candidate_named
from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe, Variant
from torchverdict.compat.compiler import builds, taps
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.compat.runtime import settings
from torchverdict.context import holding

# A listener may return a function, which is then called with the graph's results.
Listener = Callable[["Graph", tuple[Any, ...]], Callable[[Any], None] | None]

_variant: ContextVar[Variant | None] = ContextVar("variant", default=None)
_recipe: ContextVar[Recipe | None] = ContextVar("recipe", default=None)
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_every_backend: ContextVar[bool] = ContextVar("every_backend", default=False)
_diversion: ContextVar[Callable[["Graph", tuple[Any, ...]], Any] | None] = ContextVar("diversion", default=None)
_compiling: ContextVar[bool] = ContextVar("compiling", default=False)

# The recipe for graphs that Dynamo traces again, so that they can be tapped.
TAPPABLE = Recipe(settings=tuple((INDUCTOR + name, value) for name, value in taps.SETTINGS.items()))


class _CannotCopy(Exception):
    pass


class Graph:
    """A compiled graph that stands in for the result of `compile_fx`, and can be rebuilt in other ways."""

    candidate: Candidate = DEFAULT

    def __init__(self, compile_graph: Call, module: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> None:
        changed, patches = settings.changed_in(INDUCTOR), options.get("config_patches") or {}
        try:
            self.module = copy_graph(module)
        except Exception as error:
            raise _CannotCopy(f"a graph could not be copied ({type(error).__name__})") from error
        # The Inductor settings that are not at their default, and what `torch.compile` needs for an equal build.
        self.settings = {name.removeprefix(INDUCTOR): value for name, value in changed.items()} | patches
        self.compile_options: dict[str, Any] = {"options": self.settings}
        self.runs = 0
        self._compile, self._options = compile_graph, options | {"config_patches": self.settings}
        self._recipe = _recipe.get()
        # Not the whole context: it owns captured tracebacks, and torch can deadlock when it frees one with a graph.
        self._fake_mode = getattr(TracingContext.try_get(), "fake_mode", None)
        self._symbolic_inputs = self._fake(inputs) if any(isinstance(x, torch.SymInt) for x in inputs) else None
        hits = _cache_hits()
        # The example inputs, if the backend raised.
        self.failed_on: list[Any] | None = None
        # Its forward and backward graphs that came from a cache, and so without notes on their kernels.
        self._cached: list[taps.Loaded] = []
        try:
            with taps.noting_loads() as loads:
                if self._recipe is None:
                    self.real: Call = compile_graph(module, inputs, **options)
                else:
                    self.real = self._build(module, inputs, Variant(), self._options)
        except Exception:  # raised again after the listeners have had the chance to save a case
            self.failed_on = [each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs]
            for listener in _listeners.get():
                listener(self, tuple(self.failed_on))
            raise
        self.came_from_cache = _cache_hits() > hits
        self._cached = [each for each in loads if each.graph is None and self.came_from_cache]
        self._variants = {Variant(): self.real}

    @property
    def draws_like_eager(self) -> bool:
        recipe = self._recipe or Recipe()
        changed = self.settings | builds.inductor_settings(recipe)
        return recipe.level <= Level.AOT or self.candidate.draws_like_eager(changed)

    def _fake(self, inputs: list[Any]) -> list[Any] | None:
        if self._fake_mode is None:
            return None
        placeholders = self.module.graph.find_nodes(op="placeholder")
        return [node.meta.get("example_value", value) for node, value in zip(placeholders, inputs, strict=True)]

    def make_tappable(self, args: tuple[Any, ...]) -> None:
        """Compile a graph that came from a cache once more, only to get the notes needed to tap the cached kernels."""
        cached, self._cached = self._cached, []
        if not cached:
            return
        has_backward = any(each.is_backward for each in cached)
        with (
            taps.noting_loads() as rebuilt,
            builds.with_backward_at_once() if has_backward else contextlib.nullcontext(),
        ):
            self._rebuild(list(args), Variant(anew=True))
        for old, new in itertools.product(cached, rebuilt):
            if new.graph and old.is_backward == new.is_backward:
                old.recognise(new.graph)

    def run(self, *args: Any) -> Any:
        waiting = [listener(self, args) for listener in _listeners.get()]
        results = self._run(args)
        for on_results in filter(None, waiting):
            on_results(results)
        return results

    def _run(self, args: tuple[Any, ...]) -> Any:
        if (variant := _variant.get()) is None:
            self.runs += 1
            return self.real(*args)
        if variant.recipe is None and self.draws_like_eager:
            variant = dataclasses.replace(variant, eager_random=False)
        if variant not in self._variants:
            self._variants[variant] = self._rebuild(list(args), variant)
        with builds.other_settings(variant.recipe or Recipe()):
            return self._variants[variant](*args)

    def built_alone(self, inputs: Sequence[Any], recipe: Recipe, part: torch.fx.GraphModule | None = None) -> Call:
        """Compile this graph again without Dynamo, or compile `part` under its settings for these exact sizes."""
        return self._rebuild(list(inputs), Variant(recipe=recipe, anew=True), part)

    def _rebuild(self, inputs: list[Any], variant: Variant, part: torch.fx.GraphModule | None = None) -> Call:
        needed = taps.SETTINGS if variant.anew else {"triton.cudagraphs": False}
        if variant == Variant(anew=True):
            # CUDA graphs stay on, to get the program's code with the same partitions. A twin never replays them.
            needed = {"cpp_wrapper": False}
        options = self._options | {"config_patches": self.settings | needed}
        if self._symbolic_inputs is None or part:
            fake_mode = FakeTensorMode(shape_env=ShapeEnv())
            options = options | {"ignore_shape_env": True}
        else:
            assert self._fake_mode is not None
            fake_mode = self._fake_mode
            inputs = [_refake(fake_mode, value) for value in self._symbolic_inputs]
        with (
            holding(_compiling, True),
            torch.utils._python_dispatch._disable_current_modes(),
            torch.random.fork_rng(devices=[]),
            tracing(TracingContext(fake_mode)),
        ):
            return self._build(copy_graph(part or self.module), inputs, variant, options)

    def _build(
        self, module: torch.fx.GraphModule, inputs: list[Any], variant: Variant, options: dict[str, Any]
    ) -> Call:
        recipe = variant.recipe or self._recipe or Recipe()
        if variant.eager_random:
            recipe |= Recipe(settings=((f"{INDUCTOR}fallback_random", True),))
        if variant.anew:
            # A trial's recipe turns the cache on, which would return the same graph without notes on its kernels.
            recipe |= Recipe(settings=((f"{INDUCTOR}fx_graph_cache", False),))
        return builds.build(self._compile, module, inputs, options, recipe, variant.tapped)


class ForeignGraph(Graph):
    """A graph of a backend other than Inductor. If that calls Inductor in turn, the inner graph follows the recipe."""

    def __init__(self, original: Call, wrapper: Any, module: torch.fx.GraphModule, inputs: list[Any]) -> None:
        self.candidate = candidate_named(wrapper.compiler_name)
        super().__init__(lambda module, inputs, **_: original(wrapper, module, inputs), module, inputs)
        self.compile_options = {"backend": wrapper.compiler_fn, **wrapper.kwargs}

    def _rebuild(self, inputs: list[Any], variant: Variant, part: torch.fx.GraphModule | None = None) -> Call:
        return self.real if variant.recipe is None else super()._rebuild(inputs, variant, part)


def _cache_hits() -> int:
    return int(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"])


def _refake(fake_mode: FakeTensorMode, value: Any) -> Any:
    return fake_mode.from_tensor(value, static_shapes=True) if isinstance(value, torch.Tensor) else value


def copy_graph(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Return a copy that shares parameters and constants, since Inductor rewrites the graph that it is given."""
    copied = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    # AOTAutograd identifies weights by these, which decides what it saves for the backward pass, and so the kernels.
    if hasattr(module, "_param_name_to_source"):
        copied._param_name_to_source = module._param_name_to_source
        copied.meta |= module.meta
        for old, new in zip(*(each.graph.find_nodes(op="placeholder") for each in (module, copied)), strict=True):
            new._dynamo_source = getattr(old, "_dynamo_source", None)
    return copied


def _runner(graph: Graph) -> Call:
    def run(*inputs: Any) -> Any:
        if (diversion := _diversion.get()) is None:
            return graph.run(*inputs)
        with holding(_diversion, None):
            return diversion(graph, inputs)

    # Dynamo's own attributes would tell it to look through this wrapper.
    attributes = getattr(graph.real, "__dict__", {})
    vars(run).update({name: value for name, value in attributes.items() if not name.startswith("_torchdynamo")})
    return run


def keep_graphs(
    redirects: Redirects,
    guard: Callable[[], contextlib.AbstractContextManager[None]],
    for_lone_graph: Callable[[Graph], Handler],
) -> None:
    """Keep the graphs that are compiled from now on. A failure to keep one is raised inside `guard`.

    A graph that Dynamo did not ask for is called by the program itself, and goes to the handler from `for_lone_graph`.
    """

    def kept(make: Callable[[], Graph], compile_plainly: Call) -> Any:
        try:
            run = _runner(graph := make())
            if CompileContext.try_get() is None:
                redirects.add(run, for_lone_graph(graph))
            return run
        except _CannotCopy:
            with guard():
                raise
        # The compiler has not been called yet, and the program still needs its graph.
        return compile_plainly()

    def on_compile(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # compile_fx calls itself, and AOTInductor calls it.
        if _compiling.get() or len(args) != 2 or V.aot_compilation is True:
            return original(*args, **kwargs)
        with holding(_compiling, True):
            return kept(functools.partial(Graph, original, *args, **kwargs), lambda: original(*args, **kwargs))

    def on_other_backend(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_wanted = _every_backend.get() or settings.is_stock_backend(args[0].compiler_name)
        if _compiling.get() or kwargs or not is_wanted:
            return original(*args, **kwargs)
        return kept(functools.partial(ForeignGraph, original, *args), lambda: original(*args))

    redirects.add(compile_fx.compile_fx, on_compile)
    redirects.add(torch._TorchCompileWrapper.__call__, on_other_backend)


def keeping_every_backend() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which graphs of the program's own backends are kept too. They are otherwise left alone."""
    return holding(_every_backend, True)


def building(recipe: Recipe | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the graphs that Dynamo hands over are built from `recipe`."""
    return holding(_recipe, recipe)


@contextlib.contextmanager
def running(variant: Variant) -> Iterator[None]:
    """Make compiled functions run this variant of their graphs. They pick among their existing graphs as usual."""
    with holding(_variant, variant), torch.compiler.set_stance("eager_on_recompile"):
        yield


def listening(listener: Listener) -> contextlib.AbstractContextManager[Any]:
    """Call `listener` with each graph and its arguments just before the graph runs, or when it fails to compile."""
    return holding(_listeners, (*_listeners.get(), listener))


def diverting(diversion: Callable[[Graph, tuple[Any, ...]], Any]) -> contextlib.AbstractContextManager[Any]:
    """Call `diversion`, with the graph and its arguments, in place of each graph that Dynamo runs."""
    return holding(_diversion, diversion)


def is_rerun() -> bool:
    return _variant.get() is not None


def is_followed() -> bool:
    """Tell whether a rerun or a listener needs to know which graphs run now."""
    return is_rerun() or bool(_listeners.get())
