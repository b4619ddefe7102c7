"""Fused attention as plain mathematics, and which weights its dropout keeps."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch

from torchverdict.operators.rule import Arguments, Results

# The argument, which no schema has, that says which weights dropout kept.
KEPT = "kept"
# About this many scores are in memory at once.
_SCORES_AT_ONCE = 1 << 26


def forward(given: Arguments, from_end: bool = False) -> Results:
    """With `from_end`, a causal mask lets the last query see the last key, and not the first the first."""
    output = given["query"].new_empty(*given["query"].shape[:-1], given["value"].shape[-1])
    totals = output.new_empty(output.shape[:-1])
    for piece in _pieces(given, from_end):
        # A query that may see nothing gets zeros.
        total = piece.scores.logsumexp(-1).nan_to_num_(math.nan, math.inf, 0.0)
        weights = piece.scores.softmax(-1).masked_fill_(piece.scores.isneginf(), 0)
        output[piece.where], totals[piece.where] = piece.dropped(weights) @ piece.value, total
    return [output, totals]


def backward(given: Arguments, from_end: bool = False) -> Results:
    """From the result and the log-sum-exp that the forward pass saved, as the kernels do."""
    query, key, value, bias = given["query"], given["key"], given["value"], given.get("attn_bias")
    arriving, totals = given["grad_out" if "grad_out" in given else "grad_out_"], given["logsumexp"].flatten(2)
    of_query = torch.empty_like(query)
    of_key, of_value = (each.new_empty(*query.shape[:2], *each.shape[2:]) for each in (key, value))
    wants_bias = bias is not None and given.get("grad_input_mask", [False])[-1]
    of_bias = query.new_empty(*query.shape[:-1], key.shape[-2]) if wants_bias else None
    for piece in _pieces(given, from_end):
        where = piece.where
        weights = piece.scores.sub_(totals[where][..., : query.shape[-2], None]).clamp_(max=0).exp_()
        of_value[where] = piece.dropped(weights).mT @ arriving[where]
        shared = (arriving[where] * given["out"][where]).sum(-1, keepdim=True)
        of_scores = piece.dropped(arriving[where] @ piece.value.mT).sub_(shared).mul_(weights)
        of_query[where], of_key[where] = of_scores @ piece.key * piece.scale, of_scores.mT @ query[where] * piece.scale
        if of_bias is not None:
            of_bias[where] = of_scores
    shared_heads = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))
    return [of_query, *shared_heads, of_bias]


class _Piece:
    """Some entries of the batch, or some heads of one."""

    def __init__(self, given: Arguments, where: tuple[slice, slice], from_end: bool) -> None:
        query, key = given["query"], given["key"]
        self.where, self._given = where, given
        heads = torch.arange(query.shape[1], device=query.device)[where[1]] // (query.shape[1] // key.shape[1])
        self.key, self.value = (given[name][where[0]].index_select(1, heads) for name in ("key", "value"))
        self.scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        self.scores = (query[where] @ self.key.mT).mul_(self.scale)
        if (bias := given.get("attn_bias", given.get("attn_mask"))) is not None:
            self.scores += bias.expand(*query.shape[:-1], key.shape[-2])[where]
        if given.get("is_causal"):
            queries, keys = self.scores.shape[-2:]
            everything = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
            self.scores.masked_fill_(everything.triu_(1 + (keys - queries) * from_end), -math.inf)

    def dropped(self, weights: torch.Tensor) -> torch.Tensor:
        if KEPT not in self._given:
            return weights
        kept: torch.Tensor = weights * self._given[KEPT][self.where]
        return kept.div_(1 - self._given["dropout_p"])


def _pieces(given: Arguments, from_end: bool) -> Iterator[_Piece]:
    batch, heads, queries, _ = given["query"].shape
    at_once = max(1, _SCORES_AT_ONCE // (queries * given["key"].shape[-2]))
    entries = max(1, at_once // heads)
    for entry, head in itertools.product(range(0, batch, entries), range(0, heads, at_once)):
        yield _Piece(given, (slice(entry, entry + entries), slice(head, head + at_once)), from_end)


def kept_weights(given: Arguments, kernel: Callable[[Arguments], torch.Tensor]) -> torch.Tensor:
    """A kernel never stores its mask. But where all scores are equal and the values are unit vectors, it returns it.

    `kernel` must draw the same numbers each time. The operands keep their dtypes and layouts.
    """
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    blank = {name: _zeros_laid_out_as(value) for name, value in tensors.items()}
    value, keys = torch.zeros_like(given["value"]), given["key"].shape[-2]
    columns = []
    for first in range(0, keys, value.shape[-1]):
        value.zero_().diagonal(-first, -2, -1).fill_(1)
        columns.append(kernel(given | blank | {"value": value}) != 0)
    return torch.cat(columns, -1)[..., :keys].contiguous()


def _zeros_laid_out_as(tensor: torch.Tensor) -> torch.Tensor:
    whole = tensor.new_zeros(tensor.untyped_storage().nbytes() // tensor.element_size())
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
