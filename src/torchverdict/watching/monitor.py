"""The order of events in monitoring each call and each backward pass, and in the late check that may follow.

Monitoring never waits for a GPU. Sizes are read once they have arrived, or before an optimizer changes the weights.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.checking import late_check
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.forward import judge_forward
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.gradient_monitor import GradientMonitor, SeenPass
from torchverdict.checking.runs.twins import Role, role
from torchverdict.checking.sizes import sample_of, tensors_in
from torchverdict.checking.state.rewinding import Changes, Footprint, Rewind
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.threads import Threads
from torchverdict.compat.capture import dynamo
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat, NoReference
from torchverdict.reasons import Fault, Refusal
from torchverdict.results import RESULT
from torchverdict.verdict import Verdict
from torchverdict.watching.anomalies import GRADIENTS, INPUTS, RESULTS, WRITES
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.monitored_call import Memory, MonitoredCall, is_weight
from torchverdict.watching.real_call import RealCall
from torchverdict.watching.step_hooks import StepHooks


@dataclass
class _Unread:
    """A monitored call, or a backward pass through it, whose sizes have not been read."""

    monitored: MonitoredCall
    seen: SeenPass | None
    # The number of bytes that it keeps alive.
    size: int


class Monitor:
    """Reads the tensor sizes of calls and backward passes, and starts a late check when they show an anomaly."""

    def __init__(self, collectors: Collectors, threads: Threads) -> None:
        self._collectors, self._threads = collectors, threads
        self._waiting: weakref.WeakKeyDictionary[GradientMonitor, MonitoredCall] = weakref.WeakKeyDictionary()
        self._started: list[GradientMonitor] = []
        self._unread: deque[_Unread] = deque()
        self.hooks = StepHooks(lambda: self._unread, self._before_step)

    def clear(self) -> None:
        for each in list(self._waiting):
            each.detach()
        self._waiting.clear()

    def close(self) -> None:
        self.clear()
        self._unread.clear()
        self.hooks.remove()

    def can_monitor(self) -> bool:
        is_wanted = any(collector.monitors for collector in self._collectors.open)
        return is_wanted and not (devices.is_capturing() or dynamo.untraceable_context())

    def at_inputs(self, monitored: MonitoredCall) -> None:
        # Weights are many and large, and change slowly.
        monitored.measure(INPUTS, [None if is_weight(each) else each for each in monitored.arguments])

    def before_unchecked_call(self, monitored: MonitoredCall) -> None:
        monitored.rewind = Rewind(monitored.memory.footprint, monitored.site.call)

    def after_checked_call(self, monitored: MonitoredCall, changes: Changes | None, once: RealCall) -> None:
        site, monitored.is_tapped = monitored.site, True
        if changes:
            monitored.memory.footprint = Footprint.of(changes, site.call, site.graphs)
        if changes and site.snapshot and site.held:
            monitored.rewind = Rewind(monitored.memory.footprint, site.call, site.snapshot)
        if not devices.failure():
            self._at_results(monitored, once, monitored.memory.footprint.expected(site.call).tensors)
            monitored.take_sizes(wait=True)

    def after_unchecked_call(self, monitored: MonitoredCall, once: RealCall) -> bool:
        """Measure the results of an unchecked call, and return whether it got a late check at once."""
        site, rewind, raised = monitored.site, monitored.rewind, once.error is not None
        assert rewind is not None
        rewind.generator_states = once.generator_states
        has_gradients = not raised and self._at_results(monitored, once, rewind.written)
        wants_late_check = any(collector.wants_late_check(site, raised) for collector in self._collectors.of(site))
        is_wanted_now = not has_gradients if monitored.is_due else wants_late_check
        if is_wanted_now:
            with self._checking_late(monitored):
                check = self._repeat(monitored)
                late_check.take_real_values(check, rewind, tensors_in(once.result), once.error)
                self._collectors.judged_forward(site, check, judge_forward(check))
                monitored.take_sizes(wait=True)
                monitored.leave_pools()
                return True
            if monitored.is_due and site.why_no_late_check:
                self._collectors.refused(site, "forward", site.why_no_late_check)
        if has_gradients or monitored.coming:
            monitored.leave_pools()
        if monitored.coming:
            monitored.copy_buffers()
            self._read_later(monitored, None, monitored.arguments)
        return False

    def _at_results(self, monitored: MonitoredCall, once: RealCall, written: list[torch.Tensor]) -> bool:
        """Measure a call's results and writes, and monitor its gradients. Return whether a backward pass can come."""
        results = tensors_in(once.result)
        # Reading all of a large cache would take as long as the call.
        is_worth_it = (
            not results or sum(each.nbytes for each in written if not each.is_sparse) <= policy.MOST_KEPT_BYTES
        )
        monitored.measure(RESULTS, results)
        monitored.measure(WRITES, written if is_worth_it else [])
        gradients = GradientMonitor(self._started.append, self._wants_copies, self._collectors.guarded)
        has_gradients = torch.is_grad_enabled() and gradients.attach(results, monitored.first_node)
        if monitored.rewind and (has_gradients or monitored.coming):
            monitored.samples = list(map(sample_of, results))
        if has_gradients:
            self._waiting[gradients] = monitored
            if len(self._waiting) > policy.MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
        return has_gradients

    def at_kept_results(self, site: CallSite, memory: Memory, result: object) -> None:
        """Record a fault if the program collects results that a CUDA graph has since overwritten.

        The site must hold no tensor of the call by now, so that only the program's references are counted.
        """
        if count := memory.kept_results.collected(tensors_in(result), lambda: self.read(wait=True)):
            site.begin_check()
            self._collectors.record(site, "forward", Outcome.of(RESULT, Fault.KEPT_RESULTS(count=count)))

    def defer(self, site: CallSite, lacks_room: bool) -> bool:
        """Schedule a late check for the backward pass of a checked call. Return False if that cannot be done."""
        if (monitored := next((each for each in self._waiting.values() if each.site is site), None)) is None:
            return False
        monitored.leave_pools()
        monitored.is_tapped, monitored.is_due, monitored.lacks_room = False, True, lacks_room
        return monitored.rewind is not None

    def _wants_copies(self, gradients: GradientMonitor) -> bool:
        if (monitored := self._waiting.get(gradients)) is None or monitored.is_tapped or monitored.rewind is None:
            return False
        monitored.site.sizes[GRADIENTS] = gradients.seen.sizes
        return monitored.is_due or self._has_anomaly(monitored.site, [GRADIENTS])

    def _has_anomaly(self, site: CallSite, groups: list[str]) -> bool:
        return any(collector.anomaly(site, *groups) for collector in self._collectors.of(site))

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[list[GradientMonitor]]:
        """Yield a list that, once the block ends, holds the gradient monitors that the backward pass reached."""
        if autograd.is_compiled():
            for monitored in self._waiting.values():
                self._lose_pass(monitored)
            self.clear()  # compiled autograd would trace the hooks into the program's graph
        first, found = len(self._started), list[GradientMonitor]()
        try:
            yield found
        finally:
            found += self._started[first:]
            del self._started[first:]

    def after_backward(self, gradients: GradientMonitor, keeps_graph: bool, has_failed: bool) -> None:
        monitored = self._waiting.get(gradients) if keeps_graph else self._waiting.pop(gradients, None)
        seen = gradients.take()
        if monitored and has_failed:
            self._lose_pass(monitored)
        if monitored is None or has_failed or devices.is_capturing():
            return
        if monitored.rewind:
            monitored.rewind.has_later_gradients = True
        if seen.take_sizes(wait=monitored.is_tapped or monitored.is_due):
            self.read(wait=bool(monitored.coming))
            self._review(monitored, seen)
        else:
            self._read_later(monitored, seen, [*monitored.arguments, *seen.cotangents.values()])

    def _lose_pass(self, monitored: MonitoredCall) -> None:
        if monitored.is_due:
            self._collectors.put_off_gradients(monitored.site, Refusal.PASS_LOST())

    def _read_later(self, monitored: MonitoredCall, seen: SeenPass | None, held: list[torch.Tensor]) -> None:
        """Queue sizes that are still on a GPU, to be read once they have arrived.

        The host may run far ahead of the GPU, so beyond a memory limit the oldest calls drop what they hold for a late
        check.
        """
        monitored.is_late = True
        self._unread.append(_Unread(monitored, seen, sum(each.nbytes for each in held if not each.is_sparse)))
        self.hooks.add_if_needed()
        if (total := sum(each.size for each in self._unread)) <= policy.MOST_UNREAD_BYTES:
            return
        still_needed = set(self._waiting.values()) | {monitored}
        for each in self._unread:
            if total > policy.MOST_UNREAD_BYTES and each.size and each.monitored not in still_needed:
                total, each.size = total - each.size, 0
                each.monitored.let_go()
                if each.seen:
                    each.seen.cotangents.clear()

    def read(self, wait: bool) -> None:
        """Act on the sizes that have arrived, in order. Waiting for the latest brings all of them."""
        if not self._unread or devices.is_capturing():
            return
        if wait:
            devices.wait()  # a failed device raises, so that sizes which can never be read leave a doubt
        while self._unread and ((first := self._unread[0]).seen or first.monitored).take_sizes(wait):
            self._review(first.monitored, self._unread.popleft().seen)

    def _before_step(self, *_: object) -> None:
        if role.get() is Role.PROGRAM:
            with self._collectors.guarded(), signals.held():
                self.read(wait=True)

    def _review(self, monitored: MonitoredCall, seen: SeenPass | None) -> None:
        site, groups = monitored.site, [GRADIENTS] if seen else [INPUTS, RESULTS, WRITES]
        if seen:
            site.sizes[GRADIENTS] = seen.sizes
        was_checked = monitored.is_tapped if seen else site.is_checked
        # A call that is due for a late check waits for its backward pass.
        if not was_checked and (bool(seen) if monitored.is_due else self._has_anomaly(site, groups)):
            was_checked = self._check_again(monitored, seen)
            if monitored.is_due and not was_checked and site.why_no_late_check:
                self._collectors.put_off_gradients(site, site.why_no_late_check)
        for collector in self._collectors.of(site):
            collector.note_sizes(site, groups, was_checked)

    def _check_again(self, monitored: MonitoredCall, seen: SeenPass | None) -> bool:
        site = monitored.site
        with self._threads.turn(), dispatch.without_modes(), self._checking_late(monitored):
            check = self._repeat(monitored)
            late_check.require_same_results(check, monitored.samples)
            forward = judge_forward(check)
            if not site.is_checked:
                self._collectors.judged_forward(site, check, forward)
                for collector in self._collectors.of(site):
                    collector.region(site).calls_left_out -= 1
                    collector.checked(site)
            if seen and monitored.rewind:
                backward = BackwardCheck(check, forward.verdict is Verdict.BUG)
                outcome, real_pass = late_check.judge_pass(backward, monitored.rewind, seen)
                self._collectors.has_gradients(site)
                self._collectors.judged_backward(site, check, outcome, real_pass)
            return True
        return False

    def _repeat(self, monitored: MonitoredCall) -> CheckedCall:
        site = monitored.site
        if monitored.rewind is None:
            raise CannotRepeat(Refusal.NOT_KEPT())
        if monitored.had_signal:
            raise CannotRepeat(Refusal.STATE_LOST())
        if refusal := monitored.compiled.refusal(*site.call[1:]) or self._threads.in_the_way(*site.call):
            raise CannotRepeat(refusal)
        if not site.is_checked:
            site.begin_check()
            # The program has gone on to another line.
            site.called_from = None if monitored.is_late else site.called_from
        check = late_check.repeated(
            monitored.rewind,
            site.graphs,
            monitored.compiled,
            monitored.real,
            monitored.judged_graphs,
            monitored.lacks_room,
        )
        changes = check.eager.changes()
        monitored.memory.footprint = Footprint.of(changes, site.call, site.graphs)
        monitored.rewind.require_kept(changes)
        check.ran_older_graph = not monitored.older_graphs.isdisjoint(site.graphs)
        site.snapshot = check.snapshot
        return check

    @contextlib.contextmanager
    def _checking_late(self, monitored: MonitoredCall) -> Iterator[None]:
        try:
            yield
        except (CannotRepeat, NoReference) as refusal:
            monitored.site.why_no_late_check = refusal.reason
        except torch.OutOfMemoryError:
            monitored.site.why_no_late_check = Refusal.NO_MEMORY()
        finally:
            monitored.site.snapshot = None
            self._collectors.settle(monitored.site)
