"""What a reduction is asked to do."""

from dataclasses import dataclass

from torchverdict.rundir.directory import RunDirectory


@dataclass(frozen=True)
class Options:
    strict_accuracy: bool = False
    isolate: bool = True
    offload_to_disk: bool = False
    # In seconds.
    budget: float | None = None


@dataclass(frozen=True)
class Request:
    options: Options
    directory: RunDirectory
    # Names the question, so that answers from an earlier command are reused only for the same one.
    topic: str
    # Seconds since the epoch.
    started: float
    # Do not save time by stopping each trial at the stage that has the bug.
    only_real_builds: bool = False
