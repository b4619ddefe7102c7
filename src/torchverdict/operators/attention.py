"""Fused attention as plain mathematics, and which weights its dropout keeps."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch

from torchverdict.operators.rule import Arguments, Results

# The name of an extra argument, in no schema, that holds the mask of the weights that dropout kept.
KEPT = "kept"
# About this many scores are in memory at once.
_SCORES_AT_ONCE = 1 << 26


def forward(given: Arguments, from_end: bool = False) -> Results:
    """Return attention's output and the log-sum-exp of each row of scores.

    With `from_end`, a causal mask is aligned so that the last query sees the last key. Otherwise it is aligned at the
    first query and the first key.
    """
    output = given["query"].new_empty(*given["query"].shape[:-1], given["value"].shape[-1])
    logsumexps = output.new_empty(output.shape[:-1])
    for piece in _pieces(given, from_end):
        # A fully masked query gets zeros.
        total = piece.scores.logsumexp(-1).nan_to_num_(math.nan, math.inf, 0.0)
        weights = piece.scores.softmax(-1).masked_fill_(piece.scores.isneginf(), 0)
        output[piece.where], logsumexps[piece.where] = piece.dropped(weights) @ piece.value, total
    return [output, logsumexps]


def backward(given: Arguments, from_end: bool = False) -> Results:
    """Return the gradients of the query, key, value and bias.

    Like the kernels, this starts from the output and the log-sum-exp that the forward pass saved.
    """
    query, key, value, bias = given["query"], given["key"], given["value"], given.get("attn_bias")
    grad_out, logsumexps = given["grad_out" if "grad_out" in given else "grad_out_"], given["logsumexp"].flatten(2)
    grad_query = torch.empty_like(query)
    grad_key, grad_value = (each.new_empty(*query.shape[:2], *each.shape[2:]) for each in (key, value))
    wants_bias = bias is not None and given.get("grad_input_mask", [False])[-1]
    grad_bias = query.new_empty(*query.shape[:-1], key.shape[-2]) if wants_bias else None
    for piece in _pieces(given, from_end):
        where = piece.where
        weights = piece.scores.sub_(logsumexps[where][..., : query.shape[-2], None]).clamp_(max=0).exp_()
        grad_value[where] = piece.dropped(weights).mT @ grad_out[where]
        row_dot = (grad_out[where] * given["out"][where]).sum(-1, keepdim=True)
        grad_scores = piece.dropped(grad_out[where] @ piece.value.mT).sub_(row_dot).mul_(weights)
        grad_query[where], grad_key[where] = (
            grad_scores @ piece.key * piece.scale,
            grad_scores.mT @ query[where] * piece.scale,
        )
        if grad_bias is not None:
            grad_bias[where] = grad_scores
    shared_heads = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (grad_key, grad_value))
    return [grad_query, *shared_heads, grad_bias]


class _Piece:
    """The scores, keys and values of some entries of the batch, or of some heads of one entry."""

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
            offset = keys - queries if from_end else 0
            self.scores.masked_fill_(everything.triu_(1 + offset), -math.inf)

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
    """Return the mask of the attention weights that the kernel's dropout keeps.

    A kernel never stores its mask, but its output shows the mask when all scores are equal and the values are unit
    vectors. `kernel` must draw the same numbers each time. The operands keep their dtypes and layouts.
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
