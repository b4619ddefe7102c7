"""Rules on a result that is the same mathematics on both sides, and so differs by rounding alone."""

import dataclasses
import math

import torch

from torchverdict import policy
from torchverdict.judge.pairs import Ruling
from torchverdict.judge.reference.precision import Precision, unit
from torchverdict.judge.two_sides.errors import is_all_rounding, share_of_error
from torchverdict.reasons import Fault, Reason, Rounding


def by_stability(ruling: Ruling, theirs: Precision, mine: Precision) -> Ruling:
    """Call it rounding, unless the candidate rounds to another format or its rounding ruins the result.

    `theirs` is the coarsest format behind the reference's result, and `mine` that behind the candidate's.
    """
    precision = max(theirs, mine)
    if not ruling.pair.is_discrete and (fault := _other_format(ruling, theirs, mine) or _ruin(ruling, precision)):
        return dataclasses.replace(ruling, reasons=[fault])
    same = Rounding.SAME_FORMULA(precision=precision.name)
    return dataclasses.replace(ruling, reasons=[same], smooth=not ruling.pair.is_discrete)


def _other_format(ruling: Ruling, theirs: Precision, mine: Precision) -> Reason | None:
    assert ruling.reference is not None
    fault = Fault.OTHER_FORMAT(precision=mine.name, expected=theirs.name)
    # A cast to 8 bits is a step of the formula: it quantises.
    if mine != theirs and max(mine, theirs).unit > unit(torch.bfloat16):
        return fault
    if mine.unit <= theirs.unit:
        return None
    error, rounding = (share_of_error(each, ruling.reference) for each in (ruling.pair.compiled, ruling.pair.eager))
    return fault if error > policy.LIKE_LEGAL_ERRORS * max(rounding, theirs.unit) else None


def _ruin(ruling: Ruling, precision: Precision) -> Reason | None:
    pair, exact = ruling.pair, ruling.reference
    assert exact is not None
    if not (is_finite := pair.compiled.isfinite()).all():
        lost = ~is_finite & pair.eager.isfinite() & exact.isfinite().to(is_finite.device)
        if lost.any():
            return Fault.OVERFLOWS(precision=precision.name, count=int(lost.sum()))
    error = share_of_error(pair.compiled, exact)
    if error <= math.sqrt(precision.unit) or is_all_rounding(ruling):
        return None
    rounding = share_of_error(pair.eager, exact)
    is_ruined = error > policy.UNSTABLE_ERRORS * rounding
    return Fault.UNSTABLE(precision=precision.name, error=error, rounding=rounding) if is_ruined else None
