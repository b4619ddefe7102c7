"""A call of one operator on intervals, which can be evaluated at chosen points of them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.intervals import Interval, register_dtype
from torchverdict.judge.reference.precision import wide_dtype
from torchverdict.operators.rule import Arguments, Rule
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import map_nested

# The arguments that select positions, such as indices and masks, as opposed to holding values.
_POSITIONS = ("index", "indices", "mask", "random_samples", "sorter")

Pick = Callable[[Interval], torch.Tensor]


@dataclass
class Call:
    """An operator and its arguments, with an Interval in place of each tensor.

    A `_foreach_` operator comes with one item in each list, and gives one result.
    """

    op: dispatch.Operator
    arguments: Arguments
    # The dtype of the first result in the graph.
    stored_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype that the first result has in a register."""
        return register_dtype(self.stored_dtype)

    @property
    def rule(self) -> Rule:
        return rule_of(self.op)

    @property
    def inputs(self) -> list[Interval]:
        """List the tensors that hold values."""
        return intervals_in([value for name, value in self.arguments.items() if name not in _POSITIONS])

    @property
    def positions(self) -> list[Interval]:
        """List the tensors that hold indices or masks."""
        return intervals_in([self.arguments.get(name) for name in _POSITIONS])

    def with_inputs(self, change: Callable[[Interval], Interval]) -> "Call":
        def changed(item: Any) -> Any:
            return change(item) if isinstance(item, Interval) else item

        values = {name: map_nested(changed, each) for name, each in self.arguments.items() if name not in _POSITIONS}
        return replace(self, arguments=self.arguments | values)

    def in_registers(self, integers_too: bool = False) -> "Call":
        """Convert the inputs to the register dtype. Each gets its own Interval, even where two are one tensor."""

        def held(each: Interval) -> Interval:
            is_converted = self.dtype.is_floating_point and (each.is_float or integers_too)
            return each.held_in(self.dtype if is_converted else each.dtype)

        return self.with_inputs(held)

    def at(self, pick: Pick, positions: Pick = lambda each: each.low) -> Any:
        """Run the operator on the tensor that `pick` gives for each input."""
        result = dispatch.call(self.op, self.tensors(pick, positions))
        return result[0] if dispatch.is_loop(self.op) else result

    def tensors(self, pick: Pick, positions: Pick = lambda each: each.low) -> Arguments:
        """Return the arguments with a tensor for each Interval. Those that the operator writes to are copies."""
        written = dispatch.declared_writes(self.op)

        def argument(name: str) -> Any:
            def picked(item: Any) -> Any:
                if not isinstance(item, Interval):
                    return wide_dtype(item) if isinstance(item, torch.dtype) else item
                value = positions(item) if name in _POSITIONS else pick(item)
                return value.clone() if name in written else value

            return map_nested(picked, self.arguments[name])

        return {name: argument(name) for name in self.arguments}

    def at_corners(self, probes: Callable[[Interval], list[torch.Tensor]]) -> Interval:
        """Return the hull of the results for every combination of the inputs' probes."""
        inputs, found = self.inputs, None
        for corner in itertools.product(*map(probes, inputs)):
            value = Interval.exactly(self.at(dict(zip(inputs, corner, strict=True)).__getitem__))
            found = found.hull(value) if found else value
        assert found is not None
        return found


def ends(interval: Interval) -> list[torch.Tensor]:
    """List the two ends, plus NaN where an element may be NaN. Its sign is not specified, so both signs are listed."""
    numbers = interval.numbers()
    found = [numbers.low] if numbers.is_exact else [numbers.low, numbers.high]
    if interval.is_float and (is_nan := interval.low.isnan()).any():
        found += [interval.low, interval.low.neg().where(is_nan, interval.low)]
    return found


def intervals_in(values: Any) -> list[Interval]:
    return [each for each in dispatch.tree_leaves(values) if isinstance(each, Interval)]
