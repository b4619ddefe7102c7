"""Mutes what the current thread prints, logs and warns, so that a twin is not heard."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock


class _MutedStream:
    def __init__(self, stream: Any, thread: int) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: Any) -> Any:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    @property
    def buffer(self) -> _MutedStream:
        return _MutedStream(self._stream.buffer, self._thread)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    thread = threading.get_ident()
    handle = logging.Logger.handle

    def handle_other_threads(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread:
            handle(logger, record)

    with (
        without_warnings(),
        mock.patch.object(logging.Logger, "handle", handle_other_threads),
        contextlib.redirect_stdout(_MutedStream(sys.stdout, thread)),
        contextlib.redirect_stderr(_MutedStream(sys.stderr, thread)),
    ):
        yield


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    # catch_warnings would make Python forget which warnings it has shown, and show them again.
    filters: Any = warnings.filters
    ignore_all = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore_all)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the call may have reset the filters
            filters.remove(ignore_all)
