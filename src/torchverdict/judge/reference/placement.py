"""Where a tape is replayed: on its own device if that has float64 and room, and otherwise on the CPU."""

import dataclasses
import functools
from collections import Counter

import torch

from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference import evaluate
from torchverdict.operators.rule import SUMS
from torchverdict.reasons import Gap
from torchverdict.tape import free_memory
from torchverdict.tape.model import Tape

# Copies of the largest tensor that a step touches: operands, their squares, noise and temporaries.
_WORKING_COPIES = 6
# Copies of each tensor that is judged: its reference, its spread, a sample and a reordered copy.
_JUDGED_COPIES = 4
# Bytes for each element of a sum, which hold how far it may be off and how large its terms are.
_BYTES_OF_SUM_ERROR = 10


def placed(tape: Tape, pairs: list[Pair], has_room: bool = True) -> Tape:
    """Return the tape on a device that can replay it. If it fits nowhere, the result has a gap that says so."""
    devices = {storage.device for storage in tape.storages} - {free_memory.CPU}
    needed = bytes_needed(tape, pairs, on_device=True)
    if (
        devices
        and has_room
        and all(has_float64(device) and not free_memory.shortage(needed, device) for device in devices)
    ):
        return tape
    if shortage := free_memory.shortage(bytes_needed(tape, pairs), free_memory.CPU):
        return dataclasses.replace(tape, gap=tape.gap or Gap.MEMORY(**shortage))
    return on_cpu(tape) if devices else tape


def bytes_needed(tape: Tape, pairs: list[Pair], on_device: bool = False) -> int:
    """Estimate the peak memory that it takes to judge the pairs.

    A replay holds a value only until its last use, and widens each weight only when it is needed.
    """
    sizes = [torch.float64.itemsize * storage.size_in_bytes // storage.dtype.itemsize for storage in tape.storages]
    spans: dict[int, tuple[int, int]] = {}
    for position, step in enumerate(tape.steps):
        for number in (ref.storage for ref in (*step.inputs, *step.outputs)):
            if tape.storages[number].initial is None:
                spans[number] = spans.get(number, (position,))[0], position
    changes: Counter[int] = Counter()
    for number, (first, last) in spans.items():
        changes.update({first: sizes[number], last + 1: -sizes[number]})
    live = peak = 0
    for position in sorted(changes):
        live += changes[position]
        peak = max(peak, live)
    judged = sum(torch.float64.itemsize * pair.eager.numel() for pair in pairs)
    # On a CPU, the errors of sums go to the disk store.
    summed = (ref for step in tape.steps if step.on_gpu and step.rule.kind in SUMS for ref in step.outputs)
    errors = _BYTES_OF_SUM_ERROR * sum(ref.numel for ref in summed) if on_device else 0
    return peak + errors + _WORKING_COPIES * max(sizes, default=0) + _JUDGED_COPIES * judged


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (RuntimeError, TypeError):
        return False
    return True


def on_cpu(tape: Tape) -> Tape:
    """Return the tape moved to the CPU. Each step keeps the precision that its own device allowed it."""
    steps = [
        dataclasses.replace(
            step,
            arguments=evaluate.on_cpu(step.arguments),
            eager_results=step.eager_results and [value.cpu() for value in step.eager_results],
        )
        for step in tape.steps
    ]
    draws = any(step.random_state is not None and not evaluate.is_plain(step) for step in tape.steps)
    gap = Gap.DEVICE() if draws else None
    storages = [dataclasses.replace(storage, device=free_memory.CPU) for storage in tape.storages]
    return dataclasses.replace(tape, storages=storages, steps=steps, gap=tape.gap or gap)
