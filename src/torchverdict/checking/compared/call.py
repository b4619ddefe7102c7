"""One call of a reference and of a candidate from the same state, paired up for the chain of checks."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.checking.call import CheckedCall
from torchverdict.checking.compared import counterparts
from torchverdict.checking.compared.recorder import LineRecorder
from torchverdict.checking.comparison.compare import Comparison, compare
from torchverdict.checking.comparison.observe import Observation, changed_keys, observe
from torchverdict.checking.eager_side import Conditions, EagerSide
from torchverdict.checking.gradients import GradientComparison, name_of_gradient
from torchverdict.checking.runs.backward_pass import BackwardPass, Key
from torchverdict.checking.runs.twins import CompiledCalls, Run, compiled_calls
from torchverdict.checking.single_call import made_up_cotangents
from torchverdict.checking.state.holders import Holder
from torchverdict.checking.state.since_call import place_of
from torchverdict.checking.state.snapshot import Reached, Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.context import holding
from torchverdict.judge.two_sides.python_reads import mark_steps_after_reads
from torchverdict.judge.two_sides.side import Side
from torchverdict.reasons import Caveat, Gap, Skipped
from torchverdict.user_code import describe_error


@dataclass(eq=False)
class ComparedCall(CheckedCall):
    """A checked call whose `eager_function` is the reference, and whose `compiled_function` is the candidate.

    Its methods may raise CannotRepeat.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counterparts = counterparts.by_name(self.eager_function, self.compiled_function)
        self._arguments = Snapshot(None, self.snapshot.args, self.snapshot.kwargs, copying=False)
        # For each side, the compiled functions that it calls.
        self.compiled = CompiledCalls(), CompiledCalls()
        self.eager = self._run(self.eager_function, self.compiled[0])
        self.candidate = self._run(self.compiled_function, self.compiled[1])
        self.real = self.candidate.plain
        given = {
            id(each.copy.data)
            for key, each in self.snapshot.tensors.items()
            if key in self._arguments.objects and each.copy
        }
        self.sides = Side(self.eager.tape, {}, arguments=given), Side(self.candidate.tape, {}, arguments=given)
        # The ids of the tensors that each side uses.
        self._used = [{id(each.live) for each in side.tensors_used()} for side in (self.eager, self.candidate)]
        self._counterparts |= counterparts.by_value(*self._used_by_one_side())
        if not _draw_alike(*self.sides):
            self.caveat = Caveat.OWN_DRAWS()

    def _run(self, function: Call, compiled: CompiledCalls) -> EagerSide:
        names = {key: name for key, (name, each) in self.snapshot.objects.items() if isinstance(each, torch.nn.Module)}
        with holding(compiled_calls, compiled):
            return EagerSide(
                self.snapshot, function, Conditions(), None, for_backward=True, recorder=LineRecorder(names)
            )

    @property
    def has_gradients(self) -> bool:
        """Tell whether both sides can have gradients. An AOTInductor package cannot: it is for inference only."""
        return not any(each.has_no_source for each in self.compiled)

    @functools.cached_property
    def follows_its_tape(self) -> bool:
        """Tell whether the candidate gave the same bits while it was recorded."""
        plain, recorded = (twin.tensors for twin in self.candidate.twins)
        dense = (name for name, each in plain.items() if name in recorded and tensors.is_dense(each))
        return all(tensors.same_values(plain[name], recorded[name]) for name in dense)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """Return the floating-point arguments, by name."""
        given = (each for key, each in self.snapshot.tensors.items() if key in self._arguments.objects)
        return {each.name: each.before for each in given if each.copy and each.before.is_floating_point()}

    @property
    def recorders(self) -> list[LineRecorder]:
        found = (side.recorded.recorder for side in (self.eager, self.candidate))
        return [each for each in found if isinstance(each, LineRecorder)]

    @property
    def _matched(self) -> set[int]:
        return {*self._counterparts, *map(id, self._counterparts.values())}

    def _used_by_one_side(self) -> list[list[Reached]]:
        """List for each side the tensors that only it uses, and that are neither matched nor arguments."""
        known = self._matched | self._arguments.objects.keys()
        return [
            [each for key, each in self.snapshot.tensors.items() if key in only]
            for only in (self._used[0] - self._used[1] - known, self._used[1] - self._used[0] - known)
        ]

    def compare_results(self) -> Comparison:
        """Pair up the two sides' results, and their writes to the arguments and to the tensors that both have."""
        observations = observe([*self.eager.twins, *self.candidate.twins], self._is_common)
        self._add_matched(observations)
        self._note_refs(observations[1].tensors, observations[-1].tensors)
        return compare(observations[0], observations[1], observations[2], self.eager.recorded.recorder)

    def _is_common(self, changed: Holder | Reached) -> bool:
        """Tell whether both sides must change this alike. Each may keep state of its own, such as a cache."""
        if isinstance(changed, Holder):
            if any(holder.target is changed.target for holder in self._arguments.contents):
                return True
            self._note_own_state(next(self._own_entries(changed), None))
            return False
        if (key := id(changed.live)) in self._matched:
            return False
        is_private = changed.name.startswith("self.") and key not in self._used[1]
        if key in self._arguments.objects or (key in self._used[0] and not is_private):
            return True
        self._note_own_state(changed.name)
        return False

    def _own_entries(self, holder: Holder) -> Iterator[str]:
        """Yield the names of the attributes or items that either side has set, other than matched tensors."""
        before = self.snapshot.contents[holder]
        matched = {key for key, value in before if holder.plain_keys and id(value) in self._matched}
        for run in self.eager.plain, self.real:
            changed = changed_keys(run, before, run.contents[holder]) - matched
            yield from (
                name for name, key, _ in holder.named(run.contents[holder]) if place_of(run.original(key)) in changed
            )

    def _note_own_state(self, name: str | None) -> None:
        if name and not any(each.is_a(Skipped.OWN_STATE) for each in self.left_out):
            self.left_out.append(Skipped.OWN_STATE(name=name))

    def _add_matched(self, observations: list[Observation]) -> None:
        """Add the matched tensors that either side has written to or replaced, under the reference's names."""
        changes = [_changed_tensors(each.run) for each in observations]
        for key, mine in self._counterparts.items():
            theirs = self.snapshot.tensors[key]
            sides = list(zip(observations, changes, (theirs.live, theirs.live, mine, mine), strict=True))
            if any(id(live) in changed for _, changed, live in sides):
                for observation, changed, live in sides:
                    observation.values[theirs.name] = changed.get(id(live), observation.run.stand_in(live))
                    observation.run.tensors = observation.tensors

    def _note_refs(self, *named: dict[str, torch.Tensor]) -> None:
        twins = self.eager.recorded, self.candidate.recorded
        shared = set.intersection(*({tensors.storage_key(live) for live, _ in twin.untracked} for twin in twins))
        for side, other in self.sides, self.sides[::-1]:
            mark_steps_after_reads(side.tape, other.tape)
        for side, twin, found in zip(self.sides, twins, named, strict=True):
            recorder = twin.recorder
            parts = {
                path: part for name, each in found.items() for path, part in subclasses.innermost(each, name).items()
            }
            dense = {name: each for name, each in parts.items() if tensors.is_dense(each)}
            appeared = [each for each in dense.values() if recorder.number_of(each) is None]
            appeared += (live for live, _ in twin.untracked if tensors.storage_key(live) not in shared)
            side.refs |= {name: recorder.ref(each) for name, each in dense.items()}
            side.unexplained |= {recorder.ref(each).storage for each in appeared}

    def made_up_pass(self) -> BackwardPass | None:
        """Return a backward pass from all results, with random cotangents, or None if there can be none."""
        results = {name: each for name, each in self.eager.plain.tensors.items() if each.grad_fn is not None}
        if not results:
            return None
        own = [each for side in self._used_by_one_side() for each in side if each.requires_grad]
        self.left_out += (Skipped.OWN_WEIGHTS(name=each.name) for each in own[:1] if self.has_gradients)
        cotangents = dict(zip(results, made_up_cotangents(list(results.values())), strict=True))
        return BackwardPass(cotangents, not_wanted={id(each.live) for each in own})

    def compare_gradients(self, made_up: BackwardPass, expected: dict[Key, torch.Tensor]) -> Comparison:
        """Pair the candidate's gradients with the `expected` ones. Raise whatever its backward pass raises."""
        plain, recorded = self.candidate.plain, self.candidate.recorded
        real_pass = dataclasses.replace(made_up, gradients=self._as_the_references(plain.gradients(made_up)))
        common = {key: each for key, each in plain.writes.made.items() if self._is_common(self.snapshot.tensors[key])}
        real_pass.writes = dataclasses.replace(plain.writes, made=common)
        sides = GradientComparison(self, real_pass)
        comparison = sides.of_gradients(expected)
        sides.add_writes(comparison, {})
        self.sides[0].refs |= {pair.name: pair.ref for pair in comparison.pairs if pair.ref}
        try:
            self.recorders[1].values_are_unread = True
            taped = self._as_the_references(recorded.gradients(made_up))
        except Exception as error:
            recorded.tape.gap = recorded.tape.gap or Gap.RECORDING_BACKWARD(error=describe_error(error))
        else:
            self._note_refs({}, {name_of_gradient(key, self.snapshot, made_up): each for key, each in taped.items()})
        return comparison

    def _as_the_references(self, gradients: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        theirs: dict[Key, Key] = {id(mine): key for key, mine in self._counterparts.items()}
        return {theirs.get(key, key): each for key, each in gradients.items()}


def _changed_tensors(run: Run) -> dict[int, Any]:
    """Return, by the id of each tensor that a run has written to or replaced, what it has left in that place."""
    copied = {key: (run.stand_in(each.live), each.copy.data) for key, each in run.snapshot.tensors.items() if each.copy}
    found: dict[int, Any] = {key: copied[key][0] for key in tensors.changed_among(copied)}
    for holder, before in run.snapshot.contents.items():
        if holder.plain_keys and any(id(value) in copied for _, value in before):
            after = dict(run.contents[holder])
            held = ((value, after.get(key)) for key, value in before if id(value) in copied)
            found |= {id(value): now for value, now in held if now is not run.stand_in(value)}
    return found


def _draw_alike(*sides: Side) -> bool:
    """Tell whether both sides draw the same random numbers, into tensors of the same layout."""
    theirs, mine = ([step for step in side.tape.steps if step.random_state is not None] for side in sides)
    return len(theirs) == len(mine) and all(
        first.op is second.op
        and (first.outputs[0].shape, first.outputs[0].strides) == (second.outputs[0].shape, second.outputs[0].strides)
        and torch.equal(first.random_state, second.random_state)  # type: ignore[arg-type]
        for first, second in zip(theirs, mine, strict=True)
    )
