"""Reroutes calls of a Python function without replacing the function object.

Rebinding a name would miss every reference taken earlier: `from x import f`, and functions compiled before `watch()`
began. It would also change identities that Dynamo relies on to unwrap nested compiled functions. So the function
keeps its identity and gets new code, which hands the call to a handler.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code

from torchverdict.user_code import GENERATED_FILE

Call = Callable[..., Any]
# Receives the original function and the arguments. Dynamo never traces a handler.
Handler = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]

_ROUTE = "_torchverdict_route"


class Redirects:
    """A set of rerouted functions, which `undo` restores together."""

    def __init__(self) -> None:
        self._originals: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()

    def add(self, function: Any, handler: Handler) -> None:
        if function in self._originals:
            return
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        original = types.FunctionType(code, function.__globals__, function.__name__, defaults, function.__closure__)
        original.__kwdefaults__ = keywords
        self._originals[function] = code, defaults, keywords
        function.__code__ = _trampoline(len(code.co_freevars))
        function.__defaults__ = None
        function.__kwdefaults__ = {_ROUTE: types.MethodType(_route, (handler, original))}

    def undo(self) -> None:
        for function, original in list(self._originals.items()):
            function.__code__, function.__defaults__, function.__kwdefaults__ = original
        self._originals.clear()


@contextlib.contextmanager
def redirected(handlers: dict[Any, Handler]) -> Iterator[Redirects]:
    redirects = Redirects()
    try:
        for function, handler in handlers.items():
            redirects.add(function, handler)
        yield redirects
    finally:
        redirects.undo()


def _route(target: tuple[Handler, Call], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler, original = target
    tracer = set_eval_frame(None)
    try:
        return handler(original if tracer is None else functools.partial(_resume, tracer, original), args, kwargs)
    finally:
        set_eval_frame(tracer)


def _resume(tracer: Any, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    set_eval_frame(tracer)
    try:
        return original(*args, **kwargs)
    finally:
        set_eval_frame(None)


def untraced(function: Call) -> Call:
    """Wrap a callback that torch calls inside a compiled function, so that Dynamo does not trace it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        tracer = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(tracer)

    skip_code(run.__code__)
    return run


def never_traced(function: Call) -> Call:
    """Keep Dynamo out of the function itself, but not out of those that it calls.

    This is for functions that are called too often to pay for `untraced`.
    """
    skip_code(function.__code__)
    return function


skip_code(_route.__code__)


@functools.cache
def _trampoline(free_variables: int) -> types.CodeType:
    """Return code that forwards a call to its handler and has this many free variables.

    Python only accepts new code for a function if it has as many free variables as the old.
    """
    names = ", ".join(f"v{n}" for n in range(free_variables))
    source = (
        f"def enclose({names}):\n"
        f"    def redirected(*args, {_ROUTE}, **kwargs):\n"
        f"        return {_ROUTE}(args, kwargs)\n"
        f"        [{names}]\n"
        f"    return redirected\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, GENERATED_FILE, "exec"), namespace)
    code: types.CodeType = namespace["enclose"](*[None] * free_variables).__code__
    skip_code(code)
    return code
