"""The judge's entry point: end to end where that is enough, and locally where it is not."""

from __future__ import annotations

import contextlib

import torch

from torchverdict.judge.ladder import rule_end_to_end
from torchverdict.judge.local import rule_locally
from torchverdict.judge.pairs import Pair, Ruling, same_bits
from torchverdict.judge.replay import NoReference, Replay, Variation, plain_arithmetic
from torchverdict.results import Verdict
from torchverdict.tape.model import Tape


def judge(tape: Tape, pairs: list[Pair], saved: list[torch.Tensor] | None = None) -> list[Ruling]:
    """One ruling for each pair that is not both identical and fully specified.

    `saved` is what the compiled forward pass kept for its backward pass. Gradients are judged from those where
    possible: end to end, some ReLU is nearly always on the other side of zero, and errors grow with depth.
    """
    with plain_arithmetic():
        local: dict[Pair, Ruling] = {}
        if saved:
            differing = [pair for pair in pairs if not same_bits(pair.eager, pair.compiled)]
            local = rule_locally(tape, differing, saved) if differing else {}
            _add_references(tape, list(local.values()))
        return [*local.values(), *rule_end_to_end(tape, [pair for pair in pairs if pair not in local])]


def settle(tape: Tape, rulings: list[Ruling], intermediates: list[torch.Tensor]) -> list[Ruling]:
    """Takes up the inconclusive rulings again, given every tensor that the compiled code produced."""
    with plain_arithmetic():
        local = rule_locally(tape, [ruling.pair for ruling in rulings if can_be_settled(ruling)], intermediates)
    for ruling in rulings:
        if ruling.pair in local:
            local[ruling.pair].reference = ruling.reference
    return [local.get(ruling.pair, ruling) for ruling in rulings]


def can_be_settled(ruling: Ruling) -> bool:
    return ruling.verdict is Verdict.INCONCLUSIVE and ruling.reference is not None


def _add_references(tape: Tape, rulings: list[Ruling]) -> None:
    with contextlib.suppress(NoReference):
        for n, value in Replay(tape).run(Variation(), [ruling.pair.ref for ruling in rulings if ruling.pair.ref]):
            rulings[n].reference = value
