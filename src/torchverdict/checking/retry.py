"""Makes a checked call again from the same state, with its graphs built another way. The program sees none of it."""

import dataclasses

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.eager_side import Conditions
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.compat.compiler import taps
from torchverdict.compat.redirect import Call
from torchverdict.judge.judged_graphs import JudgedGraphs


def retried(
    first: CheckedCall, variant: Variant | None, sink: taps.Sink | None = None, compiled: Call | None = None
) -> CheckedCall:
    """Make a checked call again on twins, with its graphs built as `variant` says.

    `compiled` is another function to run in place of the program's, and takes no variant.
    """
    function = compiled or first.compiled_function
    call = dataclasses.replace(
        first, compiled_function=function, judged_graphs=JudgedGraphs(), variant=variant or Variant()
    )
    make_on_twins(call, dataclasses.replace(first.eager.conditions, draws=[], forced_read=None), variant, sink)
    return call


def make_on_twins(call: CheckedCall, conditions: Conditions, variant: Variant | None, sink: taps.Sink | None) -> None:
    call.run_eager(conditions)
    call.real = CompiledTwin(call.snapshot, call.untracked, variant, sink)
    call.run_compiled(call.compiled_function)
