"""Finds the Python branches that rounding, or a free choice, could have sent another way."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from torchverdict.judge.allowance.rounding import RoundingModel
from torchverdict.judge.alternatives.choices import Choice
from torchverdict.judge.alternatives.flips import Flips
from torchverdict.judge.reference.replay import NoReference, Replay, plain_arithmetic
from torchverdict.tape.model import Tape

_FEWEST_TRIES, _MOST_TRIES = 12, 192


@dataclass(frozen=True)
class Branches:
    vary: bool
    # Other legal outcomes of the first close call: which of the tape's reads, and the number that it gives.
    alternatives: list[tuple[int, int]]


def close_calls(tape: Tape) -> Branches:
    replay = Replay(tape)
    shaped = [step.outputs[0] for step in tape.steps if step.op and step.steers]
    reads = {step: n for n, step in enumerate(step for step in tape.steps if step.op is None)}
    if not reads and not shaped:
        return Branches(False, [])
    with plain_arithmetic(), contextlib.suppress(NoReference):
        flips = Flips(replay, RoundingModel(), shaped)
        for seed in range(_FEWEST_TRIES if tape.is_large else _MOST_TRIES):
            if seed >= _FEWEST_TRIES and not replay.other_reads:
                break
            list(flips.run(seed, shaped))
            list(replay.run(Choice(seed), shaped))
    return Branches(replay.control_flow_varies, sorted((reads[step], value) for step, value in replay.other_reads))
