"""One implementation's tape, and its results without rounding."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.allowance.dependencies import coarsest_precisions
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import Precision, precision_of
from torchverdict.judge.reference.replay import Replay, Variation, numbers_in
from torchverdict.judge.reference.widening import rounds_when_replayed
from torchverdict.operators.rule import Arguments
from torchverdict.tape.model import Ref, Step, Tape, map_nested
from torchverdict.tape.raw_writes import Launch

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


def is_kernel(step: Step) -> bool:
    """Tell whether the step is a custom operator or a Triton kernel, whose inside cannot be seen."""
    return step.op is not None and not dispatch.is_builtin(step.op)


@dataclass
class Side:
    tape: Tape
    # The place on the tape of each result and gradient, by name.
    refs: dict[str, Ref]
    # The storages that appeared during the run, and that code outside torch's operators may have written.
    unexplained: set[int] = field(default_factory=set)
    # The ids of the bytes that the arguments of the call held at its start.
    arguments: set[int] = field(default_factory=set)
    # For each kernel that has been tried, whether it works in float32.
    takes_float32: dict[Step, bool] = field(default_factory=dict)
    # Whether a replay would have taken another Python branch, or got another shape, than the real run.
    control_flow_varies: bool = False
    # A cache of each storage's precision, with the number of steps that the tape had when it was filled.
    _precisions: tuple[int, dict[int, Precision]] = field(default_factory=lambda: (-1, {}))

    def steps_behind(self, names: Iterable[str]) -> list[Step]:
        return self.tape.steps_behind(self.refs[name] for name in names)

    def precision_of(self, name: str) -> Precision:
        """Return the coarsest format that anything behind this result is rounded to."""
        if self._precisions[0] != len(self.tape.steps):
            self._precisions = len(self.tape.steps), coarsest_precisions(self.tape)
        return max(self._precisions[1][self.refs[name].storage], precision_of(self.refs[name].dtype))

    def after_kernels(self) -> set[int]:
        """Return the storages that a hand-written kernel can affect."""
        return self.after(is_kernel)

    def after_narrow_kernels(self) -> set[int]:
        """Return the storages that still have 16-bit rounding in a replay, because a kernel did not take float32."""
        return self.after(lambda step: self.takes_float32.get(step) is False)

    def after_unseen_code(self) -> set[int]:
        """Return the storages that depend on arithmetic that no replay can repeat, such as NumPy's."""

        if self.tape.gap:
            return set(range(len(self.tape.storages)))
        origins = self.unexplained | {number for number, storage in enumerate(self.tape.storages) if storage.derived}
        return origins | self.after(
            lambda step: (
                step.after_python_read or step.reads_unseen or any(ref.storage in origins for ref in step.sources)
            )
        )

    def after(self, is_origin: Callable[[Step], bool]) -> set[int]:
        """Return the storages that a step matching `is_origin` can affect through operators, not through Python."""
        reached: set[int] = set()
        for step in (step for step in self.tape.steps if step.op):
            if is_origin(step) or any(ref.storage in reached for ref in step.sources):
                reached.update(ref.storage for ref in step.outputs)
        return reached

    def constants_behind(self, names: Sequence[str]) -> dict[int, torch.Tensor]:
        """Return, by storage, the floats that these results are computed from and that no step computes."""
        refs = [*map(self.refs.__getitem__, names), *(ref for step in self.steps_behind(names) for ref in step.sources)]
        storages = {ref.storage: self.tape.storages[ref.storage] for ref in refs if ref.inexact}
        return {number: each.initial for number, each in storages.items() if each.initial is not None}

    def rounds_when_replayed(self, names: Iterable[str]) -> bool:
        """Tell whether a step may still round in a replay, as one does that is given a tensor's bits."""
        storages = self.tape.storages
        return any(
            rounds_when_replayed(step) or any(ref.dtype is not storages[ref.storage].dtype for ref in step.inputs)
            for step in self.steps_behind(names)
        )

    def replay(self, names: Sequence[str], variation: Variation | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield these results in float64. May raise NoReference."""
        numbers = {number for step in self.tape.steps for number in numbers_in(step).values()}
        # A comparison must see its threshold as the real kernel did.
        thresholds = {number for step in self.tape.steps if step.decides for number in numbers_in(step).values()}
        replay = Replay(self.tape, exact=numbers - thresholds, runs_once=True)
        for n, value in replay.run(variation or Unrounded(self), [self.refs[name] for name in names]):
            yield names[n], value
        self.control_flow_varies |= replay.control_flow_varies and variation is None


class Unrounded(Variation):
    """A replay in float64, in which a 16-bit kernel is given float32 if it works with that."""

    def __init__(self, side: Side) -> None:
        self._takes_float32 = side.takes_float32

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if not (is_kernel(step) and any(ref.dtype in SIXTEEN_BITS for ref in (*step.inputs, *step.outputs))):
            return evaluate(step, arguments)
        if self._takes_float32.get(step):
            return _in_float32(step, arguments)
        own = evaluate(step, arguments)
        if step not in self._takes_float32:
            self._takes_float32[step] = False
            # A kernel may refuse float32 with any error, or misread it without one.
            with contextlib.suppress(Exception):
                wide = _in_float32(step, arguments)
                if all(map(_is_near, wide, own)):
                    self._takes_float32[step] = True
                    return wide
        return own


def _in_float32(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    def widened(item: Any) -> Any:
        if isinstance(item, Ref):
            return dataclasses.replace(item, dtype=widened(item.dtype))
        return torch.float32 if isinstance(item, torch.dtype) and item in SIXTEEN_BITS else item

    def all_widened(given: Arguments) -> Arguments:
        return {name: map_nested(widened, value) for name, value in given.items()}

    run = step.run.with_arguments(widened) if isinstance(step.run, Launch) else step.run
    results = tuple(map(widened, step.results))
    wide = dataclasses.replace(step, arguments=all_widened(step.arguments), results=results, run=run)
    return evaluate(wide, all_widened(arguments))


def _is_near(wide: torch.Tensor, own: torch.Tensor) -> bool:
    wide, own = as_real(wide).flatten().double(), as_real(own).flatten().double()
    size = gap_norm(own, torch.zeros_like(own))
    is_finite_alike = torch.equal(wide.isfinite(), own.isfinite())
    return is_finite_alike and gap_norm(wide, own) <= precision_of(torch.bfloat16).ordinary_error * size
