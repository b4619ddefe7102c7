"""Lines up what a backward pass does to Python state, as hooks and custom Functions do, on the two sides."""

from typing import Any

import torch

from torchverdict.checking.comparison.compare import Comparison, compare_values
from torchverdict.checking.comparison.observe import Observation, changed_keys
from torchverdict.checking.runs.backward_pass import StateChange
from torchverdict.checking.runs.twins import RecordedTwin, Run, Twin
from torchverdict.checking.state.holders import Holder, same_entries
from torchverdict.compat.capture import dynamo
from torchverdict.reasons import Caveat

Keys = dict[Holder | str, set[Any]]


def compare_state(plain: Twin, recorded: RecordedTwin, real: Run, change: StateChange) -> Comparison:
    """Compare the state changes of both twins' backward passes with `change`, that of the real pass."""
    expected, actual = _keys_changed(plain, plain.state_change), _keys_changed(real, change)
    # Where other code ran in the real pass too, only what eager mode changes is known to be the call's.
    places = expected.keys() | ({} if change.is_shared else actual).keys()
    keys = {where: expected.get(where, set()) | actual.get(where, set()) for where in places & change.after.keys()}
    sides = (plain, plain.state_change), (recorded, recorded.state_change), (real, change)
    eager, again, compiled = (_observed(*side, keys) for side in sides)
    comparison = compare_values(eager, again, compiled, recorded.recorder)
    for each in (*comparison.pairs, *comparison.mismatches, *comparison.divergences):
        each.name = _after_pass(each.name)  # type: ignore[attr-defined]
    if change.is_shared and keys.keys() & actual.keys():
        comparison.caveats = dict.fromkeys(map(_after_pass, eager.values | compiled.values), Caveat.SHARED_STATE())
    return comparison


def tensors_left_by(twin: Twin) -> dict[str, torch.Tensor]:
    """Return by name the tensors that a twin's latest pass has put into Python state."""
    observation = _observed(twin, twin.state_change, _keys_changed(twin, twin.state_change))
    return {_after_pass(name): tensor for name, tensor in observation.tensors.items()}


def _after_pass(name: str) -> str:
    return f"{name} after the backward pass"


def _keys_changed(run: Run, change: StateChange) -> Keys:
    both = ((where, holder, change.before[where][1], after) for where, (holder, after) in change.after.items())
    touched = (each for each in both if not (same_entries(*each[2:]) or dynamo.is_compilers_own(each[1].target)))
    return {where: keys for where, _, before, after in touched if (keys := changed_keys(run, before, after))}


def _observed(run: Run, change: StateChange, keys: Keys) -> Observation:
    observation = Observation(run)
    for where, (holder, entries) in change.after.items():
        if where in keys:
            observation.add_entries(holder, entries, keys[where])
    return observation
