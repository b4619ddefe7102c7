"""Code that is compiled before it is called, and then called without the function that `torch.compile` returns."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import aot_compile, convert_frame
from torch.utils.weak import WeakIdKeyDictionary

from torchverdict.candidates.candidate import candidate_named
from torchverdict.compat.capture.dynamo import Compiled, as_one_graph
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.reasons import Refusal
from torchverdict.user_code import calling_line

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def intercept(
    redirects: Redirects, for_function: Callable[[Compiled], Handler], for_graph: Callable[[bool], Handler]
) -> None:
    """Reroute the functions of `aot_compile` and `load_compiled_function`."""
    handlers: Any = WeakIdKeyDictionary()
    # Each source file's globals. A saved function has only those that its compiled form reads.
    namespaces: dict[str, dict[str, Any]] = {}

    def on_compile(original: Call, args: Args, kwargs: Kwargs) -> Any:
        function = original(*args, **kwargs)
        source, _ = convert_frame.get_traced_fn(args[0] if args else kwargs["model"])
        namespaces[source.__code__.co_filename] = source.__globals__
        # Inductor's graph has been kept as it was compiled, and reports its own runs.
        if candidate_named(function._artifacts.backend_name).has_kernels:
            handlers[function] = for_function(_as_compiled(function, source.__globals__))
        return function

    def on_call(original: Call, args: Args, kwargs: Kwargs) -> Any:
        if (function := args[0]) not in handlers:
            file = function._artifacts.original_code.co_filename
            compiled = _as_compiled(function, namespaces.get(file) or _namespace_of(file))
            handlers[function] = as_one_graph(for_function(compiled), for_graph(False))
        return handlers[function](functools.partial(original, function), args[1:], kwargs)

    redirects.add(aot_compile.aot_compile_fullgraph, on_compile)
    redirects.add(aot_compile.AOTCompiledFunction.__call__, on_call)


def _as_compiled(function: Any, namespace: dict[str, Any] | None) -> Compiled:
    artifacts = function._artifacts
    code, environment = artifacts.original_code, artifacts.runtime_env
    eager = types.FunctionType(code, namespace or {}, code.co_name, environment.argdefs, environment.closure)
    eager.__kwdefaults__ = getattr(environment, "kwdefaults", None)
    refusal = None if namespace else Refusal.UNKNOWN_SOURCE(file=code.co_filename)
    keywords = {"fullgraph": True} if candidate_named(artifacts.backend_name).has_kernels else None
    options = {"backend": artifacts.backend_name}
    return Compiled(
        eager, options, calling_line(), refusal=lambda *_: refusal, keywords=keywords, has_source=not refusal
    )


def _namespace_of(file: str) -> dict[str, Any] | None:
    for module in list(sys.modules.values()):
        with contextlib.suppress(TypeError):  # the entry is not a module
            if vars(module).get("__file__") == file:
                return vars(module)
    return None
