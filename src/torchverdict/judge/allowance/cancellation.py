"""Errors that do not scale with the result: from terms that cancel, and from statistics that a group shares."""

import math

import torch

from torchverdict import policy
from torchverdict.judge.allowance.noise import Noise, chain_units, finite_size
from torchverdict.judge.allowance.sums import spread_of_means
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import accumulator_unit
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.tape.model import Step


def size_of_terms(step: Step, arguments: Arguments) -> float:
    """Return the typical size of the terms that may cancel in a step.

    It is zero where nothing cancels, and for products, whose terms `sums` works out.
    """
    if step.rule.kind is Kind.REDUCTION and step.outputs[0].numel:
        count = arguments["self"].numel() / step.outputs[0].numel
        return mean_size(arguments["self"]) * (1 if step.rule.averages else math.sqrt(count))
    if step.rule.averages:
        return mean_size(arguments["self"])
    if step.rule.cancelling:
        factors = (arguments[name] for name in step.rule.cancelling)
        return math.prod(mean_size(factor) for factor in factors if factor is not None and factor.numel())
    return 0.0


def terms_by_element(step: Step, arguments: Arguments) -> list[torch.Tensor | None]:
    """Return for each output the size of each element's terms, if a layer norm sums gradients over its rows there.

    A few channels of a trained network are far larger than the rest, even if their sums then cancel.
    """
    if not step.rule.sums_rows:
        return [None] * len(step.outputs)
    shape, incoming = arguments["normalized_shape"], arguments["grad_out"]
    normalised = (arguments["input"] - arguments["mean"]) * arguments["rstd"]
    sums = [
        torch.linalg.vector_norm(terms.reshape(-1, math.prod(shape)), dim=0).view(shape)
        for terms in (incoming * normalised, incoming)
    ]
    return [size for size, ref in zip((None, *sums), step.results, strict=True) if ref]


def mean_size(values: torch.Tensor) -> float:
    if not values.is_floating_point() or not values.numel():
        return 0.0
    return values.abs().nan_to_num_(0.0, 0.0).mean(dtype=torch.float64).item()


def spread_of_average(step: Step, arguments: Arguments) -> torch.Tensor:
    """Return the spread of a mean. Its partial results round at the size of the terms, however well those cancel."""
    sizes, result = finite_size(arguments["self"]), step.outputs[-1]
    if step.rule.merges_means and sizes.numel():
        largest = sizes.amax(arguments.get("dim") or ()).reshape(result.shape)
        return largest * (policy.MERGED_MEAN_UNITS * accumulator_unit(result.dtype))
    return evaluate(step, arguments | {"self": sizes})[-1] * (accumulator_unit(result.dtype) / 2)


def spread_of_bias_gradient(step: Step, arguments: Arguments) -> torch.Tensor | None:
    """Return the spread of the bias gradient of a normalisation, or None if the step has no such result.

    It is the third result of the backward operator, and a plain sum of the incoming gradient.
    """
    bias = step.results[2] if step.rule.is_backward and step.rule.cancelling and len(step.results) > 2 else None
    if bias is None or not (incoming := arguments[step.rule.cancelling[0]]).numel():
        return None
    rows = (
        incoming.reshape(-1, bias.numel).T if step.rule.sums_rows else incoming.transpose(0, 1).reshape(bias.numel, -1)
    )
    return spread_of_means(rows, accumulator_unit(bias.dtype)).mul_(rows.shape[1]).view(bias.shape)


def with_shared_error(
    step: Step, arguments: Arguments, values: list[torch.Tensor], noise: Noise, means: dict[Step, torch.Tensor]
) -> list[torch.Tensor]:
    """Return a normalisation's outputs with the error that a group's elements share through its mean and variance.

    `means` caches, across samples, how far each group's mean may be off.
    """
    if step.rule.is_backward:
        source, inverse_std = map(arguments.get, step.rule.cancelling)
    else:
        source, inverse_std = arguments["input"], values[2] if len(values) > 2 else None
    # Without statistics of its own, it is a batch norm in eval mode.
    uses_running = not arguments.get("training", arguments.get("train", not step.rule.has_fixed_statistics))
    if source is None or inverse_std is None or uses_running or values[0].shape != source.shape or not source.numel():
        return values

    by_channel = step.rule.is_by_channel
    groups = inverse_std.numel()
    grouped = (source.transpose(0, 1) if by_channel else source).reshape(groups, -1)
    roundoff, chain = accumulator_unit(step.outputs[0].dtype), chain_units(grouped.shape[1])
    if step not in means:
        # After a pooling, the gradient repeats a few values many times, and their errors add up.
        means[step] = spread_of_means(grouped, roundoff).maximum(grouped.mean(1).abs() * (roundoff * chain))
    offset = finite_size(means[step] * inverse_std.flatten())
    shift = noise.like(offset) * (offset + roundoff * (not step.rule.is_backward))
    stretch = 1 + noise.like(offset) * roundoff * (1 + chain / 2)
    if (weight := arguments.get("weight")) is not None:
        shift = shift * (weight if by_channel else weight.square().mean().sqrt())

    def per_element(each: torch.Tensor) -> torch.Tensor:
        if by_channel:
            return each.view(1, groups, *[1] * (source.dim() - 2))
        return each.unsqueeze(1).expand(grouped.shape).reshape(source.shape)

    return [torch.addcmul(per_element(shift), values[0], per_element(stretch)), *values[1:]]
