"""A replay in which every step makes a random error of the size that it legally may in its real dtype."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from torchverdict import policy
from torchverdict.judge.allowance.cancellation import (
    size_of_terms,
    spread_of_average,
    spread_of_bias_gradient,
    terms_by_element,
    with_shared_error,
)
from torchverdict.judge.allowance.noise import Noise, chain_units, finite_size, keep_unit_interval
from torchverdict.judge.allowance.sums import SumError, evaluate_product, is_heavy, sum_errors
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import REDUCED, accumulator_unit, is_narrow, real_dtype, unit
from torchverdict.judge.reference.replay import VALUE_ARGUMENTS, Variation
from torchverdict.operators.rule import RANGES, SUMS, Arguments, Kind
from torchverdict.tape.disk_store import DiskStore, release_pages
from torchverdict.tape.model import Ref, Step, Storage, map_nested

Outputs = list[torch.Tensor]

_SUMS_KEPT_IN_MEMORY = 64 << 20
_ATTENTION_OPERANDS = ("query", "key", "value", "grad_out", "grad_out_", "out")


class RoundingModel:
    """The state that all samples of one tape share."""

    def __init__(self, settled: Collection[Step] = (), noise: type[Noise] = Noise) -> None:
        self.noise = noise
        # Steps that have only one legal result. A replay gives them exactly that.
        self.settled = settled
        self.sums: dict[Step, list[SumError]] = {}
        self._disk = DiskStore(_SUMS_KEPT_IN_MEMORY)
        # The spreads of the sums inside a normalisation.
        self.means: dict[Step, torch.Tensor] = {}
        self.bias_gradients: dict[Step, torch.Tensor | None] = {}
        # For the other steps, the size of the terms that may cancel in them.
        self.terms: dict[Step, float] = {}
        self.terms_by_element: dict[Step, list[torch.Tensor | None]] = {}

    def note_sums(self, step: Step, errors: list[SumError]) -> None:
        """Cache a step's errors in the disk store. They are as large as its results, and every sample needs them."""
        for error in errors:
            for name in ("spread", "terms_by_element"):
                if (value := getattr(error, name)) is not None:
                    setattr(error, name, self._disk.offload(value))
        self.sums[step], self.terms_by_element[step] = errors, [error.terms_by_element for error in errors]


class Settled(Variation):
    """The reference, except that the steps with only one legal result are rounded to their dtype."""

    def __init__(self, model: RoundingModel) -> None:
        self.model = model

    def outputs(self, step: Step, arguments: Arguments) -> Outputs:
        values = evaluate(step, arguments)
        if step in self.model.settled:
            return [value.to(ref.dtype).to(value.dtype) for value, ref in zip(values, step.outputs, strict=True)]
        return values


class Sample(Settled):
    """One legal execution of a tape, with random rounding errors in its steps."""

    def __init__(self, model: RoundingModel, seed: int, pinned: dict[Step, Arguments] | None = None) -> None:
        """Seed the sample. The `pinned` steps get the given operands, and make no error."""
        super().__init__(model)
        self._pinned = pinned or {}
        self.noise = model.noise(seed)
        self._extremes: set[int] = set()
        self._relative_read_error = 0.0
        self._absolute_read_error = 0.0
        self._rules: dict[Kind, Callable[[Step, Arguments], Outputs]] = {
            Kind.EXACT: evaluate,
            Kind.CAST: self._cast,
            Kind.ARITHMETIC: self._arithmetic,
            Kind.FUNCTION: self._function,
            Kind.FORMULA: self._formula,
            **dict.fromkeys(SUMS, self._sum),
            **dict.fromkeys((Kind.SOFTMAX, Kind.LOG_SOFTMAX), self._softmax),
            Kind.NORM: self._norm,
            Kind.ATTENTION: self._attention,
            **dict.fromkeys(RANGES, self._range),
            Kind.OTHER: self._other,
        }

    def outputs(self, step: Step, arguments: Arguments) -> Outputs:
        if step in self._pinned:
            return evaluate(step, arguments | self._pinned[step])
        if step in self.model.settled:
            return super().outputs(step, arguments)
        kind = step.kind
        scalars = {
            name: self._scalar(step, value, is_exact=kind is Kind.EXACT or value == step.arguments[name])
            for name, value in arguments.items()
            if type(value) is float and name in VALUE_ARGUMENTS and name != "exponent"
        }
        if kind in (Kind.NORM, Kind.OTHER) and step not in self.model.terms:
            self.model.terms[step] = size_of_terms(step, arguments)
            self.model.terms_by_element[step] = terms_by_element(step, arguments)
        if step.rule.is_extreme:
            self._extremes.update(ref.storage for ref in step.outputs if is_narrow(ref.dtype))
        if kind is Kind.ARITHMETIC and self._extremes:
            arguments = self._disturb_inputs(step, arguments, self._stored_extreme)
        return self._rules[kind](step, arguments | scalars)

    def _stored_extreme(self, _: str, value: torch.Tensor, ref: Ref) -> torch.Tensor:
        """Round an operand again if it is a maximum or minimum that was stored in a narrow dtype.

        `x - x.amax()` need not be 0 anywhere: the maximum is rounded, while `x` may be recomputed without rounding.
        """
        return self.noise.round(value, ref.dtype) if ref.storage in self._extremes else value

    def python_read(self, step: Step, value: torch.Tensor) -> None:
        assert step.eager_results is not None
        if step.inputs[0].inexact and value.numel():
            error = finite_size(value - step.eager_results[0]).square().mean().sqrt().item()
            size = finite_size(value).square().mean().sqrt().item()
            self._absolute_read_error = max(self._absolute_read_error, error)
            self._relative_read_error = max(self._relative_read_error, error / size if size else 0.0)

    def _python_error(self, dtype: torch.dtype) -> float:
        return max(self._relative_read_error, policy.PYTHON_ARITHMETIC_UNITS * accumulator_unit(dtype))

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        if storage.approximate:
            unrounded = self.noise.scale(values, policy.ROUNDING_SPREAD * unit(storage.dtype))
            return unrounded if storage.is_drawn else torch.where(values.abs() == 1, values, unrounded)
        if not storage.derived:
            return values
        scaled = self.noise.scale(values, self._python_error(storage.dtype))
        return torch.where(values == values.round(), values, self.noise.add(scaled, self._absolute_read_error))

    def _scalar(self, step: Step, value: float, is_exact: bool) -> float:
        dtype = next((ref.dtype for ref in (*step.outputs, *step.inputs) if ref.inexact), torch.float32)
        if step.after_python_read and math.isfinite(value) and not value.is_integer():
            value *= 1 + self._python_error(dtype) * self.noise.scalar()
        if not is_narrow(dtype):
            # Folded into a constant, it may be used as the float64 that Python had.
            return value if is_exact else value * (1 + policy.ROUNDING_SPREAD * unit(dtype) * self.noise.scalar())
        # Kernels differ on whether a scalar is first rounded to the tensor's dtype.
        rounded = self.noise.round(torch.tensor(value, dtype=torch.float64), real_dtype(dtype)).item()
        return rounded if math.isfinite(rounded) else value

    def _finish(self, step: Step, values: Outputs, disturb: Callable[[torch.Tensor, Ref], torch.Tensor]) -> Outputs:
        """Apply the error made in float32 or wider, and then the final rounding to a narrower dtype."""
        finished = []
        for value, ref in zip(values, step.outputs, strict=True):
            if ref.inexact and ref.numel:
                value = disturb(value, ref)
                value = self.noise.round(value, ref.dtype) if is_narrow(ref.dtype) else value
            finished.append(value)
        return finished

    def _disturb_inputs(
        self, step: Step, arguments: Arguments, disturb: Callable[[str, torch.Tensor, Ref], torch.Tensor]
    ) -> Arguments:
        def each(name: str, ref: Any, value: Any) -> Any:
            return disturb(name, value, ref) if isinstance(ref, Ref) and ref.inexact else value

        return {name: map_nested(partial(each, name), step.arguments[name], value) for name, value in arguments.items()}

    def _last_bit(self, _: str, value: torch.Tensor, ref: Ref) -> torch.Tensor:
        return keep_unit_interval(value, self.noise.scale(value, policy.ROUNDING_SPREAD * unit(ref.dtype)))

    def _cast(self, step: Step, arguments: Arguments) -> Outputs:
        values = evaluate(step, arguments)
        return self._rounded(step, values) if casts_with_rounding(step) else values

    def _rounded(self, step: Step, values: Outputs) -> Outputs:
        pairs = zip(values, step.outputs, strict=True)
        return [self.noise.round(value, ref.dtype) if ref.inexact else value for value, ref in pairs]

    def _arithmetic(self, step: Step, arguments: Arguments) -> Outputs:
        if arguments.get("alpha", 1) != 1:
            scaled = step.rule.scaled
            arguments = self._disturb_inputs(
                step, arguments, lambda name, value, ref: self._last_bit(name, value, ref) if name == scaled else value
            )
        values = evaluate(step, arguments)
        complex_product = step.outputs[0].dtype.is_complex and step.rule.operation != "+"
        if complex_product or (step.rule.operation == "/" and _may_use_reciprocal(step, arguments.get("other"))):
            return self._library_result(step, values)
        return self._rounded(step, values)

    def _library_result(self, step: Step, values: Outputs) -> Outputs:
        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            if is_narrow(ref.dtype):
                return value
            return keep_unit_interval(value, self.noise.round_always(value, ref.dtype, policy.FUNCTION_UNITS))

        return self._finish(step, values, disturb)

    def _function(self, step: Step, arguments: Arguments) -> Outputs:
        if step.outputs[0].dtype.is_complex or (step.on_gpu and step.rule.uses_exp2):
            return self._formula(step, arguments)
        return self._library_result(step, evaluate(step, arguments))

    def _formula(self, step: Step, arguments: Arguments) -> Outputs:
        def disturb_input(_: str, value: torch.Tensor, ref: Ref) -> torch.Tensor:
            return keep_unit_interval(value, self.noise.scale(value, accumulator_unit(ref.dtype)))

        if step.rule.error_follows:
            factor = arguments[step.rule.error_follows].nan_to_num(0.0, 0.0, 0.0)
            # Equal inputs get equal errors. Equal results need not, since all very negative inputs give the same one.
            error = self.noise.like(arguments["self"]) * (policy.OWN_UNITS * accumulator_unit(step.outputs[0].dtype))
            return self._finish(step, evaluate(step, arguments), lambda value, _: value.addcmul(factor, error))
        return self._library_result(step, evaluate(step, self._disturb_inputs(step, arguments, disturb_input)))

    def _sum(self, step: Step, arguments: Arguments) -> Outputs:
        bias = step.rule.bias
        if is_narrow(step.outputs[0].dtype) and isinstance(arguments.get(bias), torch.Tensor):
            # The product may be rounded before the bias is added.
            arguments = arguments | {bias: self._last_bit(bias, arguments[bias], step.arguments[bias])}
        values = evaluate_product(step, arguments) if is_heavy(step) else evaluate(step, arguments)
        if step not in self.model.sums:
            self.model.note_sums(step, sum_errors(step, arguments, values))
        if step.on_gpu and step.reduced_precision:
            values = [value * (1 - policy.TRUNCATION_SHRINK * REDUCED[step.reduced_precision].unit) for value in values]
        finished = []
        for value, ref, error in zip(values, step.outputs, self.model.sums[step], strict=True):
            if error.spread is not None:
                value = self.noise.add_in_place(value, error.spread)
            if error.spread is None or (step.rule.kind is Kind.REDUCTION and is_narrow(ref.dtype)):
                value = self.noise.round(value, ref.dtype)
            finished.append(value)
        release_pages()
        return finished

    def _softmax(self, step: Step, arguments: Arguments) -> Outputs:
        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            roundoff, dim = accumulator_unit(ref.dtype), arguments["dim"]
            row = value.narrow(dim, 0, 1) if value.dim() else value
            chain = policy.SOFTMAX_CHAIN_UNITS * math.sqrt(value.numel() / row.numel())
            denominator = self.noise.like(row) * (roundoff * (1 + chain))
            if step.kind is Kind.LOG_SOFTMAX:
                return self.noise.scale(value, roundoff).add_(denominator)
            # Subtracting the maximum rounds the exponent, which costs small probabilities more.
            own = finite_size(value.log()).mul_(policy.EXPONENT_UNITS * roundoff).add_(policy.OWN_UNITS * roundoff)
            return own.mul_(self.noise.like(value)).add_(denominator).add_(1).mul_(value).clamp_(max=1)

        return self._finish(step, evaluate(step, arguments), disturb)

    def _rowwise(self, value: torch.Tensor, relative: float, of_row: float) -> torch.Tensor:
        """Add an error relative to each element, and one relative to its row. Exact zeros are structural, and stay."""
        size = finite_size(value)
        row = torch.linalg.vector_norm(size, dim=-1, keepdim=True) / math.sqrt(size.shape[-1]) if size.dim() else size
        return self.noise.add(value, size.sign().mul_(row * of_row).add_(size, alpha=relative))

    def _norm(self, step: Step, arguments: Arguments) -> Outputs:
        largest = max(ref.numel for ref in step.inputs)

        def disturb_input(_: str, value: torch.Tensor, ref: Ref) -> torch.Tensor:
            # Saved statistics may be kept in the narrow dtype, or be recomputed in float32.
            return self.noise.scale(value, accumulator_unit(ref.dtype) if ref.numel == largest else unit(ref.dtype))

        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            roundoff = accumulator_unit(ref.dtype)
            chain = chain_units(largest // ref.numel)
            return self._rowwise(value, roundoff * (policy.OWN_UNITS + chain), roundoff * chain)

        values = evaluate(step, self._disturb_inputs(step, arguments, disturb_input))
        if step not in self.model.bias_gradients:
            self.model.bias_gradients[step] = spread_of_bias_gradient(step, arguments)
        if (spread := self.model.bias_gradients[step]) is not None:
            values[-1] = self.noise.add(values[-1], spread)
        return self._finish(step, with_shared_error(step, arguments, values, self.noise, self.model.means), disturb)

    def _attention(self, step: Step, arguments: Arguments) -> Outputs:
        dtype = step.arguments["query"].dtype
        coarse = REDUCED[step.reduced_precision].unit if step.reduced_precision else 0.0
        in_scores = max(accumulator_unit(dtype) * (1 + chain_units(arguments["query"].shape[-1])), coarse)
        # Weights and their gradients are rounded to the tensors' dtype before the second matmul.
        in_weights = max(policy.ROUNDING_SPREAD * unit(dtype), in_scores)

        def disturb_input(name: str, value: torch.Tensor, _: Ref) -> torch.Tensor:
            only_in_scores = name in ("query", "key") and not step.rule.is_backward
            spread = in_scores if only_in_scores else in_weights
            return self.noise.scale(value, spread) if name in _ATTENTION_OPERANDS else value

        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            roundoff = accumulator_unit(ref.dtype)
            return self._rowwise(value, policy.OWN_UNITS * roundoff, roundoff * chain_units(arguments["key"].shape[-2]))

        return self._finish(step, evaluate(step, self._disturb_inputs(step, arguments, disturb_input)), disturb)

    def _range(self, step: Step, arguments: Arguments) -> Outputs:
        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            roundoff = accumulator_unit(ref.dtype)
            if step.kind is Kind.LOGSPACE:
                return self.noise.add(
                    value, finite_size(value) * finite_size(value.log()).max().add(policy.OWN_UNITS) * roundoff
                )
            if step.kind is Kind.ARANGE and not value.is_complex() and torch.equal(value, value.round()):
                return self.noise.round(value, ref.dtype)
            return self.noise.add(value, finite_size(value).max() * roundoff)

        return self._finish(step, evaluate(step, arguments), disturb)

    def _other(self, step: Step, arguments: Arguments) -> Outputs:
        """Disturb an operator whose internals are unknown, on the assumption that it is backward stable."""
        largest = max((ref.numel for ref in step.inputs), default=1)

        def disturb(value: torch.Tensor, ref: Ref) -> torch.Tensor:
            roundoff = accumulator_unit(ref.dtype)
            chain = 1 + chain_units(largest // ref.numel)
            if step.rule.averages and ref is step.outputs[-1]:
                value = self.noise.add(value, spread_of_average(step, arguments))
            # Some operators pass flags to their backward as ones and zeros.
            return torch.where(value == 1, value, self._rowwise(value, policy.OWN_UNITS * roundoff, roundoff * chain))

        def disturb_input(name: str, value: torch.Tensor, ref: Ref) -> torch.Tensor:
            if step.reduced_precision:
                return self.noise.scale(value, policy.TRUNCATED_TERMS * REDUCED[step.reduced_precision].unit)
            return self._last_bit(name, value, ref)

        return self._finish(step, evaluate(step, self._disturb_inputs(step, arguments, disturb_input)), disturb)


def casts_with_rounding(step: Step) -> bool:
    before = real_dtype(step.inputs[-1].dtype) if step.inputs else torch.float64
    after = real_dtype(step.outputs[0].dtype)
    if not after.is_floating_point or before in (after, torch.bool):
        return False
    return not before.is_floating_point or after.itemsize <= before.itemsize


def _may_use_reciprocal(step: Step, divisor: Any) -> bool:
    """Tell whether a division may be approximate: by a constant it may become a product, and on a GPU any may be."""
    if isinstance(divisor, torch.Tensor):
        return step.on_gpu or divisor.numel() == 1
    return not is_power_of_two(divisor)


def is_power_of_two(value: Any) -> bool:
    return isinstance(value, int | float) and abs(math.frexp(value)[0]) == 0.5
