"""Waits, without importing torch, for the moment when a program first compiles something."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchverdict.compat import probes


def on_first_compile(callback: Callable[[], None]) -> None:
    def arm(eval_frame: ModuleType) -> None:
        context = eval_frame.OptimizeContext
        initialise = context.__init__

        def initialise_after_callback(*args: Any, **kwargs: Any) -> None:
            context.__init__ = initialise
            callback()
            initialise(*args, **kwargs)

        context.__init__ = initialise_after_callback

    after_import("torch", lambda torch: probes.verify_version(torch.__version__))
    after_import("torch._dynamo.eval_frame", arm)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            self._action(module)

        loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
