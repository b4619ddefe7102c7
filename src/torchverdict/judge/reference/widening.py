"""A tape as if its 16-bit program were in float32."""

import dataclasses
from typing import Any

import torch

from torchverdict.judge.reference.evaluate import runs_in_own_dtype
from torchverdict.judge.reference.precision import is_narrow
from torchverdict.judge.reference.replay import VALUE_ARGUMENTS
from torchverdict.operators.rule import RANGES, Kind
from torchverdict.tape.model import Ref, Step, Storage, Tape, map_nested


class Widened:
    """A tape with its narrow floats made float32.

    Values that either side may have rounded irreversibly keep their dtype, and so their allowance.
    """

    def __init__(self, tape: Tape, results: list[Ref]) -> None:
        read_as_bits = {ref.storage for ref in results if ref.dtype is not tape.storages[ref.storage].dtype}
        self._narrow = _stay_narrow(tape) | read_as_bits
        storages = [each if n in self._narrow else _widened(each) for n, each in enumerate(tape.storages)]
        self.tape = dataclasses.replace(tape, storages=storages, steps=list(map(self._step, tape.steps)))

    def ref(self, item: Any) -> Any:
        is_widened = isinstance(item, Ref) and _can_widen(item.dtype) and item.storage not in self._narrow
        return dataclasses.replace(item, dtype=torch.float32) if is_widened else item

    def _step(self, step: Step) -> Step:
        arguments = {name: map_nested(self.ref, value) for name, value in step.arguments.items()}
        return dataclasses.replace(
            step,
            arguments=arguments | _rounded_scalars(step),
            results=tuple(map(self.ref, step.results)),
            reduced_precision=None,
            sums_in_low_precision=False,
            recorded=step.arguments if step.random_state is not None else None,
        )


def rounds_when_replayed(step: Step) -> bool:
    return step.op is not None and runs_in_own_dtype(step) and not step.rule.draws_mask


def _can_widen(dtype: torch.dtype) -> bool:
    return is_narrow(dtype) and not dtype.is_complex


def _widened(storage: Storage) -> Storage:
    if not _can_widen(storage.dtype):
        return storage
    size = storage.size_in_bytes // storage.dtype.itemsize * torch.float32.itemsize
    return dataclasses.replace(storage, size_in_bytes=size, dtype=torch.float32, initial_dtype=storage.dtype)


def _stay_narrow(tape: Tape) -> set[int]:
    """Return the storages that must keep their dtype.

    They are those that an operator needs in its own dtype, those read as bits, and constants that the compiler may
    fold.
    """
    storages = dict(enumerate(tape.storages))
    narrow = {n for n, each in storages.items() if each.derived or each.approximate}
    # The compiler folds only what has one value throughout.
    uniform = {
        n for n, each in storages.items() if each.initial is not None and len(each.initial) == each.dtype.itemsize
    }
    for step in (step for step in tape.steps if step.op):
        refs, made = (*step.inputs, *step.outputs), {ref.storage for ref in step.outputs}
        narrow |= {
            ref.storage for ref in refs if rounds_when_replayed(step) or ref.dtype is not storages[ref.storage].dtype
        }
        is_uniform = all(ref.storage in uniform for ref in step.sources) and step.rule.kind not in RANGES
        is_uniform &= step.random_state is None
        if (is_uniform and step.kind is not Kind.EXACT) or _rounded_scalars(step):
            narrow |= made
        if is_uniform and not step.rule.leaves_unwritten:
            uniform |= made
        else:
            uniform -= made
    return narrow


def _rounded_scalars(step: Step) -> dict[str, float]:
    """Return the scalars that the step puts into a 16-bit tensor which cannot hold them exactly."""
    if step.op is None or step.kind is not Kind.EXACT or not _can_widen(dtype := step.outputs[0].dtype):
        return {}
    numbers = {name: float(value) for name, value in step.arguments.items() if type(value) in (int, float)}
    held = {name: torch.tensor(value, device="cpu").to(dtype).item() for name, value in numbers.items()}
    return {name: value for name, value in numbers.items() if name in VALUE_ARGUMENTS and held[name] != value}
