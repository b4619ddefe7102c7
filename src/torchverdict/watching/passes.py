"""The order of events in a watched backward pass."""

import contextlib
import functools
import weakref
from typing import Any

import torch

from torchverdict import policy
from torchverdict.checking import failures
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_tap import BackwardPass, BackwardTap
from torchverdict.checking.state import peers
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.threads import Threads
from torchverdict.compat import autograd, collectives, devices
from torchverdict.errors import CannotRepeat, NotNow, OutsideEffect
from torchverdict.reasons import Doubt, Reason, Refusal, Skipped
from torchverdict.user_code import describe_error
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.idle_weights import IdleWeights
from torchverdict.watching.looks import Looks
from torchverdict.watching.real_call import RealCall


class Passes:
    def __init__(self, collectors: Collectors, threads: Threads) -> None:
        self._collectors, self._threads = collectors, threads
        self.looks = Looks(collectors, threads)
        self._waiting: weakref.WeakKeyDictionary[BackwardTap, tuple[CallSite, BackwardCheck]] = (
            weakref.WeakKeyDictionary()
        )
        self._in_backward: list[BackwardTap] = []
        self.idle_weights = IdleWeights()
        # By region, an effect that was found only once the call had been made. Later calls go graph by graph.
        self.effects: dict[str, Reason] = {}

    def expect(self, tap: BackwardTap, site: CallSite, check: BackwardCheck) -> None:
        self._waiting[tap] = site, check
        if len(self._waiting) > policy.MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def clear(self) -> None:
        self._waiting.clear()
        self.idle_weights.clear()
        self.looks.clear()
        self.effects.clear()

    def watch(self, once: RealCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Makes the program's backward pass, which has these arguments, and judges the calls that it comes by."""
        first = len(self._in_backward)
        unheard: dict[BackwardTap, tuple[CallSite, BackwardCheck]] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._in_backward.__delitem__, slice(first, None))
            looks = stack.enter_context(self.looks.in_backward())
            for collector in self._collectors.open:
                collector.saw_backward(autograd.roots_of(args))
            if autograd.is_compiled():
                unheard = {tap.detach(): self._waiting.pop(tap) for tap in list(self._waiting)}
            if self._waiting:
                stack.enter_context(collectives.intercepting(self._on_message))
            once.make()
            taps, error = self._in_backward[first:], once.error
        # A pass that is nested in another runs on the engine's thread, and the other may be waiting for it.
        with self._threads.turn() if taps or unheard else contextlib.nullcontext():
            passes = [(tap, tap.take()) for tap in taps]
            self._judge_passes(passes, autograd.roots_of(args), autograd.keeps_graph(args, kwargs), error)
            for tap, (site, check) in unheard.items():
                self._judge_backward(site, check, tap.made_up_pass(check.made_up_cotangents()), None)
                self._collectors.settle(site)
            for look in looks:
                self.looks.after_backward(look, autograd.keeps_graph(args, kwargs), has_failed=error is not None)

    def _on_message(self, message: collectives.Message) -> Any:
        """Those that reduce gradients for DDP come after the call's own nodes, and pass untouched."""
        inside = [tap.real_pass for tap in self._in_backward if tap.real_pass and tap.real_pass.running]
        return peers.record(inside[-1].exchanges, message) if inside else message.send()

    def on_start(self, tap: BackwardTap) -> None:
        self._in_backward.append(tap)
        if tap in self._waiting:
            self._collectors.expect_crash(self._waiting[tap][0], "backward", Doubt.DIED_IN_BACKWARD)

    def _judge_passes(
        self,
        passes: list[tuple[BackwardTap, BackwardPass]],
        roots: list[torch.Tensor],
        keeps_graph: bool,
        error: Exception | None,
    ) -> None:
        for tap, real_pass in passes:
            real_pass.keeps_graph = keeps_graph
            if tap in self._waiting and not devices.is_capturing():
                site, check = self._waiting[tap] if keeps_graph else self._waiting.pop(tap)
                failures.reject_broken_setup(error)
                # A pass that failed elsewhere has left this call's gradients incomplete, and they count as not checked.
                if signals.raised(error):
                    self._put_off(site, Refusal.SIGNAL())
                elif error is None and check.has_covered(real_pass):
                    for collector in self._collectors.of(site):
                        collector.note(Skipped.LATER_PASS(region=site.region.name))
                elif error is None or real_pass.running:
                    self._judge_backward(site, check, real_pass, error)
                if check.idle:
                    self.idle_weights.add(check.idle, roots, functools.partial(self._record_later, site))
                self._collectors.settle(site)
        if error is None or signals.raised(error) or any(real_pass.running for _, real_pass in passes):
            return
        if failures.is_own(error):
            raise error
        for collector in self._collectors.open if autograd.came_from_compiled_backward(error) else ():
            collector.unchecked_backward_raised(describe_error(error))

    def _judge_backward(
        self, site: CallSite, check: BackwardCheck, real_pass: BackwardPass, error: Exception | None
    ) -> None:
        try:
            with self._collectors.checking(site, "backward"):
                if error is None and (failure := devices.failure()):
                    raise CannotRepeat(Refusal.DEVICE_FAILED(error=describe_error(failure)))
                if rival := self._threads.in_the_way(*site.call):
                    raise CannotRepeat(rival)
                outcome = check.judge(real_pass, error)
                self._collectors.judged_backward(site, check.call, outcome, real_pass, raised=error is not None)
        except (NotNow, OutsideEffect) as refusal:
            if isinstance(refusal, OutsideEffect):
                self.effects[site.region.key] = refusal.reason
            self._put_off(site, refusal.reason)

    def _put_off(self, site: CallSite, reason: Reason) -> None:
        for collector in self._collectors.of(site):
            collector.gradients_put_off(site, reason)

    def _record_later(self, site: CallSite, outcome: Outcome) -> None:
        """What came of a backward pass."""
        with self._collectors.guarded():
            for collector in self._collectors.of(site):
                collector.record(site, "backward", outcome, {})
                collector.save()
