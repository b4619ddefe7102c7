"""The judge's entry point: end to end where that is enough, and locally where it is not."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

from torchverdict.errors import NoReference
from torchverdict.judge.end_to_end import rule_end_to_end
from torchverdict.judge.local.cuts import in_batches
from torchverdict.judge.local.stretches import rule_locally
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference import placement
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.tape import free_memory
from torchverdict.tape.model import Tape
from torchverdict.tape.spool import Spool
from torchverdict.verdict import Verdict

# Each batch repeats the replay of the activations, so they are as large as memory reasonably allows.
_ELEMENTS_AT_ONCE = 1 << 27

Judge = Callable[[Tape, list[Pair]], list[Ruling]]


def judge_tensors(tape: Tape, pairs: list[Pair], saved: list[torch.Tensor] | None = None) -> list[Ruling]:
    """One ruling for each pair.

    `saved` is what the compiled forward pass kept for its backward pass. Gradients are judged from those where
    possible: end to end, some ReLU is nearly always on the other side of zero, and errors grow with depth.
    """
    differing = [pair for pair in pairs if pair.differs]
    with plain_arithmetic():
        rulings = _in_batches(tape, differing if saved else [], functools.partial(_from_saved, saved or []))
        rulings |= _in_batches(tape, [pair for pair in pairs if pair not in rulings], rule_end_to_end)
    return list(rulings.values())


def with_references(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """A ruling with no reasons yet for each pair that has a reference."""
    with plain_arithmetic():
        rulings = _in_batches(tape, pairs, lambda tape, pairs: _referenced(tape, list(map(Ruling.on, pairs))))
    return [dataclasses.replace(each, pair=pair) for pair, each in rulings.items() if each.reference is not None]


def settle(tape: Tape, rulings: list[Ruling], intermediates: list[torch.Tensor]) -> list[Ruling]:
    """Takes up the inconclusive rulings again, given every tensor that the compiled code produced."""
    unsettled = [ruling.pair for ruling in rulings if can_be_settled(ruling)]
    with plain_arithmetic():
        local = _in_batches(tape, unsettled, functools.partial(rule_locally, intermediates=intermediates))
    for ruling in rulings:
        if ruling.pair in local:
            local[ruling.pair].reference = ruling.reference
    return [local.get(ruling.pair, ruling) for ruling in rulings]


def _in_batches(tape: Tape, pairs: list[Pair], rule: Judge) -> dict[Pair, Ruling]:
    """Each batch is judged on the device that has room for it."""
    rulings: dict[Pair, Ruling] = {}
    for batch in in_batches(pairs, lambda pair: pair.eager.numel(), _ELEMENTS_AT_ONCE):
        free_memory.make_way_for(pair.eager for pair in batch)
        # The need is only an estimate, and other processes may share the device.
        with contextlib.suppress(torch.OutOfMemoryError):
            rulings |= _on(placement.placed(tape, batch), tape, batch, rule)
            continue
        rulings |= _on(placement.placed(tape, batch, has_room=False), tape, batch, rule)
    return rulings


def _on(placed: Tape, tape: Tape, pairs: list[Pair], rule: Judge) -> dict[Pair, Ruling]:
    moved = (dataclasses.replace(pair, eager=pair.eager.cpu(), compiled=pair.compiled.cpu()) for pair in pairs)
    originals = dict(zip(pairs if placed.storages is tape.storages else moved, pairs, strict=True))
    return {originals[ruling.pair]: ruling for ruling in rule(placed, list(originals))}


def can_be_settled(ruling: Ruling) -> bool:
    return ruling.verdict is Verdict.INCONCLUSIVE and ruling.reference is not None


def _from_saved(saved: list[torch.Tensor], tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """They have their verdicts, and the references are only for the report's figures."""
    return _referenced(tape, rule_locally(tape, pairs, saved))


def _referenced(tape: Tape, rulings: list[Ruling]) -> list[Ruling]:
    spool = Spool()
    # The rulings are then left without.
    with contextlib.suppress(NoReference):
        wanted = [ruling.pair.ref for ruling in rulings if ruling.pair.ref]
        for n, value in Replay(tape, runs_once=True).run(Variation(), wanted):
            rulings[n].reference = spool.shelve(value)
    return rulings
