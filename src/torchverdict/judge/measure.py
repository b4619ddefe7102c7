"""The figures that a report gives about a difference. None of them takes part in the verdict."""

from __future__ import annotations

import math

import torch

from torchverdict.internals import dynamo
from torchverdict.judge.ladder import Ruling
from torchverdict.judge.precision import dtype_name, real_dtype
from torchverdict.judge.spread import distance
from torchverdict.results import Distance, Element, Measurements, Tolerance

# torch.testing.assert_close's own, so that only atol is new to the user.
_RTOL = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6, torch.float64: 1e-7}


def measure(ruling: Ruling) -> Measurements | None:
    if ruling.reference is None or not ruling.reference.numel():
        return None
    pair = ruling.pair
    eager, compiled, reference = map(_real, (pair.eager, pair.compiled, ruling.reference))
    gap = distance(compiled, eager)

    def element(sizes: torch.Tensor) -> Element:
        index = tuple(int(n) for n in torch.unravel_index(sizes.argmax(), sizes.shape))
        return Element(list(index), eager[index].item(), compiled[index].item(), reference[index].item())

    finite = reference.isfinite()
    return Measurements(
        dtype=dtype_name(pair.eager.dtype),
        shape=list(pair.eager.shape),
        differing=int((pair.eager != pair.compiled).logical_and(~(pair.eager.isnan() & pair.compiled.isnan())).sum()),
        typical_size=_rms(reference[finite]),
        eager_error=_error(eager[finite], reference[finite]),
        compiled_error=_error(compiled[finite], reference[finite]),
        largest_absolute=element(gap),
        largest_relative=element((gap / eager.abs()).nan_to_num_(0.0, math.inf)),
    )


def top1_changes(ruling: Ruling) -> tuple[int, int]:
    """Reading the last dimension as scores: how many rows there are, and how many get another winner."""
    eager, compiled = ruling.pair.eager, ruling.pair.compiled
    if not eager.is_floating_point() or eager.dim() == 0 or eager.shape[-1] < 2 or eager.element_size() < 2:
        return 0, 0
    changed = eager.argmax(-1) != compiled.argmax(-1)
    return changed.numel(), int(changed.sum())


def tolerance(ruling: Ruling) -> Tolerance | None:
    """What `assert_close` needs to pass, with a factor of two to spare for other inputs."""
    rtol = _RTOL.get(real_dtype(ruling.pair.eager.dtype))
    if not ruling.smooth or rtol is None:
        return None
    wide = torch.promote_types(ruling.pair.eager.dtype, torch.float32)
    eager, compiled = ruling.pair.eager.detach().to(wide), ruling.pair.compiled.detach().to(wide)
    needed = (compiled - eager).abs().mul_(2).sub_(eager.abs(), alpha=rtol).nan_to_num_(0.0, math.inf).max().item()
    if needed <= 0:
        return Tolerance(rtol, 0.0)
    if math.isinf(needed):
        return None
    digit = 10.0 ** math.floor(math.log10(needed))
    return Tolerance(rtol, float(f"{math.ceil(needed / digit) * digit:.0e}"))


def torch_same(rulings: list[Ruling]) -> bool | None:
    if not rulings or any(ruling.reference is None for ruling in rulings):
        return None
    return all(
        dynamo.same(ruling.pair.eager.detach(), ruling.pair.compiled.detach(), ruling.reference)
        for ruling in rulings
        if ruling.reference is not None
    )


def _real(value: torch.Tensor) -> torch.Tensor:
    value = value.detach()
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double()


def _rms(values: torch.Tensor) -> float:
    return torch.linalg.vector_norm(values).item() / math.sqrt(len(values)) if len(values) else 0.0


def _error(values: torch.Tensor, reference: torch.Tensor) -> Distance:
    gap = distance(values, reference)
    return Distance(gap.max().item() if len(gap) else 0.0, _rms(gap))
