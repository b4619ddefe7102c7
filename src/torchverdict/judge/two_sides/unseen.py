"""Rules on results that pass through unseen code, such as a hand-written kernel, by the errors that they have."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.errors import NoReference
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import Precision, precision_of
from torchverdict.judge.rulings import judge_tensors
from torchverdict.judge.two_sides.errors import is_all_rounding, share_of_error
from torchverdict.judge.two_sides.formulas import Deviation
from torchverdict.judge.two_sides.patterns import pattern_of
from torchverdict.judge.two_sides.side import Side
from torchverdict.judge.two_sides.systematic import ErrorTest, Fit, measure_errors
from torchverdict.reasons import Detail, Doubt, Fault, Reason, Rounding
from torchverdict.verdict import Verdict

_BFLOAT16 = precision_of(torch.bfloat16)


@dataclass
class UnseenCode:
    reference: Side
    precisions: dict[Pair, Precision]
    # The arguments of the call, by name.
    inputs: dict[str, torch.Tensor]
    # The results that are the same on both sides where the kernels are given float32, and those that are not.
    same_in_float32: set[Pair]
    deviations: dict[Pair, Deviation]

    def judge(self, rulings: list[Ruling]) -> list[Ruling]:
        """Rule on each result: in float32 by the allowance, and in 16 bits by a test of its errors.

        The allowance is sharp enough in float32. In 16 bits it only tells near-ties from wrong elements.
        """
        tests = self._measure([it for it in rulings if self.precisions[it.pair].is_coarse and not it.pair.is_discrete])
        doubted = [each.pair for each in rulings if each.name not in tests or tests[each.name].strays]
        sizes = {each.pair: each for each in judge_tensors(self.reference.tape, doubted)}
        return [
            self._by_test(each, tests[each.name], sizes.get(each.pair))
            if each.name in tests
            else self._by_allowance(sizes[each.pair])
            for each in rulings
        ]

    def _measure(self, rulings: list[Ruling]) -> dict[str, ErrorTest]:
        if not rulings:
            return {}
        roundoff = min(max(self.precisions[each.pair] for each in rulings), _BFLOAT16).unit
        unseen = self.reference.after_unseen_code() | self.reference.after_kernels()
        # Nothing tells where such a reference rounds, or where another kernel for it may.
        is_unseen = any(self.reference.refs[each.name].storage in unseen for each in rulings)
        # Without the samples, the allowance decides.
        with contextlib.suppress(NoReference, torch.OutOfMemoryError):
            return measure_errors(self.reference, rulings, roundoff, policy.LAST_BITS * roundoff if is_unseen else 0.0)
        return {}

    def _by_allowance(self, size: Ruling) -> Ruling:
        if size.reference is None:
            return size
        if size.verdict.harmless:
            return _with(size, *size.reasons, *_limit(size.resolution))
        error = share_of_error(size.pair.compiled, size.reference)
        deviation = self.deviations.get(size.pair)
        if deviation and deviation.may_be_from_table and error <= precision_of(torch.float32).ordinary_error:
            return _with(size, Doubt.OWN_TABLE(error=error))
        if deviation and deviation.is_rounding and error <= policy.LAST_BITS * _BFLOAT16.unit:
            return _with(size, Doubt.FEWER_DIGITS(error=error))
        return _with(size, *size.reasons, *pattern_of(size.pair.compiled, size.reference, self.inputs))

    def _by_test(self, ruling: Ruling, test: ErrorTest, size: Ruling | None) -> Ruling:
        """Rule on a result by its error test. `size` is the allowance's ruling, given if some elements are far off."""
        assert ruling.reference is not None
        if size and size.verdict is Verdict.UNSPECIFIED:
            return size
        precision = self.precisions[ruling.pair].name
        has_jumps = size is not None and any(each.is_a(Detail.CLOSE_CALLS) for each in size.reasons)
        fit = test.scale if has_jumps or test.scale.excess > 1 else test.worst
        strays = {"precision": precision, "outside": test.strays, "total": test.spread.numel()}
        if is_far_off := bool(size and size.verdict is Verdict.BUG and test.excess > policy.CLEAR_EXCESS):
            assert size is not None
            outside = Fault.OUTSIDE_ALLOWANCE(**strays, excess=test.excess if math.isfinite(test.excess) else None)
            fault = dataclasses.replace(size, reasons=[outside, *size.reasons[1:]], excess=test.excess)
        elif fit.excess > (1 if fit is test.scale else policy.CLEAR_EXCESS):
            fault = dataclasses.replace(ruling, reasons=[Fault.SYSTEMATIC(**_facts(fit, precision))], excess=fit.excess)
        elif test.noise > policy.MOST_NOISE:
            fault = _with(ruling, Fault.NOISY(precision=precision, times=test.noise))
        elif size and not size.verdict.harmless:
            return _with(size, Doubt.NEAR_ALLOWANCE(**strays)) if size.verdict is Verdict.BUG else size
        elif fit.excess > 1:
            return _with(ruling, Doubt.SYSTEMATIC(**_facts(fit, precision)))
        else:
            return dataclasses.replace(self._without_fault(ruling, test, precision), smooth=not has_jumps)
        pattern = pattern_of(ruling.pair.compiled, ruling.reference, self.inputs, test.spread)
        has_scale = not is_far_off and fit is test.scale
        return _with(fault, *fault.reasons, *(each for each in pattern if not (has_scale and each.is_a(Detail.SCALE))))

    def _without_fault(self, ruling: Ruling, test: ErrorTest, precision: str) -> Ruling:
        if is_all_rounding(ruling):
            return _with(ruling, Rounding.WITHIN_ALLOWANCE(precision=precision))
        no_pattern = Rounding.NO_PATTERN(precision=precision, scale=test.scale.limit)
        ruling = dataclasses.replace(ruling, resolution=test.resolution)
        if ruling.pair in self.same_in_float32:
            return _with(ruling, no_pattern, Detail.SAME_IN_FLOAT32())
        if test.noise > policy.ORDINARY_NOISE:
            return _with(ruling, Doubt.NOISY(precision=precision, times=test.noise))
        if test.scale.excess > policy.NEAR_LIMIT:
            return _with(ruling, Doubt.SYSTEMATIC(**_facts(test.scale, precision)))
        if test.scale.limit > policy.COARSEST_RESOLUTION:
            return _with(ruling, Doubt.AMPLIFIED(cause="conditioning"))
        return _with(ruling, no_pattern, *_limit(test.resolution))


def _with(ruling: Ruling, *reasons: Reason) -> Ruling:
    return dataclasses.replace(ruling, reasons=list(reasons))


def _limit(resolution: float | None) -> list[Reason]:
    return [Detail.RESOLUTION(resolution=resolution)] if resolution else []


def _facts(fit: Fit, precision: str) -> dict[str, object]:
    return {"precision": precision, "share": fit.share, "explained": fit.limit, "fit": {"kind": fit.kind, **fit.facts}}
