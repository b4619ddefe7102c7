"""One compiled call that is being checked: its state before, and the runs of both sides."""

import dataclasses
import operator
from dataclasses import dataclass, field
from typing import Any

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.comparison.compare import Comparison, compare
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.eager_side import Conditions, EagerSide
from torchverdict.checking.handler_changes import HandlerChanges
from torchverdict.checking.runs.twins import Run, Untracked
from torchverdict.checking.state.quiet import without_warnings
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.snapshot import Reached, Snapshot
from torchverdict.compat.compiler import inductor
from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import dispatch
from torchverdict.errors import CannotRepeat
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.reasons import Caveat, Free, Reason, Refusal, Skipped
from torchverdict.tape.model import Tape
from torchverdict.verdict import Evidence


@dataclass(eq=False)
class CheckedCall:
    """The snapshot and the runs of one compiled call, which the `forward` and `backward` modules judge."""

    snapshot: Snapshot
    eager_function: Call
    compiled_function: Call
    judged_graphs: JudgedGraphs
    # The build that gives the results which are judged.
    variant: Variant = field(default_factory=Variant)
    # The same function for Dynamo to trace anew, if its graphs predate the watching. Only for Inductor.
    retraced: Call | None = None
    ran_older_graph: bool = False

    def __post_init__(self) -> None:
        self.real = Run(self.snapshot)
        self.eager: EagerSide
        # The graphs that the compiled call ran, or failed to compile.
        self.graphs: list[inductor.Graph] = []
        self.handlers = HandlerChanges(self.snapshot)
        # The findings on the kernels of the forward pass.
        self.kernels = KernelFindings()
        # Why a wrong-looking result would prove nothing about the compiler.
        self.caveat: Reason | None = None
        self.left_out: list[Reason] = []
        # The call has an effect, so the compiled function must not run again and the twins skip some statements.
        self.has_effect = False
        self.unrepeatable: dict[str, object] = {}

    @property
    def tape(self) -> Tape:
        return self.eager.tape

    @property
    def untracked(self) -> Untracked:
        return self.eager.recorded.untracked

    @property
    def skipped(self) -> list[Reason]:
        ops = {
            step.op for step in self.tape.steps if step.op and step.run is None and not dispatch.is_pytorchs(step.op)
        }
        custom = sorted({op.name().partition(".")[0] for op in ops if not dispatch.is_collective(op)})
        trusted = [Skipped.CUSTOM_OPERATORS(ops=custom)] if custom else []
        return [*self.left_out, *trusted, *self.tape.reduced.values()]

    @property
    def drew_other_numbers(self) -> bool:
        """Tell whether eager mode would have drawn other random numbers, had it not been given the compiled code's."""
        return bool(self.eager.plain.draws and self.eager.plain.draws.are_other_numbers)

    @property
    def has_foreign_kernels(self) -> bool:
        """Tell whether a backend that is not PyTorch's own has run one of its graphs."""
        own = sum(graph.candidate.is_pytorchs for graph in self.graphs if graph.failed_on is None)
        return own < len(self.snapshot.graphs) and not (self.ran_older_graph and self.retraced)

    def run_eager(self, conditions: Conditions | None = None, after_real_call: bool = False) -> None:
        """Run the call on the eager twins. Raises CannotRepeat."""
        self.eager = EagerSide(self.snapshot, self.eager_function, conditions or Conditions(), self.judged_graphs)
        if after_real_call and self.untracked:
            self.caveat = Caveat.UNCOPIED()
        self.require_same_collectives()

    def run_eager_again(self, for_backward: bool = False, in_full: bool = False, **changes: Any) -> None:
        """Replace the twins by new ones, with these changes to their conditions. Raises CannotRepeat."""
        conditions = dataclasses.replace(self.eager.conditions, **changes)
        if self.eager.untracked_have_changed():
            self.caveat = Caveat.UNCOPIED()
        self.eager = EagerSide(
            self.snapshot, self.eager_function, conditions, None if in_full else self.judged_graphs, for_backward
        )

    def run_compiled(self, function: Call) -> None:
        with inductor.listening(self._before_graph):
            self.real.call(function)
        self.kernels = self.real.judge.findings

    def _before_graph(self, graph: inductor.Graph, args: tuple[Any, ...]) -> None:
        self.graphs.append(graph)
        try:
            if self.variant == Variant():
                with without_warnings():
                    graph.make_tappable(args)
        except Exception as error:
            # The program's call goes on, and its kernels count as not tapped.
            if signals.raised(error):
                raise

    def require_same_collectives(self) -> None:
        # FSDP's own collectives are no part of a twin, nor are those by which DDP agrees on its buckets.
        twin, snapshot = self.eager.plain, self.snapshot
        extra = [each for each in twin.peers.unanswered if not (snapshot.replicated and each.is_broadcast)]
        if extra and twin.error is None and not snapshot.aliases:
            raise CannotRepeat(Refusal.EXTRA_COLLECTIVE())

    def new_versions_on_one_side(self, compiled_side: bool) -> list[Reached]:
        """List the tensors whose version counter has advanced on this side only.

        On the eager side, a tensor counts only if its values have changed too.
        """
        reached, runs = self.snapshot.tensors, (self.real, self.eager.plain)
        side, other = runs if compiled_side else runs[::-1]
        if self.snapshot.replicated or self.snapshot.aliases or any(run.error is not None for run in runs):
            return []
        # Stand-ins on one storage need not share a counter where the real tensors do.
        shared = {reached[key].storage for key in other.new_versions}
        found = (reached[key] for key in side.new_versions if reached[key].storage not in shared)
        return [each for each in found if not each.live.is_inference() and (compiled_side or each.was_written())]

    def compare_results(self) -> Comparison:
        """Line up all that a caller can see after the two sides, and give their tensors names."""
        twins = self.eager.twins
        *expected, actual = observe([*twins, self.real])
        # Dynamo runs a generator at once, and returns an iterator over the items.
        if early := expected[0].lazy.keys() & actual.listed.keys():
            for name in early:
                iterators = {twin: it.lazy[name] for twin, it in zip(twins, expected, strict=True) if name in it.lazy}
                self.eager.take_items(name, iterators, operator.length_hint(actual.listed[name]) + 1)
            return self.compare_results()
        comparison = compare(expected[0], expected[1], actual, self.eager.recorded.recorder)
        comparison.mismatches += (Evidence(name, [Free.RUN_EARLY()]) for name in self.eager.late_work)
        return comparison
