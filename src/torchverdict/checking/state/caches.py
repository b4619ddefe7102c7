"""Functions under `functools.lru_cache`: what their caches hold, and stand-ins that leave those as they are."""

import functools
import gc
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torchverdict.compat.redirect import Call, redirected

CACHED_FUNCTION: Any = type(functools.lru_cache(abs))


class Caches(Enum):
    """Which `lru_cache` caches a twin uses. Dynamo's guards accept only the real functions."""

    REAL = auto()
    COPIED = auto()
    EMPTY = auto()


@dataclass
class CachedCall:
    """A call that a twin made to a cached function, with the twin's own arguments and result."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # The program's cache already held this result.
    was_known: bool


class _Miss(BaseException):
    pass


def held_by(function: Any) -> list[Any]:
    """Return what a function's cache holds, which only the garbage collector can tell.

    For a bounded cache, that includes the keys.
    """
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    cache = next(each for each in reversed(held) if type(each) is dict)
    is_bounded = function.cache_parameters()["maxsize"] is not None
    return [each for each in held if each is not cache] if is_bounded else list(cache.values())


def uses_of(function: Any) -> int:
    info = function.cache_info()
    return int(info.hits + info.misses)


def private_cache(
    function: Any, stand_in: Callable[[Any], Any], original: Callable[[Any], Any], calls: list[CachedCall] | None
) -> Call:
    """Return the function with a private cache, which starts with the real entries unless `calls` is None."""
    if not isinstance(function.__wrapped__, types.FunctionType):
        # A call of a builtin cannot be stopped, so there is no looking into the real cache.
        look_up: Call = _miss
    else:
        look_up = functools.partial(_look_up, function)

    @functools.wraps(function.__wrapped__)
    def call(*args: Any, **kwargs: Any) -> Any:
        if calls is None:
            return function.__wrapped__(*args, **kwargs)
        try:
            known, result = True, stand_in(look_up(*map(original, args), **{k: original(v) for k, v in kwargs.items()}))
        except _Miss:
            known, result = False, function.__wrapped__(*args, **kwargs)
        calls.append(CachedCall(function, args, kwargs, result, known))
        return result

    private: Call = functools.lru_cache(**function.cache_parameters())(call)
    return private


def _miss(*_: Any, **__: Any) -> None:
    raise _Miss


def _look_up(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result in the real cache, or raise _Miss. A miss adds no entry, since the call raises."""
    thread = threading.get_ident()

    def on_call(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _miss() if threading.get_ident() == thread else original(*args, **kwargs)

    with redirected({function.__wrapped__: on_call}):
        return function(*args, **kwargs)
