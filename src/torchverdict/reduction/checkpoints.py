"""What a reduction is asked for, and its best repro so far. repro.py and the data that it names are always whole."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

from torchverdict import redaction
from torchverdict.reporters.evidence import describe_size
from torchverdict.results import Repro
from torchverdict.rundir import codec
from torchverdict.rundir.directory import REPRO, REPRO_FOLDER, REPRO_STATE, RunDirectory


@dataclass(frozen=True)
class Options:
    """The user's options for `minify`."""

    strict_accuracy: bool = False
    isolate: bool = True
    offload_to_disk: bool = False
    # The time limit, in seconds.
    budget: float | None = None

    @property
    def command(self) -> str:
        """The `minify` command that reduces under the same criterion as these options."""
        return "minify --strict-accuracy" if self.strict_accuracy else "minify"


@dataclass(frozen=True)
class Request:
    """What one reduction is asked to do, and where it keeps its files."""

    options: Options
    directory: RunDirectory
    # This command's private folder. Repros that may be run later go here, as the run directory may be someone else's.
    scratch: RunDirectory
    # Names the question, so that answers from an earlier command are reused only for the same one.
    topic: str
    # When the reduction began, in seconds since the epoch.
    started: float
    # Do not save time by stopping each trial at the stage that has the bug.
    only_real_builds: bool = False


_EARLIER, _MOST_BYTES_REMEMBERED = "earlier.jsonl", 1 << 18


class Checkpoints:
    """Saves and reads the best repro so far, so that an interrupted reduction still leaves one."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self._directory, self._topic, self._started, self._say = request.directory, request.topic, request.started, say
        self._scratch = request.scratch

    def read(self) -> Repro | None:
        with contextlib.suppress(OSError, ValueError, TypeError):  # then the reduction starts again
            topic, state = json.loads((self._directory.path / REPRO_STATE).read_bytes())
            if topic == self._topic and (self._directory.path / REPRO).is_file():
                repro: Repro = codec.typed(Repro, state, "repro")
                return repro
        return None

    def save(self, text: str, data: dict[str, bytes], repro: Repro) -> None:
        """Write a repro and its data to the run directory.

        A resumed reduction passes through larger repros again. Those replace nothing until it has finished.
        """
        repro.lines, repro.seconds = len(text.splitlines()), time.time() - self._started
        repro.data = sorted(data)
        if sum(map(len, data.values())) <= _MOST_BYTES_REMEMBERED:
            encoded = {name: content.hex() for name, content in data.items()}
            self._scratch.log(_EARLIER, self._topic, [text, encoded, codec.plain(repro)])
        before = self.read()
        if before and not repro.finished and _size(before) < _size(repro):
            return
        for name, content in data.items():
            self._directory.write(f"{REPRO_FOLDER}/{name}", content)
        self._directory.write_text(REPRO, text)
        self.update(repro)
        for file in (self._directory.path / REPRO_FOLDER).glob("data-*.pt"):
            if file.name not in data:
                self._directory.remove(f"{REPRO_FOLDER}/{file.name}")
        simpler = ", but simpler" if before and _size(before) == _size(repro) else ""
        self._say(f"{describe_size(repro)}{simpler}; {repro.trials} trials, {repro.seconds:.0f} s")

    def earlier(self) -> list[tuple[str, dict[str, bytes], Repro]]:
        """Return the repros that `save` was given, the smallest first, and one for each size."""
        found = {}
        for entry in self._scratch.logged(_EARLIER, self._topic):
            with contextlib.suppress(ValueError, TypeError):  # a damaged entry is one repro fewer to fall back on
                text, encoded, state = entry
                repro = codec.typed(Repro, state, "repro")
                found[_size(repro)[:3]] = text, {name: bytes.fromhex(each) for name, each in encoded.items()}, repro
        return [found[size] for size in sorted(found)]

    def update(self, repro: Repro) -> None:
        self._directory.write(
            REPRO_STATE, json.dumps([self._topic, redaction.redacted_data(codec.plain(repro))]).encode()
        )


def _size(repro: Repro) -> tuple[float, ...]:
    return repro.ops is None, repro.ops or 0, repro.largest_input or 0, repro.lines
