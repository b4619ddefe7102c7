"""Checks a call that has been made already, because a look at it showed something new.

The compiled function runs again from the rewound state. Where the real call gave other values, those are judged.
All of these functions raise CannotRepeat.
"""

import torch

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.eager_side import Conditions
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.retry import make_on_twins
from torchverdict.checking.runs.backward_pass import BackwardPass, Key
from torchverdict.checking.runs.gradient_look import GradientLook, target_of
from torchverdict.checking.sizes import sample_of, tensors_in
from torchverdict.checking.state.rewinding import Rewind
from torchverdict.compat import dynamo, subclasses, tensors
from torchverdict.compat.redirect import Call
from torchverdict.errors import CannotRepeat
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Refusal


def repeated(
    rewind: Rewind, graphs: list[int], compiled: dynamo.Compiled, real: Call, precedents: Precedents
) -> CheckedCall:
    """Make a call that ran these graphs again, on twins."""
    if context := dynamo.untraceable_context():
        raise CannotRepeat(Refusal.CONTEXT(context=context))
    call = CheckedCall(rewind.snapshot(), compiled.eager, real, precedents, retraced=compiled.retraced)
    call.snapshot.graphs = graphs
    make_on_twins(call, Conditions(), Variant(), None)
    rewind.require_kept(call.eager.changes())
    if getattr(call.real, "graphs", None) != graphs or call.untracked:
        raise CannotRepeat(Refusal.STATE_LOST())
    return call


def take_real_values(call: CheckedCall, rewind: Rewind, results: list[torch.Tensor], error: Exception | None) -> None:
    """Give the repeated call the values of the real one, which has only just ended."""
    if type(error) is not type(call.real.error):
        raise CannotRepeat(Refusal.NOT_REPEATED())
    again = [*tensors_in(call.real.result), *map(call.real.stand_in, rewind.written)]
    real, repeats = (_dense_parts(each) for each in ([*results, *rewind.written], again))
    if [(each.shape, each.dtype) for each in real] != [(each.shape, each.dtype) for each in repeats]:
        raise CannotRepeat(Refusal.NOT_REPEATED())
    # Graphs that no checked call ran may have changed more than was kept, and have left no trace of it.
    # And DDP may have mixed in what other ranks computed.
    is_state_certain = call.snapshot.graphs == rewind.graphs and not call.snapshot.replicated
    for values, target in zip(real, repeats, strict=True):
        if not tensors.same_values(values, target):
            if not is_state_certain:
                raise CannotRepeat(Refusal.NOT_REPEATED())
            target.data.copy_(values.detach())


def require_same_results(call: CheckedCall, samples: list[torch.Tensor | None]) -> None:
    """The program may have changed anything between the call and its backward pass."""
    again = list(map(sample_of, tensors_in(call.real.result)))
    both = (sides for sides in zip(samples, again, strict=False) if sides[0] is not None or sides[1] is not None)
    is_same = all(a is not None and b is not None and tensors.same_values(a, b) for a, b in both)
    if call.real.error or len(again) != len(samples) or not is_same:
        raise CannotRepeat(Refusal.NOT_REPEATED())


def judge_pass(check: BackwardCheck, look: GradientLook) -> tuple[Outcome, BackwardPass]:
    """Judge the backward pass that `look` heard."""
    if look.makes_graph:
        raise CannotRepeat(Refusal.SECOND_ORDER())
    call = check.call
    names = {id(tensor): name for name, tensor in reversed(call.real.tensors.items())}
    results = [names.get(id(each)) for each in tensors_in(call.real.result)]
    cotangents = {name: each for position, each in look.cotangents.items() if (name := results[position])}
    reached = {target_of(each.live): key for key, each in call.snapshot.tensors.items() if each.requires_grad}
    heard: dict[Key, torch.Tensor] = {reached[to]: each for to, each in look.surprising.items() if to in reached}
    real_pass = BackwardPass(cotangents)
    return check.judge_twins_pass(real_pass, heard), real_pass


def _dense_parts(given: list[torch.Tensor]) -> list[torch.Tensor]:
    return [part for each in given for part in subclasses.innermost(each).values() if tensors.is_dense(part)]
