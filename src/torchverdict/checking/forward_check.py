"""Checks the results of one compiled call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from torchverdict.checking import failures, random_streams
from torchverdict.checking.comparison.compare import Comparison, compare
from torchverdict.checking.comparison.earlier_results import overwritten_results
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.random_streams import same_state
from torchverdict.checking.runs.twins import Buffers, CompiledTwin, RecordedTwin, Run, Twin
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import inductor
from torchverdict.compat.recipes import Recipe, Variant
from torchverdict.compat.redirect import Call
from torchverdict.judge.alternatives import branches, streams
from torchverdict.judge.pairs import Ruling, same_bits
from torchverdict.judge.rulings import can_be_settled, judge_tensors, settle
from torchverdict.results import OWN_FAULT, Difference, Verdict
from torchverdict.tape.model import Tape
from torchverdict.tape.recorder import CannotRepeat
from torchverdict.user_code import describe_error

Found = TypeVar("Found", Ruling, Difference)
Named = dict[str, torch.Tensor]

_MOST_BRANCHES = 32


class ForwardCheck:
    def __init__(self, snapshot: Snapshot, eager: Call, compiled: Call) -> None:
        self.snapshot = snapshot
        self.eager_function, self.compiled_function = eager, compiled
        self.real = Run(snapshot)
        self.not_compared: list[str] = []
        # The compiled side with eager's random numbers, where the real call drew others.
        self._aligned: CompiledTwin | None = None
        self._ran_inductor = self._own_random = False
        # Why a wrong-looking result would prove nothing about the compiler.
        self._doubt: str | None = None
        self._saved: list[torch.Tensor] = []
        self._recipe: Recipe | None = None

    @property
    def tape(self) -> Tape:
        return self._recorded.tape

    @property
    def needed_eager_random(self) -> bool:
        """The real call drew other random numbers, so the verdict is about a rerun with eager mode's."""
        return self._aligned is not None

    def run_eager(self, after_real_call: bool = False) -> None:
        """The recorded twin goes first: it can stop before doing what must not be done twice."""
        self._recorded = RecordedTwin(self.snapshot)
        for exchange in self.snapshot.exchanges:
            self._recorded.recorder.given(exchange.received)
        self._recorded.call(self.eager_function)
        self._eager: Twin = Twin(self.snapshot, self._recorded.untracked)
        self._eager.call(self.eager_function)
        if self._recorded.error is not None and self._eager.error is None:
            self._recorded.tape.gap = f"recording its operators failed ({describe_error(self._recorded.error)})"
        if after_real_call and self._recorded.untracked:
            self._doubt = "it uses tensors that could not be copied before the compiled call ran"
        if self._eager.error is None:
            self._require_same_collectives()

    def _require_same_collectives(self) -> None:
        # FSDP's own collectives are no part of a twin.
        if self._eager.peers.unanswered and not self.snapshot.aliases:
            raise CannotRepeat("the compiled code calls a collective that eager mode does not")

    def run_compiled(self) -> None:
        graphs: list[inductor.Graph] = []
        with inductor.listening(lambda graph, _: graphs.append(graph)):
            self.real.call(self.compiled_function)
        self._ran_inductor = any(graph.backend == "inductor" for graph in graphs)
        self._own_random = not all(graph.draws_like_eager for graph in graphs)

    def judge_forward(self, check_distribution: bool) -> Outcome:
        if self._eager.error or self.real.error:
            return failures.judge_errors("the call", self._eager.error, self.real.error)
        self._notice_unrepeatable()
        comparison = self._compare(self.real)
        if type(self.real) is Run:
            comparison.mismatches += overwritten_results(self._eager, self.real)
        random = streams.random_storages(self._recorded.tape)
        comparison.mismatches += random_streams.stuck(comparison, random, self.tape, self._eager, self.real)
        drew_as_much = same_state(self.snapshot.torch_random, self._eager, self.real)
        if random and not (drew_as_much and comparison.first_change() is None):
            aligned = self._rerun(eager_random=True)
            lined_up = same_state(self.snapshot.torch_random, self._eager, aligned)
            lined_up = lined_up and aligned.draws.matches(self._recorded.tape)
            if self._own_random or not (lined_up and drew_as_much):
                return self._judge_across_streams(comparison, aligned, lined_up, random, check_distribution)
        outcome = self._rule(comparison, self._tapped_forward)
        return outcome if outcome.verdict is not Verdict.INCONCLUSIVE else self._on_another_branch() or outcome

    def _notice_unrepeatable(self) -> None:
        if not same_state(self.snapshot.numpy_random, self.snapshot, self._eager):
            self._doubt = "it draws from numpy.random, which compiled code may replace with another stream"
        if self.snapshot.arrays_alias_tensors():
            self._doubt = "it uses a NumPy array and a tensor that share memory, which the eager twin keeps apart"
        for key, leaf in self._eager.copy.leaves.items():
            if not self.snapshot.tensors[key].is_leaf and leaf.grad is not None:
                self._doubt = "its own backward pass runs on into code outside it, where the eager twin cannot follow"

    def _compare(self, compiled: Run) -> Comparison:
        eager, recorded, actual = observe([self._eager, self._recorded, compiled])
        comparison = compare(eager, recorded, actual, self._recorded.recorder)
        self.not_compared = comparison.not_compared
        return comparison

    def _rerun(self, eager_random: bool, buffers: Buffers | None = None) -> CompiledTwin:
        variant = Variant(eager_random, buffers is not None, self._recipe)
        twin = CompiledTwin(self.snapshot, self._recorded.untracked, variant, buffers)
        twin.call(self.compiled_function)
        return twin

    def _judge_across_streams(
        self, direct: Comparison, aligned: CompiledTwin, lined_up: bool, random: set[int], check_distribution: bool
    ) -> Outcome:
        """What randomness does not reach is judged as it is. The rest is judged on a rerun with eager's draws."""
        tape = self._recorded.tape
        steered = streams.draws_steer(tape, random)
        fixed, drawn = random_streams.split(direct, random, steered)
        outcome, changed = self._rule(fixed, self._tapped_forward), drawn.first_change()
        if not steered:
            aligned.require_every_graph()
        if aligned.error is not None:
            self._doubt = f"it could not be rerun with eager mode's random numbers ({describe_error(aligned.error)})"
            rerun = Outcome.plain(changed or "the result", Verdict.INCONCLUSIVE, f"is random, and {self._doubt}")
            return random_streams.combine(outcome, rerun, changed)
        self._aligned = aligned
        if not lined_up:
            self._doubt = "it could not be made to draw eager mode's random numbers"
        rerun = self._rule(random_streams.split(self._compare(aligned), random, steered)[1], self._tapped_forward)
        if len(aligned.graphs) < len(self.snapshot.graphs):
            self.not_compared.append("a branch that only the compiled code's own random numbers took")
        if rerun.verdict.harmless and check_distribution and not steered:
            with self._recorded.isolated():
                rerun.differences += streams.implausible(tape, drawn.pairs)
        return random_streams.combine(outcome, rerun, changed)

    def _on_another_branch(self) -> Outcome | None:
        """If Python read a close call, the compiled code may be right about the way that eager mode did not go."""
        with self._recorded.isolated():
            alternatives = branches.close_calls(self._recorded.tape).alternatives
        first = self._eager, self._recorded
        for alternative in alternatives[:_MOST_BRANCHES]:
            self._eager, self._recorded = (RecordedTwin(self.snapshot, alternative) for _ in range(2))
            for twin in (self._eager, self._recorded):
                twin.call(self.eager_function)
            if self._eager.error is None and self._rule(self._compare(self.real), lambda: None).verdict.harmless:
                reason = "took another Python branch on a value that was too close to call, and is right for that one"
                return Outcome.plain("the call", Verdict.ROUNDING, reason)
        self._eager, self._recorded = first
        return None

    def _rule(self, comparison: Comparison, tap: Callable[[], tuple[Named, list[torch.Tensor]] | None]) -> Outcome:
        """`tap` runs the compiled side again, and gives its results and every tensor that it made on the way."""
        tape, divergences = self._recorded.tape, comparison.divergences
        # A replay calls the user's custom operators, which may print or change state.
        with self._recorded.isolated():
            rulings = judge_tensors(tape, comparison.pairs, self._saved)
            if divergences and branches.close_calls(tape).vary:
                divergences = [_doubted(each, "rounding can change a Python branch or a shape") for each in divergences]
        unsettled = [ruling.pair for ruling in rulings if can_be_settled(ruling)]
        if unsettled and not self._doubt and Outcome(rulings).verdict is not Verdict.BUG and (tapped := tap()):
            results, intermediates = tapped
            # Otherwise the intermediates are those of another computation.
            if all(pair.name in results and same_bits(results[pair.name], pair.compiled) for pair in unsettled):
                with self._recorded.isolated():
                    rulings = settle(tape, rulings, intermediates)
        outcome = self._doubting(Outcome(rulings, list(divergences)))
        outcome.differences += comparison.mismatches
        if outcome.verdict is Verdict.BUG and tape.misdeclared:
            name, fault = next(iter(tape.misdeclared.items()))
            outcome.advice = (
                f"{OWN_FAULT}: the custom operator {name} {fault}. "
                "Correct its declaration, and test it with torch.library.opcheck."
            )
        return outcome

    def _tapped_twin(self, buffers: Buffers) -> CompiledTwin | None:
        if not self._ran_inductor:
            return None
        twin = self._rerun(self._aligned is not None or not self._own_random, buffers)
        if twin.error is not None:
            return None
        observe([self._eager, twin])
        return twin

    def _tapped_forward(self) -> tuple[Named, list[torch.Tensor]] | None:
        twin = self._tapped_twin(buffers := Buffers())
        return (twin.tensors, buffers.values) if twin else None

    def _doubting(self, outcome: Outcome) -> Outcome:
        if self._doubt:
            outcome.rulings = [_doubted(each, self._doubt) for each in outcome.rulings]
            outcome.differences = [_doubted(each, self._doubt) for each in outcome.differences]
        return outcome


def _doubted(found: Found, why: str) -> Found:
    if found.verdict is not Verdict.BUG:
        return found
    return dataclasses.replace(found, verdict=Verdict.INCONCLUSIVE, reason=f"differs, but {why}")
