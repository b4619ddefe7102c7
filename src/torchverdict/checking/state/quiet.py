"""Mutes what the current thread prints, logs and warns, so that a twin produces no output."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torchverdict.user_code import is_user_file


class Muted:
    """Records whether the program's own code has printed or logged something that was muted."""

    def __init__(self) -> None:
        self.has_text = False

    def note(self, file: str) -> None:
        self.has_text |= is_user_file(file)


class _MutedStream:
    def __init__(self, stream: Any, thread: int, muted: Muted) -> None:
        self._stream, self._thread, self._muted = stream, thread, muted

    def write(self, text: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self._stream.write(text)
        self._muted.note(sys._getframe(1).f_code.co_filename)
        return len(text)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    @property
    def buffer(self) -> _MutedStream:
        return _MutedStream(self._stream.buffer, self._thread, self._muted)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet(muted: Muted | None = None) -> Iterator[None]:
    thread, heard = threading.get_ident(), muted or Muted()
    handle = logging.Logger.handle

    def handle_other_threads(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread:
            handle(logger, record)
        else:
            heard.note(record.pathname)

    with (
        without_warnings(),
        mock.patch.object(logging.Logger, "handle", handle_other_threads),
        contextlib.redirect_stdout(_MutedStream(sys.stdout, thread, heard)),
        contextlib.redirect_stderr(_MutedStream(sys.stderr, thread, heard)),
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
