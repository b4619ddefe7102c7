"""What the steps behind a tensor say about it, read off the tape without running anything."""

from collections import defaultdict

import torch

from torchverdict.judge.allowance.rounding import RoundingModel, casts_with_rounding, is_power_of_two
from torchverdict.judge.pairs import Pair, find_differences
from torchverdict.judge.reference.precision import EXACT, REDUCED, SHORT_SUMS, Precision, is_narrow, precision_of
from torchverdict.operators.rule import ELEMENTWISE, SUMS, Jump, Kind
from torchverdict.tape.model import Ref, Step, Tape


def coarsest_precisions(tape: Tape) -> dict[int, Precision]:
    """Return for each storage the least precise format that anything it depends on was rounded to."""
    coarsest: dict[int, Precision] = defaultdict(lambda: EXACT)
    # A kernel may have used such values before it rounded them.
    coarsest |= {number: precision_of(each.dtype) for number, each in enumerate(tape.storages) if each.approximate}
    read_by_python = EXACT
    for step in tape.steps:
        found = [read_by_python, *(coarsest[ref.storage] for ref in step.sources)]
        if step.op is None:
            read_by_python = max(found) if step.inputs[0].inexact else read_by_python
            continue
        if step.reads_unseen:
            found += coarsest.values()
        if step.reduced_precision:
            found.append(REDUCED[step.reduced_precision])
        if step.has_short_sums:
            found.append(SHORT_SUMS)
        if step.kind is not Kind.EXACT and (step.kind is not Kind.CAST or casts_with_rounding(step)):
            found.extend(precision_of(ref.dtype) for ref in step.outputs)
        for ref in step.outputs:
            coarsest[ref.storage] = max([coarsest[ref.storage], *found])
    coarsest.update({number: read_by_python for number, storage in enumerate(tape.storages) if storage.derived})
    return coarsest


def precisions_of(tape: Tape, pairs: list[Pair]) -> dict[Pair, Precision]:
    """Return the coarsest precision behind each pair that differs, and is a float or follows from rounded ones."""
    coarsest, refs = coarsest_precisions(tape), {pair: pair.ref for pair in pairs if pair.ref}
    found = {pair: max(coarsest[ref.storage], precision_of(ref.dtype)) for pair, ref in refs.items()}
    find_differences(pairs)
    return {pair: precision for pair, precision in found.items() if precision.unit and pair.differs}


def sizes_before_cancellation(tape: Tape, model: RoundingModel) -> dict[int, float]:
    """Return for each storage that holds a sum the size of its terms. A sum that should be zero is all error."""
    sizes: dict[int, float] = defaultdict(float)
    for step in tape.steps:
        if step in model.sums:
            for ref, error in zip(step.outputs, model.sums[step], strict=True):
                sizes[ref.storage] = error.terms
        elif step.op is not None:
            inherited = max((sizes[ref.storage] for ref in step.inputs), default=0.0) * _gain(step)
            inherited = max(inherited, model.terms.get(step, 0.0))
            for ref in step.outputs:
                sizes[ref.storage] = inherited if ref.inexact else 0.0
    return sizes


def terms_of_elements(tape: Tape, model: RoundingModel, ref: Ref) -> torch.Tensor | None:
    """Return the size of each element's terms if `ref` is a view of a sum that is unchanged since, or else None."""
    writers = (step for step in reversed(tape.steps) if any(each.storage == ref.storage for each in step.outputs))
    step = next(writers, None)
    if step is None or step not in model.terms_by_element or ref.dtype.is_complex:
        return None
    for whole, terms in zip(step.outputs, model.terms_by_element[step], strict=True):
        if terms is not None and whole in step.results and (whole.storage, whole.dtype) == (ref.storage, ref.dtype):
            laid_out = terms.new_empty_strided(whole.shape, whole.strides).copy_(terms)
            return laid_out.as_strided(ref.shape, ref.strides, ref.offset).flatten()
    return None


def _gain(step: Step) -> float:
    other = step.arguments.get("other")
    if step.rule.operation in ("*", "/") and isinstance(other, int | float) and other:
        return abs(other) if step.rule.operation == "*" else 1 / abs(other)
    return float(step.rule.keeps_size)


def settled_steps(tape: Tape) -> set[Step]:
    """Return the steps with only one legal result: IEEE float32 or float64 arithmetic on values both sides share."""
    adding = (step for step in tape.steps if step.rule.operation == "+" or step.kind in (*SUMS, Kind.FORMULA))
    may_fuse = {ref.storage for step in adding for ref in step.inputs}
    open_storages = {number for number, storage in enumerate(tape.storages) if storage.derived or storage.approximate}
    settled = set()
    for step in tape.steps:
        if step.op is None:
            continue
        agreed = not step.after_python_read and not any(ref.storage in open_storages for ref in step.inputs)
        if agreed and _is_ieee(step, step.outputs[0].storage in may_fuse):
            settled.add(step)
        elif not agreed or step.kind is not Kind.EXACT or is_narrow(step.outputs[0].dtype):
            open_storages.update(ref.storage for ref in step.outputs)
    return settled


def _is_ieee(step: Step, feeds_addition: bool) -> bool:
    if step.outputs[0].dtype not in (torch.float32, torch.float64) or step.arguments.get("alpha", 1) != 1:
        return False
    if step.rule.operation == "*":
        # An exact product is the same inside a fused multiply-add.
        return not feeds_addition or is_power_of_two(step.arguments.get("other"))
    return step.rule.operation == "+"


def uninitialised_steps(tape: Tape) -> set[Step]:
    """Return the allocations of uninitialised memory, except those that their next use overwrites entirely."""
    pending: dict[int, Step] = {}
    exposed = set()
    for step in tape.steps:
        for ref in step.inputs:
            allocation = pending.pop(ref.storage, None)
            if allocation and not _overwrites(step, ref, allocation.outputs[0]):
                exposed.add(allocation)
        if step.rule.leaves_unwritten and step.outputs[0].numel:
            pending[step.outputs[0].storage] = step
    return exposed | set(pending.values())


def _overwrites(step: Step, ref: Ref, allocated: Ref) -> bool:
    replaces = step.rule.overwrites or ref == step.arguments.get("out")
    return replaces and ref == allocated and ref in step.outputs


def lone_staircases(tape: Tape, wanted: list[Ref]) -> set[Step]:
    """Return the floors and the like whose results are never summed, so that each jump shows in its own element."""
    summed: set[int] = set()
    found = set()
    for step in reversed(tape.steps_behind(wanted)):
        is_summed = any(ref.storage in summed for ref in step.outputs)
        if is_summed or step.kind not in ELEMENTWISE:
            summed.update(ref.storage for ref in step.inputs)
        elif step.decides and step.kind is Kind.EXACT and _is_staircase(step):
            found.add(step)
    return found


def _is_staircase(step: Step) -> bool:
    is_truncation = step.rule.kind is Kind.CAST
    return step.rule.jump is Jump.STAIRCASE or is_truncation or bool(step.arguments.get("rounding_mode"))


def sums_over(tape: Tape, steps: set[Step]) -> set[int]:
    """Return the storages that depend on a sum over the results of `steps`."""
    after = tape.storages_after(steps.__contains__)
    return tape.storages_after(lambda step: step.kind in SUMS and any(ref.storage in after for ref in step.inputs))
