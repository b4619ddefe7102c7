"""Runs a tape in float64. Left alone that gives the reference; a `Variation` gives another legal execution."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch

from torchverdict.compat.runtime import devices
from torchverdict.errors import NoReference
from torchverdict.judge.reference.evaluate import ShapeChanged, as_kernel_sees, evaluate
from torchverdict.judge.reference.precision import wide_dtype
from torchverdict.judge.reference.storages import Memory, WideStorage
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Gap
from torchverdict.tape.model import Ref, Step, Storage, Tape, map_nested
from torchverdict.user_code import describe_error

# Limits on the cache of widened inputs. A single run uses most weights only once or twice.
_MOST_CACHED_BYTES, _MOST_CACHED_FOR_ONE_RUN = 256 << 20, 16 << 20
VALUE_ARGUMENTS = frozenset(
    "self other value fill_value s min max min_val max_val threshold alpha exponent nan posinf neginf".split()  # noqa: SIM905
)


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Turn off autograd and autocast, since replays run in the middle of the user's program."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, devices.kinds()):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class Variation:
    """Hooks that alter a replay. This base changes nothing. Subclasses must not modify the values that they get."""

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        return evaluate(step, arguments)

    def python_read(self, step: Step, value: torch.Tensor) -> None:
        pass

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        return values


class Replay:
    """Runs a tape in float64, any number of times, and notes whether its control flow could have differed."""

    def __init__(self, tape: Tape, exact: Set[float] = frozenset(), runs_once: bool = False) -> None:
        """Prepare to replay a tape. The scalars in `exact` are not rounded as a kernel would round them."""
        self.tape, self._exact = tape, exact
        # Whether some replay would have taken another Python branch, or got another shape, than eager mode did.
        self.control_flow_varies = False
        # The integer or boolean scalars that Python would have read instead, each with the step that reads it.
        self.other_reads: set[tuple[Step, int]] = set()
        self._initial: dict[int, WideStorage] = {}
        self._room = _MOST_CACHED_FOR_ONE_RUN if runs_once else _MOST_CACHED_BYTES
        # Weights that are widened anew for each step, so that a large model is never in memory as float64.
        self._too_large: set[int] = set()
        self._templates: dict[Step, Arguments] = {}

    def run(self, variation: Variation, wanted: Sequence[Ref]) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (position in `wanted`, value) as soon as each value is final, so that it can be dropped early."""
        if self.tape.gap:
            raise NoReference(self.tape.gap)
        steps = self.tape.steps_behind(wanted)
        memory = Memory(self.tape.storages, functools.partial(self._load, variation))
        last_use = {ref.storage: step for step in steps for ref in (*step.inputs, *step.outputs)}
        written = {ref.storage for step in steps for ref in step.outputs}
        finished_by = defaultdict(list)
        for number, step in last_use.items():
            finished_by[step].append(number)
        waiting = defaultdict(list)
        for position, ref in enumerate(wanted):
            waiting[ref.storage].append(position)

        for step in steps:
            self._execute(step, variation, memory)
            for number in finished_by[step]:
                for position in waiting.pop(number, ()):
                    yield position, memory.read(wanted[position])
                memory.release(number)
            for ref in step.inputs:
                if ref.storage in self._too_large and ref.storage not in written:
                    memory.release(ref.storage)
        for positions in waiting.values():
            for position in positions:
                yield position, memory.read(wanted[position])

    def _load(self, variation: Variation, number: int) -> WideStorage:
        storage = self.tape.storages[number]
        if storage.initial is None:
            return WideStorage.at_start(storage)
        first = self._initial.get(number) or WideStorage.at_start(storage)
        if number not in self._initial and not storage.approximate:
            if first.flat.nbytes <= self._room:
                self._initial[number], self._room = first, self._room - first.flat.nbytes
            elif not storage.derived:
                self._too_large.add(number)
        flat = variation.constant(storage, first.flat) if first.flat.is_floating_point() else first.flat
        return WideStorage(flat, first.dtype, shared=True)

    def _execute(self, step: Step, variation: Variation, memory: Memory) -> None:
        def read(item: Any) -> Any:
            return memory.read(item) if isinstance(item, Ref) else item

        arguments = {name: map_nested(read, value) for name, value in self._template(step).items()}
        if step.op is None:
            assert step.eager_results is not None
            if not step.inputs[0].inexact and not torch.equal(arguments["self"], step.eager_results[0]):
                self.control_flow_varies = True
                if arguments["self"].numel() == 1:
                    self.other_reads.add((step, int(arguments["self"])))
            variation.python_read(step, arguments["self"])
            return
        try:
            outputs = variation.outputs(step, arguments)
        except ShapeChanged:
            if not step.eager_results:
                raise NoReference(Gap.SHAPE(op=str(step.op))) from None
            self.control_flow_varies = True
            outputs = [value.to(wide_dtype(value.dtype)) for value in step.eager_results]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise NoReference(Gap.REPLAY(op=str(step.op), error=describe_error(error))) from error
        for ref, value in zip(step.outputs, outputs, strict=True):
            memory.write(ref, value)

    def _template(self, step: Step) -> Arguments:
        if step not in self._templates:
            rounded = {name: as_kernel_sees(step, it) for name, it in numbers_in(step).items() if it not in self._exact}
            self._templates[step] = step.arguments | rounded
        return self._templates[step]


def numbers_in(step: Step) -> dict[str, float]:
    """Return the step's float arguments that are operands. A scale factor or a probability is not among them."""
    return {name: value for name, value in step.arguments.items() if type(value) is float and name in VALUE_ARGUMENTS}
