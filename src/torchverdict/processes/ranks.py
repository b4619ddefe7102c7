"""One rank's part in a job that torchrun started. Reports meet in torchrun's own store, and rank 0 merges them."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import signal
import time
from dataclasses import dataclass

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.commands import other_than_python, rank_in
from torchverdict.processes.job import save
from torchverdict.processes.launch import Program, launch
from torchverdict.processes.merging import merged
from torchverdict.reasons import Skipped
from torchverdict.results import Ending, Report, Schedule, Stop
from torchverdict.rundir import codec
from torchverdict.rundir.directory import RANKS, RunDirectory

# When a rank fails, torchrun would stop the others at once, but they may be about to find the bug that caused it.
_SECONDS_AFTER_A_FAILURE = 120.0
_SECONDS_TO_SAVE, _SECONDS_AFTER_AN_INTERRUPT = 30.0, 10.0


@dataclass(frozen=True)
class Rank:
    """This process's rank, and the world size."""

    number: int
    of: int

    @classmethod
    def current(cls) -> Rank | None:
        return cls(*found) if (found := rank_in(os.environ)) else None


def launch_rank(
    rank: Rank, command: list[str], out: str | None, schedule: Schedule
) -> tuple[RunDirectory, Report] | None:
    """Run the program as one rank, and return the run directory and report, or None if rank 0 will report for it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _launch_alone(rank, command, out, schedule)
    other_than_python(command)  # every rank refuses what cannot run, before any waits for another
    store = _SharedStore()
    if rank.number == 0:
        try:
            store.post("folder", RunDirectory.create(out).given)
        except TorchVerdictError:
            store.post("folder", "")
            raise
    if not (folder := store.read("folder")):
        return None
    try:
        own = os.path.join(folder, RANKS, str(rank.number))
        _, report = launch(command, own, schedule, meanwhile=store.stop_after_a_failure)
    except TorchVerdictError as error:
        report = Report(ending=Ending(Stop.TOOL_ERROR, str(error)))
    # A failure of torchverdict's alone is no reason to stop the other ranks.
    if report.ending.exit_status != 0:
        store.post("failure", "")
    store.post(f"report/{rank.number}", json.dumps(codec.encode(report)))
    if rank.number:
        return None
    directory, whole = RunDirectory(folder), merged(_collect(store, rank.of, report.ending.kind is Stop.INTERRUPT))
    save(directory, whole, tidy=False)
    return directory, whole


def _launch_alone(rank: Rank, command: list[str], out: str | None, schedule: Schedule) -> tuple[RunDirectory, Report]:
    directory, report = launch(command, out and os.path.join(out, RANKS, str(rank.number)), schedule)
    report.note(Skipped.OTHER_RANKS(rank=rank.number, of=rank.of))
    save(directory, report, tidy=False)
    return directory, report


def _collect(store: _SharedStore, ranks: int, interrupted: bool) -> list[Report | None]:
    keys = [f"report/{number}" for number in range(ranks)]
    deadline = time.monotonic() + (_SECONDS_AFTER_AN_INTERRUPT if interrupted else float("inf"))
    # torchrun sends SIGTERM when it has lost a rank.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):  # a rank without a report makes the job inconclusive
        while not all(map(store.has, keys)) and time.monotonic() < deadline:
            time.sleep(0.1)
    return [codec.decode(json.loads(store.read(key))) if store.has(key) else None for key in keys]


class _SharedStore:
    def __init__(self) -> None:
        from torch.distributed import PrefixStore, TCPStore

        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        attempt = f"torchverdict/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        try:
            self._store = PrefixStore(attempt, TCPStore(host, port, timeout=datetime.timedelta(minutes=10)))
        except RuntimeError as error:
            raise TorchVerdictError(f"Cannot reach torchrun at {host}:{port}: {error}") from error
        self._failure_seen: float | None = None
        self._has_asked_to_stop = False

    def post(self, key: str, text: str) -> None:
        self._store.set(key, json.dumps(text))

    def read(self, key: str) -> str:
        return str(json.loads(self._store.get(key)))

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def stop_after_a_failure(self, program: Program) -> None:
        """End this rank's program some time after another rank has failed, in the way that torchrun would."""
        if self._failure_seen is None:
            self._failure_seen = time.monotonic() if self.has("failure") else None
        elif (waited := time.monotonic() - self._failure_seen) > _SECONDS_AFTER_A_FAILURE + _SECONDS_TO_SAVE:
            program.kill()
        elif waited > _SECONDS_AFTER_A_FAILURE and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            program.terminate()
