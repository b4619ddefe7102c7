"""The process-wide hooks, and the order of events in a watched call and a watched backward pass."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torchverdict.checking import failures
from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.run_order import RunOrder
from torchverdict.checking.runs.backward_tap import BackwardPass, BackwardTap
from torchverdict.checking.runs.twins import Role, acting_as, around_graphs, graph_log, logging_graphs, role
from torchverdict.checking.state import peers
from torchverdict.compat import autograd, collectives, dynamo, inductor, parallel, settings
from torchverdict.compat.redirect import Call, Handler, Redirects
from torchverdict.errors import TorchVerdictError
from torchverdict.results import Verdict
from torchverdict.tape.recorder import CannotRepeat
from torchverdict.user_code import calling_line, describe_error
from torchverdict.watching import naming
from torchverdict.watching.collector import CallSite, Collector
from torchverdict.watching.outlines import outline_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Each call that waits for its backward pass holds two eager graphs.
_MOST_WAITING = 256


class Watcher:
    """Sessions may nest. They share the hooks, and each gets every finding made while it is open."""

    def __init__(self) -> None:
        self._collectors: list[Collector] = []
        self._redirects = Redirects()
        self._process = os.getpid()
        # Twins swap the contents of shared objects, so other threads' compiled calls have to wait.
        self._lock = threading.RLock()
        self._graph_numbers = itertools.count()
        self._waiting: weakref.WeakKeyDictionary[BackwardTap, tuple[CallSite, CallCheck]] = weakref.WeakKeyDictionary()
        self._in_backward: list[BackwardTap] = []

    def open(self, collector: Collector) -> None:
        if not self._collectors:
            self._process = os.getpid()
            dynamo.intercept(self._redirects, self._handler_for, self._handler_for_graph)
            inductor.keep_graphs(self._redirects)
            autograd.intercept_backward(self._redirects, self._on_backward)
        self._collectors.append(collector)

    def close(self, collector: Collector) -> None:
        self._collectors.remove(collector)
        if not self._collectors:
            self._redirects.undo()
            self._waiting.clear()

    @contextlib.contextmanager
    def reporting_only_to(self, collector: Collector) -> Iterator[None]:
        """For calls that are not the program's."""
        others, self._collectors = self._collectors, [collector]
        process, self._process = self._process, os.getpid()
        try:
            with acting_as(Role.PROGRAM):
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
        now = role.get()
        if now is Role.RECORDED_TWIN or (now is Role.EAGER_TWIN and not compiled.is_operator):
            return compiled.eager(*args, **kwargs)
        if now is not Role.PROGRAM or compiled.is_operator or autograd.is_recomputing() or os.getpid() != self._process:
            return real(*args, **kwargs)
        if (inner := parallel.replicated_module(compiled.subject)) is not None:
            with parallel.around_replicated_module(self._handler_for(dataclasses.replace(compiled, eager=inner))):
                return real(*args, **kwargs)
        # On a GPU, a twin's backward pass runs on a thread of the engine's, while the lock's owner waits for it.
        if not self._lock.acquire(blocking=not autograd.in_backward()):
            return real(*args, **kwargs)
        try:
            with self._reporting_tool_errors():
                return self._watch_call(compiled, real, args, kwargs)
        finally:
            self._lock.release()

    def _watch_call(self, compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs) -> Any:
        call = compiled.subject, args, kwargs
        site = CallSite(naming.region_of(compiled), compiled.made_at, call, outline_of(*call))
        for collector in self._collectors:
            collector.begin(site)
        if any([collector.wants(site) for collector in self._collectors]):  # noqa: C419  each keeps its own schedule
            site.called_from, site.settings = calling_line(), settings.non_default_settings()
            try:
                return self._check_call(site, compiled, real, args, kwargs)
            finally:
                for collector in self._collectors_of(site):
                    collector.checked(site)
        try:
            with acting_as(Role.REAL_CALL), logging_graphs(site.graphs):
                return real(*args, **kwargs)
        except Exception as error:
            site.unchecked_error = describe_error(dynamo.underlying_error(error))
            failures.reject_broken_setup(error)
            raise
        finally:
            for collector in self._collectors_of(site):
                collector.left_out(site)

    def _check_call(self, site: CallSite, compiled: dynamo.Compiled, real: Call, args: Args, kwargs: Kwargs) -> Any:
        name, order = site.region.name, None
        self._expect_crash(site, "forward", Verdict.INCONCLUSIVE, f"The process died while {name} ran in eager mode.")
        with self._checking(site, "forward"):
            order = RunOrder(compiled, real, args, kwargs)
        if order is None:
            self._settle(site)
            with acting_as(Role.REAL_CALL), logging_graphs(site.graphs):
                return real(*args, **kwargs)

        check, site.snapshot = order.check, order.check.snapshot
        blame = Verdict.BUG if order.eager_went_first else Verdict.INCONCLUSIVE
        but = ", where eager mode does not" * order.eager_went_first
        self._expect_crash(site, "forward", blame, f"Compiled {name} crashes the process{but}.")
        tap = BackwardTap(check.snapshot, self._on_backward_start)
        with logging_graphs(site.graphs):
            order.run_compiled()
        check.snapshot.graphs = site.graphs
        result, error = check.real.result, check.real.error
        if error is not None:
            failures.reject_broken_setup(error)
        # A kernel that writes out of bounds is often found out only by the next allocations.
        damage = f"Compiled {name} seems to corrupt memory: the process crashed just after it{but}."
        self._expect_crash(site, "forward", blame, damage)
        with self._checking(site, "forward"):
            order.catch_up()
            self._judge_forward(site, check, tap)
        self._settle(site)
        if error is not None:
            raise error
        return result

    def _judge_forward(self, site: CallSite, check: CallCheck, tap: BackwardTap) -> None:
        outcome = check.judge_forward(check_distribution=min(site.numbers.values()) == 1)
        both_raised = check.real.error is not None and outcome.verdict is Verdict.IDENTICAL
        counts = bool(site.graphs) or not outcome.verdict.harmless
        has_gradients = counts and check.real.error is None and check.listen_for_backward(tap)
        for collector in self._collectors_of(site):
            region = collector.region(site)
            region.calls_checked += counts
            region.calls_not_compiled += not counts and not both_raised
            region.calls_with_gradients += has_gradients
            if both_raised:
                collector.note(f"A call of {region.name} raised both in eager mode and compiled, and left no results.")
            if not counts and not both_raised and type(site.call[0]).__module__.startswith("torch.nn."):
                collector.note(
                    f"{region.name} is one of torch.nn's own modules. Dynamo does not compile those inside DDP or "
                    "FSDP, or after their compile(). Give it to torch.compile itself, or call it from one of yours."
                )
            for what in check.not_compared:
                collector.note(f"In {region.name}: {what}.")
            if counts:
                collector.record(site, "forward", outcome, check)
        if has_gradients:
            self._waiting[tap] = site, check
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def _on_backward(self, engine: Call, args: Args, kwargs: Kwargs) -> Any:
        if role.get() not in (Role.PROGRAM, Role.REAL_CALL) or os.getpid() != self._process:
            return engine(*args, **kwargs)
        for collector in self._collectors:
            collector.saw_backward(autograd.roots_of(args))
        first = len(self._in_backward)
        result = error = None
        try:
            with collectives.intercepting(self._on_backward_message) if self._waiting else contextlib.nullcontext():
                result = engine(*args, **kwargs)
        except Exception as raised:
            error = raised
        finally:
            passes = [(tap, tap.take()) for tap in self._in_backward[first:]]
            del self._in_backward[first:]
        with self._lock, self._reporting_tool_errors():
            for tap, backward_pass in passes:
                backward_pass.keeps_graph = autograd.keeps_graph(args, kwargs)
                self._judge_backward(tap, backward_pass, error)
            was_judged = any(backward_pass.running for _, backward_pass in passes)
            if error is not None and not was_judged and autograd.came_from_compiled_backward(error):
                for collector in self._collectors:
                    collector.unchecked_backward_raised(error)
        if error is not None:
            raise error
        return result

    def _on_backward_message(self, message: collectives.Message) -> Any:
        """Those that reduce gradients for DDP come after the call's own nodes, and pass untouched."""
        inside = [tap.backward_pass for tap in self._in_backward if tap.backward_pass and tap.backward_pass.running]
        return peers.record(inside[-1].exchanges, message) if inside else message.send()

    def _on_backward_start(self, tap: BackwardTap) -> None:
        self._in_backward.append(tap)
        if tap in self._waiting:
            site = self._waiting[tap][0]
            summary = f"The process died in a backward pass through compiled {site.region.name}."
            self._expect_crash(site, "backward", Verdict.INCONCLUSIVE, summary)

    def _judge_backward(self, tap: BackwardTap, backward_pass: BackwardPass, error: Exception | None) -> None:
        if tap not in self._waiting:
            return
        site, check = self._waiting[tap] if backward_pass.keeps_graph else self._waiting.pop(tap)
        if error is not None:
            failures.reject_broken_setup(error)
            if not backward_pass.running:
                # The pass failed elsewhere, and left this call's gradients incomplete.
                self._settle(site)
                return
        with self._checking(site, "backward"):
            outcome = check.judge_backward(backward_pass, error)
            for collector in self._collectors_of(site):
                collector.region(site).gradients_checked += not check.gradients_checked
                for what in check.not_compared:
                    collector.note(f"In {site.region.name}: {what}.")
                collector.record(site, "backward", outcome, check, backward_pass)
            check.gradients_checked = True
        self._settle(site)

    def _collectors_of(self, site: CallSite) -> list[Collector]:
        return [collector for collector in self._collectors if collector in site.numbers]

    def _expect_crash(self, site: CallSite, phase: str, verdict: Verdict, summary: str) -> None:
        for collector in self._collectors_of(site):
            collector.expect_crash(site, phase, verdict, summary)

    def _settle(self, site: CallSite) -> None:
        for collector in self._collectors_of(site):
            collector.settle()

    @contextlib.contextmanager
    def _checking(self, site: CallSite, phase: str) -> Iterator[None]:
        """A check that cannot be made must neither stop the program nor pass for one that was."""
        start = time.monotonic()
        try:
            yield
            return
        except CannotRepeat as refusal:
            reason = f"could not be checked: {refusal}"
        except TorchVerdictError:
            raise
        except Exception as error:
            if os.environ.get("TORCHVERDICT_DEBUG"):
                raise
            reason = f"could not be checked: torchverdict failed with {describe_error(error)}"
        finally:
            site.outline.charge(time.monotonic() - start)
        what = "a call" if phase == "forward" else "a backward pass"
        for collector in self._collectors_of(site):
            collector.record(site, phase, Outcome.plain(what, Verdict.INCONCLUSIVE, reason))

    @contextlib.contextmanager
    def _reporting_tool_errors(self) -> Iterator[None]:
        """The program may well catch the exception, and the session has to fail all the same."""
        try:
            yield
        except TorchVerdictError as error:
            for collector in self._collectors:
                collector.failure = collector.failure or str(error)
            raise


watcher = Watcher()
