"""The late check: checks a call that has been made already, because monitoring it showed something new.

The compiled function runs again from the rewound state. Where the real call gave other values, those are judged.
All of these functions raise CannotRepeat.
"""

import torch

from torchverdict import policy
from torchverdict.candidates.recipes import Variant
from torchverdict.checking import failures
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.eager_side import Conditions
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.retry import make_on_twins
from torchverdict.checking.runs.backward_pass import BackwardPass, Key
from torchverdict.checking.runs.gradient_monitor import SeenPass
from torchverdict.checking.sizes import Size, sample_of, sizes_of, tensors_in
from torchverdict.checking.state.rewinding import Rewind
from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.reasons import Refusal


def repeated(
    rewind: Rewind,
    graphs: list[int],
    compiled: dynamo.Compiled,
    real: Call,
    judged_graphs: JudgedGraphs,
    offloads: bool,
) -> CheckedCall:
    """Repeat a call on twins from its rewound state. It must run the same `graphs` as the real call."""
    if context := dynamo.untraceable_context():
        raise CannotRepeat(Refusal.CONTEXT(context=context))
    call = CheckedCall(rewind.snapshot(), compiled.eager, real, judged_graphs, retraced=compiled.retraced)
    call.snapshot.graphs = graphs
    call.snapshot.generator_states = rewind.generator_states
    make_on_twins(call, Conditions(offloads=offloads), Variant(), None)
    if any(each is not None and failures.is_out_of_memory(each) for each in (call.eager.plain.error, call.real.error)):
        raise CannotRepeat(Refusal.NO_MEMORY())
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
    # Graphs that no checked call ran may have changed more state than was kept, without leaving a trace.
    # DDP may also have mixed in what other ranks computed.
    is_state_certain = call.snapshot.graphs == rewind.graphs and not call.snapshot.replicated
    for values, target in zip(real, repeats, strict=True):
        if not tensors.same_values(values, target):
            if not is_state_certain:
                raise CannotRepeat(Refusal.NOT_REPEATED())
            target.data.copy_(values.detach())
            call.real.judge.note_other_results()


def require_same_results(call: CheckedCall, samples: list[torch.Tensor | None]) -> None:
    """Raise CannotRepeat unless the repeated call reproduces the samples of the real results.

    The program may have changed anything between the call and its backward pass.
    """
    again = list(map(sample_of, tensors_in(call.real.result)))
    both = (sides for sides in zip(samples, again, strict=False) if sides[0] is not None or sides[1] is not None)
    is_same = all(a is not None and b is not None and tensors.same_values(a, b) for a, b in both)
    if call.real.error or len(again) != len(samples) or not is_same:
        raise CannotRepeat(Refusal.NOT_REPEATED())


def judge_pass(check: BackwardCheck, rewind: Rewind, seen: SeenPass) -> tuple[Outcome, BackwardPass]:
    """Repeat a monitored backward pass on the compiled twin, and judge it."""
    if seen.makes_graph:
        raise CannotRepeat(Refusal.SECOND_ORDER())
    call = check.call
    names = {id(tensor): name for name, tensor in reversed(call.real.tensors.items())}
    results = [names.get(id(each)) for each in tensors_in(call.real.result)]
    cotangents = {name: each for position, each in seen.cotangents.items() if (name := results[position])}
    inputs = {key: each.live for key, each in call.snapshot.tensors.items() if each.requires_grad}
    keys = {rewind.targets.get(key, autograd.target_of(each)): key for key, each in inputs.items()}
    copies = {keys[to]: each for to, each in seen.copies.items() if to in keys}
    sizes = {keys[to]: each for edge, each in seen.sizes.items() if (to := seen.targets[edge]) and to in keys}

    def as_seen(own: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        uncopied = [key for key in sizes if key in own and key not in copies]
        if not all(map(_are_alike, map(sizes.__getitem__, uncopied), sizes_of(map(own.get, uncopied)))):
            raise CannotRepeat(Refusal.NOT_REPEATED())
        # One at a time, since the GPU may have no room for another set.
        moved = ((key, each.to(inputs[key].device)) for key, each in copies.items())
        return {key: each for key, each in moved if key not in own or not tensors.same_values(each, own[key])}

    real_pass = BackwardPass(cotangents)
    return check.judge_twins_pass(real_pass, as_seen), real_pass


def _are_alike(first: Size, second: Size) -> bool:
    """Tell whether two gradients show the same anomaly, so that a twin's can stand for one that was not copied."""
    smaller, larger = sorted((first.largest, second.largest))
    return first.is_finite == second.is_finite and (not first.is_finite or larger <= policy.GROWTH * smaller)


def _dense_parts(given: list[torch.Tensor]) -> list[torch.Tensor]:
    return [part for each in given for part in subclasses.innermost(each).values() if tensors.is_dense(part)]
