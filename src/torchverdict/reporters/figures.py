"""Sentences about the numbers of one difference."""

import math

from torchverdict.reporters.page import count
from torchverdict.results import Difference, Measurements, Repro
from torchverdict.verdict import Verdict

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


def number(value: float, digits: int = 2) -> str:
    return f"{value:.{digits}g}"


def distances(measured: Measurements) -> str:
    eager, compiled = measured.eager_error, measured.compiled_error
    if not math.isfinite(measured.largest_absolute.reference):
        closer = "This leaves out the elements where the reference is NaN or infinite."
    elif math.isclose(eager.rms, compiled.rms, rel_tol=0.1):
        closer = "They are equally close."
    else:
        closer = f"{'Eager' if eager.rms < compiled.rms else 'Compiled'} is closer."
    return (
        f"Distance from the float64 reference (RMS, largest): eager {number(eager.rms)}, {number(eager.largest)}; "
        f"compiled {number(compiled.rms)}, {number(compiled.largest)}. {closer}"
    )


def largest_difference(measured: Measurements) -> str:
    element = measured.largest_absolute
    where = f" at {element.index}" if element.index else ""
    digits = 17 if measured.dtype in ("float64", "complex128") or "int" in measured.dtype else 9
    values = (number(value, digits) for value in (element.eager, element.compiled, element.reference))
    return "Largest difference{}: eager {}, compiled {}, reference {}.".format(where, *values)


def reassurances(difference: Difference) -> list[str]:
    """Why the figures that `assert_close` prints look worse than they are."""
    measured = difference.measurements
    if measured is None or difference.verdict is not Verdict.ROUNDING or not measured.typical_size:
        return []
    epsilon = _EPSILON.get(measured.dtype, 0.0)
    sentences = []
    element, gap = measured.largest_relative, measured.largest_relative.gap
    relative = gap / abs(element.eager) if element.eager else math.inf
    if gap and relative > max(1e-4, 4 * epsilon) and abs(element.eager) < measured.typical_size / 20:
        sentences.append(
            f"The largest relative difference, {number(relative)}, is on an element near zero ({number(element.eager)} "
            f"among values of about {number(measured.typical_size)}), where a difference of {number(gap)} looks huge."
        )
    size = max(abs(measured.largest_absolute.eager), measured.typical_size)
    gap = measured.largest_absolute.gap
    if 1e-5 < gap <= size * max(1e-4, 8 * epsilon) and size > 1:
        sentences.append(
            f"The largest absolute difference, {number(gap)}, comes with large values (about {number(size)}): "
            f"it is 1 part in {size / gap:,.0f}."
        )
    return sentences


def describe_size(repro: Repro) -> str:
    graph = (
        "" if repro.ops is None else f", {count(repro.ops, 'op')} on up to {count(repro.largest_input or 0, 'element')}"
    )
    return f"{repro.lines} lines{graph}"
