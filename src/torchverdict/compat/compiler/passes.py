"""Inductor's graph passes and patterns: notes which change a graph, keeps what they made, or leaves some out."""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import pattern_matcher
from torch.fx.passes import graph_transform_observer

from torchverdict.compat import probes
from torchverdict.compat.compiler.history import History
from torchverdict.compat.redirect import Call, redirected
from torchverdict.context import holding

_ENTRIES = ("GraphPatternEntry", "LoweringPatternEntry", "ReplacementPatternEntry")
# These turn higher-order operators into something that can run at all.
_INDISPENSABLE = ("decompose_", "fix_auto_functionalized")

_fired: ContextVar[list[str] | None] = ContextVar("fired", default=None)
_history: ContextVar[History | None] = ContextVar("history", default=None)


def noting() -> contextlib.AbstractContextManager[Any]:
    """Collect "pass NAME" or "pattern NAME", in order, for each one that changes a graph built from a recipe."""
    return holding(_fired, [])


def keeping(history: History) -> contextlib.AbstractContextManager[Any]:
    """Record in `history` the result of each pass on a graph that is built from a recipe.

    Patterns whose replacement only Inductor can run are left out, so that every version can be evaluated.
    """
    return holding(_history, history)


def noting_inputs(module: torch.fx.GraphModule, run: Call) -> Call:
    """Wrap the function that runs a graph after its last pass, so that the current history, if any, gets its inputs."""
    if (history := _history.get()) is None:
        return run
    history.add(module, "")

    @functools.wraps(run)
    def run_noted(inputs: list[Any]) -> Any:
        history.add_inputs(module, inputs)
        return run(inputs)

    return run_noted


def is_custom(name: str) -> bool:
    """Tell whether this names one of Inductor's hooks for custom passes, such as post_grad_custom_post_pass."""
    return name.startswith("pass ") and "custom" in name.split()[1].split("_")


def skipping(skipped: frozenset[str]) -> contextlib.AbstractContextManager[Any]:
    fired, history = _fired.get(), _history.get()
    # Patterns are found by passes, and may run passes on their replacements. Only the pattern is named.
    patterns_applied = depth = 0

    def note(name: str) -> None:
        if fired is not None and name not in fired:
            fired.append(name)

    def on_pass(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observer = args[0]
        name = f"pass {observer.passname}"
        if history and not depth:
            history.add(observer.gm, "")
            result = original(*args, **kwargs)
            history.add(result if isinstance(result, torch.fx.GraphModule) else observer.gm, name)
            return result
        if depth or observer.passname.startswith(_INDISPENSABLE):
            return original(*args, **kwargs)
        if name in skipped:
            return None
        before = _structure(observer.gm), patterns_applied
        result = original(*args, **kwargs)
        if patterns_applied == before[1] and _structure(observer.gm) != before[0]:
            note(name)
        return result

    def on_pattern(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal patterns_applied, depth
        name = f"pattern {_pattern_name(args[0])}"
        if name in skipped or (history and isinstance(args[0], pattern_matcher.LoweringPatternEntry)):
            return None
        if history and not depth:
            history.add_match(name, args[1].nodes)
        graph = args[2]
        before = list(graph.nodes)
        depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            depth -= 1
            if list(graph.nodes) != before:
                patterns_applied += 1
                note(name)

    if not skipped and ((fired is None and history is None) or probes.missing("named_passes")):
        return contextlib.nullcontext()
    probes.require("named_passes")
    observer = graph_transform_observer.GraphTransformObserver
    patterns = {getattr(pattern_matcher, entry).apply: on_pattern for entry in _ENTRIES}
    return redirected({observer.apply_gm_pass: on_pass, observer.apply_graph_pass: on_pass, **patterns})


def _pattern_name(entry: Any) -> str:
    handler = getattr(entry, "handler", None)
    name = getattr(entry, "pattern_name", None) or getattr(handler, "__name__", None)
    return str(name or f"replacing {getattr(entry.pattern, 'fns', ['a subgraph'])[0]}")


def _structure(module: torch.fx.GraphModule) -> set[tuple[Any, ...]]:
    return {(node, node.target, *node.all_input_nodes) for node in module.graph.nodes}
