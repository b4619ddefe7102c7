"""Lines up what a backward pass gives and writes on the two sides."""

import dataclasses

import torch

from torchverdict import policy
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison import pass_state
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.runs.backward_pass import BackwardPass, Key
from torchverdict.checking.runs.twins import Twin
from torchverdict.checking.runs.write_watch import Values, has_values
from torchverdict.checking.state import peers
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.compiler.taps import CannotRun
from torchverdict.compat.runtime import tensors
from torchverdict.reasons import Caveat, Doubt, Fault, Free, Gap, Skipped
from torchverdict.user_code import describe_error
from torchverdict.verdict import Evidence

# A weight, and its values when the pass began.
Idle = tuple[torch.Tensor, torch.Tensor]


class GradientComparison:
    """Lines up the gradients and the writes of one real backward pass with those of the eager twins."""

    def __init__(self, call: CheckedCall, real_pass: BackwardPass) -> None:
        self._call, self._pass, self._reached = call, real_pass, call.snapshot.tensors
        self._plain, self._recorded = call.eager.plain, call.eager.recorded
        # By their storages on the tape, the names of tensors that the program wrote to before the pass.
        self._rewritten: dict[int, str] = {}
        # By name, the weights to which the pass gave zeros where eager mode gives None.
        self.idle: dict[str, Idle] = {}

    def follow_later_writes(self, ignored: set[int]) -> None:
        """Apply to the twins what the program has written to the call's tensors since the call.

        A write through `.data` reaches what eager mode saved for backward, unseen by autograd.
        """
        for key, values in self._pass.at_start.items():
            if key in ignored or (reached := self._reached[key]).name in self._plain.tensors:
                continue
            if key in self._pass.rebound:
                for twin in (self._plain, self._recorded):
                    twin.rebind(reached.live, values)
                continue
            self._rewritten[self._recorded.recorder.ref(self._recorded.stand_in(reached.live)).storage] = reached.name
            for twin in (self._plain, self._recorded):
                twin.overwrite(reached.live, values)

    def of_gradients(self, expected: dict[Key, torch.Tensor]) -> Comparison:
        """Record the eager pass, whose gradients are the `expected` ones, and pair those with the real ones."""
        sides, recorder = (expected, self._pass.gradients, self._record()), self._recorded.recorder
        comparison = Comparison()
        for key, present in (sides[0] | sides[1]).items():
            eager, compiled, taped = (side[key] if key in side else torch.zeros_like(present) for side in sides)
            comparison.add_tensors(
                name_of_gradient(key, self._call.snapshot, self._pass), eager, compiled, taped, recorder
            )
        if not self._pass.directions:
            self._note_idle_weights(comparison, expected)
        sent = peers.sent_in(self._pass.exchanges)
        for name, eager in self._plain.sent.items():
            comparison.add_tensors(name, eager, sent[name], self._recorded.sent.get(name), recorder)
        if change := self._pass.state_change:
            comparison.include(pass_state.compare_state(self._plain, self._recorded, self._call.real, change))
        return comparison

    def add_writes(self, comparison: Comparison, left_by_call: Values) -> None:
        expected, actual, found = self._plain.writes, self._pass.writes, comparison.mismatches
        found += (Evidence(name, [Doubt.LATE_WRITES(most=policy.MOST_FULL_SCANS)]) for name in actual.unexplained[:1])
        for key in expected.made.keys() | actual.made.keys():
            reached = self._reached[key]
            name, left = f"{reached.name} after the backward pass", left_by_call.get(key)
            starts_alike = left is None or tensors.same_values(self._pass.at_start.get(key, reached.before), left)
            if self._pass.may_recompute:
                comparison.caveats[name] = Caveat.RECOMPUTING()
            if reached.name in self._plain.tensors and key not in actual.made and self._plain.has_recomputed:
                found.append(Evidence(reached.name, [Free.RECOMPUTED()]))
            elif reached.name in self._plain.tensors and self._pass.may_recompute and key not in expected.made:
                pass  # the call itself was made again, as it would be in eager mode
            elif not starts_alike:
                found.append(Evidence(name, [Doubt.SHARED_WRITE()]))
            else:
                runs = self._plain, self._recorded, self._call.real
                eager, recorded, now = (run.stand_in(reached.live) for run in runs)
                # Hooks on tensors run outside the nodes that are watched.
                comparison.add_tensors(name, eager, actual.made.get(key, now), recorded, self._recorded.recorder)
        for name in set(actual.clobbered) - set(expected.clobbered):
            comparison.mismatches.append(
                Evidence(f"the gradient that arrives at {name}", [Fault.OVERWRITES_GRADIENT()])
            )

    def _note_idle_weights(self, comparison: Comparison, eager: dict[Key, torch.Tensor]) -> None:
        compiled = self._pass.gradients
        one_sided = {key: each for key, each in (eager | compiled).items() if (key in eager) != (key in compiled)}
        leaves = {key: each for key, each in self._reached.items() if each.is_leaf and key in one_sided}
        idle = {key: each for key, each in leaves.items() if has_values(one_sided[key]) and not one_sided[key].any()}
        if names := [each.name for each in idle.values()]:
            others = f" and {len(names) - 1} more" if names[1:] else ""
            comparison.skipped.append(Skipped.IDLE_GRADIENT(name=names[0], others=others))
        moving = compiled.keys() & self._pass.without_grad
        self.idle = {
            each.name: (each.live, self._pass.at_start.get(key, each.before))
            for key, each in idle.items()
            if key in moving
        }

    def _record(self) -> dict[Key, torch.Tensor]:
        twin, tape, recorded = self._recorded, self._recorded.tape, {}
        forward_steps = len(tape.steps)
        twin.recorder.values_are_unread = True
        for exchange in self._pass.exchanges:
            twin.recorder.given(exchange.received)
        try:
            recorded = twin.gradients(self._pass)
        except Exception as error:
            tape.gap = tape.gap or Gap.RECORDING_BACKWARD(error=describe_error(error))
        drawn = [step.random_state for step in tape.steps[:forward_steps] if step.random_state is not None]
        for step in tape.steps[forward_steps:]:
            # Activation checkpointing draws the forward pass's numbers again.
            if step.random_state is not None and not any(torch.equal(step.random_state, each) for each in drawn):
                self._call.caveat = Caveat.BACKWARD_DRAWS()
            for name in filter(None, (self._rewritten.get(ref.storage) for ref in step.inputs)):
                self._call.caveat = Caveat.MODIFIED(name=name)
        return recorded


def gradients_of(real_pass: BackwardPass, twin: Twin) -> dict[str, torch.Tensor]:
    """Run the pass on one more twin, and return its gradients by name. There are none if it fails."""
    try:
        gradients = twin.gradients(dataclasses.replace(real_pass, keeps_graph=False))
    except (RuntimeError, CannotRun) as error:
        twin.error = error
        return {}
    return (
        {name_of_gradient(key, twin.snapshot, real_pass): value for key, value in gradients.items()}
        | twin.sent
        | pass_state.tensors_left_by(twin)
    )


def name_of_gradient(key: Key, snapshot: Snapshot, real_pass: BackwardPass) -> str:
    if isinstance(key, str):
        name = f"the gradient that arrives at {key}" if real_pass.directions else key
    else:
        name = reached.name if (reached := snapshot.tensors.get(key)) else "a tensor that is not among its inputs"
    return f"the second derivative for {name}" if real_pass.directions else f"the gradient of {name}"
