"""Tests whether the compiled loss curve strays further from eager mode's than rounding alone would carry it."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torchverdict import policy
from torchverdict.diagnosis.remedies import Curve
from torchverdict.processes.rerun import Reruns
from torchverdict.results import Drift, Report, Stop
from torchverdict.verdict import Verdict


class _StoppedEarly(Exception):
    pass


def measure_drift(report: Report, reruns: Reruns, say: Callable[[str], None]) -> Drift:
    try:
        return _measure(report, reruns, say)
    except _StoppedEarly as stop:
        return Drift([], [], [], None, str(stop))


def _measure(report: Report, reruns: Reruns, say: Callable[[str], None]) -> Drift:
    def curve(how: str, eager: bool = True, nudge: int | None = None) -> Curve:
        say(f"running the whole program {how}")
        rerun = reruns.run(functools.partial(_loss_curve, eager, nudge))
        if (ending := rerun.report.ending).kind not in (Stop.FINISHED, Stop.ASSERTION, report.ending.kind):
            raise _StoppedEarly(f"The curves cannot be compared: run {how}, the program stopped with {ending.detail}.")
        return rerun.results.get(0) or Curve()

    eager = curve("in eager mode")
    if not eager.losses:
        return Drift([], [], [], None, "There is no loss curve: the program ran no backward pass from a single number.")
    again, compiled = curve("in eager mode again"), curve("compiled", eager=False)
    nudged = [
        curve(f"one rounding away, {n} of {policy.NUDGED_RUNS}", nudge=n) for n in range(1, policy.NUDGED_RUNS + 1)
    ]
    is_ordinary, sentence = compare_curves(eager, again, compiled, nudged)
    curves = [each.losses for each in nudged]
    return Drift(eager.losses, compiled.losses, curves, is_ordinary, f"{sentence} {_about_steps(report)}")


def _loss_curve(*arguments: Any) -> Any:
    from torchverdict.diagnosis.loss_curve import LossCurve

    return LossCurve(*arguments)


def compare_curves(eager: Curve, again: Curve, compiled: Curve, nudged: list[Curve]) -> tuple[bool | None, str]:
    steps = len(eager.losses)
    if any(len(each.losses) != steps for each in (again, compiled, *nudged)):
        return None, "The curves cannot be compared: the runs made different numbers of backward passes."
    if again.losses[0] != eager.losses[0]:
        return None, "The curves cannot be compared: two eager runs differ from the first step on. Set every seed."
    if not all(each.weights_nudged for each in nudged):
        return None, "The curves cannot be compared: no weights were found that could be moved by a rounding."
    last_bit = eager.resolution * _gap(Curve([0.0] * steps), Curve(list(map(_finite, eager.losses))))
    drift, yardstick = _gap(compiled, eager), max(last_bit, *(_gap(each, eager) for each in (again, *nudged)))
    figures = (
        f"Over {steps:,} backward passes, with eager mode's random numbers, the compiled loss is {drift:.2g} from "
        f"eager mode's (RMS). Eager runs that start one rounding apart differ by up to {yardstick:.2g}"
    )
    if math.isinf(yardstick):
        return None, f"Training is unstable in eager mode too, so the drift says nothing. {figures}."
    if drift <= policy.DRIFT_MARGIN * yardstick:
        return True, f"Rounding accounts for the drift. {figures}."
    return False, f"The drift is more than rounding accounts for. {figures}."


def _about_steps(report: Report) -> str:
    checked, calls = report.total("calls_checked"), report.total("calls")
    if report.verdict.harmless:
        rest = " Run with --check-every 1 to check the others." if report.total("calls_left_out") else ""
        return f"Each of the {checked:,} calls that were checked, of {calls:,}, is right on its own inputs.{rest}"
    return "Not every step is right." if report.verdict is Verdict.BUG else "Not every step could be judged."


def _finite(value: float) -> float:
    return value if math.isfinite(value) else 0.0


def _gap(first: Curve, second: Curve) -> float:
    gaps = [0.0 if repr(a) == repr(b) else abs(a - b) for a, b in zip(first.losses, second.losses, strict=True)]
    return math.hypot(*gaps) / math.sqrt(len(gaps)) if all(map(math.isfinite, gaps)) else math.inf
