"""The call in eager mode, twice: once for its values, and once for the tape of its operators."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchverdict import policy
from torchverdict.checking.comparison import insides
from torchverdict.checking.comparison.observe import changes_by
from torchverdict.checking.runs.twins import RecordedTwin, Twin
from torchverdict.checking.sizes import tensors_in
from torchverdict.checking.state.caches import Caches
from torchverdict.checking.state.rewinding import Changes
from torchverdict.checking.state.snapshot import Reached, Snapshot
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.judge.kernels.draws import GraphDraws
from torchverdict.reasons import Gap
from torchverdict.tape.model import refs_in
from torchverdict.tape.recorder import Recorder
from torchverdict.user_code import describe_error


@dataclass(frozen=True)
class Conditions:
    """The ways in which eager mode is made to follow the compiled code, where both are right."""

    # `torch.compiler.is_compiling()` returns True.
    as_if_compiled: bool = False
    # `numpy.random` draws from torch.
    numpy_is_traced: bool = False
    # With EMPTY, functions under `functools.lru_cache` recompute their results, as they do under Dynamo.
    caches: Caches = Caches.COPIED
    draws: list[list[GraphDraws]] = field(default_factory=list)
    # Python's n-th read of a tensor gives this value, and so takes another branch.
    forced_read: tuple[int, int] | None = None
    # Autograd's saved tensors are offloaded to the host, because the GPU has no room for them.
    offloads: bool = False


@dataclass
class LateWork:
    """The program's tensors and state that a returned iterator reads when its items are taken."""

    tensors: list[Reached]
    reads_state: bool


class EagerSide:
    """The two eager twins of a call: `plain` gives the values, and `recorded` writes the tape."""

    def __init__(
        self,
        snapshot: Snapshot,
        function: Call,
        conditions: Conditions,
        judged_graphs: JudgedGraphs | None,
        for_backward: bool = False,
        recorder: Recorder | None = None,
    ) -> None:
        """Run the call on both twins. Those of a heavy call release their activations unless `for_backward`.

        Where such a call takes the same steps as one of the `judged_graphs`, the recorded twin also gives the values.
        """
        self.conditions = conditions
        # By name, what each returned iterator reads later. Iterators that read nothing are left out.
        self.late_work: dict[str, LateWork] = {}
        self.has_saving_hooks = False
        # The recorded twin goes first, because it can stop before doing what must not be done twice.
        recorder = recorder or Recorder(conditions.forced_read)
        self.recorded = RecordedTwin(snapshot, recorder, conditions.draws, conditions.caches)
        self.tape = self.recorded.tape
        self.recorded.offloads = self.recorded.recorder.may_fill_gpu = conditions.offloads
        for exchange in snapshot.exchanges:
            self.recorded.recorder.given(exchange.received)
        drawing = dynamo.numpy_drawing_from_torch() if conditions.numpy_is_traced else contextlib.nullcontext()
        # `askers` gets the first line that asks whether it is being compiled.
        with (
            dynamo.asked_whether_compiling(conditions.as_if_compiled) as self.askers,
            drawing,
            autograd.replacing_saving_hooks(self._note_saving_hooks),
        ):
            self.recorded.call(function)
            can_repeat = not (self.recorded.untracked or snapshot.aliases or conditions.offloads)
            self.is_released = self.tape.elements > policy.HEAVY_CALL and can_repeat and not for_backward
            self._release(self.recorded)
            # Twins that drew their own random numbers are soon replaced by ones that get the compiled code's.
            is_provisional = self.tape.draws and not conditions.draws
            one_is_enough = (
                self.is_released and judged_graphs and (is_provisional or judged_graphs.explain_rounding_in(self.tape))
            )
            self.plain = self.recorded if one_is_enough else self._second_twin(snapshot, function)
        if self.recorded.error is not None and self.plain.error is None:
            self.tape.gap = Gap.RECORDING(error=describe_error(self.recorded.error))

    @property
    def twins(self) -> tuple[Twin, Twin]:
        return self.plain, self.recorded

    def _note_saving_hooks(self, hooks: autograd.SavingHooks) -> autograd.SavingHooks:
        self.has_saving_hooks |= hooks != autograd.NO_HOOKS
        return hooks

    def _second_twin(self, snapshot: Snapshot, function: Call) -> Twin:
        forced_read, draws, caches = self.conditions.forced_read, self.conditions.draws, self.conditions.caches
        twin = (
            RecordedTwin(snapshot, Recorder(forced_read), draws, caches)
            if forced_read
            else Twin(snapshot, self.recorded.untracked, draws, caches=caches)
        )
        twin.offloads = self.conditions.offloads
        twin.call(function)
        self._release(twin)
        return twin

    def _release(self, twin: Twin) -> None:
        if self.is_released:
            autograd.release_saved(tensors_in(twin.result))

    def take_items(self, name: str, iterators: dict[Twin, Iterator[Any]], most: int) -> None:
        """Use up each twin's iterator of this name."""
        steps = len(self.tape.steps)
        reads_state = insides.reads_program_state(iterators[self.plain], self.plain)
        for twin, iterator in iterators.items():
            twin.take_items(iterator, most)
        reached = self._reached_on({ref.storage for step in self.tape.steps[steps:] for ref in step.inputs})
        if reads_state or reached:
            self.late_work[name] = LateWork(reached, reads_state)

    def changes(self) -> Changes:
        """Return what the call changed in the program's state. Call this before any backward pass."""
        storages = {ref.storage for step in self.tape.steps for ref in refs_in(map(step.arguments.get, step.written))}
        return changes_by(self.plain, {id(each.live) for each in self._reached_on(storages)})

    def tensors_used(self) -> list[Reached]:
        """List the program's tensors that the call has read or written."""
        return self._reached_on({ref.storage for step in self.tape.steps for ref in step.inputs})

    def _reached_on(self, storages: set[int]) -> list[Reached]:
        """List the program's tensors that lie on these storages of the tape."""
        twin = self.recorded
        dense = (each for each in twin.snapshot.tensors.values() if each.copy)
        return [each for each in dense if twin.recorder.number_of(twin.stand_in(each.live)) in storages]

    def untracked_have_changed(self) -> bool:
        """Tell whether a tensor that the snapshot missed has changed since the twins ran."""
        return not all(tensors.same_bytes(live, first) for live, first in self.recorded.untracked)
