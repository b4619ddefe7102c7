"""A stored value must be the rounding of something that the kernel's float32 arithmetic can give.

A fault far below one 16-bit ulp still moves many elements across a rounding boundary. A kernel that is near a quick
estimate is right. Any other is compared with bounds, and only those can show it to be wrong.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchverdict import policy
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import LibraryCall
from torchverdict.compat.runtime import devices
from torchverdict.judge.kernels import estimates
from torchverdict.judge.kernels.flex_attention import FlexRegisters, scale_of
from torchverdict.judge.kernels.intervals import Interval, Unbounded, register_dtype
from torchverdict.judge.kernels.layout import adds_by_index, rule_at
from torchverdict.judge.kernels.library_calls import LibraryCalls
from torchverdict.judge.kernels.memory import RunMemory, Stored
from torchverdict.judge.kernels.registers import FLUSH, Choice, EstimatedRegisters, Registers, TermRegisters
from torchverdict.judge.kernels.slabs import Slab
from torchverdict.judge.pairs import have_same_bits, same_bits
from torchverdict.judge.reference.pieces import mean_size
from torchverdict.judge.reference.precision import dtype_name
from torchverdict.operators.rule import PRODUCTS
from torchverdict.reasons import Doubt, Fault, Reason

# A library call with a larger result is first estimated in slabs, since making it again takes as much memory again.
_MOST_REPEATED_BYTES = 256 << 20


@dataclass
class Right:
    """The status of a buffer that holds what its inputs give."""

    computed: set[Node]
    # The range of the values that would have passed, as a share of their size.
    width: float
    # The nodes that must have flushed a subnormal argument to zero.
    flushed: set[Node] = field(default_factory=set)


@dataclass
class Outside:
    """The status of a buffer that holds values which no rounding was found to give."""

    # A Fault, or a Doubt if some ways to round were not tried.
    reason: Reason
    # The nodes between the tensors that its kernel read and this one, in order, without views.
    work: list[Node]


# None if the buffer is not judged.
Status = Right | Outside | None
# Whether a buffer is right, as a tensor that the device may still be computing, and its status if so.
Attempt = tuple[torch.Tensor, Right]


@dataclass
class _Fit:
    """How well one stored tensor fits its bounds, for one guess at where its kernel rounds."""

    outside: int
    total: int
    # Shares of the tensor's size: how far it is outside its bounds, and how far apart those are.
    effect: float
    width: float
    computed: set[Node]
    choices: list[Choice] = field(default_factory=list)
    # Whether some guesses were not tried, one of which might fit.
    has_untried: bool = False
    switched: frozenset[Choice] = frozenset()


Fitter = Callable[[frozenset[Choice]], _Fit | None]


class BufferJudge:
    """Judges the buffers of one run of a graph."""

    def __init__(self, memory: RunMemory, may_accuse: bool) -> None:
        self._memory, self._may_accuse, self._library = memory, may_accuse, LibraryCalls(memory)

    def by_arguments(self, stored: Stored, call: LibraryCall) -> Right | None:
        """Clear the result of a library call that was given exactly the memory and scalars that the graph specifies."""
        is_right = not stored.write and self._library.has_right_arguments(stored, call)
        return Right({stored.node}, 0.0) if is_right else None

    def attempt(self, stored: Stored) -> Attempt | None:
        """Try the quickest way that clears most buffers, if there is one, without waiting for the device."""
        if stored.is_from_library and not _is_costly(stored) and (repeated := self._repeated(stored)):
            return _has_same_bits(stored.value, repeated[0]), Right(repeated[1], 0.0)
        registers = EstimatedRegisters(self._memory, stored.node)
        answers = [self._is_near(registers, stored, slab) for slab in self._slabs_of(stored)]
        known = [each for each in answers if each is not None]
        return (torch.stack(known).all(), _as_right(registers, stored)) if len(known) == len(answers) else None

    def judge(self, stored: Stored) -> Status:
        """Judge a buffer that `attempt` has not cleared."""
        # A kernel that adds by index in 16 bits rounds as often as eager mode's does, and in one thread in its order.
        may_repeat = stored.is_from_library or (not stored.write and adds_by_index(stored.node))
        repeated = self._repeated(stored) if may_repeat else None
        slack = estimates.slack_for(policy.LONGEST_CHAIN, stored.value.dtype)
        if repeated and _has_same_bits(stored.value, repeated[0]):
            return Right(repeated[1], 0.0)
        if repeated and not stored.value.is_complex() and estimates.rounds_alike(stored.value, repeated[0], slack):
            return Right(repeated[1], 2 * slack)
        whole = Right(set(), 0.0)
        for slab in self._slabs_of(stored):
            part = self._estimated(stored, slab) or self._bounded(stored, slab, repeated[0] if repeated else None)
            if not isinstance(part, Right):
                return part or self._by_scale(stored)
            whole = Right(whole.computed | part.computed, max(whole.width, part.width), whole.flushed | part.flushed)
        return whole

    def _by_scale(self, stored: Stored) -> Status:
        """Judge a buffer that comes from flex attention."""
        if stored.write or not any(map(provenance.is_flex_attention, self._memory.plan.needs[stored.node].computed)):
            return None
        registers = FlexRegisters(self._memory, stored.node)
        if self._is_near(registers, stored, None):
            return _as_right(registers, stored)
        try:
            scale = scale_of(stored.value, registers.result_for(stored).low, registers)
        except Unbounded:
            return None
        if scale and scale.is_wrong and self._may_accuse:
            work = _work_in(registers.computed, stored)
            return Outside(
                Fault.KERNEL_SCALE(**_ops_and_source(work), share=scale.share, explained=scale.explained), work
            )
        is_right = scale and scale.is_rest_rounding and not scale.is_wrong
        return Right(registers.computed, abs(scale.share) + scale.explained) if scale and is_right else None

    def _slabs_of(self, stored: Stored) -> list[Slab] | list[None]:
        slabs = [] if stored.write else self._memory.slabs_of(stored.node, stored.node)
        return slabs if slabs and slabs[0].split.shapes[stored.node] == stored.value.shape else [None]

    def _repeated(self, stored: Stored) -> tuple[torch.Tensor, set[Node]] | None:
        try:
            again, computed = self._library.repeat(stored)
        except (Unbounded, RecursionError):
            return None
        return (again, computed) if again.shape == stored.value.shape else None

    def _is_near(
        self, registers: Registers, stored: Stored, slab: Slab | None, terms: Registers | None = None
    ) -> torch.Tensor | None:
        """Return whether the stored values are near their estimate, or None if there is no estimate.

        With `terms`, the slack scales with the size of a sum's terms, and not with that of its row.
        """
        value = slab.of(stored.node, stored.value) if slab else stored.value
        try:
            estimate = getattr(registers.in_slab(slab).result_for(stored), "low", None)
            sizes = terms.in_slab(slab).result_for(stored).low if terms else None
        except (Unbounded, RecursionError):
            return None
        if not isinstance(estimate, torch.Tensor) or estimate.shape != value.shape or estimate.is_complex():
            return None
        return estimates.is_near(value, estimate, registers.slack(value.dtype), sizes)

    def _estimated(self, stored: Stored, slab: Slab | None) -> Right | None:
        registers = EstimatedRegisters(self._memory, stored.node)
        is_near = self._is_near(registers, stored, slab)
        if is_near is not None and not is_near and (terms := TermRegisters.of(self._memory, stored.node)):
            is_near = self._is_near(registers, stored, slab, terms)
        return _as_right(registers, stored) if is_near else None

    def _bounded(self, stored: Stored, slab: Slab | None, repeated: torch.Tensor | None) -> Status:
        if not self._may_accuse or stored.is_without_bias:
            return None
        fit = _best_fit(self._memory, functools.partial(_fit, self._memory, stored, slab))
        if fit is None or not fit.outside:
            return self._within(fit, stored, slab) if fit else None
        if not stored.has_loop:
            return None
        # Some of eager mode's own kernels add up in 16 bits. Bounds for float32 then say nothing about their calls.
        if repeated is not None and stored.is_from_library:
            eager = _fit(self._memory, dataclasses.replace(stored, value=repeated), slab, frozenset())
            if eager and eager.outside:
                return None
        work = _work_in(fit.computed, stored)
        facts = _ops_and_source(work) | {
            "outside": fit.outside,
            "total": fit.total,
            "dtype": dtype_name(stored.value.dtype),
        }
        return Outside(Doubt.KERNEL(**facts) if fit.has_untried else Fault.KERNEL(**facts, effect=fit.effect), work)

    def _within(self, fit: _Fit, stored: Stored, slab: Slab | None) -> Right | None:
        """Clear a buffer that is within its bounds, unless those would have passed almost anything."""
        if not (flushed := {each.node for each in fit.switched if each.what == FLUSH}):
            return Right(fit.computed, fit.width) if fit.width < policy.COARSEST_BOUNDS else None
        # Bounds allow a zero either sign, and so allow anything for its reciprocal.
        registers = EstimatedRegisters(self._memory, stored.node, fit.switched)
        is_near = self._is_near(registers, stored, slab)
        return dataclasses.replace(_as_right(registers, stored), flushed=flushed) if is_near else None


def _is_costly(stored: Stored) -> bool:
    """Tell whether a product is too slow or too large to repeat before an estimate has been tried.

    Some processors take tens of times longer over a 16-bit product than over its estimate.
    """
    value, is_product = stored.value, rule_at(provenance.producer_of(stored.node)).kind in PRODUCTS
    return is_product and (devices.multiplies_slowly(value.dtype, value.device) or value.nbytes > _MOST_REPEATED_BYTES)


def _has_same_bits(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.is_cpu:
        return torch.tensor(same_bits(first, second), device=first.device)
    return have_same_bits(first, second)


def _as_right(registers: Registers, stored: Stored) -> Right:
    return Right(registers.computed, 2 * registers.slack(stored.value.dtype))


def _best_fit(memory: RunMemory, fitter: Fitter) -> _Fit | None:
    """Return the best fit over the ways of making the open choices, or None if there are no bounds."""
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
    """Switch one choice at a time for as long as the fit improves.

    A lowering may round in a way that its records do not show.
    """
    best = guess, fit
    for other in (guess ^ {each} for each in fit.choices):
        if best[1].outside and (found := fitter(other)) and found.outside < best[1].outside:
            best = other, found
    return fit if best[1] is fit else _improved(fitter, *best)


def _fit(memory: RunMemory, target: Stored, slab: Slab | None, switched: frozenset[Choice]) -> _Fit | None:
    registers, dtype = Registers(memory, target.node, switched), target.value.dtype
    try:
        bounds = registers.in_slab(slab).result_for(target)
        stored = (slab.of(target.node, target.value) if slab else target.value).to(register_dtype(dtype))
    except (Unbounded, RecursionError):
        return None
    if not isinstance(bounds, Interval) or bounds.low.shape != stored.shape:
        return None
    if not stored.is_floating_point():
        # Unsigned integers of over 8 bits cannot be compared as they are.
        bounds, stored = bounds.map(torch.Tensor.long), stored.long()
    legal = bounds.rounded(dtype)
    outside = legal.excludes(stored)
    size = stored.abs().nan_to_num_(0.0, 0.0) + (mean_size(stored.float()) or 1.0)

    def mean_share(lengths: torch.Tensor, counted: torch.Tensor) -> float:
        """Return the mean of the counted lengths, as shares of their elements' sizes. A NaN counts as 1."""
        return lengths.abs().div(size).nan_to_num_(1.0).clamp_(max=1).masked_fill_(~counted, 0).mean().item()

    def width_of(ends: Interval) -> float:
        return mean_share(ends.high.to(size.dtype) - ends.low, ends.uncertain())

    # A guessed rounding can put many values on ties, where the narrowest bounds allow both neighbours.
    width = max(width_of(bounds), width_of(legal) if switched else 0.0)
    effect = mean_share(stored.clamp(legal.low, legal.high) - stored, outside)
    counts = int(outside.count_nonzero()), stored.numel()
    return _Fit(*counts, effect, width, registers.computed, list(registers.choices), switched=switched)


def _work_in(computed: set[Node], stored: Stored) -> list[Node]:
    return sorted(each for each in computed if not provenance.is_view(each)) or [stored.node]


def _ops_and_source(work: list[Node]) -> dict[str, Any]:
    source = next(filter(None, map(provenance.source_of, reversed(work))), None)
    names = (provenance.op_of(it) if provenance.is_flex_attention(it) else provenance.original_op(it) for it in work)
    return {
        "ops": list(dict.fromkeys(filter(None, names))),
        "source": {"file": source.file, "line": source.line} if source else None,
    }
