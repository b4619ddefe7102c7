"""The generators that AOTAutograd keeps for a backward pass that draws its numbers again, as under checkpointing.

They are the graph's last inputs, and no snapshot can reach them. So a twin gets copies, in the real call's states.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

import torch

from torchverdict.context import holding

# For each run of a forward graph that has such generators, their states before it.
States = list[list[torch.Tensor]]


class Copies:
    """Supplies the graphs of one twin with copies of their generators."""

    def __init__(self, states: States) -> None:
        self._for_forward = list(states)
        self._for_backward: States = []

    def of(self, generators: list[torch.Generator], is_backward: bool) -> list[torch.Generator]:
        """Return copies of the generators, in the states that the next forward or backward graph needs.

        Backward graphs run in the opposite order to the forward ones.
        """
        known = self._for_backward if is_backward else self._for_forward
        states = known.pop(-1 if is_backward else 0) if known else [each.get_state() for each in generators]
        if not is_backward:
            self._for_backward.append(states)
        return [each.clone_state().set_state(state) for each, state in zip(generators, states, strict=True)]


_current: ContextVar[States | Copies | None] = ContextVar("generators", default=None)


def noting(states: States) -> contextlib.AbstractContextManager[Any]:
    return holding(_current, states)


def using(copies: Copies) -> contextlib.AbstractContextManager[Any]:
    return holding(_current, copies)


def before_graph(inputs: list[Any], is_backward: bool) -> None:
    """Note the states of the generators among a graph's inputs, or put copies in their place."""
    if not (inputs and isinstance(inputs[-1], torch.Generator)) or (current := _current.get()) is None:
        return
    generators = [each for each in inputs if isinstance(each, torch.Generator)]
    if isinstance(current, Copies):
        inputs[-len(generators) :] = current.of(generators, is_backward)
    elif not is_backward:
        current.append([each.get_state() for each in generators])
