"""The judge's entry point: end to end where that is enough, and locally where it is not."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import torch

from torchverdict.errors import NoReference
from torchverdict.judge.end_to_end import rule_end_to_end
from torchverdict.judge.local.cuts import in_batches
from torchverdict.judge.local.stretches import rule_locally
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference import placement
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.tape.model import Tape
from torchverdict.tape.spool import Spool
from torchverdict.verdict import Verdict

# Each batch repeats the replay of the activations, so they are as large as memory reasonably allows.
_ELEMENTS_AT_ONCE = 1 << 27


def judge_tensors(tape: Tape, pairs: list[Pair], saved: list[torch.Tensor] | None = None) -> list[Ruling]:
    """One ruling for each pair.

    `saved` is what the compiled forward pass kept for its backward pass. Gradients are judged from those where
    possible: end to end, some ReLU is nearly always on the other side of zero, and errors grow with depth.
    """
    differing = [pair for pair in pairs if pair.differs]
    rulings: dict[Pair, Ruling] = {}
    with plain_arithmetic():
        for place, batch in _placed_batches(tape, differing if saved else []):
            local = rule_locally(place, list(batch), saved or [])
            _add_references(place, list(local.values()))
            rulings |= _returned(local.values(), batch)
        for place, batch in _placed_batches(tape, [pair for pair in pairs if pair not in rulings]):
            rulings |= _returned(rule_end_to_end(place, list(batch)), batch)
    return list(rulings.values())


def settle(tape: Tape, rulings: list[Ruling], intermediates: list[torch.Tensor]) -> list[Ruling]:
    """Takes up the inconclusive rulings again, given every tensor that the compiled code produced."""
    local: dict[Pair, Ruling] = {}
    with plain_arithmetic():
        for place, batch in _placed_batches(tape, [ruling.pair for ruling in rulings if can_be_settled(ruling)]):
            local |= _returned(rule_locally(place, list(batch), intermediates).values(), batch)
    for ruling in rulings:
        if ruling.pair in local:
            local[ruling.pair].reference = ruling.reference
    return [local.get(ruling.pair, ruling) for ruling in rulings]


def _placed_batches(tape: Tape, pairs: list[Pair]) -> Iterator[tuple[Tape, dict[Pair, Pair]]]:
    """With each batch comes the tape to replay, and each pair on that tape's device maps to the given one."""
    for batch in in_batches(pairs, lambda pair: pair.eager.numel(), _ELEMENTS_AT_ONCE):
        place = placement.placed(tape, batch)
        yield place, {pair if place.storages is tape.storages else _on_cpu(pair): pair for pair in batch}


def _on_cpu(pair: Pair) -> Pair:
    return dataclasses.replace(pair, eager=pair.eager.cpu(), compiled=pair.compiled.cpu())


def _returned(rulings: Iterable[Ruling], originals: dict[Pair, Pair]) -> dict[Pair, Ruling]:
    return {originals[ruling.pair]: ruling for ruling in rulings}


def can_be_settled(ruling: Ruling) -> bool:
    return ruling.verdict is Verdict.INCONCLUSIVE and ruling.reference is not None


def _add_references(tape: Tape, rulings: list[Ruling]) -> None:
    spool = Spool()
    # They have their verdicts, and the references are only for the report's figures.
    with contextlib.suppress(NoReference):
        for n, value in Replay(tape).run(Variation(), [ruling.pair.ref for ruling in rulings if ruling.pair.ref]):
            rulings[n].reference = spool.shelve(value)
