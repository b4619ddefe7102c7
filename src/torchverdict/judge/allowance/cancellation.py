"""The size of what an operator adds up. Where those terms cancel, the result is all error and no yardstick."""

import math

import torch

from torchverdict.operators.rule import Arguments, Kind
from torchverdict.tape.model import Step


def size_of_terms(step: Step, arguments: Arguments) -> float:
    """Zero where nothing cancels, and for products, whose terms `sums` works out."""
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
    """For each output, the size of each element's own terms, where a layer norm sums gradients over its rows.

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
