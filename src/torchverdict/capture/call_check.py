"""Checks one compiled call: its results now, and its gradients when the user's backward pass comes through."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.autograd.graph import Node

from torchverdict.capture import failures, peers, random_streams
from torchverdict.capture.backward_tap import BackwardTap, Heard
from torchverdict.capture.backward_writes import Values
from torchverdict.capture.compare import Comparison, compare
from torchverdict.capture.earlier_results import overwritten_results
from torchverdict.capture.observe import observe
from torchverdict.capture.outcome import Outcome
from torchverdict.capture.random_streams import same_state
from torchverdict.capture.runs import Buffers, CompiledTwin, RecordedTwin, Run, Twin
from torchverdict.capture.snapshot import Snapshot
from torchverdict.internals import autograd, inductor, tensors
from torchverdict.internals.recipes import Recipe, Variant
from torchverdict.internals.redirect import Call
from torchverdict.judge import branches, court, streams
from torchverdict.judge.pairs import Ruling, same_bits
from torchverdict.results import OWN_FAULT, Difference, Verdict
from torchverdict.tape.model import Tape
from torchverdict.tape.recorder import CannotRepeat
from torchverdict.user_code import describe_error

Found = TypeVar("Found", Ruling, Difference)
Named = dict[str, torch.Tensor]

_MOST_BRANCHES = 32


class CallCheck:
    def __init__(self, snapshot: Snapshot, eager: Call, compiled: Call) -> None:
        self.snapshot = snapshot
        self.eager_function, self.compiled_function = eager, compiled
        self.real = Run(snapshot)
        self.not_compared: list[str] = []
        self.gradients_checked = False
        # The compiled side with eager's random numbers, where the real call drew others.
        self._aligned: CompiledTwin | None = None
        self._ran_inductor = self._own_random = False
        # Why a wrong-looking result would prove nothing about the compiler.
        self._doubt: str | None = None
        self._rewritten: dict[int, str] = {}
        self._saved: list[torch.Tensor] = []
        self._recipe: Recipe | None = None
        # What the real call left in the tensors that it wrote to.
        self._left: Values = {}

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
        self._eager: Twin = Twin(self.snapshot, self._recorded.strangers)
        self._eager.call(self.eager_function)
        if self._recorded.error is not None and self._eager.error is None:
            self._recorded.tape.gap = f"recording its operators failed ({describe_error(self._recorded.error)})"
        if after_real_call and self._recorded.strangers:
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
        for key, leaf in self._eager.world.leaves.items():
            if not self.snapshot.tensors[key].is_leaf and leaf.grad is not None:
                self._doubt = "its own backward pass runs on into code outside it, where the eager twin cannot follow"

    def _compare(self, compiled: Run) -> Comparison:
        eager, recorded, actual = observe([self._eager, self._recorded, compiled])
        comparison = compare(eager, recorded, actual, self._recorded.recorder)
        self.not_compared = comparison.not_compared
        return comparison

    def _rerun(self, eager_random: bool, buffers: Buffers | None = None) -> CompiledTwin:
        variant = Variant(eager_random, buffers is not None, self._recipe)
        twin = CompiledTwin(self.snapshot, self._recorded.strangers, variant, buffers)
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
            rulings = court.judge(tape, comparison.pairs, self._saved)
            if divergences and branches.close_calls(tape).vary:
                divergences = [_doubted(each, "rounding can change a Python branch or a shape") for each in divergences]
        unsettled = [ruling.pair for ruling in rulings if court.can_be_settled(ruling)]
        if unsettled and not self._doubt and Outcome(rulings).verdict is not Verdict.BUG and (tapped := tap()):
            results, intermediates = tapped
            # Otherwise the intermediates are those of another computation.
            if all(pair.name in results and same_bits(results[pair.name], pair.compiled) for pair in unsettled):
                with self._recorded.isolated():
                    rulings = court.settle(tape, rulings, intermediates)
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

    def listen_for_backward(self, tap: BackwardTap) -> bool:
        """Also lets go of the real results, so that their graph dies when the program drops it."""
        results, self.real = self.real.tensors, Run(self.snapshot)
        inputs = [each for each in self.snapshot.tensors.values() if each.requires_grad and each.name in results]
        if len({id(each.copy) for each in inputs}) < len(inputs):
            tap.problem = "it modifies inputs that share memory and need gradients"
        written = {key: each for key, each in self.snapshot.tensors.items() if each.copy and each.name in results}
        tap.aliases = self.snapshot.aliases
        nodes = tap.attach(results)
        self._keep_saved(autograd.nodes_behind(self._aligned.tensors.values()) if self._aligned else nodes)
        self._left = {key: each.live.detach().clone() for key, each in written.items() if nodes and each.was_written()}
        return bool(nodes)

    def _keep_saved(self, nodes: list[Node]) -> None:
        known = {tensors.storage_key(each.live) for each in self.snapshot.tensors.values() if each.copy}
        dense = (tensor for node in nodes for tensor in autograd.saved_by(node) if tensors.is_dense(tensor))
        saved = [tensor for tensor in dense if not tensors.is_freed(tensor)]
        # Copied, because the compiled backward pass may reuse their memory.
        self._saved = [tensor.detach().clone() for tensor in saved if tensors.storage_key(tensor) not in known]

    def judge_backward(self, heard: Heard, error: Exception | None) -> Outcome:
        """Raises CannotRepeat if the pass cannot be replayed on the twins."""
        if heard.problem:
            raise CannotRepeat(heard.problem)
        self._follow_later_writes(heard)
        try:
            expected = self._eager.gradients(heard)
        except Exception as eager_error:
            if error is None:
                raise CannotRepeat(f"its eager backward pass raises {describe_error(eager_error)}") from None
            return Outcome()
        if error is not None:
            return self._doubting(failures.judge_errors("the backward pass", None, error))
        self._require_same_collectives()
        comparison = self._compare_gradients(expected, heard)
        self._compare_writes(comparison, heard)
        return self._rule(comparison, lambda: self._tapped_backward(heard))

    def _compare_writes(self, comparison: Comparison, heard: Heard) -> None:
        compiled = self._aligned or self.real
        expected, actual = self._eager.writes, self._aligned.writes if self._aligned else heard.writes
        for key in expected.made.keys() | (actual.made.keys() if actual else set()):
            reached = self.snapshot.tensors[key]
            name, left = f"{reached.name} after the backward pass", self._left.get(key)
            starts_alike = left is None or tensors.same_values(heard.at_start.get(key, reached.before), left)
            if actual is None or not starts_alike:
                self.not_compared.append(f"`{name}`, which other calls write to as well")
            elif reached.name in self._eager.tensors and key not in actual.made:
                self.not_compared.append(f"`{name}`, which eager mode updates again when it recomputes")
            else:
                eager, recorded, now = (run.stand_in(reached.live) for run in (self._eager, self._recorded, compiled))
                # Hooks on tensors run outside the nodes that are watched.
                comparison.add_tensors(name, eager, actual.made.get(key, now), recorded, self._recorded.recorder)
        for name in set(actual.clobbered if actual else ()) - set(expected.clobbered):
            reason = "is overwritten by the backward pass, although other nodes may share it"
            comparison.mismatches.append(Difference(f"the gradient that arrives at {name}", Verdict.BUG, reason))

    def _follow_later_writes(self, heard: Heard) -> None:
        """A write through `.data` since the call reaches what eager mode saved for backward, unseen by autograd."""
        for key, values in heard.at_start.items():
            if (reached := self.snapshot.tensors[key]).name not in self._eager.tensors:
                self._rewritten[self._recorded.recorder.ref(self._recorded.stand_in(reached.live)).storage] = (
                    reached.name
                )
                for twin in filter(None, (self._eager, self._recorded, self._aligned)):
                    twin.overwrite(reached.live, values)

    def _compare_gradients(self, expected: dict[int, torch.Tensor], heard: Heard) -> Comparison:
        sides = (
            expected,
            self._aligned.gradients(heard) if self._aligned else heard.gradients,
            self._record_backward(heard),
        )
        comparison = Comparison()
        for key, present in (sides[0] | sides[1]).items():
            eager, compiled, taped = (side[key] if key in side else torch.zeros_like(present) for side in sides)
            comparison.add_tensors(self._gradient_name(key), eager, compiled, taped, self._recorded.recorder)
        sent = self._aligned.sent if self._aligned else peers.sent_in(heard.exchanges)
        for name, eager in self._eager.sent.items():
            comparison.add_tensors(name, eager, sent[name], self._recorded.sent.get(name), self._recorded.recorder)
        return comparison

    def _record_backward(self, heard: Heard) -> dict[int, torch.Tensor]:
        tape, recorded = self._recorded.tape, {}
        forward_steps = len(tape.steps)
        self._recorded.recorder.values_are_unread = True
        for exchange in heard.exchanges:
            self._recorded.recorder.given(exchange.received)
        try:
            recorded = self._recorded.gradients(heard)
        except Exception as error:
            tape.gap = tape.gap or f"recording its backward pass failed ({describe_error(error)})"
        drawn = [step.random_state for step in tape.steps[:forward_steps] if step.random_state is not None]
        for step in tape.steps[forward_steps:]:
            # Activation checkpointing draws the forward pass's numbers again.
            if step.random_state is not None and not any(torch.equal(step.random_state, each) for each in drawn):
                self._doubt = "its backward pass draws random numbers"
            for name in filter(None, (self._rewritten.get(ref.storage) for ref in step.inputs)):
                self._doubt = f"`{name}` was modified between the call and its backward pass"
        return recorded

    def _tapped_backward(self, heard: Heard) -> tuple[Named, list[torch.Tensor]] | None:
        if (twin := self._tapped_twin(buffers := Buffers())) is None:
            return None
        with contextlib.suppress(RuntimeError):
            gradients = twin.gradients(dataclasses.replace(heard, keeps_graph=False))
            return {self._gradient_name(key): value for key, value in gradients.items()}, buffers.values
        return None

    def _gradient_name(self, key: int) -> str:
        reached = self.snapshot.tensors.get(key)
        return f"the gradient of {reached.name if reached else 'a tensor that it keeps out of sight'}"


def _doubted(found: Found, why: str) -> Found:
    if found.verdict is not Verdict.BUG:
        return found
    return dataclasses.replace(found, verdict=Verdict.INCONCLUSIVE, reason=f"differs, but {why}")
