"""Waits, without importing torch, for the moment when a program first compiles something.

Every Python process of a watched job loads this file as it starts, so it imports little, and none of torchverdict.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module, the function that a program calls first when it compiles, exports, or loads compiled code.
_ENTRY_POINTS = {
    "torch._dynamo.eval_frame": "OptimizeContext.__init__",
    "torch.export": "export",
    "torch.export.pt2_archive._package": "AOTICompiledModel.__init__",
    "torch._export": "aot_load",
    "torch._inductor": "aoti_compile_and_package",
    "torch._inductor.compile_fx": "compile_fx",
    "torch._inductor.output_code": "CompiledFxGraph.post_compile",
}


def on_first_compile(callback: Callable[[], None]) -> None:
    waiting = [callback]
    undo_patches: list[Callable[[], None]] = []

    def patch_entry_point(path: str, module: ModuleType) -> None:
        *outer, name = path.split(".")
        owner = functools.reduce(getattr, outer, module)
        if not waiting or (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def after_callback(*args: Any, **kwargs: Any) -> Any:
            while undo_patches:
                undo_patches.pop()()
            while waiting:
                waiting.pop()()
            return original(*args, **kwargs)

        def undo() -> None:
            if getattr(owner, name) is after_callback:
                setattr(owner, name, original)

        setattr(owner, name, after_callback)
        undo_patches.append(undo)

    for module, path in _ENTRY_POINTS.items():
        after_import(module, functools.partial(patch_entry_point, path))


def before_torch_save(callback: Callable[[object], None]) -> None:
    """Call `callback` with each file that `torch.save` is about to write.

    `torch.save` opens its files in C++, which raises no audit event.
    """

    def patch(serialization: Any) -> None:
        original = serialization._open_zipfile_writer

        def announced(file: object) -> Any:
            callback(file)
            return original(file)

        serialization._open_zipfile_writer = announced

    after_import("torch.serialization", patch)


def is_compilers_helper(words: list[str]) -> bool:
    """Tell whether a command line is one that Inductor starts, to compile kernels or to probe the CPU."""
    return any("/torch/_inductor/" in word or "cdll.LoadLibrary(" in word for word in words)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self._action(module)

        loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
