"""A stored value must be the rounding of something that the kernel's float32 arithmetic can give.

A fault far below one 16-bit step still moves many elements across a rounding boundary. A kernel that is near a
quick estimate is right. Any other is held against bounds, and only those can accuse it.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchverdict import policy
from torchverdict.compat import devices, provenance
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.library_calls import LibraryCalls
from torchverdict.judge.kernels.memory import GraphRun, RunMemory, Stored
from torchverdict.judge.kernels.registers import Choice, EstimatedRegisters, Registers, TermRegisters
from torchverdict.judge.pairs import same_bits
from torchverdict.judge.reference.pieces import mean_size
from torchverdict.judge.reference.precision import dtype_name, unit
from torchverdict.judge.reference.replay import plain_arithmetic
from torchverdict.operators.rule import PRODUCTS
from torchverdict.reasons import Doubt, Fault, Reason
from torchverdict.results import KernelCheck
from torchverdict.tape.model import Tape
from torchverdict.tape.spool import release_pages


@dataclass
class Found:
    # About the first kernel that is wrong. Those after it are not looked at.
    fault: Reason | None = None
    # About the first that fits none of the ways to round that were tried, and has others.
    doubt: Reason | None = None
    checked: set[Node] = field(default_factory=set)
    left: set[Node] = field(default_factory=set)
    # By whether a library call stored the tensor. Those repeat exactly, and would hide the generated kernels' figure.
    resolutions: dict[bool, list[float]] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        """Every kernel is shown to be right."""
        return not (self.fault or self.left)

    def summary(self) -> KernelCheck | None:
        if self.fault or not (self.checked and self.resolutions):
            return None
        resolution = max(map(statistics.median, self.resolutions.values()))
        return KernelCheck(len(self.checked), len(self.checked | self.left), resolution)

    def operators_left(self) -> list[str]:
        return sorted({provenance.original_op(node) or provenance.name_of(node) for node in self.left})


@dataclass
class _Fit:
    """Of one stored tensor, for one guess at where its kernel rounds."""

    outside: int
    # Shares of the tensor's size: how far it is outside its bounds, and how far apart those are.
    effect: float
    width: float
    computed: set[Node]
    choices: list[Choice] = field(default_factory=list)
    # A guess that was not tried might fit.
    has_untried: bool = False


Fitter = Callable[[frozenset[Choice]], _Fit | None]


def check_kernels(runs: list[GraphRun], tape: Tape) -> Found:
    """Changes the state of the random generators. `tape` is eager mode's, and tells how products may round."""
    found = Found()
    coarse = {step.outputs[0].dtype for step in tape.steps if step.reduced_precision or step.sums_in_low_precision}
    with plain_arithmetic():
        for run in runs:
            if found.fault is None:
                devices.set_random_states(run.random_state)
                _check_run(RunMemory(run), run.lowered.computes_plainly, coarse, found)
    return found


def _check_run(memory: RunMemory, may_accuse: bool, coarse_products: set[torch.dtype], found: Found) -> None:
    checked: set[Node] = set()
    unchecked: set[Node] = set()
    library = LibraryCalls(memory)
    for stored in (each for each in memory.stored if each.value.numel()):
        fit = _cleared(memory, library, stored)
        if fit is None and may_accuse and not stored.is_without_bias:
            fit = _best_fit(memory, functools.partial(_fit, memory, stored, coarse_products))
        release_pages()
        if fit and fit.outside and stored.has_loop and not _library_rounds_more(memory, library, stored):
            if not fit.has_untried:
                found.fault = Fault.KERNEL(**_facts(stored, fit), effect=fit.effect)
                return
            found.doubt = found.doubt or Doubt.KERNEL(**_facts(stored, fit))
        if fit and not fit.outside and fit.width < policy.COARSEST_BOUNDS:
            checked |= fit.computed
            if stored.value.is_floating_point():
                found.resolutions.setdefault(stored.is_from_library, []).append(_resolution(fit.width, stored.value))
        else:
            unchecked.add(provenance.producer_of(stored.write or stored.node))
    unchecked |= memory.layout.discrete_results - {node for each in memory.stored for node in (each.node, each.write)}
    found.left |= unchecked | (memory.layout.rounding - checked)
    found.checked = (found.checked | (memory.layout.rounding & checked)) - found.left


def _library_rounds_more(memory: RunMemory, library: LibraryCalls, stored: Stored) -> bool:
    """Some of eager mode's own kernels add up in 16 bits. Bounds for float32 then say nothing about their calls."""
    if not stored.is_from_library:
        return False
    try:
        again = dataclasses.replace(stored, value=_comparable(library.repeat(stored)[0], stored))
    except (Unbounded, RecursionError):
        return False  # nothing shows that it does
    fit = _fit(memory, again, set(), frozenset())
    return bool(fit and fit.outside)


def _cleared(memory: RunMemory, library: LibraryCalls, stored: Stored) -> _Fit | None:
    """By the quickest way that does."""
    if not stored.is_from_library:
        return _estimated(memory, stored)
    if _is_slow(stored):
        return _estimated(memory, stored) or _repeated(library, stored)
    return _repeated(library, stored) or _estimated(memory, stored)


def _is_slow(stored: Stored) -> bool:
    """Some processors take tens of times longer over a 16-bit product than over its estimate."""
    example = provenance.first_result(stored.node)
    is_product = rule_at(provenance.producer_of(stored.node)).kind in PRODUCTS
    return is_product and example is not None and devices.multiplies_slowly(example.dtype, example.device)


def _estimated(memory: RunMemory, stored: Stored) -> _Fit | None:
    registers, node = EstimatedRegisters(memory), stored.node
    try:
        estimate = _comparable(getattr(registers.result_for(stored), "low", None), stored)
        value, slack = stored.value.to(estimate.device), estimates.slack_for(registers.terms, stored.value.dtype)
        is_near = functools.partial(estimates.is_near, value, estimate, slack)
        if not (is_near() or is_near(TermRegisters(memory, node).result_for(stored).low)):
            return None
    except (Unbounded, RecursionError):
        return None  # bounds are tried next
    return _Fit(0, 0.0, 2 * slack, registers.computed)


def _repeated(library: LibraryCalls, stored: Stored) -> _Fit | None:
    try:
        again, computed = library.repeat(stored)
        value = stored.value.to(_comparable(again, stored).device)
    except (Unbounded, RecursionError):
        return None  # bounds are tried next
    slack = 0.0 if same_bits(value, again) else estimates.slack_for(policy.LONGEST_CHAIN, value.dtype)
    if slack and not estimates.rounds_alike(value, again, slack):
        return None
    return _Fit(0, 0.0, 2 * slack, computed)


def _comparable(estimate: Any, stored: Stored) -> torch.Tensor:
    if not isinstance(estimate, torch.Tensor) or estimate.shape != stored.value.shape or estimate.is_complex():
        raise Unbounded
    return estimate


def _resolution(width: float, stored: torch.Tensor) -> float:
    """Beyond the width, it takes so large a fault to move one element across a rounding boundary."""
    return width + 2 * unit(stored.dtype) / stored.numel()


def _best_fit(memory: RunMemory, fitter: Fitter) -> _Fit | None:
    """Over the ways of making the open choices. None if it has no bounds."""
    fits: dict[frozenset[Choice], _Fit] = {}
    waiting: list[frozenset[Choice]] = [frozenset()]
    while waiting and len(fits) < policy.MOST_GUESSES:
        guess = waiting.pop(0)
        if (fit := fitter(guess)) is None:
            return None
        if not fit.outside:
            return fit
        fits[guess] = fit
        others = (guess | {each} for each in fit.choices if each.is_open(memory))
        waiting += [each for each in others if each not in fits and each not in waiting]
    guess, fit = min(fits.items(), key=lambda each: each[1].outside)
    return dataclasses.replace(fit, has_untried=True) if waiting else _improved(fitter, guess, fit)


def _improved(fitter: Fitter, guess: frozenset[Choice], fit: _Fit) -> _Fit:
    """A lowering may round in a way that its records do not show. Any one choice that helps is taken."""
    best = guess, fit
    for other in (guess ^ {each} for each in fit.choices):
        if best[1].outside and (found := fitter(other)) and found.outside < best[1].outside:
            best = other, found
    return fit if best[1] is fit else _improved(fitter, *best)


def _fit(
    memory: RunMemory, target: Stored, coarse_products: set[torch.dtype], switched: frozenset[Choice]
) -> _Fit | None:
    registers, node, dtype = Registers(memory, switched, coarse_products), target.node, target.value.dtype
    try:
        bounds, stored = registers.result_for(target), memory.in_registers(node, target.value).low
    except (Unbounded, RecursionError):
        return None  # it is listed as not checked
    if not isinstance(bounds, Interval) or bounds.low.shape != stored.shape:
        return None
    if not stored.is_floating_point():
        # Unsigned integers of over 8 bits cannot be compared as they are.
        bounds, stored = bounds.map(torch.Tensor.long), stored.long()
    legal = bounds.rounded(dtype)
    outside = legal.excludes(stored)
    size = stored.abs().nan_to_num_(0.0, 0.0) + (mean_size(stored.float()) or 1.0)

    def mean_share(lengths: torch.Tensor, counted: torch.Tensor) -> float:
        """A length that is not a number counts as the element's whole size."""
        return lengths.abs().div(size).nan_to_num_(1.0).clamp_(max=1).masked_fill_(~counted, 0).mean().item()

    def width_of(ends: Interval) -> float:
        return mean_share(ends.high.to(size.dtype) - ends.low, ends.uncertain())

    # A guessed rounding can put many values on ties, where the narrowest bounds allow both neighbours.
    width = max(width_of(bounds), width_of(legal) if switched else 0.0)
    effect = mean_share(stored.clamp(legal.low, legal.high) - stored, outside)
    return _Fit(int(outside.count_nonzero()), effect, width, registers.computed, list(registers.choices))


def _facts(stored: Stored, fit: _Fit) -> dict[str, Any]:
    work = sorted(each for each in fit.computed if not provenance.is_view(each)) or [stored.node]
    source = next(filter(None, map(provenance.source_of, reversed(work))), None)
    return {
        "ops": list(dict.fromkeys(filter(None, map(provenance.original_op, work)))),
        "source": {"file": source.file, "line": source.line} if source else None,
        "outside": fit.outside,
        "total": stored.value.numel(),
        "dtype": dtype_name(stored.value.dtype),
    }
