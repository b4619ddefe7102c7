"""The global settings of torch that a call may change and fail to restore."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

State = dict[str, Any]
_NESTING = "the number of open autocast blocks"


def _nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_nesting(wanted: int) -> None:
    while (now := _nesting()) != wanted:
        (torch.autocast_increment_nesting if now < wanted else torch.autocast_decrement_nesting)()


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    _NESTING: (_nesting, _set_nesting),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the deterministic debug mode": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "the state of __torch_function__": (torch._C._get_torch_function_state, torch._C._set_torch_function_state),  # type: ignore[attr-defined]
    "cudnn.enabled": _flag(torch.backends.cudnn, "enabled"),
    "cudnn.benchmark": _flag(torch.backends.cudnn, "benchmark"),
    "mkldnn.enabled": _flag(torch.backends.mkldnn, "enabled"),
}


def read() -> State:
    return {name: get() for name, (get, _) in _SWITCHES.items()}


def changed_since(before: State) -> State:
    """Return the settings that have changed since `before`, with their new values.

    The number of open autocast blocks is given as a difference, since a twin may open one more to get the call's
    autocast mode.
    """
    changed = {name: value for name, value in read().items() if value != before[name]}
    return changed | ({_NESTING: f"{changed[_NESTING] - before[_NESTING]:+}"} if _NESTING in changed else {})


@contextlib.contextmanager
def as_in(state: State) -> Iterator[None]:
    outside = read()
    try:
        _write(state | {_NESTING: outside[_NESTING]})
        yield
    finally:
        _write(outside)


def _write(state: State) -> None:
    for name, (get, put) in _SWITCHES.items():
        if get() != state[name]:
            put(state[name])
