"""Does one task for the command, which imports no torch: worker.py DEVICE ANSWER_FILE SECONDS [CASE]."""

import faulthandler
import functools
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from torchverdict.compat import probes
from torchverdict.errors import TorchVerdictError
from torchverdict.selftest.results import Result
from torchverdict.user_code import describe_error


def tasks_on(device: str) -> dict[str, Callable[[], Result]]:
    """Return the self-test's tasks for a device by name, the slowest first."""
    from torchverdict.selftest import cuda_programs, diagnosis, programs, trials

    is_cuda = device.startswith("cuda")
    cases = cuda_programs.CASES + programs.CASES if is_cuda else programs.CASES
    tasks = {case.name: functools.partial(trials.try_case, case, device) for case in cases}
    return {diagnosis.NAME: functools.partial(diagnosis.try_diagnosis, device), **tasks} if is_cuda else {**tasks}


def survey(device: str) -> tuple[list[str], dict[str, str]]:
    """Return the names of the tasks, and the versions of all that they test."""
    import torch

    from torchverdict.compat.runtime import settings

    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TorchVerdictError(f"torch cannot use the device {device!r}: {describe_error(error)}") from error
    return list(tasks_on(device)), settings.environment() | (settings.gpu_environment() if "cuda" in device else {})


def main() -> None:
    _, device, file, seconds, *name = sys.argv
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    answer: object
    try:
        probes.verify()
        answer = tasks_on(device)[name[0]]() if name else survey(device)
    except TorchVerdictError as error:
        answer = error
    Path(file).write_bytes(pickle.dumps(answer))
