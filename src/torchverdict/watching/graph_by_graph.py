"""Checks a call that must not be made twice, by treating each graph that it runs as a call of its own.

Dynamo breaks a function at whatever writes, sends or starts something, so its graphs can be run again. Whether they are
the right graphs is for `CaptureCheck` to tell.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from torchverdict import sentences
from torchverdict.checking import failures
from torchverdict.checking.capture_only import CaptureCheck
from torchverdict.checking.state.signals import signals
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler import inductor
from torchverdict.compat.redirect import Call
from torchverdict.errors import CannotRepeat, NotNow, OutsideEffect
from torchverdict.reasons import Reason, Refusal, Skipped
from torchverdict.results import RESULT
from torchverdict.user_code import describe_error
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.collectors import Collectors
from torchverdict.watching.real_call import RealCall

# A graph that runs once for each layer or token is the same code each time.
_MOST_RUNS = 4
# A function that makes one call and checks it. Raises NotNow.
CheckCall = Callable[[CallSite, dynamo.Compiled, Call, RealCall], object]
# A function that runs a graph as Dynamo's call of it does, given the graph's number.
RunGraph = Callable[[int, Call, tuple[Any, ...], dict[str, Any]], Any]


class GraphByGraph:
    """Makes one call that has an effect, and checks each of its graphs as it runs."""

    def __init__(self, site: CallSite, collectors: Collectors, check_call: CheckCall, run_graph: RunGraph) -> None:
        self._site, self._collectors, self._check_call, self._run_graph = site, collectors, check_call, run_graph
        self._runs: Counter[int] = Counter()
        self._put_off: NotNow | None = None

    def check(self, once: RealCall, why: Reason, capture: CaptureCheck | None) -> None:
        """Make the call, which cannot be repeated for the reason `why`, and check its graphs. Raises NotNow."""
        site = self._site
        with inductor.keeping_every_backend(), inductor.diverting(self._on_graph):
            if capture:
                capture.order.run_compiled(once)
            once.make()
        failures.reject_broken_setup(once.error)
        if self._put_off or once.was_interrupted:
            raise self._put_off or NotNow(Refusal.SIGNAL())
        site.is_checked = True
        with self._collectors.checking(site, "forward"):
            if once.error is not None:
                error = describe_error(dynamo.underlying_error(once.error)).rstrip(".")
                raise CannotRepeat(Refusal.RAISES_UNCOMPARED(error=error, why=sentences.wording(why)))
            if self._runs.keys() != set(site.graphs):
                raise CannotRepeat(why)  # a graph from before the watching began, or a package
            if capture and site.graphs:
                self._judge_capture(capture)
        for collector in self._collectors.of(site):
            collector.region(site).calls_not_compiled += not site.graphs
            if self._runs:
                collector.note(Skipped.EFFECT(region=site.region.name, why=sentences.wording(why)))
            if max(self._runs.values(), default=0) > _MOST_RUNS:
                collector.note(Skipped.LATER_RUNS(region=site.region.name, most=_MOST_RUNS))
        self._collectors.settle(site)

    def _judge_capture(self, capture: CaptureCheck) -> None:
        """Judge Dynamo's capture of the whole call, and record the outcome unless it is harmless.

        A harmless difference has been recorded already, for the graph that made it.
        """
        site, call = self._site, capture.order.check
        call.snapshot.graphs = site.graphs
        try:
            outcome = capture.judge(site.draws)
        except OutsideEffect:
            raise CannotRepeat(Refusal.NOT_WITHOUT_EFFECT()) from None
        for collector in self._collectors.of(site):
            for reason in (each for each in call.skipped if each.is_a(Skipped.REWRITES)):
                collector.note(reason.adding(region=site.region.name))
            if not (outcome.verdict.harmless or collector.has_bug_in(site)):
                collector.record(site, "forward", outcome, {})

    def _on_graph(self, graph: inductor.Graph, args: tuple[Any, ...]) -> Any:
        number = self._site.graphs[-1]
        self._runs[number] += 1
        if self._runs[number] > _MOST_RUNS or self._put_off or not self._collectors.of(self._site):
            return graph.run(*args)

        # Backends return a list where the graph has a tuple, and Dynamo takes either.
        def real(**given: Any) -> Any:
            return tuple(self._run_graph(number, graph.run, tuple(given.values()), {}))

        module = graph.module

        def eager(**given: Any) -> Any:
            return tuple(module(*given.values()))

        arguments = dict(zip(_input_names(module), args, strict=True))
        once = RealCall(functools.partial(real, **arguments))
        with self._collectors.guarded(), signals.held():
            call, names = (eager, (), arguments), _result_names(module)
            part = dataclasses.replace(self._site, call=call, graphs=once.graphs, names=names, is_one_graph=True)
            try:
                self._check_call(part, dynamo.Compiled(eager, {}, None), real, once)
            except NotNow as refusal:
                self._put_off = refusal
            self._site.work += part.work
        return once()


def _input_names(module: GraphModule) -> list[str]:
    """Name a graph's inputs, turning `L_self_modules_head_parameters_bias_` back into `self.head.bias`.

    If those names are not unique, the inputs are named by position.
    """
    given = [str(node.target) for node in module.graph.find_nodes(op="placeholder")]
    plain = [re.sub(r"_(modules|parameters|buffers)_", ".", re.sub(r"^[LG]_|_$", "", name)) for name in given]
    return plain if len(set(plain)) == len(plain) else [f"args[{n}]" for n in range(len(given))]


def _result_names(module: GraphModule) -> dict[str, str]:
    """Name a graph's results after their nodes, which Dynamo names after a variable or else an operator."""
    results = enumerate(module.graph.output_node().args[0])  # type: ignore[arg-type]
    return {f"{RESULT}[{n}]": node.name for n, node in results if isinstance(node, Node)}
