"""Runs one step on float64 values, as a pure function: arguments in, outputs out, nothing modified."""

import contextlib
import itertools
import math
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.judge.reference.precision import wide_dtype
from torchverdict.operators import attention
from torchverdict.operators.rule import Arguments, Freedom, Results
from torchverdict.tape import draws
from torchverdict.tape.free_memory import CPU
from torchverdict.tape.model import Ref, Step, map_nested


class ShapeChanged(Exception):
    """The step's result has a shape that depends on values, and this time it came out differently."""


def evaluate(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    """Run the step on wide arguments, and return one value for each of `step.outputs`."""
    assert step.op is not None
    if step.rule.leaves_unwritten:
        device = draws.device_of(arguments)
        return [torch.zeros(ref.shape, dtype=wide_dtype(ref.dtype), device=device) for ref in step.outputs]
    if is_plain(step):
        outputs = _call_wide(step, arguments)
    elif step.random_state is not None:
        with draws.drawing_from(arguments, step.random_state):
            outputs = call(step, _narrowed(step, arguments))
        if step.rule.from_mask:
            outputs[0] = step.rule.from_mask(arguments, outputs[step.rule.drawn_result])
    elif runs_in_own_dtype(step):
        outputs = call(step, _narrowed(step, arguments))
    else:
        outputs = _call_wide(step, arguments)
    outputs = [_as_output(value, ref) for value, ref in zip(outputs, step.outputs, strict=True)]
    return _with_eagers_signs(step, outputs) if step.freedom is Freedom.SIGNS else outputs


def runs_in_own_dtype(step: Step) -> bool:
    """Tell whether a replay must run the step in its recorded dtypes, and not in float64.

    A custom kernel may assume its dtype without checking, and a few operators mean something else in another.
    """
    assert step.op is not None
    if (needs := step.rule.needs_own_dtype) and needs(step.arguments):
        return True
    return (step.random_state is not None and not step.rule.plain) or not dispatch.is_builtin(step.op)


def is_plain(step: Step) -> bool:
    """Tell whether the step is a vendor's kernel that a replay replaces with plain mathematics."""
    return step.rule.plain is not None and not runs_in_own_dtype(step)


def evaluate_as_eager(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    """Run the step with the same kernel and dtypes as eager mode, where that is possible."""
    is_elsewhere = step.on_gpu and draws.device_of(arguments).type == "cpu"
    if step.rule.leaves_unwritten or (is_elsewhere if is_plain(step) else step.random_state is not None):
        return evaluate(step, arguments)
    with contextlib.nullcontext() if step.random_state is None else draws.drawing_from(arguments, step.random_state):
        outputs = call(step, _narrowed(step, arguments))
    return [_as_output(value, ref) for value, ref in zip(outputs, step.outputs, strict=True)]


def _call_wide(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    wide = _widened(step, arguments)
    if step.rule.plain:
        return _outputs(step, wide, _laid_out(step, step.rule.plain(wide)))
    try:
        return call(step, wide)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        # No float64 kernel. If the arguments are at fault, this raises again.
        return call(step, _narrowed(step, arguments))


def _laid_out(step: Step, results: Results) -> Results:
    """Shape the results as the vendor's kernel does. It may pad rows, and return scratch memory, which gets zeros."""
    first = next(each for each in results if each is not None)

    def laid_out(ref: Ref | None, value: torch.Tensor | None) -> torch.Tensor | None:
        if ref is None:
            return None
        if value is None or not ref.numel:
            return first.new_zeros(ref.shape, dtype=wide_dtype(ref.dtype))
        if value.numel() < ref.numel:
            return torch.nn.functional.pad(value, (0, ref.shape[-1] - value.shape[-1]), value=math.inf)
        return value.reshape(ref.shape)

    return list(map(laid_out, step.results, itertools.chain(results, itertools.repeat(None))))


def call(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    assert step.op is not None
    if step.may_assert and (device := draws.device_of(arguments)).type != "cpu":
        return [each.to(device) for each in call(step, on_cpu(arguments))]
    given = {name: value for name, value in arguments.items() if name != attention.KEPT}
    returned = step.run(given) if step.run else dispatch.call(step.op, given)
    return _outputs(step, arguments, dispatch.tree_leaves(returned))


def on_cpu(arguments: Arguments) -> Arguments:
    def moved(item: Any) -> Any:
        return item.cpu() if isinstance(item, torch.Tensor) else CPU if isinstance(item, torch.device) else item

    return {name: map_nested(moved, value) for name, value in arguments.items()}


def _outputs(step: Step, arguments: Arguments, leaves: list[Any]) -> list[torch.Tensor]:
    results = [leaf for leaf, ref in zip(leaves, step.results, strict=True) if ref is not None]
    written = dispatch.tree_leaves([arguments[name] for name in step.written])
    return results + [leaf for leaf in written if isinstance(leaf, torch.Tensor)]


def _widened(step: Step, arguments: Arguments) -> Arguments:
    assert step.op is not None
    wide: Arguments = {
        name: wide_dtype(value) if isinstance(value, torch.dtype) else value for name, value in arguments.items()
    }
    for name in step.written:
        wide[name] = map_nested(lambda item: item.clone() if isinstance(item, torch.Tensor) else item, wide[name])
    if "half_to_float" in wide:
        wide["half_to_float"] = False
    result = step.outputs[0]
    if result.inexact and not any(ref.inexact for ref in step.inputs):
        # Left alone, a float made from nothing or from integers would get the default dtype.
        if "dtype" in dispatch.argument_names(step.op):
            wide["dtype"] = wide_dtype(result.dtype)
        elif torch.Tag.pointwise in step.op.tags:
            for name in ("self", "other", "exponent"):
                if isinstance(wide.get(name), torch.Tensor):
                    wide[name] = wide[name].double()
    return wide


def _narrowed(step: Step, arguments: Arguments) -> Arguments:
    """Copy the arguments to the dtypes and layouts that eager mode had. Random operators fill in memory order."""

    def narrow(ref: Any, value: Any) -> Any:
        if not isinstance(ref, Ref):
            return value
        if step.rule.is_attention:
            return tensors.copy_in_layout(value, ref.dtype, ref.strides)
        return value.to(ref.dtype, copy=True)

    recorded = step.recorded or step.arguments
    return {name: map_nested(narrow, recorded[name], value) for name, value in arguments.items()}


def _as_output(value: torch.Tensor | None, ref: Ref) -> torch.Tensor:
    if value is None or value.shape != ref.shape:
        if ref.numel == 0:
            return torch.empty(ref.shape, dtype=wide_dtype(ref.dtype))
        raise ShapeChanged
    return value.to(wide_dtype(ref.dtype)).resolve_conj().resolve_neg()


def as_kernel_sees(step: Step, scalar: float) -> float:
    """Round a Python float to float32, as a kernel on float32 or narrower does. `x > 0.1` compares with that."""
    dtypes = {ref.dtype for ref in (*step.inputs, *step.outputs)}
    if dtypes & {torch.float64, torch.complex128} or not math.isfinite(scalar):
        return scalar
    rounded = torch.tensor(scalar, dtype=torch.float32).item()
    return rounded if math.isfinite(rounded) else scalar


def columns_of(step: Step, outputs: list[torch.Tensor]) -> torch.Tensor | None:
    columns = outputs[step.rule.factors[0]]
    return columns if columns.dim() >= 2 and columns.numel() else None


def with_signs(step: Step, outputs: list[torch.Tensor], signs: torch.Tensor) -> list[torch.Tensor]:
    columns, rows = step.rule.factors
    outputs = list(outputs)
    outputs[columns] = outputs[columns] * signs.unsqueeze(-2)
    if rows is not None:
        count = min(signs.shape[-1], outputs[rows].shape[-2])
        outputs[rows] = outputs[rows].clone()
        outputs[rows][..., :count, :] *= signs[..., :count].conj().unsqueeze(-1)
    return outputs


def _with_eagers_signs(step: Step, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Give each column the sign that it had in eager mode.

    Eigenvectors, singular vectors and QR factors are defined only up to a sign for each column.
    """
    columns = columns_of(step, outputs)
    if columns is None or not step.eager_results:
        return outputs
    overlap = (columns.conj() * step.eager_results[step.rule.factors[0]]).sum(-2)
    return with_signs(step, outputs, torch.where(overlap == 0, 1, overlap.sgn()))
