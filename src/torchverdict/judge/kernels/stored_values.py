"""A stored value must be the rounding of something that the kernel's float32 arithmetic can give.

A fault far below one 16-bit step still moves many elements across a rounding boundary. Like `rewrite`, this only
ever accuses.
"""

import math
import statistics
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from torchverdict import policy
from torchverdict.compat import provenance
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.judge.kernels.registers import Edge, GraphRun, Memory, Registers
from torchverdict.judge.reference.precision import dtype_name, unit
from torchverdict.judge.reference.replay import plain_arithmetic
from torchverdict.reasons import Fault, Reason
from torchverdict.results import KernelCheck
from torchverdict.tape.spool import release_pages


@dataclass
class Found:
    # About the first kernel that is wrong. Those after it are not looked at.
    fault: Reason | None = None
    checked: set[Node] = field(default_factory=set)
    left: set[Node] = field(default_factory=set)
    resolutions: list[float] = field(default_factory=list)

    def summary(self) -> KernelCheck | None:
        if self.fault or not self.checked:
            return None
        return KernelCheck(len(self.checked), len(self.checked | self.left), statistics.median(self.resolutions))

    def operators_left(self) -> list[str]:
        return sorted({provenance.original_op(node) or provenance.name_of(node) for node in self.left})


@dataclass
class _Fit:
    """Of one stored tensor, for one guess at where its kernel rounds."""

    outside: int
    # Shares of the tensor's size: how far it is outside its bounds, and the smallest fault that would be.
    effect: float
    resolution: float
    computed: set[Node]
    edges: list[Edge]


def check_kernels(runs: list[GraphRun]) -> Found:
    found = Found()
    with plain_arithmetic():
        for run in runs:
            if found.fault is None:
                _check_run(Memory(run), found)
    return found


def _check_run(memory: Memory, found: Found) -> None:
    checked: set[Node] = set()
    unchecked: set[Node] = set()
    for node, kernel in memory.writers.items():
        stored = memory.values[node]
        if kernel.is_library_call or not (stored.is_floating_point() and stored.numel()):
            continue
        fit = _best_fit(memory, node)
        release_pages()
        if fit and fit.outside:
            found.fault = _fault(node, stored, fit)
            return
        if fit and fit.resolution < policy.COARSEST_BOUNDS:
            checked |= fit.computed
            found.resolutions.append(fit.resolution)
        else:
            unchecked.add(node)
    working = set(filter(provenance.works_on_floats, memory.order))
    found.checked |= working & (checked - unchecked)
    found.left |= working - found.checked


def _best_fit(memory: Memory, node: Node) -> _Fit | None:
    """Switches one edge at a time, starting from whichever guess leaves the fewest elements outside."""
    if (first := _fit(memory, node, frozenset())) is None:
        return None
    fits: dict[frozenset[Edge], _Fit] = {frozenset(): first}
    tried, waiting = set(fits), dict(fits)
    while (best := min(fits, key=lambda each: fits[each].outside)) in waiting or len(tried) < policy.FEWEST_PLACEMENTS:
        if not (fits[best].outside and waiting):
            break
        if len(tried) > policy.MOST_PLACEMENTS:
            return None
        start = min(waiting, key=lambda each: waiting[each].outside)
        for guess in (start ^ {edge} for edge in waiting.pop(start).edges):
            if guess not in tried and (fit := _fit(memory, node, guess)):
                if not fit.outside:
                    return fit
                fits[guess] = waiting[guess] = fit
            tried.add(guess)
    return fits[best]


def _fit(memory: Memory, node: Node, switched: frozenset[Edge]) -> _Fit | None:
    registers, dtype = Registers(memory, memory.writers[node], switched), memory.values[node].dtype
    try:
        bounds, stored = registers.compute(node), memory.load(node).low
    except Unbounded:
        return None  # it is listed as not checked
    if not isinstance(bounds, Interval) or bounds.low.shape != stored.shape:
        return None
    # Where a NaN or an infinity may stand is for the comparison of the results to say.
    not_finite, legal = ~stored.isfinite(), bounds.rounded(dtype)
    gaps = (legal.low - stored).maximum(stored - legal.high).clamp_(min=0).masked_fill_(not_finite, 0).nan_to_num_(0.0)
    # The huge values of a mask would outweigh all others.
    size = stored.abs().masked_fill_(not_finite, 0)
    size += size.median().clamp(min=torch.finfo(size.dtype).tiny)
    widths = (bounds.high - bounds.low).masked_fill_(not_finite | (bounds.high == bounds.low), 0)
    width = widths.nan_to_num_(math.inf, math.inf).div_(size).clamp_(max=1).mean().item()
    effect = gaps.div(size).clamp_(max=1).mean().item()
    # It takes so large a fault to move one element across a rounding boundary.
    resolution = width + 2 * unit(dtype) / stored.numel()
    return _Fit(int(gaps.count_nonzero()), effect, resolution, registers.computed, list(registers.edges))


def _fault(node: Node, stored: torch.Tensor, fit: _Fit) -> Reason:
    work = sorted(each for each in fit.computed if not provenance.is_view(each)) or [node]
    source = next(filter(None, map(provenance.source_of, reversed(work))), None)
    return Fault.KERNEL(
        ops=list(dict.fromkeys(filter(None, map(provenance.original_op, work)))),
        source={"file": source.file, "line": source.line} if source else None,
        outside=fit.outside,
        total=stored.numel(),
        dtype=dtype_name(stored.dtype),
        effect=fit.effect,
    )
