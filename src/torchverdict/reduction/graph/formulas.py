"""Tensors that a short expression gives, from the simplest to the most involved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.runtime import tensors

SEED = 0
MOST_INLINED = 64
DIGITS = (1, 2, 4)
# The rank of arbitrary values, which are written out in full.
UNSIMPLIFIED = 100


@dataclass
class Formula:
    """An expression that creates a tensor, and the values that it gives. A lower `rank` is simpler."""

    rank: int
    label: str
    values: torch.Tensor
    # `call` lacks its closing bracket, so that keywords can be added. `then` is what follows that bracket.
    call: str
    then: str = ""
    draws: bool = False


def formulas_like(tensor: torch.Tensor, generator: torch.Generator) -> Iterator[Formula]:
    """Yield formulas for tensors of this shape and dtype, the simplest first.

    `generator` holds the state of the repro's random stream, and is not advanced.
    """
    shape, dtype = tuple(tensor.shape), tensor.dtype
    sizes = ", ".join(map(str, shape)) or "()"
    keyword = "" if dtype is torch.float32 else f", dtype={dtype}"
    yield Formula(0, "ones", torch.ones(shape, dtype=dtype, device="cpu"), f"torch.ones({sizes}{keyword}")
    if not tensor.numel():
        return
    first = tensor.flatten()[0].item()
    if tensor.numel() > 1:
        full = torch.full(shape, first, dtype=dtype, device="cpu")
        yield Formula(
            1, "one value", full, f"torch.full({shape}, {literal(first, dtype)}{_keyword_unless_implied(dtype)}"
        )
    if tensor.numel() > 1 and dtype is not torch.bool and not dtype.is_complex and dtype.itemsize > 1:
        ramp = torch.arange(tensor.numel(), dtype=dtype, device="cpu").view(shape)
        count = f"{tensor.numel()}.0" if dtype is torch.float32 else f"{tensor.numel()}{_keyword_unless_implied(dtype)}"
        view = f".view({sizes})" if len(shape) != 1 else ""
        yield Formula(2, "0, 1, 2, ...", ramp, f"torch.arange({count}", view)
    if tensor.numel() > 4 and dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        copy = torch.Generator().set_state(generator.get_state())
        drawn = torch.randn(shape, dtype=dtype, generator=copy, device="cpu")
        yield Formula(3, "random values", drawn, f"torch.randn({sizes}{keyword}", draws=True)
    if tensor.numel() <= MOST_INLINED and dtype.is_floating_point:
        for digits in DIGITS:
            numbers = [float(f"{value:.{digits}g}") for value in tensor.flatten().tolist()]
            values = torch.tensor(numbers, dtype=dtype, device="cpu").view(shape)
            yield written_out(values, 3 + digits, f"values of {digits} significant digits")


def written_out(values: torch.Tensor, rank: int = UNSIMPLIFIED, label: str = "") -> Formula:
    numbers = [literal(value, values.dtype) for value in values.flatten().tolist()]
    text = f"[{', '.join(numbers)}]" if values.dim() else numbers[0]
    then = f".view({', '.join(map(str, values.shape))})" if values.dim() > 1 else ""
    return Formula(rank, label, values, f"torch.tensor({text}{_keyword_unless_implied(values.dtype)}", then)


def recognise(values: list[torch.Tensor]) -> Iterator[tuple[Formula | None, list[Formula]]]:
    """Yield, for each tensor, the simplest formula that gives it or None, and the formulas that are simpler still."""
    generator = torch.Generator().manual_seed(SEED)
    for tensor in values:
        simpler, found = [], None
        for formula in formulas_like(tensor, generator):
            if tensors.same_values(formula.values, tensor.cpu()):
                found = formula
                break
            simpler.append(formula)
        if found and found.draws:
            torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator, device="cpu")
        yield found, simpler


def literal(value: Any, dtype: torch.dtype = torch.float64) -> str:
    """Return the shortest text that gives this number in `dtype`."""
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else f"{'-' if value < 0 else ''}torch.inf"
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 17))
    return repr(next((each for each in shorter if torch.tensor(each, dtype=dtype).item() == value), value))


def _keyword_unless_implied(dtype: torch.dtype) -> str:
    return "" if dtype in (torch.float32, torch.int64, torch.bool) else f", dtype={dtype}"
