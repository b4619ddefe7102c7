"""Checks one compiled call: its results now, and its gradients when the user's backward pass comes through."""

from __future__ import annotations

import contextlib
import dataclasses

import torch
from torch.autograd.graph import Node

from torchverdict.checking import failures
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.forward_check import ForwardCheck, Named
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_tap import BackwardPass, BackwardTap
from torchverdict.checking.runs.backward_writes import Values
from torchverdict.checking.runs.twins import Buffers, Run
from torchverdict.checking.state import peers
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import autograd, tensors
from torchverdict.compat.redirect import Call
from torchverdict.results import Difference, Verdict
from torchverdict.tape.recorder import CannotRepeat
from torchverdict.user_code import describe_error


class CallCheck(ForwardCheck):
    def __init__(self, snapshot: Snapshot, eager: Call, compiled: Call) -> None:
        super().__init__(snapshot, eager, compiled)
        self.gradients_checked = False
        # By their storages on the tape, the names of tensors that the program wrote to before the backward pass.
        self._rewritten: dict[int, str] = {}
        # What the real call left in the tensors that it wrote to.
        self._left: Values = {}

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

    def judge_backward(self, backward_pass: BackwardPass, error: Exception | None) -> Outcome:
        """Raises CannotRepeat if the pass cannot be replayed on the twins."""
        if backward_pass.problem:
            raise CannotRepeat(backward_pass.problem)
        self._follow_later_writes(backward_pass)
        try:
            expected = self._eager.gradients(backward_pass)
        except Exception as eager_error:
            if error is None:
                raise CannotRepeat(f"its eager backward pass raises {describe_error(eager_error)}") from None
            return Outcome()
        if error is not None:
            return self._doubting(failures.judge_errors("the backward pass", None, error))
        self._require_same_collectives()
        comparison = self._compare_gradients(expected, backward_pass)
        self._compare_writes(comparison, backward_pass)
        return self._rule(comparison, lambda: self._tapped_backward(backward_pass))

    def _compare_writes(self, comparison: Comparison, backward_pass: BackwardPass) -> None:
        compiled = self._aligned or self.real
        expected, actual = self._eager.writes, self._aligned.writes if self._aligned else backward_pass.writes
        for key in expected.made.keys() | (actual.made.keys() if actual else set()):
            reached = self.snapshot.tensors[key]
            name, left = f"{reached.name} after the backward pass", self._left.get(key)
            starts_alike = left is None or tensors.same_values(backward_pass.at_start.get(key, reached.before), left)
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

    def _follow_later_writes(self, backward_pass: BackwardPass) -> None:
        """A write through `.data` since the call reaches what eager mode saved for backward, unseen by autograd."""
        for key, values in backward_pass.at_start.items():
            if (reached := self.snapshot.tensors[key]).name not in self._eager.tensors:
                self._rewritten[self._recorded.recorder.ref(self._recorded.stand_in(reached.live)).storage] = (
                    reached.name
                )
                for twin in filter(None, (self._eager, self._recorded, self._aligned)):
                    twin.overwrite(reached.live, values)

    def _compare_gradients(self, expected: dict[int, torch.Tensor], backward_pass: BackwardPass) -> Comparison:
        sides = (
            expected,
            self._aligned.gradients(backward_pass) if self._aligned else backward_pass.gradients,
            self._record_backward(backward_pass),
        )
        comparison = Comparison()
        for key, present in (sides[0] | sides[1]).items():
            eager, compiled, taped = (side[key] if key in side else torch.zeros_like(present) for side in sides)
            comparison.add_tensors(self._gradient_name(key), eager, compiled, taped, self._recorded.recorder)
        sent = self._aligned.sent if self._aligned else peers.sent_in(backward_pass.exchanges)
        for name, eager in self._eager.sent.items():
            comparison.add_tensors(name, eager, sent[name], self._recorded.sent.get(name), self._recorded.recorder)
        return comparison

    def _record_backward(self, backward_pass: BackwardPass) -> dict[int, torch.Tensor]:
        tape, recorded = self._recorded.tape, {}
        forward_steps = len(tape.steps)
        self._recorded.recorder.values_are_unread = True
        for exchange in backward_pass.exchanges:
            self._recorded.recorder.given(exchange.received)
        try:
            recorded = self._recorded.gradients(backward_pass)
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

    def _tapped_backward(self, backward_pass: BackwardPass) -> tuple[Named, list[torch.Tensor]] | None:
        if (twin := self._tapped_twin(buffers := Buffers())) is None:
            return None
        with contextlib.suppress(RuntimeError):
            gradients = twin.gradients(dataclasses.replace(backward_pass, keeps_graph=False))
            return {self._gradient_name(key): value for key, value in gradients.items()}, buffers.values
        return None

    def _gradient_name(self, key: int) -> str:
        reached = self.snapshot.tensors.get(key)
        return f"the gradient of {reached.name if reached else 'a tensor that it keeps out of sight'}"
