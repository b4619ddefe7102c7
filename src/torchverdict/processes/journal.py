"""Receives what the processes of a job tell the `run` command, over a local socket.

A socket needs no disk, so findings still arrive when the disk is full or the run directory is gone.
"""

import contextlib
import json
import os
import socket
import sys
import threading
from typing import Any

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.startup.torchverdict_startup import SECONDS_FOR_A_NOTE, send_note


class Journal:
    """A context manager that collects the notes in order of arrival, and the latest report of each process."""

    def __init__(self) -> None:
        self.notes: list[tuple[int, str, Any]] = []
        # Each report as JSON, by the path of the run directory that it belongs in.
        self.reports: dict[str, str] = {}
        # Other users can reach the socket, so each note carries a password.
        self._password, self._caught_up = os.urandom(16).hex(), threading.Event()
        try:
            if sys.platform == "linux":
                # The leading zero byte makes it an abstract socket, which has no file.
                name, self._server = f"torchverdict-{os.urandom(8).hex()}", socket.socket(socket.AF_UNIX)
                self._server.bind(f"\0{name}")
            else:
                self._server = socket.create_server(("127.0.0.1", 0))
                name = self._server.getsockname()[1]
            self._server.listen(socket.SOMAXCONN)
        except OSError as error:
            raise TorchVerdictError(f"Cannot open a local socket to follow the program: {error}.") from error
        self.address = f"{self._password}:{name}"

    def __enter__(self) -> "Journal":
        threading.Thread(target=self._serve, name="torchverdict journal", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        send_note(self.address, 0, "closes", None)

    def catch_up(self) -> None:
        """Wait until every note that has been sent so far has been read."""
        self._caught_up.clear()
        send_note(self.address, 0, "catches up", None)
        self._caught_up.wait(SECONDS_FOR_A_NOTE)

    def _serve(self) -> None:
        with self._server:
            while (note := self._next_note())[1] != "closes":
                _, event, value = note
                if event == "report":
                    self.reports[value["path"]] = value["text"]
                elif event == "catches up":
                    self._caught_up.set()
                else:
                    self.notes.append(note)

    def _next_note(self) -> tuple[int, str, Any]:
        while True:
            # A process may be killed in the middle of a note.
            with contextlib.suppress(OSError, ValueError, TypeError), self._server.accept()[0] as connection:
                connection.settimeout(SECONDS_FOR_A_NOTE)
                with connection.makefile("rb") as stream:
                    if stream.read(len(self._password)) == self._password.encode():
                        process, event, value = json.load(stream)
                        return process, event, value
