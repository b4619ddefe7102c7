"""Implements `compare`: judges the two sides as eager mode runs them, and then whatever either has compiled."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from torchverdict import sentences
from torchverdict.checking.compared import phases
from torchverdict.checking.compared.call import ComparedCall
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.single_call import SingleCall, arguments_of
from torchverdict.checking.state.quiet import quiet
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import dispatch, launches
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.locating.candidates_line import culprit_at, culprit_of
from torchverdict.reasons import Caveat, Reason, Remark
from torchverdict.results import Culprit, Finding, Region
from torchverdict.tape.raw_writes import Launch
from torchverdict.user_code import calling_line, excerpt_at, raising_line
from torchverdict.verdict import Verdict
from torchverdict.watching import findings
from torchverdict.watching.collector import Collector
from torchverdict.watching.outlines import region_of
from torchverdict.watching.watcher import watcher


class Comparing:
    def __init__(self, reference: Call, candidate: Call, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        for name, side in ("reference", reference), ("candidate", candidate):
            if not callable(side):
                raise TypeError(f"{name} must be a function or a module, not {type(side).__name__}")
        self._sides, self._args, self._kwargs = (reference, candidate), arguments_of(args), dict(kwargs or {})
        self._region = dataclasses.replace(_region_of(candidate), reference=_region_of(reference).name)
        self._findings: list[Finding] = []
        self._remarks: list[Reason] = []
        self._has_gradients = self._has_judged_gradients = False

    def run(self) -> None:
        """Compare the sides and report to each open session. Raise CannotRepeat, or whatever the reference raises."""
        snapshot = Snapshot(self._sides[0], self._args, self._kwargs, also={"candidate": self._sides[1]})
        with launches.interpreting_like_a_gpu():
            call = ComparedCall(snapshot, *self._sides, JudgedGraphs())
            if call.eager.plain.error is not None:
                raise call.eager.plain.error
            self._judge(call)
        for collector in watcher.collectors:
            self._report_to(collector, call)
        for side, compiled in zip(self._sides, call.compiled, strict=True):
            if compiled.has_source and not any(each.verdict is Verdict.BUG for each in self._findings):
                SingleCall(side, self._args, self._kwargs, None).run()

    def _report_to(self, collector: Collector, call: ComparedCall) -> None:
        collector.saw_devices({storage.device for side in call.sides for storage in side.tape.storages})
        for each in call.left_out + [each for side in call.sides for each in side.tape.reduced.values()]:
            collector.note(each.adding(region=self._region.name))
        for each in self._remarks:
            if each not in collector.report.remark_reasons:
                collector.report.remark(each)
        collector.add_comparison(self._region, self._findings, self._has_gradients, self._has_judged_gradients)

    def _judge(self, call: ComparedCall) -> None:
        outcome, sharing = phases.judge_results(call)
        for each in sharing[:1]:
            how = sentences.wording(_against_reference(each.reasons[0]))
            self._remarks.append(Remark.SHARING(name=each.name, how=how))
        self._add(call, outcome, "forward")
        if call.real.error is not None or outcome.verdict is Verdict.BUG or (made_up := call.made_up_pass()) is None:
            return
        self._has_gradients = True
        if call.has_gradients:
            for recorder in call.recorders if outcome.rulings else ():
                recorder.checksums = None
            self._add(call, phases.judge_gradients(call, made_up), "backward")
            self._has_judged_gradients = True

    def _add(self, call: ComparedCall, outcome: Outcome, phase: str) -> None:
        if outcome.verdict is Verdict.IDENTICAL:
            return
        self._remarks += _allow_for_interpreter(call, outcome)
        for each in outcome.differences:
            each.reasons = list(map(_against_reference, each.reasons))
        with quiet():
            finding = findings.finding_of(outcome, self._region.name, {}, self._region.reference)
            finding.tolerance = findings.tolerance_of(outcome)
        finding.region, finding.phase = self._region.name, phase
        finding.called_from, finding.suspect = calling_line(), _culprit(call, outcome, finding)
        finding.source = (finding.suspect and finding.suspect.source) or self._region.source
        finding.excerpt = excerpt_at(finding.source)
        if finding.suspect:
            finding.ops, finding.cause = finding.suspect.ops, finding.suspect.cause
        self._findings.append(finding)


def _region_of(side: Call) -> Region:
    function = side.func if isinstance(side, functools.partial) else dispatch.python_function_of(side)
    return region_of(dynamo.Compiled(dynamo.uncompiled(function), {}, None))


def _against_reference(reason: Reason) -> Reason:
    return reason.adding(baseline="the reference")


def _culprit(call: ComparedCall, outcome: Outcome, finding: Finding) -> Culprit | None:
    if call.real.error is not None:
        return culprit_at(source) if (source := raising_line(call.real.error)) else None
    shown = finding.differences[0].name, finding.verdict
    worst = (each for each in outcome.differences if (each.name, each.verdict) == shown)
    is_told = call.caveat is None and finding.verdict is not Verdict.INCONCLUSIVE
    return next((culprit_of(call, each, finding.phase == "backward") for each in worst if is_told), None)


def _allow_for_interpreter(call: ComparedCall, outcome: Outcome) -> list[Reason]:
    """Return a remark if Triton's interpreter ran a bfloat16 kernel, and add a caveat if one did not take float32.

    The interpreter can load, store and convert bfloat16, but it computes nonsense with it.
    """
    steps = [
        (side, step)
        for side in call.sides
        for step in side.tape.steps
        if isinstance(step.run, Launch) and any(ref.dtype is torch.bfloat16 for ref in step.inputs)
    ]
    if not (steps and launches.is_interpreting()):
        return []
    if any(side.takes_float32.get(step) is False for side, step in steps):
        add_caveat(outcome.evidence, Caveat.INTERPRETER())
    return [Remark.INTERPRETER()]
