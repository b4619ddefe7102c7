"""Finds the top-k, threshold or rounding to integers at which a harmless difference becomes a large one."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from torchverdict import policy
from torchverdict.compat.runtime import dispatch
from torchverdict.graphs.program import Program, line_key
from torchverdict.locating.float64 import InFloat64, misfits, wide_copies
from torchverdict.locating.nodes import NodeTracker
from torchverdict.operators.rule import Bounds, Jump
from torchverdict.operators.table import rule_of

_JUMPS = (Jump.STAIRCASE, Jump.SAWTOOTH, Jump.COMPARISON, Jump.SELECTION)
_MOST_LINES = 4
# The arguments of each call, by its node and operator.
Calls = dict[tuple[Node, dispatch.Operator], list[tuple[Any, ...]]]


def node_that_flips(program: Program, error: float) -> Node | None:
    """Return the first node with near-ties whose other outcome moves the results by a fair share of `error`."""
    eager = _DecisionRecorder(program)
    exact = _Flipping(program, eager.calls, None)
    for line in list(dict.fromkeys(map(line_key, exact.undecided)))[:_MOST_LINES]:
        flipped = _Flipping(program, eager.calls, line)
        if max(misfits(exact.results, flipped.results), default=0.0) >= error * policy.SHARE_OF_FLIPS:
            return next(each for each in exact.undecided if line_key(each) == line)
    return None


def _decides(op: dispatch.Operator, args: tuple[Any, ...], result: Any) -> bool:
    rule = rule_of(op)
    truncates = rule.bounds is Bounds.CAST and not _is_float(result)
    return (rule.jump in _JUMPS or truncates) and any(map(_is_float, args)) and not dispatch.declared_writes(op)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class _DecisionRecorder(dispatch.TorchDispatchMode):
    """Runs a program in its own dtypes, and records the arguments of the operators whose results can jump."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.calls: Calls = defaultdict(list)
        self._nodes, arguments = NodeTracker(program.module), program.arguments()
        with program.modes.restored(), torch.no_grad(), torch.random.fork_rng(), self:
            self._nodes.run(*arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _decides(func, args, result):
            self.calls[self._nodes.current, func].append(tuple(it.clone() if _is_float(it) else it for it in args))
        return result


class _Flipping(InFloat64):
    """One run in float64, in which the near-ties of one line, if one is given, go the other way."""

    def __init__(self, program: Program, rounded: Calls, line: tuple[Any, ...] | None) -> None:
        super().__init__()
        self.undecided: list[Node] = []
        self._rounded, self._line = {key: iter(calls) for key, calls in rounded.items()}, line
        self._nodes, arguments = NodeTracker(program.module), wide_copies(program.inputs)
        with program.modes.restored(), torch.no_grad(), torch.random.fork_rng(), self:
            self.results = list(self._nodes.run(*arguments))

    def call(self, op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        exact, node = super().call(op, args, kwargs), self._nodes.current
        if not _decides(op, args, exact) or (rounded := next(self._rounded.get((node, op), iter(())), None)) is None:
            return exact
        # The compiled code errs about as much as eager mode does, but in another direction.
        for weight in (policy.FLIP_BOOST, -policy.FLIP_BOOST):
            pairs = zip(args, rounded, strict=True)
            moved = [a.lerp(b.to(a), weight).where(a.isfinite(), a) if _is_float(a) else a for a, b in pairs]
            other = _with_decisions_of(exact, super().call(op, tuple(moved), kwargs))
            if max(misfits(*map(dispatch.tree_leaves, (exact, other)))) > 0:
                self.undecided.append(node)
                return other if line_key(node) == self._line else exact
        return exact


def _with_decisions_of(exact: Any, other: Any) -> Any:
    """Return the decisions of `other`. A selection also returns float values, which are taken from `exact`."""
    return (
        tuple(a if _is_float(a) else b for a, b in zip(exact, other, strict=True))
        if isinstance(exact, tuple)
        else other
    )
