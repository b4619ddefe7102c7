"""The public Python API."""

import os
import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchverdict import sentences
from torchverdict.compat import probes
from torchverdict.config import known_ids
from torchverdict.diagnosis import command as diagnosis
from torchverdict.errors import CannotRepeat, TorchVerdictError
from torchverdict.policy import FIRST_CALLS
from torchverdict.processes.consent import Consent
from torchverdict.reduction import command as reduction
from torchverdict.reduction.checkpoints import Options
from torchverdict.reporters.shown import Report, saved, shown
from torchverdict.results import Schedule
from torchverdict.rundir.directory import RunDirectory
from torchverdict.user_code import is_interactive
from torchverdict.watching.session import Session, require_no_tool_error

Path = str | os.PathLike[str]


def watch(out: Path | None = None, *, check_first: int = FIRST_CALLS, check_every: int | None = None) -> Session:
    """Check the compiled calls made inside a `with` block, and the backward passes through them.

    With `out`, a new or empty folder, the findings and their inputs are also written there as a run directory.
    The first calls of each region and every new shape are checked, and then a sample: with `check_every`, every n-th
    call, and otherwise ever fewer. Any other call is checked if its tensors are not finite, or of an unusual size.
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
    require_no_tool_error(session.report)
    if call.error is not None and all(each.verdict.harmless for each in session.report.findings):
        # Eager mode raises too, so the mistake is in the call.
        raise call.error
    return session.report


def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Call two implementations with the same arguments, and judge whether they differ by more than rounding.

    It covers their results, their gradients and what they write to. Each may be a function or a module, compiled or
    not, and two modules must have equal parameters under the same names. `args` is as for `check`. The two, the
    arguments and the random state are left as they were.
    """
    probes.verify()
    from torchverdict.watching.comparing import Comparing

    comparing = Comparing(reference, candidate, args, kwargs)
    with watch(check_every=1) as session:
        try:
            comparing.run()
        except CannotRepeat as refusal:
            raise TorchVerdictError(f"This call cannot be compared: {sentences.wording(refusal.reason)}.") from None
    require_no_tool_error(session.report)
    return session.report


def analyze(
    directory: Path | Report,
    python: Path | Sequence[Path] | None = None,
    *,
    drift: bool = False,
    rerun: bool | None = None,
) -> Report:
    """Find the place, the cause and a workaround for the findings of a report or a run directory.

    A report with no `directory` is first saved in a new one. The work is done in other processes, on the saved case of
    each bug. With `rerun=True`, the program of a `torchverdict run` is also run again, with all that it writes or
    sends: to verify the patch, and for what no case holds. With `python`, one or more other interpreters or virtual
    environments, it also finds what is new, fixed and unchanged with their torch. With `drift`, it instead compares the
    compiled loss curve with those of eager runs that are one rounding apart. Those two run the program, unless
    `rerun` is False.
    """
    others = [python] if isinstance(python, str | os.PathLike) else python or []
    out = _directory_of(directory)
    return shown(diagnosis.analyze(out, [os.fspath(each) for each in others], _progress(), Consent(rerun), drift), out)


def minify(
    directory: Path | Report,
    *,
    strict_accuracy: bool = False,
    isolate: bool = True,
    offload_to_disk: bool = False,
    budget: float | None = None,
    rerun: bool | None = None,
) -> Report:
    """Reduce the first bug of a report or a run directory to repro/repro.py there. Calling it again resumes.

    It works as `analyze` does. The arguments are those of the command; `budget` is in seconds.
    """
    options, out = Options(strict_accuracy, isolate, offload_to_disk, budget), _directory_of(directory)
    return shown(reduction.minify(out, options, _progress(), Consent(rerun)), out)


def _progress() -> Callable[[str], None] | None:
    return (lambda text: print(f"torchverdict: {text}", file=sys.stderr)) if is_interactive() else None


def _directory_of(given: Path | Report) -> RunDirectory:
    return saved(given) if isinstance(given, Report) else RunDirectory(given)


def assert_compiles_correctly(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **compile_options: Any
) -> Report:
    """Call `check`, and raise AssertionError with the report on `bug` or `inconclusive`, unless that is known."""
    __tracebackhide__ = True
    return _require_harmless(check(model, args, kwargs, **compile_options))


def assert_equivalent(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Call `compare`, and raise AssertionError with the report on `bug` or `inconclusive`, unless that is known."""
    __tracebackhide__ = True
    return _require_harmless(compare(reference, candidate, args, kwargs))


def _require_harmless(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.verdict.harmless:
        report.mark_known(known_ids(pathlib.Path.cwd()))
        # The known ids are those of the whole project, so one call cannot show that any of them is gone.
        report.known_but_gone = []
    if not report.verdict_apart_from_known.harmless:
        raise AssertionError(f"\n{report}")
    return report
