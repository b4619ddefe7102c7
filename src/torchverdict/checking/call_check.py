"""Checks one compiled call: its results now, and its gradients when the user's backward pass comes through."""

import dataclasses
import functools

import torch
from torch.autograd.graph import Node

from torchverdict import policy
from torchverdict.candidates.recipes import Variant
from torchverdict.checking import failures, random_streams
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.forward_check import ForwardCheck
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.reruns import Named
from torchverdict.checking.runs.backward_tap import BackwardPass, BackwardTap, Key, Values, has_values
from torchverdict.checking.runs.twins import CompiledTwin, Run, Twin
from torchverdict.checking.single_call import made_up_cotangents
from torchverdict.checking.state import peers
from torchverdict.checking.state.snapshot import Reached, Snapshot
from torchverdict.compat import autograd, taps, tensors
from torchverdict.compat.redirect import Call
from torchverdict.compat.taps import CannotRun
from torchverdict.errors import CannotRepeat
from torchverdict.judge.precedents import Precedents
from torchverdict.reasons import Caveat, Detail, Fault, Gap, Refusal, Same, Skipped
from torchverdict.user_code import describe_error
from torchverdict.verdict import Evidence, Verdict


class CallCheck(ForwardCheck):
    def __init__(self, snapshot: Snapshot, eager: Call, compiled: Call, precedents: Precedents) -> None:
        super().__init__(snapshot, eager, compiled, precedents)
        # By their storages on the tape, the names of tensors that the program wrote to before the backward pass.
        self._rewritten: dict[int, str] = {}
        # What the real call left in the tensors that it wrote to.
        self._left: Values = {}
        self._second_derivatives_agree = False
        # By name, the weights to which the latest pass gave zeros where eager mode gives None.
        self.idle: dict[str, torch.Tensor] = {}

    def listen_for_backward(self, tap: BackwardTap) -> bool:
        """Also lets go of the real results, so that their graph dies when the program drops it."""
        results, self.real = self.real.tensors, Run(self.snapshot)
        inputs = [each for each in self.snapshot.tensors.values() if each.requires_grad and each.name in results]
        if len({id(each.copy) for each in inputs}) < len(inputs):
            tap.problem = Refusal.SHARED_INPUTS()
        written = {key: each for key, each in self.snapshot.tensors.items() if each.copy and each.name in results}
        tap.aliases = self.snapshot.aliases
        if self._aligned:
            self._aligned.recording = None
        tap.untracked = {tensors.storage_key(live) for live, _ in self._recorded.untracked}
        nodes = tap.attach(results, autograd.feeding_others(self._eager.tensors))
        self._keep_saved(autograd.nodes_behind(self._aligned.tensors.values()) if self._aligned else nodes)
        self._left = {key: each.live.detach().clone() for key, each in written.items() if nodes and each.was_written()}
        return bool(nodes)

    def _keep_saved(self, nodes: list[Node]) -> None:
        known = {each.storage for each in self.snapshot.tensors.values()}
        dense = (tensor for node in nodes for tensor in autograd.saved_by(node) if tensors.is_dense(tensor))
        saved = [tensor for tensor in dense if not tensors.is_freed(tensor)]
        # Copied, because the compiled backward pass may reuse their memory.
        self._saved = [tensor.detach().clone() for tensor in saved if tensors.storage_key(tensor) not in known]

    def has_covered(self, real_pass: BackwardPass) -> bool:
        """A pass that cannot be repeated, because it comes by way of an earlier one's graph, which has been judged."""
        return self._second_derivatives_agree and real_pass.problem == Refusal.SECOND_ORDER()

    def judge_backward(self, real_pass: BackwardPass, error: Exception | None) -> Outcome:
        """Raises CannotRepeat if the pass cannot be replayed on the twins."""
        self.idle = {}
        if real_pass.problem:
            raise CannotRepeat(real_pass.problem)
        if real_pass.is_made_up:
            self._skipped.append(Skipped.COMPILED_AUTOGRAD())
            return self._judge_on_twins(dataclasses.replace(real_pass, is_made_up=False))
        refusal = self._refusal_of_modified_inputs(real_pass)
        if refusal and error:
            return failures.judge_errors("the backward pass", refusal, error, may_trace=False)
        # Where eager mode refuses, only the gradient at the values of the call is right.
        self._follow_later_writes(real_pass, real_pass.modified if refusal else set())
        outcome = self._judge_gradients(real_pass, error)
        if refusal and outcome.verdict is Verdict.BUG:
            name = min(self.snapshot.tensors[key].name for key in real_pass.modified)
            for ruling in outcome.rulings:
                ruling.reasons.append(Detail.MODIFIED_INPUT(name=name))
        if real_pass.makes_graph and error is None and outcome.verdict.harmless:
            outcome.evidence += self._judge_second_derivatives(real_pass).evidence
            # Where both twins raised, no second derivative was compared.
            both_raised = any(reason.is_a(Same.ERROR) for each in outcome.evidence for reason in each.reasons)
            self._second_derivatives_agree = outcome.verdict.harmless and not both_raised
        return outcome

    def _refusal_of_modified_inputs(self, real_pass: BackwardPass) -> RuntimeError | None:
        """Autograd raises if it has saved a tensor that was then modified in place."""
        modified = [self.snapshot.tensors[key] for key in real_pass.modified]
        if not (stand_ins := [self._eager.stand_in(each.live) for each in modified if not self._is_written(each)]):
            return None
        try:
            with autograd.as_if_modified(stand_ins):
                self._eager.gradients(dataclasses.replace(real_pass, keeps_graph=True))
        except RuntimeError as error:
            return error
        return None

    def _is_written(self, reached: Reached) -> bool:
        """By the call itself, as a running mean is."""
        return reached.name in self._eager.tensors

    def _judge_second_derivatives(self, real_pass: BackwardPass) -> Outcome:
        """On new twins, since a further pass through the program's own graph would fire its hooks."""
        sent = {key: each for key, each in real_pass.gradients.items() if isinstance(key, int)}
        directions: dict[Key, torch.Tensor] = dict(zip(sent, made_up_cotangents(list(sent.values())), strict=True))
        kept = {name: getattr(real_pass, name) for name in ("cotangents", "differentiable", "leaves", "exchanges")}
        second = BackwardPass(directions=directions, **kept)
        return self._judge_on_twins(second) if directions else Outcome([])

    def made_up_cotangents(self) -> dict[str, torch.Tensor]:
        results = {name: each for name, each in self._eager.tensors.items() if each.grad_fn is not None}
        return dict(zip(results, made_up_cotangents(list(results.values())), strict=True))

    def _judge_on_twins(self, backward_pass: BackwardPass) -> Outcome:
        retry = Retry(self, backward_pass, self._own_variant)
        outcome = retry.judge()
        self._skipped += retry.skipped
        return outcome

    def _judge_gradients(self, real_pass: BackwardPass, error: Exception | None) -> Outcome:
        what = "a pass for second derivatives" if real_pass.directions else "the backward pass"
        try:
            expected = self._eager.gradients(real_pass)
        except Exception as eager_error:
            if error is None:
                raise CannotRepeat(Refusal.EAGER_BACKWARD(error=describe_error(eager_error))) from None
            return failures.judge_errors(what, eager_error, error, may_trace=False)
        if error is not None:
            outcome = failures.judge_errors(what, None, error)
            add_caveat(outcome.evidence, self._caveat)
            return outcome
        self._require_same_collectives()
        comparison = self._compare_gradients(expected, real_pass)
        self._compare_writes(comparison, real_pass)
        self._skipped += comparison.skipped
        recording, real_pass.recording = (self._aligned or real_pass).recording, None
        return self._rule(comparison, functools.partial(self._gradients_of, real_pass), recording)

    def _compare_writes(self, comparison: Comparison, real_pass: BackwardPass) -> None:
        compiled = self._aligned or self.real
        expected, actual = self._eager.writes, self._aligned.writes if self._aligned else real_pass.writes
        if actual is None or not actual.saw_all:
            self._skipped.append(
                Skipped.LATE_WRITES(most=policy.MOST_FULL_LOOKS) if actual else Skipped.HOOKED_WRITES()
            )
        for key in expected.made.keys() | (actual.made.keys() if actual else set()):
            reached = self.snapshot.tensors[key]
            name, left = f"{reached.name} after the backward pass", self._left.get(key)
            starts_alike = left is None or tensors.same_values(real_pass.at_start.get(key, reached.before), left)
            if actual is None or not starts_alike:
                self._skipped.append(Skipped.SHARED_WRITE(name=name))
            elif self._is_written(reached) and key not in actual.made:
                self._skipped.append(Skipped.RECOMPUTED_WRITE(name=name))
            else:
                eager, recorded, now = (run.stand_in(reached.live) for run in (self._eager, self._recorded, compiled))
                # Hooks on tensors run outside the nodes that are watched.
                comparison.add_tensors(name, eager, actual.made.get(key, now), recorded, self._recorded.recorder)
        for name in set(actual.clobbered if actual else ()) - set(expected.clobbered):
            comparison.mismatches.append(
                Evidence(f"the gradient that arrives at {name}", [Fault.OVERWRITES_GRADIENT()])
            )

    def _follow_later_writes(self, real_pass: BackwardPass, ignored: set[int]) -> None:
        """A write through `.data` since the call reaches what eager mode saved for backward, unseen by autograd."""
        for key, values in real_pass.at_start.items():
            if key not in ignored and not self._is_written(reached := self.snapshot.tensors[key]):
                ref = self._recorded.recorder.ref(self._recorded.stand_in(reached.live))
                self._rewritten[ref.storage] = reached.name
                for twin in filter(None, (self._eager, self._recorded, self._aligned)):
                    twin.overwrite(reached.live, values)

    def _compare_gradients(self, expected: dict[Key, torch.Tensor], real_pass: BackwardPass) -> Comparison:
        sides = (
            expected,
            self._aligned.gradients(real_pass) if self._aligned else real_pass.gradients,
            self._record_backward(real_pass),
        )
        comparison = Comparison()
        for key, present in (sides[0] | sides[1]).items():
            eager, compiled, taped = (side[key] if key in side else torch.zeros_like(present) for side in sides)
            comparison.add_tensors(self._gradient_name(key, real_pass), eager, compiled, taped, self._recorded.recorder)
        if self._aligned:
            own = {key: each for key, each in real_pass.gradients.items() if key in expected}
            named = {self._gradient_name(key, real_pass): (expected[key], each) for key, each in own.items()}
            comparison.mismatches += random_streams.not_finite_alone(named)
        if not real_pass.directions:
            self._note_idle_weights(sides[0], sides[1], real_pass)
        sent = self._aligned.sent if self._aligned else peers.sent_in(real_pass.exchanges)
        for name, eager in self._eager.sent.items():
            comparison.add_tensors(name, eager, sent[name], self._recorded.sent.get(name), self._recorded.recorder)
        return comparison

    def _note_idle_weights(
        self, eager: dict[Key, torch.Tensor], compiled: dict[Key, torch.Tensor], real_pass: BackwardPass
    ) -> None:
        one_sided = {key: each for key, each in (eager | compiled).items() if (key in eager) != (key in compiled)}
        leaves = {key: each for key, each in self.snapshot.tensors.items() if each.is_leaf and key in one_sided}
        idle = {key: each for key, each in leaves.items() if has_values(one_sided[key]) and not one_sided[key].any()}
        if names := [each.name for each in idle.values()]:
            others = f" and {len(names) - 1} more" if names[1:] else ""
            self._skipped.append(Skipped.IDLE_GRADIENT(name=names[0], others=others))
        self.idle = {
            each.name: each.live for key, each in idle.items() if key in compiled.keys() & real_pass.without_grad
        }

    def _record_backward(self, real_pass: BackwardPass) -> dict[Key, torch.Tensor]:
        tape, recorded = self._recorded.tape, {}
        forward_steps = len(tape.steps)
        self._recorded.recorder.values_are_unread = True
        for exchange in real_pass.exchanges:
            self._recorded.recorder.given(exchange.received)
        try:
            recorded = self._recorded.gradients(real_pass)
        except Exception as error:
            tape.gap = tape.gap or Gap.RECORDING_BACKWARD(error=describe_error(error))
        drawn = [step.random_state for step in tape.steps[:forward_steps] if step.random_state is not None]
        for step in tape.steps[forward_steps:]:
            # Activation checkpointing draws the forward pass's numbers again.
            if step.random_state is not None and not any(torch.equal(step.random_state, each) for each in drawn):
                self._caveat = Caveat.BACKWARD_DRAWS()
            for name in filter(None, (self._rewritten.get(ref.storage) for ref in step.inputs)):
                self._caveat = Caveat.MODIFIED(name=name)
        return recorded

    def _gradients_of(self, real_pass: BackwardPass, twin: Twin) -> Named:
        try:
            gradients = twin.gradients(dataclasses.replace(real_pass, keeps_graph=False))
        except (RuntimeError, CannotRun):
            return {}  # as `_finished` does
        return {self._gradient_name(key, real_pass): value for key, value in gradients.items()} | twin.sent

    def _gradient_name(self, key: Key, real_pass: BackwardPass) -> str:
        if isinstance(key, str):
            name = f"the gradient that arrives at {key}" if real_pass.directions else key
        else:
            name = (
                reached.name if (reached := self.snapshot.tensors.get(key)) else "a tensor that is not among its inputs"
            )
        return f"the second derivative for {name}" if real_pass.directions else f"the gradient of {name}"


class Retry(CallCheck):
    """A checked call made again from the same state, with its graphs built another way. The program sees none of it."""

    def __init__(
        self,
        first: CallCheck,
        real_pass: BackwardPass | None,
        variant: Variant | None,
        sink: taps.Sink | None = None,
        compiled: Call | None = None,
    ) -> None:
        """With `real_pass` it is about that pass. `compiled` is another function, which takes no variant."""
        super().__init__(first.snapshot, first.eager_function, compiled or first.compiled_function, Precedents())
        self._as_if_compiled, self._numpy_is_traced = first._as_if_compiled, first._numpy_is_traced
        self.run_eager()
        self._real_pass = real_pass and dataclasses.replace(real_pass, keeps_graph=False)
        self._recipe = variant.recipe if variant else None
        self.real = self._twin = CompiledTwin(self.snapshot, self._recorded.untracked, variant, sink)
        self.run_compiled(self.compiled_function)
        self._own_random &= not (variant and variant.eager_random)

    def judge(self) -> Outcome:
        if self._real_pass is None or self.real.error or self._eager.error:
            return self.judge_forward(check_distribution=False)
        self._compare(self.real)
        self._keep_saved(autograd.nodes_behind(self.real.tensors.values()))
        return self._judge_twins_pass(self._real_pass, {})

    def _judge_twins_pass(self, real_pass: BackwardPass, heard: dict[Key, torch.Tensor]) -> Outcome:
        """The gradients that were `heard` take the place of the twin's."""
        try:
            gradients = self._twin.gradients(real_pass) | heard
        except Exception as error:
            failures.reject_broken_setup(error)
            self.real.error = error
            return self.judge_backward(real_pass, error)
        own = {"gradients": gradients, "writes": self._twin.writes, "recording": self._twin.recording}
        return self.judge_backward(dataclasses.replace(real_pass, **own), None)  # type: ignore[arg-type]

    def compare(self) -> Comparison:
        """Lines the two sides up without judging them. Raises what the compiled side raised."""
        if self.real.error:
            raise self.real.error
        forward = self._compare(self.real)
        if self._real_pass is None:
            return forward
        real_pass = dataclasses.replace(self._real_pass, gradients=self._twin.gradients(self._real_pass))
        return self._compare_gradients(self._eager.gradients(real_pass), real_pass)
