"""The operators by which a program picks among scores: it takes the best, samples one, or compares them with labels."""

from dataclasses import dataclass
from typing import Literal

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.operators.rule import Arguments

Way = Literal["argmax", "sample", "cross-entropy"]
_aten = torch.ops.aten
WAYS: dict[dispatch.Operator, Way] = {
    _aten.argmax.default: "argmax",
    _aten.max.dim: "argmax",
    _aten.multinomial.default: "sample",
    _aten.nll_loss_forward.default: "cross-entropy",
    _aten.nll_loss2d_forward.default: "cross-entropy",
}


@dataclass
class Choice:
    """The scores that one operator call picks among, and the way in which it picks."""

    way: Way
    # The alternatives lie along the last dimension.
    scores: torch.Tensor
    # A mask of the rows that count, or None if all do.
    counted: torch.Tensor | None = None


def choice_by(op: dispatch.Operator, given: Arguments) -> Choice:
    way, scores = WAYS[op], given["self"].detach()
    if way == "cross-entropy":
        return Choice(way, scores.movedim(min(1, scores.dim() - 1), -1), given["target"] != given["ignore_index"])
    dim = -1 if way == "sample" else given.get("dim")
    return Choice(way, scores.flatten() if dim is None or not scores.dim() else scores.movedim(dim, -1))
