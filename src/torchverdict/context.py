"""Changes that last for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextlib.contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def pushed(stack: list[Value], value: Value) -> Iterator[None]:
    """Keep a value on a stack for the length of the block. Unlike a context variable, other threads see it too."""
    stack.append(value)
    try:
        yield
    finally:
        stack.pop()
