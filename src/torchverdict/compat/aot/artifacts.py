"""Follows an FX graph through `standalone_compile` and a file, so that the loaded artifact can be compared with it."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import CompiledArtifact
from torch._inductor.standalone_compile import AOTCompiledArtifact, CacheCompiledArtifact
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from torchverdict.compat.aot import lone_graphs
from torchverdict.compat.capture.dynamo import Compiled, as_one_graph
from torchverdict.compat.compiler import inductor
from torchverdict.compat.redirect import Call, Handler, Redirects

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_graphs: Any = WeakIdKeyDictionary()
# The graphs of saved artifacts, keyed by contents because the files may be moved.
_saved: dict[object, GraphModule] = {}


def intercept(
    redirects: Redirects, for_function: Callable[[Compiled], Handler], for_graph: Callable[[bool], Handler]
) -> None:
    handlers: Any = WeakIdKeyDictionary()

    def on_load(original: Call, args: Args, kwargs: Kwargs) -> Any:
        artifact = original(*args, **kwargs)
        if (graph := _saved.get(_key_of(kwargs["path"]))) is not None:
            compiled = lone_graphs.as_compiled(graph, can_trace_anew=True)
            handlers[artifact] = lone_graphs.handler(graph, as_one_graph(for_function(compiled), for_graph(False)))
        return artifact

    def on_call(original: Call, args: Args, kwargs: Kwargs) -> Any:
        if args[0] not in handlers:
            return original(*args, **kwargs)
        return handlers[args[0]](functools.partial(original, args[0]), args[1:], kwargs)

    redirects.add(torch._inductor.standalone_compile, _on_compile)
    redirects.add(CompiledArtifact.load, on_load)
    for kind in AOTCompiledArtifact, CacheCompiledArtifact:
        redirects.add(kind.save, _on_save)
        redirects.add(kind.__call__, on_call)


def _key_of(path: Any) -> object:
    """Return the hash of a file, or the names of the graphs in a folder, which are hashes themselves."""
    if Path(path).is_dir():
        return frozenset(each.name for each in Path(path).glob("aotautograd/*"))
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _on_compile(original: Call, args: Args, kwargs: Kwargs) -> Any:
    graph, copied = args[0] if args else kwargs["gm"], None
    # An artifact keeps the weights that it was saved with. Without a copy of its graph it counts as unknown.
    with contextlib.suppress(Exception):
        copied = None if graph.state_dict() else inductor.copy_graph(graph)
    artifact = original(*args, **kwargs)
    if copied is not None:
        _graphs[artifact] = copied
    return artifact


def _on_save(original: Call, args: Args, kwargs: Kwargs) -> None:
    original(*args, **kwargs)
    if args[0] in _graphs:
        _saved[_key_of(kwargs["path"])] = _graphs[args[0]]
