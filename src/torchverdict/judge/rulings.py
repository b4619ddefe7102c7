"""Compares results with their float64 reference and their allowance, in batches that fit in memory."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from torchverdict.errors import NoReference
from torchverdict.judge.end_to_end import rule_end_to_end
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference import placement
from torchverdict.judge.reference.pieces import in_batches
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.tape import free_memory
from torchverdict.tape.disk_store import DiskStore
from torchverdict.tape.model import Tape

# Each batch repeats the replay of the activations, so they are as large as memory reasonably allows.
_ELEMENTS_AT_ONCE = 1 << 27

Judge = Callable[[Tape, list[Pair]], list[Ruling]]


def judge_tensors(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """Return one ruling for each pair, by how far rounding can move a result of the whole tape."""
    with plain_arithmetic():
        return list(_in_batches(tape, pairs, rule_end_to_end).values())


def with_references(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """Return a ruling, with no reasons yet, for each pair whose reference can be computed."""
    with plain_arithmetic():
        rulings = _in_batches(tape, pairs, lambda tape, pairs: _add_references(tape, list(map(Ruling.on, pairs))))
    return [each for each in rulings.values() if each.reference is not None]


def _in_batches(tape: Tape, pairs: list[Pair], rule: Judge) -> dict[Pair, Ruling]:
    """Apply `rule` to the pairs in batches, each on a device that has room for it."""
    rulings: dict[Pair, Ruling] = {}
    for batch in in_batches(pairs, lambda pair: pair.eager.numel(), _ELEMENTS_AT_ONCE):
        free_memory.make_way_for(pair.eager for pair in batch)
        # The need is only an estimate, and other processes may share the device.
        with contextlib.suppress(torch.OutOfMemoryError):
            rulings |= _judge_batch(placement.placed(tape, batch), tape, batch, rule)
            continue
        rulings |= _judge_batch(placement.placed(tape, batch, has_room=False), tape, batch, rule)
    return rulings


def _judge_batch(placed: Tape, tape: Tape, pairs: list[Pair], rule: Judge) -> dict[Pair, Ruling]:
    moved = (dataclasses.replace(pair, eager=pair.eager.cpu(), compiled=pair.compiled.cpu()) for pair in pairs)
    originals = dict(zip(pairs if placed.storages is tape.storages else moved, pairs, strict=True))
    rulings = (dataclasses.replace(each, pair=originals[each.pair]) for each in rule(placed, list(originals)))
    return {each.pair: each for each in rulings}


def _add_references(tape: Tape, rulings: list[Ruling]) -> list[Ruling]:
    disk = DiskStore()
    # If the replay fails, the remaining rulings get no reference.
    with contextlib.suppress(NoReference):
        wanted = [ruling.pair.ref for ruling in rulings if ruling.pair.ref]
        for n, value in Replay(tape, runs_once=True).run(Variation(), wanted):
            rulings[n].reference = disk.offload(value)
    return rulings
