"""The tape. Tensors are views of numbered storages, so views need no steps and aliasing needs no special code."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat.runtime import dispatch
from torchverdict.operators.rule import Arguments, Freedom, Jump, Kind, Rule
from torchverdict.operators.table import rule_of
from torchverdict.reasons import Reason, Skipped
from torchverdict.results import Source


@dataclass(frozen=True)
class Ref:
    """A strided view of a numbered storage. Strides and offset count elements of `dtype`."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool = False
    negated: bool = False

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass
class Storage:
    """A block of memory on a tape, with its initial contents and what is known about their origin."""

    size_in_bytes: int
    dtype: torch.dtype
    device: torch.device
    # The bytes before the first step; None if a step creates it.
    initial: torch.Tensor | None = None
    # Made by Python code after that code had read tensor values, so it may carry their rounding errors.
    derived: bool = False
    # A constant: either Python made it from literals during the run, so the compiler may embed it, or a graph owns it.
    is_literal: bool = False
    # A stored copy of values that later steps may have used before they were rounded.
    approximate: bool = False
    # It holds random numbers that the compiled code drew.
    is_drawn: bool = False
    # The dtype of the values in `initial`, if that is narrower than `dtype`.
    initial_dtype: torch.dtype | None = None


@dataclass(eq=False)
class Step:
    """One operator call. With no operator, Python code read the tensor `self` (`item`, `tolist`, `numpy`)."""

    op: dispatch.Operator | None
    arguments: Arguments
    # Names of the arguments that it writes to.
    written: tuple[str, ...] = ()
    # One for each leaf of what the operator returned; None unless that is a tensor on a new storage.
    results: tuple[Ref | None, ...] = ()
    # Eager mode's results, kept only where a replay cannot recompute them.
    eager_results: list[torch.Tensor] | None = None
    # The generator's state before the call, if the call drew from it.
    random_state: torch.Tensor | None = None
    # "tf32" or "bf16" if settings let this matmul or convolution work below its dtype.
    reduced_precision: str | None = None
    sums_in_low_precision: bool = False
    # It stands for part of a fused kernel, which may go on with its result unrounded.
    may_skip_rounding: bool = False
    after_python_read: bool = False
    # It brings in values that code outside of torch may have computed from any tensor so far.
    reads_unseen: bool = False
    on_gpu: bool = False
    # A replay may give it an index or a value that it asserts against, and on a GPU that would end the program.
    may_assert: bool = False
    # Does the work in place of `op`, which then only names it.
    run: Callable[[Arguments], Any] | None = None
    # The arguments as they were recorded, if the step's tensors have since been given wider dtypes.
    recorded: Arguments | None = None
    # The line that called it. Only a candidate's tape has it.
    source: Source | None = None

    @property
    def name(self) -> str:
        """Return the name of the step's operator, as in aten.mm, or of its Triton kernel."""
        return getattr(self.run, "name", None) or str(self.op and self.op.overloadpacket)

    @cached_property
    def rule(self) -> Rule:
        return rule_of(self.op) if self.op else Rule()

    @property
    def has_short_sums(self) -> bool:
        return self.on_gpu and self.rule.has_short_sums

    @cached_property
    def kind(self) -> Kind:
        """Return the kind of rounding error that this particular call may make."""
        rule = self.rule
        if self.op is None or not any(ref.inexact for ref in self.outputs):
            return Kind.EXACT
        if rule.kind:
            return rule.unless[1] if rule.unless and rule.unless[0](self.arguments) else rule.kind
        if self.random_state is not None or torch.Tag.view_copy in self.op.tags:
            return Kind.EXACT
        return Kind.FORMULA if torch.Tag.pointwise in self.op.tags else Kind.OTHER

    @cached_property
    def decides(self) -> bool:
        """Tell whether a change in the last bit of an input can make the result, or its gradient, jump."""
        if self.op is None or self.random_state is not None or not any(ref.inexact for ref in self.inputs):
            return False
        if self.rule.jump is Jump.KINK:
            return isinstance(self.arguments["self"], Ref) and self.arguments["self"].inexact
        jumps = self.rule.jump not in (None, Jump.COMPARISON) or bool(self.arguments.get("rounding_mode"))
        return jumps or not any(ref.inexact for ref in self.outputs)

    @property
    def freedom(self) -> Freedom | None:
        """Return what PyTorch leaves unspecified in this particular call, if anything."""
        freedom, arguments = self.rule.freedom, self.arguments
        if freedom is Freedom.WRITER and arguments.keys() & {"value", "reduce"}:
            return None
        if freedom in (Freedom.RANKING, Freedom.ORDER) and len(self.outputs) != 2:
            return None
        return None if arguments.get("stable") or arguments.get("accumulate") else freedom

    @property
    def steers(self) -> bool:
        """Tell whether the values of the step's inputs decide a Python branch or a shape."""
        return self.op is None or (bool(self.eager_results) and torch.Tag.dynamic_output_shape in self.op.tags)

    @cached_property
    def inputs(self) -> list[Ref]:
        return list(refs_in(self.arguments.values()))

    @cached_property
    def sources(self) -> list[Ref]:
        """Return the inputs whose values matter, and not only their shapes."""
        return [] if self.rule.takes_only_shapes else self.inputs

    @cached_property
    def outputs(self) -> list[Ref]:
        """Return the new results, followed by the written arguments."""
        return [*refs_in(self.results), *refs_in(self.arguments[name] for name in self.written)]


@dataclass
class Tape:
    """The operator calls of one run, in order, and the storages that they read and write."""

    storages: list[Storage] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Why the steps do not describe the run, if they do not.
    gap: Reason | None = None
    # Custom operators that did something their schema denies, and what they did.
    misdeclared: dict[str, Reason] = field(default_factory=dict)
    # The limits on replays that were lowered because the tape is large, keyed by name.
    reduced: dict[str, Reason] = field(default_factory=dict)

    @property
    def elements(self) -> int:
        """Return the total number of elements that the steps read and write."""
        return sum(ref.numel for step in self.steps for ref in (*step.inputs, *step.outputs))

    @property
    def draws(self) -> bool:
        """Tell whether any of its steps draws from a generator."""
        return any(step.random_state is not None for step in self.steps)

    def tries(self, limit: policy.Tries) -> int:
        if self.elements <= policy.LARGE_TAPE:
            return limit.usual
        self.reduced[limit.name] = Skipped.FEWER_TRIES(limit=limit.name, tries=limit.when_large, usual=limit.usual)
        return limit.when_large

    def steps_behind(self, wanted: Iterable[Ref]) -> list[Step]:
        """Return the steps that can affect `wanted`. Any value that Python read can, through branches and scalars."""
        needed = {ref.storage for ref in wanted}
        kept = []
        for step in reversed(self.steps):
            if step.op is None or any(ref.storage in needed for ref in step.outputs):
                needed.difference_update(ref.storage for ref in refs_in(step.results) if self.fills_storage(ref))
                needed.update(ref.storage for ref in step.inputs)
                kept.append(step)
        return kept[::-1]

    def fills_storage(self, ref: Ref) -> bool:
        return 0 not in ref.strides and ref.numel * ref.dtype.itemsize == self.storages[ref.storage].size_in_bytes

    def storages_after(self, is_origin: Callable[[Step], bool]) -> set[int]:
        """Return the storages that a step picked by `is_origin` can affect."""
        reached: set[int] = set()
        reached_python = False
        for step in self.steps:
            if reached_python or is_origin(step) or any(ref.storage in reached for ref in step.sources):
                reached.update(ref.storage for ref in step.outputs)
                reached_python = reached_python or step.op is None
        return set(range(len(self.storages))) if reached_python else reached


def refs_in(values: Iterable[Any]) -> Iterator[Ref]:
    for value in values:
        if isinstance(value, Ref):
            yield value
        elif isinstance(value, list | tuple):
            yield from refs_in(value)


def map_nested(function: Callable[..., Any], value: Any, *beside: Any) -> Any:
    """Apply `function` to each leaf of `value`, together with the matching leaves of the values `beside` it.

    Operator arguments nest only as lists or tuples, and both come back as lists.
    """
    if isinstance(value, list | tuple):
        return [map_nested(function, *items) for items in zip(value, *beside, strict=True)]
    return function(value, *beside)
