"""Judges the gradients of a checked call, when the program's own backward pass comes through it."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch

from torchverdict.checking import failures, forward, saved_hooks
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.chain import Phase, judge_phase
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.gradients import GradientComparison, Idle, gradients_of
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.reruns import Reruns
from torchverdict.checking.retry import retried
from torchverdict.checking.runs.backward_pass import BackwardPass, Key
from torchverdict.checking.runs.backward_tap import BackwardTap
from torchverdict.checking.runs.compiled_twins import CompiledTwin
from torchverdict.checking.runs.twins import Run
from torchverdict.checking.runs.write_watch import Values
from torchverdict.checking.single_call import made_up_cotangents
from torchverdict.checking.sizes import sizes_of
from torchverdict.checking.state.private_copy import is_stand_in_history
from torchverdict.checking.state.since_call import SinceCall
from torchverdict.checking.state.snapshot import written_among
from torchverdict.compat.runtime import tensors
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.judge.judged_graphs import JudgedGraph, JudgedPass, steps_of
from torchverdict.reasons import Advice, Caveat, Detail, Fault, Free, Refusal, Rounding, Same, Skipped
from torchverdict.user_code import describe_error
from torchverdict.verdict import Evidence, Verdict

ByKey = dict[Key, torch.Tensor]


class BackwardCheck:
    """Judges the backward passes through one call whose forward pass has been judged.

    Its methods raise CannotRepeat.
    """

    def __init__(self, call: CheckedCall, forward_has_bug: bool = False) -> None:
        self.call = call
        self._forward_judge, self._forward_has_bug = call.real.judge, forward_has_bug
        has_judged_graph = call.eager.is_released and not (call.tape.gap or call.caveat or forward_has_bug)
        self._judged_graph: JudgedGraph | None = (
            call.judged_graphs.of(call.snapshot.graphs, call.tape) if has_judged_graph else None
        )
        # The values that the real call left in the tensors that it wrote to.
        self._left: Values = {}
        self._second_derivatives_agree = self._has_freed_graph = False
        self._saving_hooks: autograd.SavingHooks | None = None
        # The number of custom Functions in eager mode's graph, and whether it has hooks.
        nodes = autograd.nodes_behind(call.eager.plain.tensors.values())
        custom = sum(not is_stand_in_history(node) and autograd.runs_python(node) for node in nodes)
        self._python_parts = custom, call.eager.plain.made_hooks
        # By name, the weights to which the latest pass gave zeros where eager mode gives None.
        self.idle: dict[str, Idle] = {}

    def listen(self, tap: BackwardTap) -> bool:
        """Attach the tap to the call's results, and return whether a backward pass can reach them.

        This drops the references to the real results, so that the program can free their graph.
        """
        call, reached = self.call, self.call.snapshot.tensors
        if any(self._python_parts) or call.real.made_hooks:
            tap.since_call = SinceCall(call.snapshot, call.real.contents, call.real.made)
        results, call.real, self._saving_hooks = call.real.tensors, Run(call.snapshot), tap.saving_hooks
        inputs = [each for each in reached.values() if each.requires_grad and each.name in results]
        if len({id(each.copy) for each in inputs}) < len(inputs):
            tap.problem = Refusal.SHARED_INPUTS()
        tap.aliases = call.snapshot.aliases
        tap.untracked = {tensors.storage_key(live) for live, _ in call.untracked}
        if not tap.attach(results, autograd.feeding_others(call.eager.plain.tensors)):
            return False
        written = written_among({key: each for key, each in reached.items() if each.name in results})
        self._left = {key: each.live.detach().clone() for key, each in written.items()}
        return True

    def has_covered(self, real_pass: BackwardPass) -> bool:
        """Tell whether a pass runs through an earlier pass's graph, whose second derivatives have been judged."""
        return self._second_derivatives_agree and real_pass.problem == Refusal.SECOND_ORDER()

    def leaves_more_passes(self, real_pass: BackwardPass) -> bool:
        """Tell whether eager mode may allow another pass after this one, as it does for results that share no node."""
        if real_pass.keeps_graph or real_pass.not_wanted - real_pass.private:
            return True
        results = {name: each for name, each in self.call.eager.plain.tensors.items() if each.grad_fn is not None}
        used = autograd.nodes_behind(results[name] for name in real_pass.cotangents if name in results)
        freed = set(filter(autograd.frees_saved_tensors, used))
        return any(autograd.avoids(each, freed) for each in results.values())

    def missing_paths(self, tap: BackwardTap, roots: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[Evidence]:
        """Return a fault for each result in `inputs` that the pass reaches through another only in eager mode."""
        asked = {name: each.grad_fn for each in inputs if (name := tap.name_at(*autograd.slot_of(each)))}
        edges = autograd.edges_behind(roots) | set(map(autograd.slot_of, roots)) if asked else set()
        eager = self.call.eager.plain.tensors
        return [
            Evidence(name, [Fault.NO_PATH(other=other)])
            for name, own in asked.items()
            for other in sorted(filter(None, (tap.name_at(*edge) for edge in edges if edge[0] is own)))
            if {name, other} <= eager.keys() and autograd.slot_of(eager[name]) in autograd.edges_behind([eager[other]])
        ]

    def made_up_cotangents(self) -> dict[str, torch.Tensor]:
        results = {name: each for name, each in self.call.eager.plain.tensors.items() if each.grad_fn is not None}
        return dict(zip(results, made_up_cotangents(list(results.values())), strict=True))

    def judge(self, real_pass: BackwardPass, error: Exception | None) -> Outcome:
        self.idle = {}
        if real_pass.problem:
            raise CannotRepeat(real_pass.problem)
        if real_pass.is_made_up:
            self.call.left_out.append(Skipped.COMPILED_AUTOGRAD())
            return self._judge_on_twins(dataclasses.replace(real_pass, is_made_up=False))
        if error is None and (outcome := self._by_earlier_pass(real_pass)):
            self.call.left_out.append(Skipped.ONLY_KERNELS())
            return outcome
        self._restore_twins()
        refusal = self._refusal_of_modified_inputs(real_pass)
        if refusal and error:
            return failures.judge_errors("the backward pass", refusal, error, may_trace=False)
        # Where eager mode refuses, only the gradient at the values of the call is right.
        outcome = self._against_eager(real_pass, error, ignored=real_pass.modified if refusal else set())
        if refusal and outcome.verdict is Verdict.BUG:
            name = min(self.call.snapshot.tensors[key].name for key in real_pass.modified)
            for ruling in outcome.rulings:
                ruling.reasons.append(Detail.MODIFIED_INPUT(name=name))
        if (self._saving_hooks or self.call.eager.has_saving_hooks) and error is None and type(self.call.real) is Run:
            outcome = self._without_loss_in_hooks(real_pass, outcome)
        if real_pass.makes_graph and error is None and outcome.verdict.harmless:
            outcome.evidence += self._judge_second_derivatives(real_pass).evidence
            # Where both twins raised, no second derivative was compared.
            both_raised = any(reason.is_a(Same.ERROR) for each in outcome.evidence for reason in each.reasons)
            self._second_derivatives_agree = outcome.verdict.harmless and not both_raised
        self._remember_pass(real_pass, outcome)
        self._has_freed_graph |= not real_pass.keeps_graph
        return outcome

    def judge_twins_pass(self, real_pass: BackwardPass, as_seen: Callable[[ByKey], ByKey] | None = None) -> Outcome:
        """Run the backward pass on the compiled twin that made the call, and judge it.

        Given the twin's gradients, `as_seen` returns the program's own where they differ. Those are judged instead.
        """
        twin = self.call.real
        assert isinstance(twin, CompiledTwin)
        try:
            own = twin.gradients(real_pass)
        except Exception as error:
            failures.reject_broken_setup(error)
            twin.error = error
            return self.judge(real_pass, error)
        if seen := as_seen(own) if as_seen else {}:
            twin.judge.note_other_results()
        made = {"gradients": own | seen, "writes": twin.writes, "judge": twin.judge, "may_recompute": False}
        change = real_pass.state_change and twin.state_change
        return self.judge(dataclasses.replace(real_pass, state_change=change, **made), None)  # type: ignore[arg-type]

    def compare(self, real_pass: BackwardPass) -> Comparison:
        """Line up the gradients of a call that a twin made, without judging them. Raises what either side raises."""
        assert isinstance(self.call.real, CompiledTwin)
        self._restore_twins()
        real_pass = dataclasses.replace(real_pass, gradients=self.call.real.gradients(real_pass), state_change=None)
        return GradientComparison(self.call, real_pass).of_gradients(self.call.eager.plain.gradients(real_pass))

    def _against_eager(self, real_pass: BackwardPass, error: Exception | None, ignored: set[int]) -> Outcome:
        call, what = self.call, "a pass for second derivatives" if real_pass.directions else "the backward pass"
        sides = GradientComparison(call, real_pass)
        sides.follow_later_writes(ignored)
        try:
            expected = call.eager.plain.gradients(real_pass)
        except Exception as eager_error:
            if error is None:
                raise CannotRepeat(Refusal.EAGER_BACKWARD(error=describe_error(eager_error))) from None
            return failures.judge_errors(what, eager_error, error, may_trace=False)
        if error is not None:
            outcome = failures.judge_errors(what, None, error)
            add_caveat(outcome.evidence, call.caveat)
            if self._has_freed_graph and outcome.verdict is Verdict.BUG:
                outcome.evidence[0].reasons.append(Detail.SECOND_PASS())
                outcome.advice = [Advice.ONE_PASS()]
            return outcome
        call.require_same_collectives()
        comparison = sides.of_gradients(expected)
        sides.add_writes(comparison, self._left)
        self.idle = sides.idle
        reruns, judge = Reruns(call, functools.partial(gradients_of, real_pass)), real_pass.judge
        assert judge is not None
        found = [call.kernels, judge.findings]
        if any(each.unseen for each in found) and any(pair.differs for pair in comparison.pairs):
            found = reruns.kernels([self._forward_judge, judge], comparison.pairs)
        kernels = found[1].after(found[0], is_fault_known=self._forward_has_bug)
        return judge_phase(Phase("backward", call, comparison, kernels, reruns))

    def _restore_twins(self) -> None:
        """Run the eager twins again if they have released their saved tensors, as those of a heavy call do."""
        call = self.call
        if call.eager.is_released:
            steps = steps_of(call.tape)
            call.run_eager_again(for_backward=True)
            observe([call.eager.plain, call.eager.recorded])
            if steps_of(call.tape) != steps:
                call.caveat = Caveat.OTHER_STEPS()

    def _by_earlier_pass(self, real_pass: BackwardPass) -> Outcome | None:
        """Clear a heavy pass without a twin if its kernels are right and a similar pass was judged in full."""
        judged_graph, judge = self._judged_graph, real_pass.judge
        earlier = judged_graph.passes.get(self._form_of(real_pass)) if judged_graph and _is_plain(real_pass) else None
        if earlier is None or judge is None or self.call.has_foreign_kernels or self.leaves_more_passes(real_pass):
            return None
        kernels = judge.findings.after(self.call.kernels, is_fault_known=False)
        if not (kernels.are_all_right and earlier.stands_for(_largest_gradients(real_pass))):
            return None
        evidence = Evidence("each gradient", [Rounding.KERNEL_BY_KERNEL(precision=earlier.precision)])
        return Outcome([evidence], kernels=kernels, is_measured=False)

    def _remember_pass(self, real_pass: BackwardPass, outcome: Outcome) -> None:
        """Record a pass that differs only by rounding in its judged graph, so that it can stand for later ones.

        A pass is not recorded if eager mode ran the program's Python in it: that may do something else next time, and
        the graph would not.
        """
        call, reasons = self.call, [ruling.reasons[0] for ruling in outcome.rulings]
        if not (self._judged_graph and _is_plain(real_pass)) or call.caveat or self.idle or call.eager.plain.ran_python:
            return
        if (
            outcome.verdict is Verdict.ROUNDING
            and reasons
            and not any(it.is_a(Skipped.REWRITES) for it in call.left_out)
        ):
            precision = next((each.facts["precision"] for each in reasons if "precision" in each.facts), "float32")
            self._judged_graph.passes[self._form_of(real_pass)] = JudgedPass(precision, _largest_gradients(real_pass))

    def _form_of(self, real_pass: BackwardPass) -> tuple[object, ...]:
        counts = len(real_pass.gradients), len(real_pass.not_wanted)
        return tuple(sorted(real_pass.cotangents)), counts, self._python_parts

    def _without_loss_in_hooks(self, real_pass: BackwardPass, outcome: Outcome) -> Outcome:
        """Revise the outcome where lossy saved-tensor hooks may explain a difference.

        The two sides save different tensors, so hooks that round them make the gradients differ, and neither side is
        wrong.
        """
        suspects = [each for each in outcome.rulings if not each.verdict.harmless]
        if not suspects or (real_pass.judge and real_pass.judge.findings.fault) or self.call.kernels.fault:
            return outcome
        kept = {name: getattr(real_pass, name) for name in ("cotangents", "leaves", "not_wanted", "exchanges")}
        with saved_hooks.saving_exactly(self._saving_hooks) as saved:
            exact = self._judge_on_twins(BackwardPass(later_state=real_pass.later_state, **kept))
        if (is_lossy := saved_hooks.lose_values(saved)) is None:
            add_caveat(list(suspects) if exact.verdict.harmless else [], Caveat.SAVING_HOOKS())
        elif is_lossy and not exact.verdict.harmless:
            return exact
        elif is_lossy:
            for each in suspects:
                each.reasons, each.excess = [Free.LOSSY_HOOKS()], 0.0
        return outcome

    def _refusal_of_modified_inputs(self, real_pass: BackwardPass) -> RuntimeError | None:
        """Return the error that eager autograd raises if a tensor that it saved has since been modified in place."""
        twin = self.call.eager.plain
        modified = (self.call.snapshot.tensors[key] for key in real_pass.modified)
        # Tensors that the call itself writes to, such as a running mean, are among its results.
        if not (stand_ins := [twin.stand_in(each.live) for each in modified if each.name not in twin.tensors]):
            return None
        contents, made = dict(twin.copy.contents), [(each, each.read()) for each in twin.made]
        try:
            with autograd.as_if_modified(stand_ins):
                twin.gradients(dataclasses.replace(real_pass, keeps_graph=True))
        except RuntimeError as error:
            return error
        finally:
            twin.copy.contents = contents
            for holder, entries in made:
                holder.restore(entries, holder.read())
        return None

    def _judge_second_derivatives(self, real_pass: BackwardPass) -> Outcome:
        """Judge second derivatives on new twins, since another pass through the real graph would fire its hooks."""
        sent = {key: each for key, each in real_pass.gradients.items() if isinstance(key, int)}
        directions: dict[Key, torch.Tensor] = dict(zip(sent, made_up_cotangents(list(sent.values())), strict=True))
        kept = {name: getattr(real_pass, name) for name in ("cotangents", "differentiable", "leaves", "exchanges")}
        return self._judge_on_twins(BackwardPass(directions=directions, **kept)) if directions else Outcome([])

    def _judge_on_twins(self, backward_pass: BackwardPass) -> Outcome:
        outcome = judge_retry(again := retried(self.call, self.call.variant), backward_pass)
        self.call.left_out += again.skipped
        return outcome


def judge_retry(call: CheckedCall, real_pass: BackwardPass | None) -> Outcome:
    """Judge a call that `retried` has made: its results, or with `real_pass` its gradients for that pass."""
    if real_pass is None or call.real.error or call.eager.plain.error:
        return forward.judge_forward(call)
    forward.line_up(call)
    return BackwardCheck(call).judge_twins_pass(dataclasses.replace(real_pass, keeps_graph=False))


def compare_retry(call: CheckedCall, real_pass: BackwardPass | None) -> Comparison:
    """Line up the results of a call that `retried` has made, and its gradients for `real_pass`.

    Raises what the compiled side raised.
    """
    if call.real.error:
        raise call.real.error
    results = call.compare_results()
    if real_pass is None:
        return results
    gradients = BackwardCheck(call).compare(dataclasses.replace(real_pass, keeps_graph=False))
    return dataclasses.replace(
        gradients, pairs=results.pairs + gradients.pairs, divergences=results.divergences + gradients.divergences
    )


def _is_plain(real_pass: BackwardPass) -> bool:
    """Tell whether nothing has happened in or before the pass that only a twin can judge."""
    writes = real_pass.writes
    has_written = writes.made or writes.clobbered or writes.unexplained
    has_changed = real_pass.modified or real_pass.at_start
    return not (has_written or has_changed or real_pass.makes_graph or real_pass.directions or real_pass.exchanges)


def _largest_gradients(real_pass: BackwardPass) -> list[float]:
    return [size.largest if size.is_finite else math.inf for size in sizes_of(real_pass.gradients.values())]
