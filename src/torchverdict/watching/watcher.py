"""The process-wide hooks, and the order of events in a watched call and a watched backward pass.

The program's own call is made exactly once, whatever happens around it. All else runs under `_guarded`, so a failure
of ours neither reaches the program nor lets the run pass.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict import policy
from torchverdict.checking import failures
from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.run_order import RunOrder
from torchverdict.checking.runs.backward_tap import BackwardPass, BackwardTap
from torchverdict.checking.runs.twins import Role, around_graphs, graph_log, role
from torchverdict.checking.state import peers
from torchverdict.checking.state.threads import Threads
from torchverdict.compat import autograd, collectives, devices, dynamo, inductor, parallel, settings
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.context import holding
from torchverdict.errors import CannotRepeat, NoReference, NotNow, TorchVerdictError
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Code, Doubt, Fault, Refusal, Skipped
from torchverdict.user_code import calling_line, describe_error
from torchverdict.verdict import Verdict
from torchverdict.watching.collector import CallSite, Collector
from torchverdict.watching.idle_weights import IdleWeights
from torchverdict.watching.outlines import outline_of, region_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass
class _Once:
    """A call of the program's. Calling it again only repeats what it returned or raised."""

    function: Call
    is_made: bool = False
    result: Any = None
    error: Exception | None = None
    graphs: list[int] = field(default_factory=list)

    def make(self) -> None:
        if not self.is_made:
            with holding(role, Role.REAL_CALL), holding(graph_log, self.graphs):
                self.is_made = True
                try:
                    self.result = self.function()
                except Exception as error:
                    self.error = error

    def __call__(self, /, *_: Any, **__: Any) -> Any:
        self.make()
        if self.error is not None:
            raise self.error
        return self.result


class Watcher:
    """Sessions may nest. They share the hooks, and each gets every finding made while it is open."""

    def __init__(self) -> None:
        self._collectors: list[Collector] = []
        self._users = 0
        self._redirects = Redirects()
        self._process = os.getpid()
        # Twins swap the contents of shared objects, so other threads' compiled calls have to wait.
        self._threads = Threads()
        self._graph_numbers = itertools.count()
        self._waiting: weakref.WeakKeyDictionary[BackwardTap, tuple[CallSite, CallCheck]] = weakref.WeakKeyDictionary()
        self._in_backward: list[BackwardTap] = []
        self._precedents = Precedents()
        self._idle_weights = IdleWeights()

    def open(self, *collectors: Collector) -> None:
        """With no collector, it only keeps the hooks in place until `close`."""
        if not self._users:
            self._process = os.getpid()
            dynamo.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            inductor.keep_graphs(self._redirects)
            autograd.intercept_backward(self._redirects, self._on_backward)
        self._users += 1
        self._collectors += collectors
        # A finding takes its figures from a call that was judged in full.
        self._precedents = Precedents()

    def close(self, *collectors: Collector) -> None:
        self._collectors = [each for each in self._collectors if each not in collectors]
        self._users -= 1
        if not self._users:
            self._redirects.undo()
            self._waiting.clear()
            self._idle_weights.clear()
            self._threads.forget()
            self._precedents = Precedents()

    @contextlib.contextmanager
    def reporting_only_to(self, collector: Collector) -> Iterator[None]:
        """For calls that are not the program's."""
        others, self._collectors = self._collectors, [collector]
        process, self._process = self._process, os.getpid()
        self._precedents = Precedents()
        try:
            with holding(role, Role.PROGRAM):
                yield
        finally:
            self._collectors, self._process = others, process

    def _handler_for(self, compiled: dynamo.Compiled) -> Handler:
        return functools.partial(self._on_call, compiled)

    def _handler_for_graph(self) -> Handler:
        return functools.partial(self._on_graph, next(self._graph_numbers))

    def _on_graph(self, number: int, graph: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() in (Role.REAL_CALL, Role.COMPILED_TWIN) and (log := graph_log.get()) is not None:
            log.append(number)
        with around_graphs.get() or contextlib.nullcontext():
            return graph(*args, **kwargs)

    def _on_call(self, compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs) -> Any:
        now, is_watched, inner = role.get(), False, None
        if now is Role.RECORDED_TWIN or (now is Role.EAGER_TWIN and not compiled.is_operator):
            return compiled.eager(*args, **kwargs)
        if now is Role.PROGRAM and os.getpid() == self._process:
            with self._guarded():
                inner = parallel.replicated_module(compiled.subject)
                is_watched = not (compiled.is_operator or autograd.is_recomputing())
        if is_watched and inner is not None:
            with parallel.around_replicated_module(self._handler_for(dataclasses.replace(compiled, eager=inner))):
                return real(*args, **kwargs)
        if not is_watched:
            return real(*args, **kwargs)
        once = _Once(functools.partial(real, *args, **kwargs))
        # On a GPU, the thread whose turn it is may be waiting for a backward pass that runs on this one.
        with self._guarded(), self._threads.turn(waiting=not autograd.in_backward()) as is_my_turn:
            if is_my_turn:
                with self._idle_weights.paused():
                    self._watch_call(compiled, real, args, kwargs, once)
        return once()

    def _watch_call(self, compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs, once: _Once) -> None:
        call = compiled.subject, args, kwargs
        site = CallSite(region_of(compiled), compiled.made_at, call, outline_of(*call), graphs=once.graphs)
        for collector in self._collectors:
            collector.begin(site)
        if devices.is_capturing():
            for collector in self._collectors:
                collector.note(Skipped.CAPTURED(region=site.region.name))
        elif any([collector.wants(site) for collector in self._collectors]):  # noqa: C419  each has its own schedule
            site.called_from, site.settings = calling_line(), settings.non_default_settings()
            try:
                self._check_call(site, compiled, real, once)
            except NotNow as refusal:
                for collector in self._collectors_of(site):
                    collector.put_off(site, refusal.reason)
                self._settle(site)
            else:
                for collector in self._collectors_of(site):
                    collector.checked(site)
                return
        once.make()
        for collector in self._collectors_of(site):
            collector.left_out(
                site, None if once.error is None else describe_error(dynamo.underlying_error(once.error))
            )
        failures.reject_broken_setup(once.error)

    def _check_call(self, site: CallSite, compiled: dynamo.Compiled, real: Call, once: _Once) -> None:
        order = None
        self._expect_crash(site, "forward", Doubt.DIED_IN_EAGER)
        with self._checking(site, "forward"):
            if rival := self._threads.in_the_way(*site.call):
                raise NotNow(rival)
            order = RunOrder(compiled, real, *site.call[1:], self._precedents)
        if order is None:
            self._settle(site)
            once.make()
            return
        check, site.snapshot = order.check, order.check.snapshot
        self._expect_crash(site, "forward", Fault.CRASHES if order.eager_went_first else Doubt.DIED_IN_CALL)
        tap = BackwardTap(check.snapshot, self._on_backward_start)
        order.run_compiled(once)
        check.snapshot.graphs = site.graphs
        failures.reject_broken_setup(once.error)
        # A kernel that writes out of bounds is often found out only by the next allocations.
        self._expect_crash(site, "forward", Fault.CORRUPTS if order.eager_went_first else Doubt.DIED_AFTER_CALL)
        with self._checking(site, "forward"):
            order.catch_up()
            self._judge_forward(site, check, tap)
        self._settle(site)

    def _judge_forward(self, site: CallSite, check: CallCheck, tap: BackwardTap) -> None:
        outcome = check.judge_forward(check_distribution=min(site.numbers.values()) == 1)
        both_raised = check.real.error is not None and outcome.verdict is Verdict.IDENTICAL
        counts = bool(site.graphs) or not outcome.verdict.harmless
        has_gradients = counts and check.real.error is None and check.listen_for_backward(tap)
        skipped = [Skipped.BOTH_RAISED(what="call")] * both_raised + check.skipped
        if not counts and not both_raised and type(site.call[0]).__module__.startswith("torch.nn."):
            skipped.insert(0, Skipped.TORCH_MODULE())
        for collector in self._collectors_of(site):
            collector.saw_devices({storage.device for storage in check.tape.storages})
            region = collector.region(site)
            region.calls_checked += counts
            region.calls_not_compiled += not counts and not both_raised
            region.calls_with_gradients += has_gradients
            for reason in skipped:
                collector.note(reason.adding(region=region.name))
            if counts:
                collector.judged(site, "forward", outcome, check, None)
        if has_gradients:
            self._waiting[tap] = site, check
            if len(self._waiting) > policy.MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def _on_backward(self, engine: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() not in (Role.PROGRAM, Role.REAL_CALL) or os.getpid() != self._process:
            return engine(*args, **kwargs)
        first = len(self._in_backward)
        unheard: dict[BackwardTap, tuple[CallSite, CallCheck]] = {}
        result = error = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._in_backward.__delitem__, slice(first, None))
            with self._guarded():
                for collector in self._collectors:
                    collector.saw_backward(autograd.roots_of(args))
                if autograd.is_compiled():
                    unheard = {tap.detach(): self._waiting.pop(tap) for tap in list(self._waiting)}
                if self._waiting:
                    stack.enter_context(collectives.intercepting(self._on_backward_message))
            try:
                result = engine(*args, **kwargs)
            except Exception as raised:
                error = raised
            taps = self._in_backward[first:]
        # A pass that is nested in another runs on the engine's thread, and the other may be waiting for it.
        with self._threads.turn() if taps or unheard else contextlib.nullcontext(), self._guarded():
            passes = [(tap, tap.take()) for tap in taps]
            self._judge_passes(passes, autograd.roots_of(args), autograd.keeps_graph(args, kwargs), error)
            for tap, (site, check) in unheard.items():
                self._judge_backward(site, check, tap.made_up_pass(check.made_up_cotangents()), None)
                self._settle(site)
        if error is not None:
            raise error
        return result

    def _on_backward_message(self, message: collectives.Message) -> Any:
        """Those that reduce gradients for DDP come after the call's own nodes, and pass untouched."""
        inside = [tap.real_pass for tap in self._in_backward if tap.real_pass and tap.real_pass.running]
        return peers.record(inside[-1].exchanges, message) if inside else message.send()

    def _on_backward_start(self, tap: BackwardTap) -> None:
        self._in_backward.append(tap)
        if tap in self._waiting:
            self._expect_crash(self._waiting[tap][0], "backward", Doubt.DIED_IN_BACKWARD)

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
                if error is None and check.has_covered(real_pass):
                    for collector in self._collectors_of(site):
                        collector.note(Skipped.LATER_PASS(region=site.region.name))
                elif error is None or real_pass.running:
                    self._judge_backward(site, check, real_pass, error)
                if check.idle:
                    self._idle_weights.add(check.idle, roots, functools.partial(self._record_later, site))
                self._settle(site)
        if error is None or any(real_pass.running for _, real_pass in passes):
            return
        if failures.is_own(error):
            raise error
        for collector in self._collectors if autograd.came_from_compiled_backward(error) else ():
            collector.unchecked_backward_raised(describe_error(error))

    def _judge_backward(
        self, site: CallSite, check: CallCheck, real_pass: BackwardPass, error: Exception | None
    ) -> None:
        with self._checking(site, "backward"):
            if error is None and (failure := devices.failure()):
                raise CannotRepeat(Refusal.DEVICE_FAILED(error=describe_error(failure)))
            if rival := self._threads.in_the_way(*site.call):
                raise CannotRepeat(rival)
            outcome = check.judge_backward(real_pass, error)
            both_raised = error is not None and outcome.verdict is Verdict.IDENTICAL
            for collector in self._collectors_of(site):
                collector.region(site).gradients_checked += not (check.gradients_checked or both_raised)
                for reason in [Skipped.BOTH_RAISED(what="backward pass")] * both_raised + check.skipped:
                    collector.note(reason.adding(region=site.region.name))
                collector.judged(site, "backward", outcome, check, real_pass)
            check.gradients_checked |= not both_raised

    def _record_later(self, site: CallSite, outcome: Outcome) -> None:
        """What came of a backward pass."""
        with self._guarded():
            for collector in self._collectors_of(site):
                collector.record(site, "backward", outcome, {})
                collector.save()

    def _collectors_of(self, site: CallSite) -> list[Collector]:
        return [collector for collector in self._collectors if collector in site.numbers]

    def _expect_crash(self, site: CallSite, phase: str, code: Code) -> None:
        for collector in self._collectors_of(site):
            collector.expect_crash(site, phase, code(region=site.region.name))

    def _settle(self, site: CallSite) -> None:
        for collector in self._collectors_of(site):
            collector.settle()

    @contextlib.contextmanager
    def _checking(self, site: CallSite, phase: str) -> Iterator[None]:
        """A check that cannot be made becomes an inconclusive finding about its call."""
        start = time.monotonic()
        try:
            yield
            return
        except NotNow:
            raise
        except (CannotRepeat, NoReference) as refusal:
            reason = refusal.reason
        except Exception as error:
            if isinstance(error, TorchVerdictError) or os.environ.get("TORCHVERDICT_DEBUG"):
                raise
            reason = Refusal.FAILED(error=describe_error(error))
        finally:
            site.outline.charge(time.monotonic() - start)
        for collector in self._collectors_of(site):
            collector.record(site, phase, Outcome.of("a call" if phase == "forward" else "a backward pass", reason), {})

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Any other failure becomes a doubt about the run. The program may catch a tool error, so that is noted too."""
        try:
            yield
        except TorchVerdictError as error:
            for collector in self._collectors:
                collector.failure = collector.failure or str(error)
            raise
        except Exception as error:
            for collector in self._collectors:
                collector.doubt(Doubt.FAILED(error=describe_error(error)))
                collector.settle()
            if os.environ.get("TORCHVERDICT_DEBUG"):
                raise


watcher = Watcher()
