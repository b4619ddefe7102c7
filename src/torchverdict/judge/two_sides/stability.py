"""Rules on a result that is the same mathematics on both sides, and so differs by rounding alone."""

import dataclasses
import math

from torchverdict import policy
from torchverdict.judge.pairs import Ruling
from torchverdict.judge.reference.precision import Precision
from torchverdict.judge.two_sides.errors import is_all_rounding, share_of_error
from torchverdict.reasons import Fault, Reason, Rounding


def by_stability(ruling: Ruling, precision: Precision) -> Ruling:
    """Rounding is a bug only where it ruins the candidate's result, and not the reference's."""
    if not ruling.pair.is_discrete and (fault := _ruin(ruling, precision)):
        return dataclasses.replace(ruling, reasons=[fault])
    same = Rounding.SAME_FORMULA(precision=precision.name)
    return dataclasses.replace(ruling, reasons=[same], smooth=not ruling.pair.is_discrete)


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
