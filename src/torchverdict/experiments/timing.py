"""Times a compiled call, and the same call in eager mode."""

import time
from typing import Any

import torch

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.observe import tensors_in_result
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.checking.runs.twins import Twin
from torchverdict.compat.compiler import taps
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import devices
from torchverdict.processes import forks
from torchverdict.results import Timing

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.25, 3, 200


def time_call(check: CheckedCall, backward: bool, variant: Variant | None = None) -> Timing | None:
    def both() -> Timing | None:
        eager = _fastest(Twin(check.snapshot, []), check.eager_function, backward)
        compiled = _fastest(CompiledTwin(check.snapshot, [], variant or Variant()), check.compiled_function, backward)
        return Timing(eager, compiled) if eager and compiled else None

    timing = forks.run(both)
    return timing if isinstance(timing, Timing) else None


def _fastest(twin: Twin, function: Call, backward: bool) -> float | None:
    times: list[float] = []

    def repeat(*args: Any, **kwargs: Any) -> None:
        # The first call may have to compile.
        while len(times) < _FEWEST_CALLS or (sum(times[1:]) < _SECONDS and len(times) < _MOST_CALLS):
            start = _now()
            result = function(*args, **kwargs)
            outputs = tensors_in_result(result, twin.snapshot) if backward else []
            if outputs := [each for each in outputs if each.grad_fn is not None]:
                torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
            times.append(_now() - start)

    def unjudged(*args: Any, **kwargs: Any) -> None:
        with taps.collecting(None):
            repeat(*args, **kwargs)

    twin.call(unjudged)
    return None if twin.error else min(times)


def _now() -> float:
    devices.wait()
    return time.perf_counter()
