"""The order of events in a watched backward pass."""

import contextlib
import functools
import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchverdict import policy
from torchverdict.checking import failures
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.checking.runs.backward_tap import BackwardTap
from torchverdict.checking.runs.skipping import Skipping
from torchverdict.checking.sizes import tensors_in
from torchverdict.checking.state import peers
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.checking.state.threads import Threads
from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.compat.training import autograd, collectives
from torchverdict.errors import CannotRepeat, NotNow, OutsideEffect
from torchverdict.reasons import Doubt, Reason, Refusal, Skipped
from torchverdict.tape import free_memory
from torchverdict.user_code import describe_error
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.early_items import EarlyItems
from torchverdict.watching.idle_weights import IdleWeights
from torchverdict.watching.monitor import Monitor
from torchverdict.watching.real_call import RealCall
from torchverdict.watching.version_counters import VersionCounters


class Passes:
    """Keeps the checked calls that wait for a backward pass, and judges their gradients when it comes."""

    def __init__(self, collectors: Collectors, threads: Threads) -> None:
        self._collectors, self._threads = collectors, threads
        self.monitor = Monitor(collectors, threads)
        self._waiting: weakref.WeakKeyDictionary[BackwardTap, tuple[CallSite, BackwardCheck]] = (
            weakref.WeakKeyDictionary()
        )
        self._in_backward: list[BackwardTap] = []
        self.idle_weights, self._versions, self._early_items = IdleWeights(), VersionCounters(), EarlyItems()
        # By region, an effect that was found only once the call had been made. Later calls go graph by graph.
        self.effects: dict[str, Reason] = {}
        self.skipping: dict[str, Skipping] = defaultdict(Skipping)

    def expect(self, tap: BackwardTap, site: CallSite, check: BackwardCheck) -> None:
        self._waiting[tap] = site, check
        if len(self._waiting) > policy.MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def after_call(self, site: CallSite, call: CheckedCall) -> None:
        """Track those differences of a checked call that matter only if the program goes on in a certain way."""
        self.idle_weights.review(call.snapshot)
        self._versions.add(call, report := self._reporter(site))
        self._early_items.add(call, report)

    def review(self, wait: bool = False) -> None:
        """Act on what the program has done since the tracked calls, and on the sizes that have arrived."""
        self.idle_weights.review()
        self._early_items.review()
        self.monitor.read(wait)
        self.make_way()

    def make_way(self) -> None:
        """Release the waiting checks whose memory could make a backward pass fail. They become late checks."""
        held: Counter[torch.device] = Counter()
        for site, _ in self._waiting.values():
            held.update(site.held)
        if not held or devices.is_capturing():
            return
        lacks_room = any(
            size > free_memory.NEGLIGIBLE and size > policy.WAITING_SHARE * free_memory.available(device)
            for device, size in held.items()
        )
        snapshots = [self._defer(tap, lacks_room) for tap in list(self._waiting) if lacks_room or self._pins_pool(tap)]
        if any(each() for each in snapshots):
            gc.collect()

    def _pins_pool(self, tap: BackwardTap) -> bool:
        return any(map(cuda_graphs.is_in_pool, tensors_in(self._waiting[tap][0].call[1:])))

    def _defer(self, tap: BackwardTap, lacks_room: bool) -> weakref.ref[Snapshot]:
        site, check = self._waiting.pop(tap.detach())
        site.snapshot = None
        if not self.monitor.defer(site, lacks_room):
            self._collectors.put_off_gradients(site, Refusal.NOT_KEPT())
        return weakref.ref(check.call.snapshot)

    @contextlib.contextmanager
    def without_step_hooks(self) -> Iterator[None]:
        with self.idle_weights.hooks.paused(), self.monitor.hooks.paused():
            yield

    def clear(self) -> None:
        self._waiting.clear()
        self.idle_weights.clear()
        self._early_items.clear()
        self._versions.clear()
        self.monitor.close()
        self.effects.clear()
        self.skipping.clear()

    def watch(self, once: RealCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the program's backward pass, which has these arguments, and judge the calls that it reaches."""
        first, roots = len(self._in_backward), autograd.roots_of(args)
        untapped: dict[BackwardTap, tuple[CallSite, BackwardCheck]] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._in_backward.__delitem__, slice(first, None))
            gradient_monitors = stack.enter_context(self.monitor.in_backward())
            for collector in self._collectors.open:
                collector.saw_backward(roots)
            self._before_pass(roots, autograd.inputs_of(args, kwargs))
            if autograd.is_compiled():
                untapped = {tap.detach(): self._waiting.pop(tap) for tap in list(self._waiting)}
            if self._waiting:
                stack.enter_context(collectives.intercepting(self._on_message))
            once.make()
            taps, error = self._in_backward[first:], once.error
        self.idle_weights.review()
        if error is not None:
            self._versions.after_failed_pass(roots)
        # A pass that is nested in another runs on the engine's thread, and the other may be waiting for it.
        with self._threads.turn() if taps or untapped else contextlib.nullcontext(), dispatch.without_modes():
            passes = [(tap, tap.take()) for tap in taps]
            self._judge_passes(passes, roots, autograd.keeps_graph(args, kwargs), error)
            for tap, (site, check) in untapped.items():
                self._judge_backward(site, check, tap.made_up_pass(check.made_up_cotangents()), None)
                self._collectors.settle(site)
            for gradients in gradient_monitors:
                self.monitor.after_backward(gradients, autograd.keeps_graph(args, kwargs), has_failed=error is not None)

    def _before_pass(self, roots: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        self._versions.before_pass(roots)
        self.review()
        computed = [each for each in inputs if each.grad_fn is not None]
        for tap, (site, check) in list(self._waiting.items()):
            tap.expect_pass_for(computed)
            if missing := check.missing_paths(tap, roots, computed):
                self._reporter(site)(Outcome(missing))

    def _on_message(self, message: collectives.Message) -> Any:
        """Record a collective that runs inside a checked call's own nodes.

        Those that reduce gradients for DDP come after these nodes, and pass untouched.
        """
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
                site, check = self._waiting[tap]
                if not check.leaves_more_passes(real_pass):
                    del self._waiting[tap]
                failures.reject_broken_setup(error)
                # A pass that failed elsewhere has left this call's gradients incomplete, and they count as not checked.
                if signals.raised(error):
                    self._collectors.put_off_gradients(site, Refusal.SIGNAL())
                elif error is None and check.has_covered(real_pass):
                    for collector in self._collectors.of(site):
                        collector.note(Skipped.LATER_PASS(region=site.region.name))
                elif error is None or real_pass.running:
                    self._judge_backward(site, check, real_pass, error)
                if check.idle:
                    self.idle_weights.add(check.idle, roots, self._reporter(site))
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
                if busy_thread := self._threads.in_the_way(*site.call):
                    raise CannotRepeat(busy_thread)
                outcome = check.judge(real_pass, error)
                self._collectors.judged_backward(site, check.call, outcome, real_pass, raised=error is not None)
        except (NotNow, OutsideEffect) as refusal:
            if isinstance(refusal, OutsideEffect):
                self.effects[site.region.key] = refusal.reason
            self._collectors.put_off_gradients(site, refusal.reason)

    def _reporter(self, site: CallSite) -> Callable[[Outcome], None]:
        """Return a function that records a later outcome for a call, and keeps none of its tensors alive."""
        return functools.partial(self._record_later, site.without_tensors())

    def _record_later(self, site: CallSite, outcome: Outcome) -> None:
        with self._collectors.guarded():
            self._collectors.record(site, "backward", outcome)
