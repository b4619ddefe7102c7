"""Runs operators without the rounding of their own dtypes, so that two forms of one computation can be compared."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchverdict import policy
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.precision import wide_dtype
from torchverdict.operators.table import rule_of


class NoFloat64(Exception):
    """Raised for an operator that may crash in float64, or would mean something else there."""


class InFloat64(dispatch.TorchDispatchMode):
    """Gives every operator float64 arguments and results. Tensors that are written to must be float64 already."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate((args, kwargs or {}), widened)
        # Autograd normally decomposes composite operators, but is off under inference_mode and inside an operator.
        if dispatch.is_composite(func):
            with self:
                return dispatch.unpack_composite(func, args, kwargs)
        return self.call(func, args, kwargs)

    def call(self, op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, rule = dispatch.by_name(op, args, kwargs), rule_of(op)
        is_vendors = (rule.plain or rule.is_attention or rule.is_recurrent) and _is_on_gpu(args)
        if is_vendors or not dispatch.is_builtin(op) or (op.is_view and "dtype" in arguments):
            raise NoFloat64(str(op))
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        if not (rule.needs_own_dtype and rule.needs_own_dtype(arguments)):
            with contextlib.suppress(RuntimeError):  # there may be no float64 kernel; other errors recur below
                return map_aggregate(dispatch.call(op, arguments), widened)
        if dispatch.declared_writes(op):
            raise NoFloat64(str(op))
        return map_aggregate(dispatch.call(op, dict(map_aggregate(arguments, _in_float32))), widened)


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype is torch.float64 else value
    return torch.float32 if value is torch.float64 else value


def _is_on_gpu(args: tuple[Any, ...]) -> bool:
    return any(isinstance(each, torch.Tensor) and not each.is_cpu for each in args)


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.dtype is wide_dtype(value.dtype) else value.to(wide_dtype(value.dtype))
    return wide_dtype(value) if isinstance(value, torch.dtype) else value


def wide_copies(values: Sequence[Any]) -> list[Any]:
    """Copy tensors to float64, with their strides, their offsets and the memory that they share."""
    storages: dict[tuple[tensors.StorageKey, torch.dtype], torch.Tensor] = {}

    def copy_of(value: torch.Tensor) -> torch.Tensor:
        if (key := (tensors.storage_key(value), value.dtype)) not in storages:
            count = value.untyped_storage().nbytes() // value.itemsize
            storages[key] = value.detach().as_strided((count,), (1,), 0).to(wide_dtype(value.dtype), copy=True)
        return storages[key].as_strided(value.shape, value.stride(), value.storage_offset())

    return [copy_of(each) if isinstance(each, torch.Tensor) and tensors.is_dense(each) else each for each in values]


def misfits(before: Sequence[Any], after: Sequence[Any]) -> list[float]:
    """Return how far each result of a graph has moved, as a share of its size and at most 1."""
    sizes = [_root_mean_square(each) if isinstance(each, torch.Tensor) and each.numel() else None for each in before]
    least = max(filter(None, sizes), default=0.0) * policy.DISTURBED_ZERO
    pairs = zip(before, after, sizes, strict=True)
    return [0.0 if size is None else _misfit(old, new, max(size, least)) for old, new, size in pairs]


def _misfit(old: torch.Tensor, new: Any, size: float) -> float:
    if not isinstance(new, torch.Tensor) or old.shape != new.shape:
        return 1.0
    gap = float(torch.linalg.vector_norm(distance(flat(old), flat(new)))) / math.sqrt(old.numel())
    return gap / size if gap < size else float(gap != 0)


def flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value.detach()).flatten().double()


def _root_mean_square(value: torch.Tensor) -> float:
    """Return the root mean square, counting values that are not finite and attention mask entries as zero."""
    values = flat(value).nan_to_num(0.0, 0.0, 0.0)
    if value.is_floating_point():
        values = values.masked_fill(values < -torch.finfo(torch.float32).max / 2, 0.0)
    return float(torch.linalg.vector_norm(values)) / math.sqrt(value.numel())
