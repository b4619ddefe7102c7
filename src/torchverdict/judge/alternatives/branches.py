"""Finds the Python branches that rounding, or a free choice, could have sent another way."""

from __future__ import annotations

from dataclasses import dataclass

from torchverdict import policy
from torchverdict.errors import NoReference
from torchverdict.judge.allowance.rounding import RoundingModel
from torchverdict.judge.alternatives.choices import Choice
from torchverdict.judge.alternatives.flips import Flips
from torchverdict.judge.reference.replay import Replay, plain_arithmetic
from torchverdict.reasons import (
    Caveat,
    Reason,
)
from torchverdict.tape.model import Tape


@dataclass(frozen=True)
class Branches:
    # None if the tape takes its branches, and gets its shapes, however it is rounded.
    caveat: Reason | None
    # Other legal outcomes of the first close call: which of the tape's reads, and the number that it gives.
    alternatives: list[tuple[int, int]]


def close_calls(tape: Tape) -> Branches:
    replay = Replay(tape)
    shaped = [step.outputs[0] for step in tape.steps if step.op and step.steers]
    reads = {step: n for n, step in enumerate(step for step in tape.steps if step.op is None)}
    if not reads and not shaped:
        return Branches(None, [])
    try:
        with plain_arithmetic():
            flips = Flips(replay, RoundingModel(), shaped)
            for seed in range(tape.tries(policy.BRANCH_FLIPS)):
                if seed >= policy.FRUITLESS_FLIPS and not replay.other_reads:
                    break
                list(flips.run(seed, shaped))
                list(replay.run(Choice(seed), shaped))
    except NoReference:
        caveat: Reason | None = Caveat.BRANCH_UNKNOWN()
    else:
        caveat = Caveat.BRANCH() if replay.control_flow_varies else None
    return Branches(caveat, sorted((reads[step], value) for step, value in replay.other_reads))
