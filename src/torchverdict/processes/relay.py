"""Passes the signals that `run` gets on to the program, so that the program gets each of them exactly once.

A terminal, torchrun or a scheduler signals the whole job, and then the program has its own copy already. A signal does
not say whom else it was sent to, so an idle witness process runs beside the program and reports what it gets.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SECONDS_FOR_THE_WITNESS, _SECONDS_APART = 0.3, 2.0
# The witness exits when its standard input closes, however the command ends.
_WITNESS = """\
import os, signal, time
for number in {numbers}:
    signal.signal(number, lambda number, _: os.write(1, b"%d %f\\n" % (number, time.time())))
signal.pthread_sigmask(signal.SIG_UNBLOCK, {numbers})
os.read(0, 1)
"""


class Relay:
    """A context manager that forwards signals to the program. Enter it before the program starts."""

    def __init__(self, command: list[str]) -> None:
        self.received: list[int] = []
        self._numbers = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
        # Pairs of a signal and its time: the signals that are not yet handled, and those that the witness got.
        self._waiting: list[tuple[int, float]] = []
        self._witnessed: list[tuple[int, float]] = []
        self._cleanup = contextlib.ExitStack()
        if sys.platform == "win32":
            return  # the console sends Ctrl-C to every process, and no other signal can be caught
        # The witness has the program's command in its arguments, so it also gets what `pkill -f` sends the program.
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS.format(numbers=self._numbers), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers),
        )
        self._cleanup.callback(self._cleanup.enter_context(witness).kill)
        assert witness.stdout is not None
        self._output = witness.stdout
        os.set_blocking(self._output.fileno(), False)

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def listen(self) -> None:
        """Install the signal handlers.

        Call this after the program has started, so that the program inherits ignored signals, as under nohup.
        """
        for number in self._numbers:
            self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, _: object) -> None:
        self.received.append(number)
        self._waiting.append((number, time.time()))

    def pass_on(self, program: subprocess.Popen[bytes]) -> None:
        """Send the program the signals that reached only this process. Call this several times a second."""
        if sys.platform == "win32":
            return
        lines = (line.split() for line in (self._output.read() or b"").splitlines())
        self._witnessed += ((int(number), float(when)) for number, when in lines)
        while self._waiting and time.time() - self._waiting[0][1] > _SECONDS_FOR_THE_WITNESS:
            number, when = self._waiting.pop(0)
            copies = [each for each in self._witnessed if each[0] == number and abs(each[1] - when) < _SECONDS_APART]
            if copies:
                self._witnessed.remove(copies[0])
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                if not copies or os.getpgid(program.pid) != os.getpgrp():
                    program.send_signal(number)
