"""Follows a module through `torch.export` into an AOTInductor package, so that the two can be compared."""

import contextlib
import functools
import hashlib
import io
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.package import package
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import AOTICompiledModel

from torchverdict.compat.aot.exported import Args, Exported, Kwargs, with_own_containers
from torchverdict.compat.capture.dynamo import Compiled, as_one_graph
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Reason, Refusal
from torchverdict.results import Source
from torchverdict.user_code import calling_line, describe_error

_OPTIONS = {"backend": "aotinductor"}
# What a package was made from, or why it cannot be checked, and the line that made it.
Made = tuple[Exported | Reason, Source | None]

# Each program's module and the text of its graph. Once the graph is edited, the module is no reference for it.
_modules: weakref.WeakKeyDictionary[ExportedProgram, tuple[torch.nn.Module, str]] = weakref.WeakKeyDictionary()
# Keyed by contents, since a package may be moved, or never be a file.
_made: dict[object, Made] = {}
_loaded: weakref.WeakKeyDictionary[AOTICompiledModel, Made] = weakref.WeakKeyDictionary()


def intercept(
    redirects: Redirects,
    for_function: Callable[[Compiled], Handler],
    for_graph: Callable[[bool], Handler],
    unwatched: Callable[[], contextlib.AbstractContextManager[Any]],
) -> None:
    """Reroute the functions that export, package, load and call AOTInductor models.

    Tracing calls compiled functions of its own, so it runs inside `unwatched`.
    """
    handlers: weakref.WeakKeyDictionary[AOTICompiledModel, Handler] = weakref.WeakKeyDictionary()

    def on_export(original: Call, args: Args, kwargs: Kwargs) -> Any:
        with unwatched():
            program = original(*args, **kwargs)
        with contextlib.suppress(Exception):  # it cannot be copied, so the exported program will stand for it
            _modules[program] = with_own_containers(args[0] if args else kwargs["mod"]), str(program.graph)
        return program

    def on_package(original: Call, args: Args, kwargs: Kwargs) -> Any:
        exported = _exported(args[0] if args else kwargs["exported_program"], kwargs.get("inductor_configs") or {})
        with unwatched():
            file = original(*args, **kwargs)
        if contents := _contents_of(file):
            _made[contents] = exported, calling_line()
        return file

    def on_new_weights(original: Call, args: Args, kwargs: Kwargs) -> Any:
        _loaded[args[0]] = Refusal.NEW_WEIGHTS(), calling_line()
        handlers.pop(args[0], None)
        return original(*args, **kwargs)

    def on_call(original: Call, args: Args, kwargs: Kwargs) -> Any:
        if (model := args[0]) not in handlers:
            made = _loaded.get(model, (Refusal.UNKNOWN_PACKAGE(name="that was loaded earlier"), None))
            handlers[model] = _handler(*made, for_function, for_graph(True))
        return handlers[model](functools.partial(original, model), args[1:], kwargs)

    def on_library(original: Call, args: Args, kwargs: Kwargs) -> Any:
        function, name = original(*args, **kwargs), str(args[0] if args else kwargs["so_path"])
        made = _made.get(_hash_of(name), (Refusal.UNKNOWN_PACKAGE(name=name), calling_line()))
        redirects.add(function, _handler(*made, for_function, for_graph(True)))
        return function

    def on_library_build(original: Call, args: Args, kwargs: Kwargs) -> Any:
        given = dict(zip(("gm", "args", "kwargs"), args, strict=False)) | kwargs
        options, program = dict(given.get("options") or {}), None
        if not options.get("aot_inductor.package"):
            # Compiling rewrites the graph. If it cannot be exported first, the library counts as unknown.
            with contextlib.suppress(Exception):
                program = torch.export.export(with_own_containers(given["gm"]), given["args"], given.get("kwargs"))
        exported = program and _exported(program, options)
        with unwatched():
            path = original(*args, **kwargs)
        if exported and isinstance(path, str):
            _made[_hash_of(path)] = exported, calling_line()
        return path

    if load_library := getattr(torch._export, "aot_load", None):
        redirects.add(load_library, on_library)
        redirects.add(torch._inductor.aot_compile, on_library_build)
    redirects.add(torch.export.export, on_export)
    redirects.add(ExportedProgram.run_decompositions, _on_decompositions)
    redirects.add(torch._inductor.aoti_compile_and_package, on_package)
    redirects.add(package.load_package, _on_load)
    redirects.add(AOTICompiledModel.__call__, on_call)
    redirects.add(AOTICompiledModel.load_constants, on_new_weights)


def _handler(
    exported: Exported | Reason, made_at: Source | None, for_function: Callable[[Compiled], Handler], on_graph: Handler
) -> Handler:
    if isinstance(exported, Reason):
        return for_function(Compiled(_Unknown(), _OPTIONS, made_at, refusal=lambda *_: exported, has_source=False))
    on_call = for_function(Compiled(exported.in_eager_mode, _OPTIONS, made_at, exported.module, exported.refusal))
    return as_one_graph(on_call, lambda real, args, kwargs: on_graph(exported.run, (real, *args), kwargs))


class _Unknown:
    __name__ = "AOTInductor package"

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise CannotRepeat(Refusal.UNKNOWN_PACKAGE(name="that it calls"))


def _on_load(original: Call, args: Args, kwargs: Kwargs) -> Any:
    model, file = original(*args, **kwargs), args[0] if args else kwargs["path"]
    unknown = Refusal.UNKNOWN_PACKAGE(name="in memory" if isinstance(file, io.IOBase) else str(file))
    _loaded[model] = _made.get(_contents_of(file), (unknown, calling_line()))
    return model


def _on_decompositions(original: Call, args: Args, kwargs: Kwargs) -> Any:
    module, program = _module_of(args[0]), original(*args, **kwargs)
    if module is not None:
        _modules[program] = module, str(program.graph)
    return program


def _module_of(program: ExportedProgram) -> torch.nn.Module | None:
    module, text = _modules.get(program, (None, ""))
    return module if text == str(program.graph) else None


def _exported(program: ExportedProgram, options: dict[str, Any]) -> Exported | Reason:
    try:
        module = _module_of(program)
        return Exported(program, program.module() if module is None else module, options)
    except CannotRepeat as refusal:
        return refusal.reason
    except Exception as error:
        return Refusal.FAILED(error=describe_error(error))


def _hash_of(library: str) -> bytes:
    return hashlib.sha256(Path(library).read_bytes()).digest()


def _contents_of(file: Any) -> object:
    with contextlib.ExitStack() as stack:
        if isinstance(file, io.IOBase):
            stack.callback(file.seek, file.tell())
        try:
            entries = stack.enter_context(zipfile.ZipFile(file)).infolist()
        except (OSError, zipfile.BadZipFile):
            return None  # an unpacked folder, say
        return tuple((each.filename, each.file_size, each.CRC) for each in entries)
