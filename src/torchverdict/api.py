"""The functions that programs call."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from torchverdict import sentences
from torchverdict.compat import probes
from torchverdict.diagnosis import command as diagnosis
from torchverdict.errors import CannotRepeat, TorchVerdictError
from torchverdict.policy import FIRST_CALLS
from torchverdict.reduction import command as reduction
from torchverdict.reduction.checkpoints import Options
from torchverdict.reporters.shown import Report, shown
from torchverdict.results import Schedule
from torchverdict.rundir.directory import RunDirectory
from torchverdict.watching.session import Session

Path = str | os.PathLike[str]


def watch(out: Path | None = None, *, check_first: int = FIRST_CALLS, check_every: int | None = None) -> Session:
    """Check the compiled calls made inside a `with` block, and the backward passes through them.

    With `out`, a new or empty folder, the findings and their inputs are also written there as a run directory.
    The first calls of each region and every new shape are checked, and then a sample: with `check_every`, every n-th
    call, and otherwise as many as take a small share of the time.
    """
    report = Report(schedule=Schedule.from_options(check_first, check_every))
    return Session(report, None if out is None else RunDirectory.create(out))


def check(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **compile_options: Any
) -> Report:
    """Compile `model`, call it once, and judge its results and, where there are any, its gradients.

    `args` is a tuple or list of positional arguments, or a single tensor. `compile_options` go to `torch.compile`.
    The model, the arguments and the random state are left as they were.
    """
    probes.verify()
    from torchverdict.checking.single_call import SingleCall

    call = SingleCall(model, args, kwargs, compile_options)
    with watch(check_every=1) as session:
        try:
            call.run()
        except CannotRepeat as refusal:
            raise TorchVerdictError(f"This call cannot be checked: {sentences.wording(refusal.reason)}.") from None
    if call.error is not None and not session.report.findings:
        # Eager mode raises too, so the mistake is in the call.
        raise call.error
    return session.report


def analyze(directory: Path, python: Path | None = None, *, drift: bool = False) -> Report:
    """Find the place, the cause and a workaround for the findings of a `torchverdict run`, and update its folder.

    The program is run again, several times, in other processes. With `python`, another interpreter or virtual
    environment, it is also run there, to see whether each finding is gone with that torch. With `drift`, it
    instead compares the compiled loss curve with those of eager runs that are one rounding apart.
    """
    other = None if python is None else os.fspath(python)
    return shown(diagnosis.analyze(RunDirectory(directory), other, None, drift))


def minify(
    directory: Path,
    *,
    strict_accuracy: bool = False,
    isolate: bool = True,
    offload_to_disk: bool = False,
    budget: float | None = None,
) -> Report:
    """Reduce the first bug of a `torchverdict run` to repro/repro.py in its folder. Calling it again resumes.

    The program is run again in other processes. The arguments are those of the command; `budget` is in seconds.
    """
    options = Options(strict_accuracy, isolate, offload_to_disk, budget)
    return shown(reduction.minify(RunDirectory(directory), options, None))


def assert_compiles_correctly(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **compile_options: Any
) -> Report:
    """Like `check`, but raises AssertionError, with the report as its message, on `bug` and on `inconclusive`."""
    __tracebackhide__ = True
    report = check(model, args, kwargs, **compile_options)
    if not report.verdict.harmless:
        raise AssertionError(f"\n{report}")
    return report
