"""Runs a call again with its kernels tapped, and compares every intermediate with eager mode and float64."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from torchverdict.candidates.recipes import Recipe, Variant
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat.compiler import passes
from torchverdict.experiments import intermediates
from torchverdict.experiments.call import Call
from torchverdict.experiments.recording import Checksums, Recording
from torchverdict.results import Trace
from torchverdict.tape import free_memory


@dataclass
class Traced:
    """The comparison of a call's intermediates, and what rewrote its graphs."""

    trace: Trace
    # The passes and patterns that changed the call's graphs.
    fired: list[str]


def traced(call: Call, apart: bool) -> Traced:
    """Tap the program's own kernels, or a build in which they are `apart`, so that no buffer is lost before its tap."""
    variant = Variant(call.check.drew_other_numbers, tapped=apart, recipe=Recipe() if apart else None)
    first, second = Recording(call.check.snapshot, call.outcome.kernels.statuses), Checksums()
    with passes.noting() as fired:
        comparison = call.compare(variant, first)
    real = {ruling.pair.name: ruling.pair.compiled for ruling in call.outcome.rulings}
    # With other random numbers, the traced run is not expected to match the real one.
    matches = call.check.drew_other_numbers or not any(
        dataclasses.replace(pair, eager=real[pair.name]).differs for pair in comparison.pairs if pair.name in real
    )
    del comparison
    call.compare(variant, second)
    free_memory.give_back()
    trace, counts = Trace(matches_real_run=matches), Counter[bool]()
    for run, checksums in zip(first.graph_runs, second.runs, strict=False):
        counts[run.lowered.is_backward] += 1
        label = f"{'backward' if run.lowered.is_backward else 'forward'} {counts[run.lowered.is_backward]}"
        run.lowered.add_code()
        with quiet():
            rows = intermediates.compare_run(run, label, checksums, call.finding.called_from)
        for row in rows:
            for side in row.unrepeatable:
                trace.first_unrepeatable.setdefault(side, len(trace.intermediates))
            trace.intermediates.append(row.shown)
    return Traced(trace, fired)
