"""Locates a finding of `compare`: finds the candidate's line at which the two sides diverge."""

import contextlib
from collections.abc import Sequence

import torch

from torchverdict.checking.compared.call import ComparedCall
from torchverdict.errors import NoReference
from torchverdict.judge.allowance.dependencies import uninitialised_steps
from torchverdict.judge.pairs import Ruling, as_real
from torchverdict.judge.reference.evaluate import evaluate, evaluate_as_eager
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import dtype_name
from torchverdict.judge.reference.replay import Variation, plain_arithmetic
from torchverdict.judge.two_sides.errors import share_of_error
from torchverdict.judge.two_sides.python_reads import reads_rounded_values
from torchverdict.judge.two_sides.side import Side, is_kernel
from torchverdict.locating.other_bits import steps_with_other_bits
from torchverdict.locating.parting import steps_with_other_values
from torchverdict.locating.wrong_number import find_wrong_number
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Cause, Fault, Reason
from torchverdict.results import Culprit, Source
from torchverdict.tape.model import Step
from torchverdict.user_code import excerpt_at
from torchverdict.verdict import Evidence

# The first step whose rounding error reaches this share of the final error is blamed for it.
_SHARE_OF_HARM = 1 / 4


def culprit_of(call: ComparedCall, evidence: Evidence, is_gradient: bool) -> Culprit | None:
    """Return the step at which the bits first differ if the difference is harmless, and otherwise the wrong step."""
    (reference, candidate), name, reason = call.sides, evidence.name, evidence.reasons[0]
    if name not in candidate.refs:
        return _detach(call) if is_gradient else None
    if evidence.verdict.harmless:
        return _where_bits_part(call, name)
    steps = [step for step in candidate.steps_behind([name]) if step.op]
    if reason.is_a(Fault.UNWRITTEN):
        exposed = uninitialised_steps(candidate.tape)
        return culprit_at(
            next(it for it in (*filter(is_kernel, steps), *steps) if is_kernel(it) or it in exposed).source
        )
    if reason.is_a(Fault.OTHER_FORMAT):
        rounding = (it for it in steps if dtype_name(it.outputs[0].dtype) == reason.facts["precision"])
        return next((_culprit(step, Cause.ROUNDS(ops=[step.name])) for step in rounding), None)
    if not isinstance(evidence, Ruling) or name not in reference.refs or reason.is_a(Fault.WRITES):
        return culprit_at(steps[-1].source) if steps else None
    # Without a replay there is only the unseen code to point at.
    with contextlib.suppress(NoReference, torch.OutOfMemoryError), call.eager.recorded.isolated(), plain_arithmetic():
        if reason.is_a(Fault.UNSTABLE, Fault.OVERFLOWS):
            return _where_digits_are_lost(candidate, name)
        if found := _where_values_part(call, evidence, is_gradient):
            return found
    return _unseen_code(candidate, name)


def _where_values_part(call: ComparedCall, ruling: Ruling, is_gradient: bool) -> Culprit | None:
    (reference, candidate), name, exact = call.sides, ruling.name, ruling.reference
    suspects = steps_with_other_values(reference, candidate, name)
    unseen = candidate.after_unseen_code()
    if suspects and suspects[0].outputs[0].storage in unseen:
        return None
    if exact is not None and (found := find_wrong_number(candidate, name, exact, suspects, reference)):
        return _culprit(found.step, Cause.WRONG_NUMBER(ops=[found.step.name], wrong=found.wrong, right=found.right))
    if suspects and is_kernel(suspects[0]):
        return _culprit(suspects[0], Cause.OWN_KERNEL(ops=[suspects[0].name]))
    if is_gradient and (detach := _detach(call)):
        return detach
    if suspects:
        return _culprit(suspects[0], Cause.OTHER_VALUES(ops=[suspects[0].name]))
    if not ruling.reasons[0].is_a(Fault.REWRITTEN) or candidate.refs[name].storage in candidate.after_kernels():
        return None
    steps = (step for step in reversed(candidate.steps_behind([name])) if step.source and step.op)
    return next((_culprit(step, Cause.LAST_STEP(ops=[step.name])) for step in steps), None)


def _detach(call: ComparedCall) -> Culprit | None:
    theirs, mine = (each.detaches for each in call.recorders)
    if len(mine) <= len(theirs):
        return None
    return culprit_at(next((line for line in mine if line not in theirs), mine[-1]), Cause.DETACHES())


def _unseen_code(candidate: Side, name: str) -> Culprit | None:
    for step in (step for step in candidate.steps_behind([name]) if step.source):
        if is_kernel(step):
            return _culprit(step, Cause.OWN_KERNEL(ops=[step.name]))
        if reads_rounded_values(step):
            return _culprit(step, Cause.UNSEEN_CODE())
    allocations = (step for step in candidate.steps_behind([name]) if step.source and step.rule.leaves_unwritten)
    return next((_culprit(step, Cause.UNSEEN_CODE()) for step in allocations), None)


def _where_bits_part(call: ComparedCall, name: str) -> Culprit | None:
    theirs, mine = (each.checksums for each in call.recorders)
    steps = steps_with_other_bits(theirs, mine, call.sides[1], name) if theirs and mine else []
    return next((_culprit(step, Cause.BITS_PART(ops=[step.name])) for step in steps), None)


class _Probing(Variation):
    """A replay that keeps a sample of each step's values, and the count of its finite values."""

    def __init__(self, rounds: bool) -> None:
        self._evaluate = evaluate_as_eager if rounds else evaluate
        self.found: dict[Step, tuple[torch.Tensor, int]] = {}

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = self._evaluate(step, arguments)
        if step.outputs[0].inexact:
            self.found[step] = some_of(as_real(values[0])).clone(), int(values[0].isfinite().sum())
        return values


def _where_digits_are_lost(candidate: Side, name: str) -> Culprit | None:
    exact, rounded = _Probing(rounds=False), _Probing(rounds=True)
    for variation in exact, rounded:
        dict(candidate.replay([name], variation))
    steps = [step for step in exact.found if step.source]
    if overflowing := next((step for step in steps if rounded.found[step][1] < exact.found[step][1]), None):
        return _culprit(overflowing, Cause.NOT_FINITE(ops=[overflowing.name]))
    errors = [share_of_error(rounded.found[step][0], exact.found[step][0]) for step in steps]
    harmful = (step for step, error in zip(steps, errors, strict=True) if error >= _SHARE_OF_HARM * errors[-1])
    return next((_culprit(step, Cause.LOSES_DIGITS(ops=[step.name])) for step in harmful), None)


def _culprit(step: Step, cause: Reason) -> Culprit:
    return culprit_at(step.source, cause, ops=[step.name] if step.op else [])


def culprit_at(source: Source | None, *causes: Reason, ops: Sequence[str] = ()) -> Culprit:
    text = excerpt.line_of(source) if source and (excerpt := excerpt_at(source)) else ""
    return Culprit.of(None, *causes, ops=list(ops), source=source, source_text=text)
