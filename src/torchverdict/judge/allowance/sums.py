"""How far a correct sum, matmul or convolution may be from the exact one, whatever order it adds in."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat.runtime import settings
from torchverdict.judge.reference.evaluate import call, evaluate
from torchverdict.judge.reference.precision import REDUCED, accumulator_unit, is_narrow, unit
from torchverdict.operators.rule import PRODUCTS, Arguments, Kind
from torchverdict.tape import draws
from torchverdict.tape.model import Step


@dataclass
class SumError:
    """The rounding error of one output of a sum or a product, and the size of its terms."""

    # None where the sum is exact. For all but plain reductions, it includes rounding the result to its dtype.
    spread: torch.Tensor | None
    # The typical size of what was added up, which is more than the result's where terms cancel.
    terms: float
    # The same for each element, roughly.
    terms_by_element: torch.Tensor | None = None


def is_heavy(step: Step) -> bool:
    """Tell whether the step is a product whose arithmetic takes far longer than casting its operands to float32."""
    if not all(ref.dtype in (torch.float32, torch.float16, torch.bfloat16) for ref in (*step.inputs, *step.outputs)):
        return False
    if step.rule.kind is Kind.CONVOLUTION:
        return bool(step.arguments["input"].numel > policy.HEAVY_CONVOLUTION)
    matrices = [ref for ref in step.inputs if len(ref.shape) >= 2]
    is_large = len(matrices) == 2 and all(min(ref.shape[-2:]) >= policy.HEAVY_MATRIX_SIDE for ref in matrices)
    return step.rule.kind is Kind.MATMUL and is_large


def evaluate_product(step: Step, arguments: Arguments) -> list[torch.Tensor]:
    """Evaluate a product in float32. That is a legal execution, so it serves for a sample but not the reference.

    It stays in float64 where float32 would mean TF32, whose error the rounding model adds itself.
    """
    setting = step.rule.precision_setting
    assert setting is not None
    if step.rule.plain or settings.reduced_float32(setting, draws.device_of(arguments)):
        return evaluate(step, arguments)
    single = {name: value.float() if _is_inexact(value) else value for name, value in arguments.items()}
    return [value.double() for value in call(step, single)]


def sum_errors(step: Step, arguments: Arguments, results: list[torch.Tensor]) -> list[SumError]:
    if step.rule.kind is Kind.REDUCTION:
        return [_reduction_error(step, arguments, results[0])]
    squared = {name: _squared(name, value) for name, value in arguments.items()}
    low, high = policy.FLOAT32_SQUARES
    in_range = is_heavy(step) and all(low < value.max() < high for value in squared.values() if _is_inexact(value))
    squares = evaluate_product(step, squared) if in_range else evaluate(step, squared)
    counts = _term_counts(step, arguments, len(results))
    whole_numbers = all(map(_holds_whole_numbers, arguments.values()))
    is_product = step.rule.kind in PRODUCTS
    errors = []
    for ref, result, square, count in zip(step.outputs, results, squares, counts, strict=True):
        square = (square.abs() if square.is_complex() else square.abs_()).nan_to_num_(0.0, 0.0)
        # Scattered additions go straight into the result, so they round in its dtype.
        roundoff = accumulator_unit(ref.dtype) if is_product else unit(ref.dtype)
        on_squares, on_result = _chain_weights(step, count)
        on_squares, on_result = (
            (policy.ROUNDING_SPREAD * roundoff) ** 2 * weight for weight in (on_squares, on_result)
        )
        if step.reduced_precision:
            coarse = REDUCED[step.reduced_precision].unit
            on_squares = on_squares + (policy.TRUNCATED_TERMS * coarse) ** 2
            on_result = on_result + (policy.TRUNCATED_RESULT * coarse) ** 2
        elif step.sums_in_low_precision:
            on_squares = on_squares + unit(ref.dtype) ** 2
        if is_product and step.on_gpu and (step.reduced_precision or is_narrow(ref.dtype)):
            # Half of what tensor cores may truncate counts as one standard deviation.
            on_result = on_result + (policy.TENSOR_CORE_UNITS * count * roundoff / 2) ** 2
        if is_narrow(ref.dtype) and arguments.get("transposed") and not step.rule.is_backward:
            # Its overlapping windows may each be rounded, and then be added up in the result's own dtype.
            windows = math.prod(arguments["weight"].shape[2:])
            on_squares = on_squares + (policy.ROUNDING_SPREAD * unit(ref.dtype)) ** 2 * (1 + windows / 2)
        if is_narrow(ref.dtype):
            on_result = on_result + (policy.ROUNDING_SPREAD * unit(ref.dtype)) ** 2
        terms = math.sqrt(square.mean().item()) if square.numel() else 0.0
        by_element = square.to(torch.bfloat16).sqrt_() if is_product else None
        is_truncated = step.reduced_precision or step.has_short_sums
        exact = whole_numbers and not is_truncated and _fits_accumulator(square, count, roundoff)
        size = result.abs() if result.is_complex() else result
        short_sums = _variance_of_short_sums(arguments, size, square, count) if step.has_short_sums else None
        variance = square.mul_(on_squares)
        variance = variance.addcmul_(size, size, value=on_result) if is_product else variance.add_(size**2 * on_result)
        if short_sums is not None:
            variance += short_sums
        spread = variance.sqrt_().nan_to_num_(0.0, 0.0)
        errors.append(
            SumError(None if exact else spread if roundoff < unit(torch.float32) else spread.float(), terms, by_element)
        )
    return errors


def _variance_of_short_sums(
    arguments: Arguments, result: torch.Tensor, squares: torch.Tensor, count: int
) -> torch.Tensor:
    """Return the variance of a sum in a short accumulator, as in a float8 matmul.

    Each term loses up to one ulp of the running sum. That is noise, and also a bias as far as the terms have one sign.
    """
    chain = count if arguments.get("use_fast_accum") else min(count, policy.SHORT_SUM_TERMS)
    # The running sum divided by the size of a term, which scales the share of itself that a term loses.
    sum_in_terms = (result.abs() * chain / (count * squares).sqrt()).nan_to_num_(0.0, 0.0)
    return (squares * chain + (result * sum_in_terms * policy.SHORT_SUM_BIAS).square()) * policy.SHORT_SUM_UNIT**2


def _chain_weights(step: Step, count: Any) -> tuple[Any, Any]:
    """Return (a, b) such that the squared partial sums total a * (sum of squared terms) + b * (sum of terms)².

    Each addition rounds one partial sum, so that total sets the variance of the error.
    """
    if isinstance(count, torch.Tensor):
        additions = count.sub(1).clamp_(min=0)
        return additions / 6, additions / 2
    window = min(policy.ALIKE_PIXELS * count, count + policy.MATMUL_CHAIN, policy.CONVOLUTION_CHAIN)
    block = max(1, min(count, policy.MATMUL_CHAIN) if step.kind is Kind.MATMUL else window)
    blocks = max(1, count / block)
    return 1 + block * (1 / 2 - 1 / (3 * blocks)) + blocks / 6, 1 + min(block, count) / blocks / 3 + blocks / 3


def _term_counts(step: Step, arguments: Arguments, outputs: int) -> list[Any]:
    if step.rule.counts:
        return [step.rule.counts(arguments)]
    if step.rule.kind is Kind.MATMUL:
        left = next(arguments[name] for name in ("batch1", "mat1", "mat", "self") if name in arguments)
        return [left.shape[-1]]
    if step.rule.kind is Kind.CONVOLUTION:
        weight = arguments["weight"]
        window = math.prod(weight.shape[2:])
        gathered, scattered = weight.shape[1] * window, weight.shape[0] // arguments["groups"] * window
        if arguments["transposed"]:
            gathered, scattered = scattered, gathered
        if not step.rule.is_backward:
            return [gathered]
        positions = arguments["grad_output"].numel() // max(1, arguments["grad_output"].shape[1])
        return [count for count, ref in zip((scattered, positions, positions), step.results, strict=True) if ref]
    ones = {name: torch.ones_like(value) if _is_inexact(value) else value for name, value in arguments.items()}
    return [count.abs() for count in evaluate(step, ones)][:outputs]


def _reduction_error(step: Step, arguments: Arguments, result: torch.Tensor) -> SumError:
    terms = arguments["self"].to(result.dtype)
    if terms.numel() == 0 or terms.dim() == 0:
        return SumError(None, 0.0)
    terms = torch.where(terms.isfinite(), terms, 0)
    roundoff = accumulator_unit(step.outputs[0].dtype)
    if step.rule.is_running:
        chain, others = _Chain.running(terms, arguments["dim"]), []
    else:
        chain, *others = (_Chain.along(rows, roundoff) for rows in _rows(terms, arguments.get("dim")))
    divisor = chain.count if step.rule.averages else 1
    typical = math.sqrt(chain.square.mean().item()) / divisor
    if _holds_whole_numbers(terms) and _fits_accumulator(chain.square, chain.count, roundoff):
        spread = chain.total * (roundoff if step.rule.averages else 0.0)
    else:
        spread = functools.reduce(torch.maximum, (each.spread(roundoff) for each in (chain, *others)))
    by_element = (chain.square.sqrt() / divisor).reshape(result.shape)
    return SumError((spread / divisor).reshape(result.shape), typical, by_element)


def spread_of_means(rows: torch.Tensor, roundoff: float) -> torch.Tensor:
    """Return the spread of each row's mean, for an operator that computes those means internally."""
    rows = torch.where(rows.isfinite(), rows, 0)
    return _Chain.along(rows, roundoff).spread(roundoff) / rows.shape[-1]


@dataclass
class _Chain:
    """Terms that are added one by one. Its tensors have an entry for each sum."""

    count: int
    # The sums of the squared terms and of the squared partial sums, and the size of the sum.
    square: torch.Tensor
    variance: torch.Tensor
    total: torch.Tensor
    # The size that the partial sums reach, which exceeds `total` where runs of terms cancel each other.
    reach: torch.Tensor
    # The share of terms that repeat others, and what is lost of those that are too small to register.
    repeats: torch.Tensor
    absorbed: torch.Tensor | float

    @classmethod
    def running(cls, terms: torch.Tensor, dim: int) -> "_Chain":
        count, square, partials = terms.shape[dim], terms.abs().square().cumsum(dim), terms.cumsum(dim).abs()
        runs = ((terms == terms.roll(1, dim)) & (terms != 0)).sum(dim, keepdim=True) / count
        repeats = runs.clamp(min=_share_repeated(terms.movedim(dim, -1)))
        return cls(count, square, partials.square().cumsum(dim) + square, partials, partials, repeats, 0.0)

    @classmethod
    def along(cls, rows: torch.Tensor, roundoff: float) -> "_Chain":
        count, size = rows.shape[-1], rows.abs()
        square, total = size.square().sum(-1), rows.sum(-1).abs()
        in_order = rows.cumsum(-1).abs().square_().sum(-1)
        # The worse of the order in memory, whose partial sums are large in sorted data, and a random order.
        variance = torch.maximum(in_order, count * (square / 6 + total**2 / 3))
        reach = torch.maximum(total, (3 * in_order / count).sqrt())
        # Zeros, such as those of a mask, do not interrupt a run of equal terms.
        is_nonzero = rows != 0
        are_neighbours = is_nonzero[..., 1:] & is_nonzero[..., :-1]
        alike = ((rows[..., 1:] == rows[..., :-1]) & are_neighbours).sum(-1) / are_neighbours.sum(-1).clamp_(min=1)
        runs = alike * (is_nonzero.sum(-1) - 1).clamp_(min=0) / count
        absorbed = size.mul_(size < roundoff * total.unsqueeze(-1)).sum(-1) * policy.ABSORBED_SHARE
        return cls(count, square, variance, total, reach, runs.clamp(min=_share_repeated(rows)), absorbed)

    def spread(self, roundoff: float) -> torch.Tensor:
        drift = self.repeats * self.count * policy.REPEATED_UNITS * roundoff * self.reach
        return self.variance.sqrt() * (policy.ROUNDING_SPREAD * roundoff) + drift + self.absorbed


def _rows(terms: torch.Tensor, dims: int | list[int] | None) -> Iterator[torch.Tensor]:
    """Yield the terms with one row for each sum, in each order in which a kernel may add them.

    A kernel nests its loops by the layout of its own inputs, so the first summed dimension may also be the innermost.
    """
    summed = [dims] if isinstance(dims, int) else dims or list(range(terms.dim()))
    summed = sorted(dim % terms.dim() for dim in summed)
    is_nested = sum(terms.shape[dim] > 1 for dim in summed) > 1
    for order in (summed, summed[::-1]) if is_nested else (summed,):
        yield terms.movedim(order, list(range(-len(order), 0))).flatten(-len(order))


def _share_repeated(rows: torch.Tensor) -> float:
    """Return the square root of the chance that any two terms of one sum are equal and not zero."""
    some = rows[..., :: rows.shape[-1] // policy.REPEAT_PROBES | 1]
    some = some.reshape(-1, count := some.shape[-1])
    sizes = some[:: len(some) // policy.REPEAT_SUMS | 1].abs().sort().values.contiguous()
    equal = torch.searchsorted(sizes, sizes, right=True) - torch.searchsorted(sizes, sizes) - 1
    return math.sqrt(equal.masked_fill_(sizes == 0, 0).double().mean().item() / max(count - 1, 1))


def _fits_accumulator(square: torch.Tensor, count: Any, roundoff: float) -> bool:
    """Tell whether every partial sum stays within the integers that the accumulator holds exactly."""
    return bool(square.numel() == 0 or (square * count).max().sqrt() * roundoff < 1)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _holds_whole_numbers(value: Any) -> bool:
    if isinstance(value, float):
        return value.is_integer()
    if not _is_inexact(value):
        return True
    if value.is_complex():
        return False
    corner = value[tuple(slice(2) for _ in value.shape)]
    return torch.equal(corner, corner.round()) and torch.equal(value, value.round())


def _squared(name: str, value: Any) -> Any:
    if _is_inexact(value):
        return value * value.conj()
    return abs(value) ** 2 if name in ("alpha", "beta") else value
