"""Checks a call that has been made already, because a look at it showed something new.

The compiled function runs again from the rewound state. Where the real call gave other values, those are judged.
"""

import torch

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.call_check import CallCheck, Retry
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_tap import BackwardPass, Key
from torchverdict.checking.runs.gradient_look import GradientLook, target_of
from torchverdict.checking.sizes import sample_of, tensors_in
from torchverdict.checking.state.rewinding import Rewind
from torchverdict.compat import autograd, dynamo, subclasses, tensors
from torchverdict.compat.redirect import Call
from torchverdict.errors import CannotRepeat
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Refusal


class Afterwards(Retry):
    """Its methods raise CannotRepeat."""

    def __init__(self, rewind: Rewind, graphs: list[int], eager: Call, compiled: Call, precedents: Precedents) -> None:
        if context := dynamo.untraceable_context():
            raise CannotRepeat(Refusal.CONTEXT(context=context))
        first = CallCheck(rewind.snapshot(), eager, compiled, precedents)
        first.snapshot.graphs = graphs
        super().__init__(first, None, Variant())
        rewind.require_kept(self.changes())
        if self._twin.graphs != graphs or self.untracked:
            raise CannotRepeat(Refusal.STATE_LOST())
        self._precedents, self._written = precedents, rewind.written
        # Graphs that no checked call ran may have changed more than was kept, and have left no trace of it.
        # And DDP may have mixed in what other ranks computed.
        self._is_state_certain = graphs == rewind.graphs and not self.snapshot.replicated

    def judge_call(self, results: list[torch.Tensor], error: Exception | None) -> Outcome:
        """Of the real call, which has only just ended."""
        if type(error) is not type(self.real.error):
            raise CannotRepeat(Refusal.NOT_REPEATED())
        again = [*tensors_in(self.real.result), *map(self.real.stand_in, self._written)]
        real, repeated = (_dense_parts(each) for each in ([*results, *self._written], again))
        if [(each.shape, each.dtype) for each in real] != [(each.shape, each.dtype) for each in repeated]:
            raise CannotRepeat(Refusal.NOT_REPEATED())
        for values, target in zip(real, repeated, strict=True):
            if not tensors.same_values(values, target):
                if not self._is_state_certain:
                    raise CannotRepeat(Refusal.NOT_REPEATED())
                target.data.copy_(values.detach())
        return self.judge_forward(check_distribution=True)

    def require_same_results(self, samples: list[torch.Tensor | None]) -> None:
        """The program may have changed anything between the call and its backward pass."""
        again = list(map(sample_of, tensors_in(self.real.result)))
        both = (sides for sides in zip(samples, again, strict=False) if sides[0] is not None or sides[1] is not None)
        is_same = all(a is not None and b is not None and tensors.same_values(a, b) for a, b in both)
        if self.real.error or len(again) != len(samples) or not is_same:
            raise CannotRepeat(Refusal.NOT_REPEATED())

    def judge_pass(self, look: GradientLook) -> tuple[Outcome, BackwardPass]:
        """Once the forward pass has been judged."""
        if look.makes_graph:
            raise CannotRepeat(Refusal.SECOND_ORDER())
        names = {id(tensor): name for name, tensor in reversed(self.real.tensors.items())}
        results = [names.get(id(each)) for each in tensors_in(self.real.result)]
        cotangents = {name: each for position, each in look.cotangents.items() if (name := results[position])}
        reached = {target_of(each.live): key for key, each in self.snapshot.tensors.items() if each.requires_grad}
        heard: dict[Key, torch.Tensor] = {reached[to]: each for to, each in look.surprising.items() if to in reached}
        if self._aligned:
            self._aligned.recording = None
        self._keep_saved(autograd.nodes_behind((self._aligned or self.real).tensors.values()))
        real_pass = BackwardPass(cotangents)
        return self._judge_twins_pass(real_pass, heard), real_pass


def _dense_parts(given: list[torch.Tensor]) -> list[torch.Tensor]:
    return [part for each in given for part in subclasses.innermost(each).values() if tensors.is_dense(part)]
