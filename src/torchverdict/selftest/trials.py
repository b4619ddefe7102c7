"""Tries one case, in a process of its own."""

import contextlib
import traceback
from collections.abc import Callable

import torch

from torchverdict import api
from torchverdict.compat.compiler import faults
from torchverdict.reporters.shown import Report
from torchverdict.results import Sign
from torchverdict.selftest.case import GAIN, Case, Place, Step
from torchverdict.selftest.results import Result, Sensitivity
from torchverdict.verdict import Verdict

_STEP = 10
# A relative error below this is lost when the factor is rounded to float32.
_FINEST = 5e-8


def try_case(case: Case, device: str) -> Result:
    try:
        with torch.compiler.set_stance("force_eager"):
            _built(case, device)()
    except (RuntimeError, ImportError):
        return Result(case.name, "", problem=traceback.format_exc(limit=-1), is_unavailable=True)
    report = _judged(_built(case, device))
    result = Result(case.name, str(report.verdict))
    if not report.verdict.harmless:
        result.problem, result.is_false_alarm = f"It is correct, but:\n{report.details}", True
    elif report.total("gradients_checked") < report.total("calls_with_gradients"):
        result.problem = f"Its gradients were not all checked:\n{report.details}"
    for place, required in case.required.items():
        smallest, missed = _search(_with_fault(case, device, place), required)
        result.faults.append(Sensitivity(place.value, required, smallest))
        if smallest is None:
            result.problem += f"\nWith a factor in a {place.value} off by {required:.0e}:\n{missed}"
    return result


def _search(judge: Callable[[float], Report], required: float) -> tuple[float | None, Report]:
    """Return the smallest power of ten that is caught, and the last report.

    Each try is a compile, so the search starts just below the required size.
    """
    smallest, size = None, required / _STEP
    while _is_caught(report := judge(size)) and size > _FINEST:
        smallest, size = size, size / _STEP
    if smallest is None and _is_caught(report := judge(required)):
        smallest = required
    return smallest, report


def _is_caught(report: Report) -> bool:
    """Return whether the report has a bug of wrong values only. A failed compile is a bug, but not the planted one."""
    signs = {each.sign for finding in report.findings for each in finding.differences if each.verdict is Verdict.BUG}
    return signs == {Sign.VALUES}


def _with_fault(case: Case, device: str, place: Place) -> Callable[[float], Report]:
    def judge(size: float) -> Report:
        fault = faults.WrongFactor(GAIN, GAIN * (1 + size), place.is_backward)
        with fault.in_graph() if place.is_graph else fault.in_kernel():
            report = _judged(_built(case, device))
        if not fault.is_planted:
            raise RuntimeError(f"No fault could be planted in a {place.value}:\n{report.details}")
        return report

    return judge


def _built(case: Case, device: str) -> Step:
    faults.compile_from_scratch()
    torch.manual_seed(0)
    with torch.device(device):
        return case.build()


def _judged(step: Step) -> Report:
    session = api.watch(check_every=1)
    # The report says how the program ended.
    with contextlib.suppress(RuntimeError), session:
        step()
    return session.report
