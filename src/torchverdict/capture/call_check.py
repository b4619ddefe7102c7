"""Checks one compiled call: its results now, and its gradients when the user's backward pass comes through."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from torchverdict.capture import failures
from torchverdict.capture.backward_tap import BackwardTap, Heard
from torchverdict.capture.compare import Comparison, compare
from torchverdict.capture.holders import Holder
from torchverdict.capture.observe import Observation, observe
from torchverdict.capture.outcome import Outcome
from torchverdict.capture.runs import AlignedTwin, RecordedTwin, Run, Twin
from torchverdict.capture.snapshot import Snapshot
from torchverdict.internals import inductor
from torchverdict.internals.redirect import Call
from torchverdict.judge import streams
from torchverdict.judge.ladder import control_flow_varies, judge, same_bits
from torchverdict.results import Difference, Verdict
from torchverdict.tape.recorder import CannotRepeat
from torchverdict.user_code import describe_error

_ALIGN_ADVICE = (
    "Set torch._inductor.config.fallback_random = True, or switch randomness off with eval(), and run again."
)


class CallCheck:
    def __init__(self, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.snapshot = snapshot
        self._arguments = args, kwargs
        self.real = Run(snapshot)
        self.recorded = RecordedTwin(snapshot)
        self.eager = Twin(snapshot, self.recorded.recorder.strangers)
        self.aligned: AlignedTwin | None = None
        self.tape = self.recorded.recorder.tape
        self.not_compared: list[str] = []
        # Why a wrong-looking result would prove nothing about the compiler.
        self._doubt: str | None = None
        self._own_random = False
        self.gradients_checked = False
        self._results: dict[Run, dict[str, torch.Tensor]] = {}

    def run_eager(self, function: Call) -> None:
        # The recorded twin goes first, because it can stop before doing what must not be done twice.
        self.recorded.call(function, *self._arguments)
        self.eager.call(function, *self._arguments)
        if self.recorded.error is not None and self.eager.error is None:
            self.tape.gap = f"recording its operators failed ({describe_error(self.recorded.error)})"

    def run_compiled(self, function: Call) -> None:
        with inductor.graphs_with_own_random() as own_random:
            self.real.call(function, *self._arguments)
        self._own_random = bool(own_random)

    def judge_forward(self, function: Call, check_distribution: bool) -> Outcome:
        if self.eager.error or self.real.error:
            return self._doubting(failures.judge_errors("the call", self.eager.error, self.real.error))
        comparison = self._compare(self.real)
        if not _same_state(self.snapshot.numpy_random, self.snapshot, self.eager):
            self._doubt = "it draws from numpy.random, which compiled code may replace with another stream"
        random = streams.random_storages(self.tape)
        drew_as_much = _same_state(self.snapshot.torch_random, self.eager, self.real)
        if not random or (drew_as_much and _is_identical(comparison)):
            return self._rule(comparison)
        aligned = AlignedTwin(self.snapshot, self.recorded.recorder.strangers)
        aligned.call(function, *self._arguments)
        lined_up = aligned.draws.matches(self.tape) and _same_state(self.snapshot.torch_random, self.eager, aligned)
        if lined_up and drew_as_much and not self._own_random:
            return self._rule(comparison)
        return self._judge_across_streams(comparison, aligned, lined_up, random, check_distribution)

    def _compare(self, compiled: Run) -> Comparison:
        observations = observe([self.eager, self.recorded, compiled])
        self._results.update({each.run: each.tensors for each in observations})
        self._notice_own_backward(observations[0])
        eager, recorded, actual = observations
        comparison = compare(eager, recorded, actual, self.recorded.recorder)
        self.not_compared = comparison.not_compared
        return comparison

    def _notice_own_backward(self, eager: Observation) -> None:
        for key, leaf in self.eager.world.leaves.items():
            if not self.snapshot.tensors[key].is_leaf and leaf.grad is not None:
                self._doubt = "its own backward pass runs on into code outside it, where the eager twin cannot follow"

    def _judge_across_streams(
        self, direct: Comparison, aligned: AlignedTwin, lined_up: bool, random: set[int], check_distribution: bool
    ) -> Outcome:
        """What randomness does not reach is judged as it is. The rest is judged on a rerun with eager's draws."""
        drawn = [pair for pair in direct.pairs if pair.ref and pair.ref.storage in random]
        fixed = [pair for pair in direct.pairs if not (pair.ref and pair.ref.storage in random)]
        python_saw_draws = len(random) == len(self.tape.storages)
        outcome = self._rule(Comparison(fixed, direct.mismatches, [] if python_saw_draws else direct.divergences))
        changed = [pair for pair in drawn if not same_bits(pair.eager, pair.compiled)]
        name = changed[0].name if changed else "the result"

        if aligned.error is not None:
            self._doubt = f"it could not be rerun with eager mode's random numbers ({describe_error(aligned.error)})"
            outcome.differences.append(Difference(name, Verdict.INCONCLUSIVE, f"differs, and {self._doubt}"))
            outcome.advice = _ALIGN_ADVICE
            return outcome
        self.aligned = aligned
        if not lined_up:
            self._doubt = "it could not be made to draw eager mode's random numbers"
        comparison = self._compare(aligned)
        comparison.pairs = [pair for pair in comparison.pairs if pair.ref and pair.ref.storage in random]
        rerun = self._rule(comparison)
        for ruling in rerun.rulings:
            ruling.reason += ", when both sides are given the same random numbers"
        outcome.rulings += rerun.rulings
        outcome.differences += [each for each in rerun.differences if each not in outcome.differences]
        if rerun.verdict is Verdict.INCONCLUSIVE and self._doubt:
            outcome.advice = _ALIGN_ADVICE
        if rerun.verdict.harmless and (changed or direct.divergences):
            reason = "comes from another random stream; given the same random numbers, the two sides agree"
            outcome.differences.append(Difference(name, Verdict.UNSPECIFIED, reason))
            outcome.advice = "To get eager mode's random numbers, set torch._inductor.config.fallback_random = True."
            if check_distribution and not python_saw_draws:
                with self.recorded.isolated():
                    outcome.differences += streams.implausible(self.tape, changed)
        return outcome

    def _rule(self, comparison: Comparison) -> Outcome:
        # A replay calls the user's custom operators, which may print or change state.
        with self.recorded.isolated():
            rulings = judge(self.tape, comparison.pairs)
            divergences = comparison.divergences
            if divergences and control_flow_varies(self.tape):
                why = "rounding can change a Python branch or a shape here"
                divergences = [_doubted(each, why) for each in divergences]
        outcome = self._doubting(Outcome(rulings, list(divergences)))
        outcome.differences += comparison.mismatches
        if outcome.verdict is Verdict.BUG and self.tape.misdeclared:
            name, fault = next(iter(self.tape.misdeclared.items()))
            outcome.advice = (
                f"This is yours to fix, not PyTorch's: the custom operator {name} {fault}. "
                "Correct its declaration, and test it with torch.library.opcheck."
            )
        return outcome

    def _doubting(self, outcome: Outcome) -> Outcome:
        if self._doubt:
            outcome.rulings = [_doubted(each, self._doubt) for each in outcome.rulings]
            outcome.differences = [_doubted(each, self._doubt) for each in outcome.differences]
        return outcome

    def listen_for_backward(self, tap: BackwardTap) -> bool:
        """Also lets go of the real results, so that their graph dies when the program drops it."""
        results = self._results.pop(self.real, {})
        self.real = Run(self.snapshot)
        if self._mutates_aliased_inputs(results):
            tap.problem = "it modifies inputs that share memory and need gradients"
        return tap.attach(results)

    def _mutates_aliased_inputs(self, results: dict[str, torch.Tensor]) -> bool:
        copies = [
            id(each.copy) for each in self.snapshot.tensors.values() if each.requires_grad and each.name in results
        ]
        return len(copies) != len(set(copies))

    def judge_backward(self, heard: Heard, error: Exception | None) -> Outcome:
        """Raises CannotRepeat if the pass cannot be replayed on the twins."""
        if heard.problem:
            raise CannotRepeat(heard.problem)
        forward_steps = len(self.tape.steps)
        for cotangent in heard.cotangents.values():
            self.recorded.recorder.given(cotangent)
        try:
            expected = self._gradients(self.eager, heard)
        except Exception as eager_error:
            if error is None:
                raise CannotRepeat(f"its eager backward pass raises {describe_error(eager_error)}") from None
            return Outcome()
        if error is not None:
            return self._doubting(failures.judge_errors("the backward pass", None, error))
        recorded: dict[int, torch.Tensor] = {}
        try:
            recorded = self._gradients(self.recorded, heard)
        except Exception as recording_error:
            self.tape.gap = self.tape.gap or f"recording its backward pass failed ({describe_error(recording_error)})"
        if any(step.random_state is not None for step in self.tape.steps[forward_steps:]):
            self._doubt = "its backward pass draws random numbers"
        actual = heard.gradients
        if self.aligned is not None:
            try:
                actual = self._gradients(self.aligned, heard)
            except Exception as aligned_error:
                raise CannotRepeat(
                    f"its rerun with eager's random numbers raises {describe_error(aligned_error)}"
                ) from None
        comparison = Comparison()
        for key in expected | actual:
            present = expected.get(key, actual.get(key))
            assert present is not None
            eager, compiled, taped = (
                each[key] if key in each else torch.zeros_like(present) for each in (expected, actual, recorded)
            )
            name = (
                f"the gradient of {reached.name if (reached := self.snapshot.tensors.get(key)) else 'a hidden tensor'}"
            )
            comparison.add_tensors(name, eager, compiled, taped, self.recorded.recorder)
        return self._rule(comparison)

    def _gradients(self, twin: Twin, heard: Heard) -> dict[int, torch.Tensor]:
        results = self._results[twin]
        names = [name for name in heard.cotangents if name in results and results[name].requires_grad]
        leaves = {key: leaf for key, leaf in (heard.leaves | twin.world.leaves).items() if key not in heard.not_wanted}
        if not names or not leaves:
            return {}
        # The real gradients were heard before the inputs' hooks ran.
        twin.world.clear_hooks()
        outputs, cotangents = [results[name] for name in names], [heard.cotangents[name] for name in names]
        gradients = twin.differentiate(
            lambda: torch.autograd.grad(
                outputs, list(leaves.values()), cotangents, heard.keeps_graph, allow_unused=True
            )
        )
        return {key: gradient for key, gradient in zip(leaves, gradients, strict=True) if gradient is not None}


def _same_state(generator: Holder, first: Snapshot | Run, second: Run) -> bool:
    states = (each.contents[generator][0][1] for each in (first, second))
    return all(np.array_equal(mine, theirs) for mine, theirs in zip(*states, strict=False))


def _is_identical(comparison: Comparison) -> bool:
    return not comparison.divergences and all(same_bits(pair.eager, pair.compiled) for pair in comparison.pairs)


def _doubted(found: Any, why: str) -> Any:
    if found.verdict is not Verdict.BUG:
        return found
    return dataclasses.replace(found, verdict=Verdict.INCONCLUSIVE, reason=f"differs, but {why}")
