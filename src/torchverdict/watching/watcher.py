"""The process-wide hooks, and the order of events in a watched call.

The program's own call is made exactly once, whatever happens around it. All else runs under `guarded`, so a failure
of ours neither reaches the program nor lets the run pass.
"""

import atexit
import contextlib
import dataclasses
import functools
import gc
import itertools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torchverdict.checking import failures
from torchverdict.checking.backward import BackwardCheck
from torchverdict.checking.capture_only import CaptureCheck
from torchverdict.checking.forward import judge_forward
from torchverdict.checking.run_order import RunOrder
from torchverdict.checking.runs.backward_tap import BackwardTap
from torchverdict.checking.runs.twins import Role, around_graphs, compiled_calls, graph_log, role
from torchverdict.checking.state.rewinding import Changes, Invocation
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.threads import Threads
from torchverdict.compat import probes
from torchverdict.compat.aot import lone_graphs
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler import cuda_graphs, inductor, taps
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.compat.training import autograd, parallel
from torchverdict.context import holding
from torchverdict.errors import NoRoom, NotNow, OutsideEffect
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.reasons import Doubt, Fault, Refusal, Skipped
from torchverdict.user_code import calling_line, describe_error
from torchverdict.verdict import Verdict
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.choice_listener import ChoiceListener
from torchverdict.watching.collector import Collector
from torchverdict.watching.collectors import Collectors, is_watching
from torchverdict.watching.graph_by_graph import GraphByGraph
from torchverdict.watching.monitored_call import Memory, MonitoredCall
from torchverdict.watching.outlines import is_the_programs, outline_of, region_of
from torchverdict.watching.passes import Passes
from torchverdict.watching.real_call import RealCall

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MOST_STARTS = 2
# True while a compiled function runs that needs no check of its own, such as flex attention's in eager mode.
_is_passing: ContextVar[bool] = ContextVar("is_passing", default=False)


class Watcher:
    """The owner of the hooks. Sessions may nest: they share the hooks, and each gets every finding made while open."""

    def __init__(self) -> None:
        self._collectors = Collectors()
        self._users = 0
        self._redirects, self._listening = Redirects(), contextlib.ExitStack()
        self._choices = ChoiceListener(self._collectors)
        self._process = os.getpid()
        # Twins swap the contents of shared objects, so other threads' compiled calls have to wait.
        self._threads = Threads()
        self._graph_numbers = itertools.count()
        # The numbers of the graphs that were compiled before the hooks were installed.
        self._older_graphs: set[int] = set()
        self._passes = Passes(self._collectors, self._threads)
        self._judged_graphs = JudgedGraphs()
        # Runs at the first compiled call in a forked child, and may open a session. The parent's are not inherited.
        self.on_call_in_fork: Callable[[], None] | None = None

    @property
    def collectors(self) -> list[Collector]:
        """Return the collectors of the sessions that are watching."""
        return self._collectors.open

    def open(self, *collectors: Collector) -> None:
        """Install the hooks if needed, and add the collectors. With none, only keep the hooks until `close`."""
        if not self._users:
            self._process = os.getpid()
            dynamo.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            inductor.keep_graphs(self._redirects, self._collectors.guarded, self._handler_for_lone_graph)
            taps.prepare(self._redirects)
            self._listening.enter_context(taps.hearing_runs(self._on_kernels))
            if not probes.missing("aot_compile"):
                from torchverdict.compat.aot import ahead_of_time

                ahead_of_time.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            if not probes.missing("artifacts"):
                from torchverdict.compat.aot import artifacts

                artifacts.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            if not probes.missing("packages"):
                from torchverdict.compat.aot import packages

                unwatched = functools.partial(holding, role, Role.REAL_CALL)
                packages.intercept(self._redirects, self._handler_for, self._handler_for_graph, unwatched)
            autograd.intercept_backward(self._redirects, self._on_backward)
            self._listening.enter_context(self._choices.listening())
            # It runs before torch's own exit handlers, after which Dynamo runs no graph.
            atexit.register(self._at_exit)
            self._listening.callback(atexit.unregister, self._at_exit)
        self._users += 1
        self._collectors.all += collectors
        # A finding takes its figures from a call that was judged in full.
        self._judged_graphs = JudgedGraphs()

    def _at_exit(self) -> None:
        if os.getpid() == self._process:
            self._review()

    def _review(self) -> None:
        with self._collectors.guarded():
            self._passes.review(wait=True)

    def close(self, *collectors: Collector) -> None:
        self._review()
        self._collectors.all = [each for each in self._collectors.all if each not in collectors]
        self._users -= 1
        if not self._users:
            self._redirects.undo()
            self._listening.close()
            self._passes.clear()
            self._threads.forget()
            self._older_graphs.clear()
            self._judged_graphs = JudgedGraphs()

    @contextlib.contextmanager
    def reporting_only_to(self, collector: Collector) -> Iterator[None]:
        """Send findings only to this collector inside the block, for calls that are not the program's."""
        others, self._collectors.all = self._collectors.all, [collector]
        process, self._process = self._process, os.getpid()
        self._judged_graphs = JudgedGraphs()
        try:
            with holding(role, Role.PROGRAM):
                yield
        finally:
            self._collectors.all, self._process = others, process

    def _handler_for(self, compiled: dynamo.Compiled) -> Handler:
        with self._collectors.guarded():
            if compiled.made_at and role.get() is Role.PROGRAM and is_the_programs(compiled):
                for collector in self._collectors.open:
                    collector.saw_compile(region_of(compiled).name, compiled.made_at)
        return functools.partial(self._on_call, compiled, Memory())

    def _handler_for_graph(self, is_new: bool) -> Handler:
        number = next(self._graph_numbers)
        if not is_new:
            self._older_graphs.add(number)
        return functools.partial(self._on_graph, number)

    def _handler_for_lone_graph(self, graph: inductor.Graph) -> Handler:
        compiled = lone_graphs.as_compiled(graph.module)
        on_call = functools.partial(self._on_call, compiled, Memory())
        return lone_graphs.handler(graph.module, dynamo.as_one_graph(on_call, self._handler_for_graph(True)))

    def _on_kernels(self) -> None:
        """Record a doubt if compiled kernels run outside every watched call, which means by an unknown route."""
        is_programs = role.get() is Role.PROGRAM and not (_is_passing.get() or is_watching.get())
        if is_programs and os.getpid() == self._process and not (autograd.in_backward() or dynamo.is_tracing()):
            with self._collectors.guarded():
                source = calling_line()
                for collector in self._collectors.open:
                    collector.doubt(Doubt.UNWATCHED_CODE(source=dataclasses.asdict(source) if source else None))

    def _on_graph(self, number: int, graph: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() in (Role.REAL_CALL, Role.COMPILED_TWIN) and (log := graph_log.get()) is not None:
            log.append(number)
        with around_graphs.get() or contextlib.nullcontext():
            return graph(*args, **kwargs)

    def _on_call(self, compiled: dynamo.Compiled, memory: Memory, real: Call, args: Args, kwargs: Kwargs) -> Any:
        now, is_watched, inner = role.get(), False, None
        if now is Role.RECORDED_TWIN or (now is Role.EAGER_TWIN and not compiled.is_operator):
            return _in_twin(compiled, real, args, kwargs)
        if now is Role.PROGRAM and os.getpid() != self._process and self.on_call_in_fork:
            self._process, self._collectors.all, self._threads = os.getpid(), [], Threads()
            self._passes = Passes(self._collectors, self._threads)
            self.on_call_in_fork()
        if now is Role.PROGRAM and os.getpid() == self._process and self._collectors.open:
            with self._collectors.guarded():
                inner = parallel.replicated_module(compiled.subject)
                is_watched = not (compiled.is_operator or autograd.is_recomputing())
        if is_watched and inner is not None:
            handler = functools.partial(self._on_call, dataclasses.replace(compiled, eager=inner), memory)
            with parallel.around_replicated_module(handler):
                return real(*args, **kwargs)
        if not is_watched:
            with holding(_is_passing, True):
                return real(*args, **kwargs)
        once = RealCall(functools.partial(real, *args, **kwargs))
        # On a GPU, the thread whose turn it is may be waiting for a backward pass that runs on this one.
        with self._collectors.guarded(), self._threads.turn(waiting=not autograd.in_backward()) as is_my_turn:
            if is_my_turn:
                with signals.held(), self._passes.without_step_hooks():
                    self._passes.review(wait=memory.moves_weights)
                    progress = cuda_graphs.progress()
                    site = self._watch_call(compiled, memory, real, (compiled.subject, args, kwargs), once)
                    # A call that records a graph gives other tensors than its replays, whose references are counted.
                    if progress and progress == cuda_graphs.progress() and self._passes.monitor.can_monitor():
                        site = site.without_tensors()
                        self._passes.monitor.at_kept_results(site, memory, once.result)
        return once()

    def _watch_call(
        self, compiled: dynamo.Compiled, memory: Memory, real: Call, call: Invocation, once: RealCall
    ) -> CallSite:
        site = CallSite(region_of(compiled), compiled.made_at, call, outline_of(*call), graphs=once.graphs)
        monitor = self._passes.monitor
        monitored = (
            MonitoredCall(site, compiled, real, memory, self._judged_graphs, self._older_graphs)
            if monitor.can_monitor()
            else None
        )
        for collector in self._collectors.open:
            collector.begin(site)
        if monitored:
            monitor.at_inputs(monitored)
        if devices.is_capturing():
            for collector in self._collectors.open:
                collector.note(Skipped.CAPTURED(region=site.region.name))
        elif any([collector.wants(site) for collector in self._collectors.open]):  # noqa: C419  each has its own schedule
            monitor.read(wait=True)
            site.begin_check()
            site.may_wait_for_room, before = monitored is not None, devices.allocated()
            try:
                with self._choices.around_check():
                    changes = self._check_whole_or_graphs(site, compiled, real, once)
            except NoRoom:
                assert monitored is not None
                monitored.is_due = monitored.lacks_room = True
                self._collectors.settle(site)
            except NotNow as refusal:
                for collector in self._collectors.of(site):
                    collector.put_off(site, refusal.reason)
                self._collectors.settle(site)
            else:
                site.held = {gpu: size - before.get(gpu, 0) for gpu, size in devices.allocated().items()}
                if monitored:
                    monitor.after_checked_call(monitored, changes, once)
                for collector in self._collectors.of(site):
                    collector.checked(site)
                self._passes.make_way()
                if monitored:
                    monitored.leave_pools()
                return site
        if monitored and monitored.is_due:
            gc.collect()  # the twins that found no room
        self._leave_out(site, None if once.is_made else monitored, once)
        return site

    def _leave_out(self, site: CallSite, monitored: MonitoredCall | None, once: RealCall) -> None:
        if monitored:
            self._passes.monitor.before_unchecked_call(monitored)
        once.make()
        failures.reject_broken_setup(once.error)
        is_checked = False
        if monitored and not once.was_interrupted:
            monitored.had_signal = once.had_signal
            is_checked = self._passes.monitor.after_unchecked_call(monitored, once)
        error = None if once.was_interrupted else once.error
        for collector in self._collectors.of(site):
            if is_checked:
                collector.checked(site)
            else:
                collector.left_out(site, describe_error(dynamo.underlying_error(error)) if error is not None else None)

    def _check_whole_or_graphs(
        self, site: CallSite, compiled: dynamo.Compiled, real: Call, once: RealCall
    ) -> Changes | None:
        """Make the call and check it: as a whole, or graph by graph if it has a side effect. May raise NotNow."""
        if (effect := self._passes.effects.get(site.region.key)) is None:
            try:
                return self._check_call(site, compiled, real, once)
            except OutsideEffect as refusal:
                effect = refusal.reason
        if once.is_made:
            self._passes.effects[site.region.key] = effect
            raise NotNow(effect)
        self._collectors.settle(site)
        capture = None
        with self._collectors.checking(site, "forward"):
            order = RunOrder(compiled, real, *site.call[1:], self._judged_graphs)
            (planned := CaptureCheck(order, self._passes.skipping[site.region.key])).run_eager_first()
            capture = planned
        GraphByGraph(site, self._collectors, self._check_call, self._on_graph).check(once, effect, capture)
        return None

    def _check_call(self, site: CallSite, compiled: dynamo.Compiled, real: Call, once: RealCall) -> Changes | None:
        self._collectors.expect_crash(site, "forward", Doubt.DIED_IN_EAGER)
        for starts_left in reversed(range(_MOST_STARTS)):
            with contextlib.ExitStack() as stack:
                order = None
                passing = (NoRoom,) if site.may_wait_for_room and not site.is_one_graph else ()
                with self._collectors.checking(site, "forward", *passing):
                    if rival := self._threads.in_the_way(*site.call):
                        raise NotNow(rival)
                    planned = RunOrder(compiled, real, *site.call[1:], self._judged_graphs)
                    stack.enter_context(signals.observed_by(planned.check.handlers.noting))
                    planned.run_eager_first()
                    order = planned
                if order is None:
                    break
                once.take_signals()
                # If a signal handler has changed the state, the twins started from another state than the call will.
                if once.is_made or not (order.check.handlers.are_any and starts_left):
                    return self._run_and_judge(site, order, once)
        self._collectors.settle(site)
        once.make()
        return None

    def _run_and_judge(self, site: CallSite, order: RunOrder, once: RealCall) -> Changes | None:
        check, site.snapshot, changes = order.check, order.check.snapshot, None
        self._collectors.expect_crash(site, "forward", Fault.CRASHES if order.eager_went_first else Doubt.DIED_IN_CALL)
        tap = BackwardTap(check.snapshot, self._passes.on_start, self._collectors.guarded)
        order.run_compiled(once)
        if once.was_interrupted:
            raise NotNow(Refusal.SIGNAL())
        check.snapshot.graphs, check.snapshot.generator_states = site.graphs, once.generator_states
        check.ran_older_graph = not self._older_graphs.isdisjoint(site.graphs)
        failures.reject_broken_setup(once.error)
        # A kernel that writes out of bounds is often found out only by the next allocations.
        self._collectors.expect_crash(
            site, "forward", Fault.CORRUPTS if order.eager_went_first else Doubt.DIED_AFTER_CALL
        )
        with self._collectors.checking(site, "forward"):
            order.catch_up()
            changes, outcome = check.eager.changes(), judge_forward(check)
            site.draws += check.kernels.draws if site.is_one_graph else []
            if self._collectors.judged_forward(site, check, outcome):
                self._passes.after_call(site, check)
                backward = BackwardCheck(check, forward_has_bug=outcome.verdict is Verdict.BUG)
                if backward.listen(tap):
                    self._collectors.has_gradients(site)
                    self._passes.expect(tap, site, backward)
        self._collectors.settle(site)
        return changes

    def _on_backward(self, engine: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() not in (Role.PROGRAM, Role.REAL_CALL) or os.getpid() != self._process:
            return engine(*args, **kwargs)
        once = RealCall(functools.partial(engine, *args, **kwargs), is_backward=True)
        with self._collectors.guarded(), signals.held():
            self._passes.watch(once, args, kwargs)
        return once()


def _in_twin(compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs) -> Any:
    if (met := compiled_calls.get()) and not compiled.has_source:
        met.has_no_source = True
        with dispatch.without_modes():
            return real(*args, **kwargs)
    if met and not compiled.is_operator:
        met.has_source = True
    return compiled.eager(*args, **kwargs)


watcher = Watcher()
