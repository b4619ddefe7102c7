"""The process-wide hooks, and the order of events in a watched call.

The program's own call is made exactly once, whatever happens around it. All else runs under `guarded`, so a failure
of ours neither reaches the program nor lets the run pass.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchverdict.checking import failures
from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.run_order import RunOrder
from torchverdict.checking.runs.backward_tap import BackwardTap
from torchverdict.checking.runs.twins import Role, around_graphs, graph_log, role
from torchverdict.checking.state.threads import Threads
from torchverdict.compat import autograd, devices, dynamo, inductor, parallel, settings
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.context import holding
from torchverdict.errors import NotNow
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Doubt, Fault, Skipped
from torchverdict.user_code import calling_line, describe_error
from torchverdict.verdict import Verdict
from torchverdict.watching.collector import CallSite, Collector
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.outlines import outline_of, region_of
from torchverdict.watching.passes import Passes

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
        self._collectors = Collectors()
        self._users = 0
        self._redirects = Redirects()
        self._process = os.getpid()
        # Twins swap the contents of shared objects, so other threads' compiled calls have to wait.
        self._threads = Threads()
        self._graph_numbers = itertools.count()
        self._passes = Passes(self._collectors, self._threads)
        self._precedents = Precedents()

    def open(self, *collectors: Collector) -> None:
        """With no collector, it only keeps the hooks in place until `close`."""
        if not self._users:
            self._process = os.getpid()
            dynamo.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            inductor.keep_graphs(self._redirects)
            autograd.intercept_backward(self._redirects, self._on_backward)
        self._users += 1
        self._collectors.open += collectors
        # A finding takes its figures from a call that was judged in full.
        self._precedents = Precedents()

    def close(self, *collectors: Collector) -> None:
        self._collectors.open = [each for each in self._collectors.open if each not in collectors]
        self._users -= 1
        if not self._users:
            self._redirects.undo()
            self._passes.clear()
            self._threads.forget()
            self._precedents = Precedents()

    @contextlib.contextmanager
    def reporting_only_to(self, collector: Collector) -> Iterator[None]:
        """For calls that are not the program's."""
        others, self._collectors.open = self._collectors.open, [collector]
        process, self._process = self._process, os.getpid()
        self._precedents = Precedents()
        try:
            with holding(role, Role.PROGRAM):
                yield
        finally:
            self._collectors.open, self._process = others, process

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
            with self._collectors.guarded():
                inner = parallel.replicated_module(compiled.subject)
                is_watched = not (compiled.is_operator or autograd.is_recomputing())
        if is_watched and inner is not None:
            with parallel.around_replicated_module(self._handler_for(dataclasses.replace(compiled, eager=inner))):
                return real(*args, **kwargs)
        if not is_watched:
            return real(*args, **kwargs)
        once = _Once(functools.partial(real, *args, **kwargs))
        # On a GPU, the thread whose turn it is may be waiting for a backward pass that runs on this one.
        with self._collectors.guarded(), self._threads.turn(waiting=not autograd.in_backward()) as is_my_turn:
            if is_my_turn:
                with self._passes.idle_weights.paused():
                    self._watch_call(compiled, real, args, kwargs, once)
        return once()

    def _watch_call(self, compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs, once: _Once) -> None:
        call = compiled.subject, args, kwargs
        site = CallSite(region_of(compiled), compiled.made_at, call, outline_of(*call), graphs=once.graphs)
        for collector in self._collectors.open:
            collector.begin(site)
        if devices.is_capturing():
            for collector in self._collectors.open:
                collector.note(Skipped.CAPTURED(region=site.region.name))
        elif any([collector.wants(site) for collector in self._collectors.open]):  # noqa: C419  each has its own schedule
            site.called_from, site.settings = calling_line(), settings.non_default_settings()
            try:
                self._check_call(site, compiled, real, once)
            except NotNow as refusal:
                for collector in self._collectors.of(site):
                    collector.put_off(site, refusal.reason)
                self._collectors.settle(site)
            else:
                for collector in self._collectors.of(site):
                    collector.checked(site)
                return
        once.make()
        for collector in self._collectors.of(site):
            collector.left_out(
                site, None if once.error is None else describe_error(dynamo.underlying_error(once.error))
            )
        failures.reject_broken_setup(once.error)

    def _check_call(self, site: CallSite, compiled: dynamo.Compiled, real: Call, once: _Once) -> None:
        order = None
        self._collectors.expect_crash(site, "forward", Doubt.DIED_IN_EAGER)
        with self._collectors.checking(site, "forward"):
            if rival := self._threads.in_the_way(*site.call):
                raise NotNow(rival)
            order = RunOrder(compiled, real, *site.call[1:], self._precedents)
        if order is None:
            self._collectors.settle(site)
            once.make()
            return
        check, site.snapshot = order.check, order.check.snapshot
        self._collectors.expect_crash(site, "forward", Fault.CRASHES if order.eager_went_first else Doubt.DIED_IN_CALL)
        tap = BackwardTap(check.snapshot, self._passes.on_start)
        order.run_compiled(once)
        check.snapshot.graphs = site.graphs
        failures.reject_broken_setup(once.error)
        # A kernel that writes out of bounds is often found out only by the next allocations.
        self._collectors.expect_crash(
            site, "forward", Fault.CORRUPTS if order.eager_went_first else Doubt.DIED_AFTER_CALL
        )
        with self._collectors.checking(site, "forward"):
            order.catch_up()
            self._judge_forward(site, check, tap)
        self._collectors.settle(site)

    def _judge_forward(self, site: CallSite, check: CallCheck, tap: BackwardTap) -> None:
        outcome = check.judge_forward(check_distribution=min(site.numbers.values()) == 1)
        both_raised = check.real.error is not None and outcome.verdict is Verdict.IDENTICAL
        counts = bool(site.graphs) or not outcome.verdict.harmless
        has_gradients = counts and check.real.error is None and check.listen_for_backward(tap)
        skipped = [Skipped.BOTH_RAISED(what="call")] * both_raised + check.skipped
        if not counts and not both_raised and type(site.call[0]).__module__.startswith("torch.nn."):
            skipped.insert(0, Skipped.TORCH_MODULE())
        for collector in self._collectors.of(site):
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
            self._passes.expect(tap, site, check)

    def _on_backward(self, engine: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() not in (Role.PROGRAM, Role.REAL_CALL) or os.getpid() != self._process:
            return engine(*args, **kwargs)
        return self._passes.watch(engine, args, kwargs)


watcher = Watcher()
