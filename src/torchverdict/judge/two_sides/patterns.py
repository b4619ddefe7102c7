"""Describes the error of a wrong result: a scale, a shift, one slice, or one range of an input."""

import math

import torch

from torchverdict import policy
from torchverdict.judge.allowance.spread import distance
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.pieces import typical_size
from torchverdict.reasons import Detail, Reason


def pattern_of(
    values: torch.Tensor, exact: torch.Tensor, inputs: dict[str, torch.Tensor], spread: torch.Tensor | None = None
) -> list[Reason]:
    """Return the error's pattern, if any. `spread` is each element's rounding error, if `values` are rounded."""
    values, exact = (as_real(each).double().cpu() for each in (values, exact))
    if spread is None:
        spread = (exact.abs().nan_to_num(0.0, 0.0) + typical_size(exact)) * policy.SAME_MATHEMATICS
    spread = spread.cpu().nan_to_num(0.0, 0.0)
    if not values.any():
        return [Detail.ZEROS()]
    gaps = distance(values, exact)
    place = [Detail.SLICE(index=index)] if (index := _slice(gaps, spread)) else []
    if not gaps.isfinite().all():
        return place
    error, exact = (values - exact).nan_to_num(0.0, 0.0, 0.0), exact.nan_to_num(0.0, 0.0, 0.0)
    if not place and (even := _scale_or_shift(error, exact, spread)):
        return even
    return place + [each for name, given in inputs.items() for each in _by_size(error, exact, spread, name, given)][:1]


def _slice(gaps: torch.Tensor, spread: torch.Tensor) -> str | None:
    """Return the smallest block that holds all wrong elements, as a Python index, or None if no block stands out."""
    wrong = gaps > spread * policy.LENGTH_DEVIATIONS
    if not wrong.any() or gaps.numel() == 1:
        return None
    spans = [(int(each.min()), int(each.max()) + 1) for each in wrong.nonzero().T]
    outside = torch.ones_like(wrong)
    outside[tuple(slice(*span) for span in spans)] = False
    # The worst elements of an error that is everywhere may lie in a block by chance.
    is_quiet_outside = gaps[outside].norm() <= spread[outside].norm() * policy.ORDINARY_NOISE
    is_dense = wrong.sum() >= (~outside).sum() * policy.PATTERN_REST
    if not (outside.any() and is_quiet_outside and is_dense):
        return None
    return f"[{', '.join(_span(*span, size) for span, size in zip(spans, gaps.shape, strict=True))}]"


def _span(start: int, end: int, size: int) -> str:
    return str(start) if end - start == 1 < size else f"{start or ''}:{end if end < size else ''}"


def _by_size(
    error: torch.Tensor, exact: torch.Tensor, spread: torch.Tensor, name: str, given: torch.Tensor
) -> list[Reason]:
    """Return a detail if the relative error depends on the size of an input's rows, or else of its elements."""
    given = given.detach().double().cpu().nan_to_num(0.0, 0.0, 0.0)
    sizes = []
    if given.dim() > 1 and given.shape[:-1] == error.shape[:-1]:
        sizes.append(given.square().mean(-1, keepdim=True).sqrt().expand_as(error))
    if given.shape == error.shape:
        sizes.append(given.abs())
    for size in sizes if error.numel() >= policy.FEWEST_ELEMENTS else ():
        ordered, order = size.flatten().sort()
        (lowest, _), (_, highest) = (half.tensor_split(2) for half in order.tensor_split(2))
        small, large = (_share_in(part, error, exact, spread) for part in (lowest, highest))
        if not math.isfinite(small[0] + large[0]):
            continue
        if small[0] > policy.SIZE_DEPENDENCE * large[0] and small[0] > small[1]:
            return [Detail.SMALL_INPUTS(name=name, size=ordered[len(lowest)].item(), share=small[0])]
        if large[0] > policy.SIZE_DEPENDENCE * small[0] and large[0] > large[1]:
            return [Detail.LARGE_INPUTS(name=name, size=ordered[-len(highest)].item(), share=large[0])]
    return []


def _share_in(part: torch.Tensor, error: torch.Tensor, exact: torch.Tensor, spread: torch.Tensor) -> list[float]:
    """Return the error and the rounding of these elements, as shares of their size."""
    return [(each.flatten()[part].norm() / exact.flatten()[part].norm()).item() for each in (error, spread)]


def _scale_or_shift(error: torch.Tensor, exact: torch.Tensor, spread: torch.Tensor) -> list[Reason]:
    def explains(fitted: torch.Tensor) -> bool:
        rest = (error - fitted).norm()
        return bool(
            rest <= policy.PATTERN_REST * error.norm() or rest <= min(spread.norm(), error.norm() * policy.NEAR_LIMIT)
        )

    scale, shift = (error * exact).sum() / exact.square().sum(), error.mean()
    if explains(scale * exact):
        return [Detail.SCALE(share=scale.item())]
    return [Detail.SHIFT(shift=shift.item())] if explains(shift) else []
