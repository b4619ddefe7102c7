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
from torchverdict.compat import dispatch, provenance
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.judge.kernels.memory import GraphRun, RunMemory
from torchverdict.judge.kernels.registers import Choice, Registers
from torchverdict.judge.reference.precision import dtype_name, unit
from torchverdict.judge.reference.replay import plain_arithmetic
from torchverdict.operators.rule import Kind
from torchverdict.operators.table import rule_of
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
    choices: list[Choice]


def check_kernels(runs: list[GraphRun]) -> Found:
    found = Found()
    with plain_arithmetic():
        for run in runs:
            if found.fault is None:
                _check_run(RunMemory(run), run.lowered.computes_plainly, found)
    return found


def _check_run(memory: RunMemory, can_check: bool, found: Found) -> None:
    checked: set[Node] = set()
    unchecked: set[Node] = set()
    for node, kernel in memory.writers.items() if can_check else ():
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
    working = set(filter(_can_round, memory.order))
    found.checked |= working & (checked - unchecked)
    found.left |= working - found.checked


def _can_round(node: Node) -> bool:
    """A fault in what only moves or picks values is no small one."""
    is_exact = isinstance(node.target, dispatch.Operator) and rule_of(node.target).kind is Kind.EXACT
    return provenance.works_on_floats(node) and not is_exact


def _best_fit(memory: RunMemory, node: Node) -> _Fit | None:
    """None if it cannot be told. Elements are left outside only when every way of making the open choices fails."""
    fits: dict[frozenset[Choice], _Fit] = {}
    waiting: list[frozenset[Choice]] = [frozenset()]
    while waiting:
        guess = waiting.pop(0)
        if len(fits) == policy.MOST_GUESSES or (fit := _fit(memory, node, guess)) is None:
            return None
        if not fit.outside:
            return fit
        fits[guess] = fit
        others = (guess | {each} for each in fit.choices if each.is_open(memory))
        waiting += [each for each in others if each not in fits and each not in waiting]
    return _improved(memory, node, *min(fits.items(), key=lambda each: each[1].outside))


def _improved(memory: RunMemory, node: Node, guess: frozenset[Choice], fit: _Fit) -> _Fit:
    """A lowering may round in a way that its records do not show. Any one choice that helps is taken."""
    best = guess, fit
    for other in (guess ^ {each} for each in fit.choices):
        if best[1].outside and (found := _fit(memory, node, other)) and found.outside < best[1].outside:
            best = other, found
    return fit if best[1] is fit else _improved(memory, node, *best)


def _fit(memory: RunMemory, node: Node, switched: frozenset[Choice]) -> _Fit | None:
    registers, dtype = Registers(memory, switched), memory.values[node].dtype
    try:
        bounds, stored = registers.compute(node, node), memory.load(node).low
    except (Unbounded, RecursionError):
        return None  # it is listed as not checked
    if not isinstance(bounds, Interval) or bounds.low.shape != stored.shape:
        return None
    # Where a NaN or an infinity may stand is for the comparison of the results to say.
    not_finite, legal = ~stored.isfinite(), bounds.rounded(dtype)
    gaps = (legal.low - stored).maximum(stored - legal.high).clamp_(min=0).masked_fill_(not_finite, 0).nan_to_num_(0.0)
    # The huge values of a mask would outweigh all others.
    size = stored.abs().masked_fill_(not_finite, 0)
    size += size[size > 0].median().nan_to_num(1.0)
    widths = (bounds.high - bounds.low).masked_fill_(not_finite | (bounds.high == bounds.low), 0)
    width = widths.nan_to_num_(math.inf, math.inf).div_(size).clamp_(max=1).mean().item()
    effect = gaps.div(size).clamp_(max=1).mean().item()
    # It takes so large a fault to move one element across a rounding boundary.
    resolution = width + 2 * unit(dtype) / stored.numel()
    return _Fit(int(gaps.count_nonzero()), effect, resolution, registers.computed, list(registers.choices))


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
