"""Flex attention's kernels round their weights to 16 bits block by block, against a maximum that no buffer holds.

So no stored value can be worked out to its last bit. But those roundings average out, and a wrong scale does not.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict import policy
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch, settings
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.judge.kernels.registers import EstimatedRegisters, Operand
from torchverdict.judge.reference.precision import is_narrow, unit
from torchverdict.tape.model import map_nested

# The dense backward pass holds this many float32 tensors of the size of the whole score matrix.
_COPIES_OF_SCORES = 8


@dataclass
class Scale:
    """The share by which a stored tensor exceeds its estimate, and how much of that rounding can explain."""

    share: float
    explained: float
    # Whether the error that remains without that share is only rounding, in each element and on average.
    is_rest_rounding: bool

    @property
    def is_wrong(self) -> bool:
        return abs(self.share) > self.explained


class FlexRegisters(EstimatedRegisters):
    """Estimated registers that evaluate flex attention with PyTorch's own dense implementation, in float32."""

    dtype, keys = torch.float32, 0

    def _call(self, node: Node, loop: Node, operand: Operand) -> Any:
        if not provenance.is_flex_attention(node):
            return super()._call(node, loop, operand)
        known = self._memory.latest_attention
        if node not in known:
            known.clear()
            known[node] = self._dense(node, map_arg(node.args, lambda each: self._value(each, operand)))
        query, key = node.all_input_nodes[0], node.args[1]
        assert isinstance(key, Node)
        self.dtype = provenance.dtype_of(query) or self.dtype
        self.keys = max((self._memory.shape_of(each) or (0, 0))[-2] for each in (query, key))
        self.computed.add(node)
        return known[node]

    def _value(self, source: Node, operand: Operand) -> Any:
        value = operand(self, source)
        return value.low if isinstance(value, Interval) else value

    def _dense(self, node: Node, args: Any) -> Any:
        query, key, dtype = args[0], args[1], provenance.dtype_of(node.all_input_nodes[0])
        assert dtype is not None
        # Triton's TF32 shrinks every product, and equal scores are all rounded alike. Neither averages out.
        spread = query.std() * key.std(-2).mean()
        if settings.reduced_float32("matmul", query.device) if not is_narrow(dtype) else not spread > unit(dtype):
            raise Unbounded
        self._memory.require_room(_COPIES_OF_SCORES * query[..., 0].nbytes * key.shape[-2], query.device)
        try:
            with settings.in_full_float32(query.device):
                results = dispatch.dense_implementation(node.target)(*args)  # type: ignore[arg-type]
        except (RuntimeError, AssertionError) as error:
            raise Unbounded from error
        return map_nested(lambda each: Interval.exactly(each) if isinstance(each, torch.Tensor) else each, results)


def scale_of(stored: torch.Tensor, estimate: torch.Tensor, registers: FlexRegisters) -> Scale | None:
    """Fit the stored values to their estimates by least squares. Return None if they are too few, or not finite."""
    actual, centre = (torch.atleast_2d(each).flatten(0, -2).double() for each in (stored, estimate))
    weights = centre.square().sum(-1)
    errors = actual - centre
    share = (errors * centre).sum() / weights.sum()
    rest = errors - share * centre
    # The elements of a row share their weights' roundings, and equal values share their own.
    roundoff = max(unit(registers.dtype), unit(stored.dtype))
    by_rows = (rest * centre).sum(-1).norm() / weights.sum()
    sizes = centre.abs()
    around = sizes + sizes.mean(-1, keepdim=True) + sizes.mean()
    figures = (
        share,
        by_rows,
        rest.norm() / centre.norm(),
        (rest.abs() / around).max(),
        weights.sum() ** 2 / weights.square().sum(),
    )
    found, deviation, average, largest, rows = torch.stack(figures).tolist()
    if not (math.isfinite(found) and rows >= policy.FEWEST_FITTED_ROWS):
        return None
    deviation = max(deviation, policy.ROUNDING_SPREAD * roundoff / math.sqrt(len(stored.unique())))
    slack = estimates.slack_for(registers.keys, stored.dtype, depth=registers.keys)
    is_rounding = (
        average <= policy.FLEX_AVERAGE_UNITS * roundoff + slack and largest <= policy.FLEX_UNITS * roundoff + slack
    )
    return Scale(found, policy.RANDOM_DEVIATIONS * deviation + slack, is_rounding)
