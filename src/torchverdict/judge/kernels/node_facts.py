"""Caches what is asked about a node whenever its value is computed. Looking it up anew would double that time."""

from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.judge.kernels.intervals import SIXTEEN_BITS
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.operators.rule import Bounds


class NodeFacts:
    """The operator, operands, dtype and rule of one node, looked up once."""

    def __init__(self, node: Node) -> None:
        # For one result of a `_foreach_` call, that call, with each list among its operands cut down to one item.
        self.call = provenance.call_of(node)
        self.op: Any = provenance.operator_of(self.call)
        self.operands = provenance.operands_of(node)
        self.sources = list(dict.fromkeys(provenance.sources_of(node)))
        self.example = provenance.first_result(node)
        self.dtype = _dtype_of(node)
        self.rule = rule_at(node)
        self.is_view = provenance.picks_view(node)
        self.is_reduction = self.rule.bounds in (Bounds.SUM, Bounds.VARIANCE, Bounds.PRODUCT, Bounds.LOG_SUM)
        self.is_cast = self.rule.bounds is Bounds.CAST
        self.is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        self.rounds_like_eager = provenance.rounds_like_eager(node)
        # The 16-bit type in which eager mode would run it. A comparison has that of its operands.
        dtypes = map(_dtype_of, node.all_input_nodes) if self.dtype is torch.bool else [self.dtype]
        self.sixteen_bits = next((each for each in dtypes if each in SIXTEEN_BITS), None)


def _dtype_of(node: Node) -> torch.dtype | None:
    return getattr(provenance.first_result(node), "dtype", None)
