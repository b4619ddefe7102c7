"""Checks the results of one compiled call."""

import contextlib
import dataclasses

import torch

from torchverdict import policy
from torchverdict.candidates.recipes import Recipe, Variant
from torchverdict.checking import failures, random_streams
from torchverdict.checking.comparison.aliasing import overwritten_results
from torchverdict.checking.comparison.compare import Comparison, compare, other_switches
from torchverdict.checking.comparison.observe import changes_by, observe
from torchverdict.checking.handler_changes import HandlerChanges
from torchverdict.checking.outcome import Outcome, add_caveat
from torchverdict.checking.random_streams import same_state
from torchverdict.checking.reruns import Finish, Named, Reruns
from torchverdict.checking.runs.sinks import CallRecording
from torchverdict.checking.runs.twins import CompiledTwin, RecordedTwin, Run, Twin, Untracked
from torchverdict.checking.state.rewinding import Changes
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.checking.value_check import ValueCheck
from torchverdict.compat import dynamo, inductor
from torchverdict.compat.redirect import Call
from torchverdict.errors import CannotRepeat
from torchverdict.judge.allowance.dependencies import precisions_of
from torchverdict.judge.alternatives import flips, streams
from torchverdict.judge.pairs import Ruling
from torchverdict.judge.precedents import Precedents
from torchverdict.judge.rulings import judge_tensors
from torchverdict.reasons import Advice, Caveat, Doubt, Free, Gap, Reason, Refusal, Rounding, Same, Skipped
from torchverdict.results import Source
from torchverdict.tape.model import Tape, refs_in
from torchverdict.tape.recorder import Recorder
from torchverdict.user_code import describe_error
from torchverdict.verdict import Evidence, Verdict


class ForwardCheck:
    def __init__(self, snapshot: Snapshot, eager: Call, compiled: Call, precedents: Precedents) -> None:
        self.snapshot, self._precedents = snapshot, precedents
        # Those that the compiled call ran, or failed to compile.
        self.graphs: list[inductor.Graph] = []
        self._graphs_with_kernels = 0
        # One from before this session. Unless an earlier session saw it built, nothing in it can be looked at.
        self.ran_older_graph = False
        self.eager_function, self.compiled_function = eager, compiled
        self.real = Run(snapshot)
        self.handlers = HandlerChanges(snapshot)
        self._skipped: list[Reason] = []
        # The compiled side with eager's random numbers, where the real call drew others.
        self._aligned: CompiledTwin | None = None
        self._own_random = False
        # Why a wrong-looking result would prove nothing about the compiler.
        self._caveat: Reason | None = None
        self._saved: list[torch.Tensor] = []
        self._recipe: Recipe | None = None
        # The first line that asked a twin whether it is being compiled, and whether twins say yes.
        self._askers: list[Source] = []
        self._as_if_compiled = False
        # Eager twins take the numbers of numpy.random from torch, as compiled code does.
        self._numpy_is_traced = False

    @property
    def tape(self) -> Tape:
        return self._recorded.tape

    @property
    def untracked(self) -> Untracked:
        return self._recorded.untracked

    @property
    def skipped(self) -> list[Reason]:
        return [*self._skipped, *self.tape.reduced.values()]

    @property
    def needed_eager_random(self) -> bool:
        """The real call drew other random numbers, so the verdict is about a rerun with eager mode's."""
        return self._aligned is not None

    @property
    def _own_variant(self) -> Variant:
        """The build that gave the results which are judged."""
        return Variant(self._aligned is not None or not self._own_random, recipe=self._recipe)

    @property
    def _is_blind(self) -> bool:
        return self.ran_older_graph and len(self.graphs) < len(self.snapshot.graphs)

    def run_eager(self, after_real_call: bool = False) -> None:
        """The recorded twin goes first: it can stop before doing what must not be done twice."""
        self._recorded = RecordedTwin(self.snapshot, Recorder())
        for exchange in self.snapshot.exchanges:
            self._recorded.recorder.given(exchange.received)
        drawing = dynamo.numpy_drawing_from_torch() if self._numpy_is_traced else contextlib.nullcontext()
        with dynamo.asked_whether_compiling(self._as_if_compiled) as self._askers, drawing:
            self._recorded.call(self.eager_function)
            self._eager: Twin = Twin(self.snapshot, self._recorded.untracked)
            self._eager.call(self.eager_function)
        if self._recorded.error is not None and self._eager.error is None:
            self._recorded.tape.gap = Gap.RECORDING(error=describe_error(self._recorded.error))
        if after_real_call and self._recorded.untracked:
            self._caveat = Caveat.UNCOPIED()
        if self._eager.error is None:
            self._require_same_collectives()

    def changes(self) -> Changes:
        """To the program's state, in eager mode. Ask before any backward pass."""
        twin = self._recorded
        storages = {ref.storage for step in self.tape.steps for ref in refs_in(map(step.arguments.get, step.written))}
        dense = {key: twin.stand_in(each.live) for key, each in self.snapshot.tensors.items() if each.copy}
        written = {key for key, each in dense.items() if twin.recorder.number_of(each) in storages}
        return changes_by(self._eager, written)

    def results_of(self, twin: Twin) -> Named:
        """Of one more twin, which has made the call."""
        observe([self._eager, twin])
        return twin.tensors

    def _require_same_collectives(self) -> None:
        # FSDP's own collectives are no part of a twin, nor are those by which DDP agrees on its buckets.
        extra = [each for each in self._eager.peers.unanswered if not (self.snapshot.replicated and each.is_broadcast)]
        if extra and not self.snapshot.aliases:
            raise CannotRepeat(Refusal.EXTRA_COLLECTIVE())

    def run_compiled(self, function: Call) -> None:
        with inductor.listening(lambda graph, _: self.graphs.append(graph)):
            self.real.call(function)
        graphs = [graph for graph in self.graphs if graph.failed_on is None]
        self._graphs_with_kernels = sum(graph.candidate.has_kernels for graph in graphs)
        self._own_random = not all(graph.draws_like_eager for graph in graphs)

    def judge_forward(self, check_distribution: bool) -> Outcome:
        self.handlers.take_out_of(self.real.contents)
        if self._only_eager_draws_from_numpy():
            self._numpy_is_traced = True
            self._start_again(self._as_if_compiled)
        outcome = self._against_eager(check_distribution)
        if self._numpy_is_traced and outcome.verdict.harmless:
            outcome.evidence.append(Evidence("what it draws from numpy.random", [Free.RANDOM()]))
        if outcome.verdict is Verdict.BUG and self._askers and not self._as_if_compiled:
            outcome = self._on_compiled_branch(outcome, check_distribution)
        if (self._eager.error is None) == (self.real.error is None):
            outcome.evidence += other_switches(self._eager, self.real)
        if type(self.real) is Run:
            outcome.evidence += overwritten_results(self._eager, self.real)
        return self.handlers.excuse(outcome)

    def _only_eager_draws_from_numpy(self) -> bool:
        unmoved = (same_state(self.snapshot.numpy_random, self.snapshot, run) for run in (self._eager, self.real))
        moved_torch = not same_state(self.snapshot.torch_random, self.snapshot, self.real)
        return list(unmoved) == [False, True] and moved_torch

    def _on_compiled_branch(self, first: Outcome, check_distribution: bool) -> Outcome:
        """What the program itself does differently when it is compiled is not the compiler's doing."""
        source = dataclasses.asdict(self._askers[0])
        self._start_again(as_if_compiled=True)
        if self._eager.error is not None and self.real.error is None:
            self._start_again(as_if_compiled=False)
        outcome = self._against_eager(check_distribution)
        if outcome.verdict.harmless:
            name = next(each.name for each in first.evidence if each.verdict is Verdict.BUG)
            outcome.evidence.append(Evidence(name, [Free.OWN_BRANCH(source=source)]))
        return outcome

    def _start_again(self, as_if_compiled: bool) -> None:
        self._as_if_compiled, self._skipped, self._aligned, self._caveat = as_if_compiled, [], None, None
        self.run_eager(after_real_call=True)

    def _against_eager(self, check_distribution: bool) -> Outcome:
        if self._eager.error or self.real.error:
            return failures.judge_errors("the call", self._eager.error, self.real.error)
        self._notice_unrepeatable()
        comparison = self._compare(self.real)
        random = streams.random_storages(self._recorded.tape)
        comparison.mismatches += random_streams.stuck(comparison, random, self.tape, self._eager, self.real)
        drew_as_much = same_state(self.snapshot.torch_random, self._eager, self.real)
        if random and not (drew_as_much and comparison.first_change() is None):
            aligned = CompiledTwin(self.snapshot, self._recorded.untracked, Variant(True, recipe=self._recipe))
            aligned.call(self.compiled_function)
            lined_up = same_state(self.snapshot.torch_random, self._eager, aligned)
            lined_up = lined_up and aligned.draws.matches(self._recorded.tape)
            if self._own_random or not (lined_up and drew_as_much):
                return self._judge_across_streams(comparison, aligned, lined_up, random, check_distribution)
        outcome = self._rule(comparison, self._results_of, self.real.recording)
        return outcome if outcome.verdict is not Verdict.INCONCLUSIVE else self._on_another_branch() or outcome

    def _notice_unrepeatable(self) -> None:
        if not same_state(self.snapshot.numpy_random, self.real, self._eager):
            self._caveat = Caveat.NUMPY_DRAWS()
        if self.snapshot.arrays_alias_tensors():
            self._caveat = Caveat.NUMPY_SHARES()
        for key, leaf in self._eager.copy.leaves.items():
            if not self.snapshot.tensors[key].is_leaf and leaf.grad is not None:
                self._caveat = Caveat.OWN_BACKWARD()

    def _compare(self, compiled: Run) -> Comparison:
        eager, recorded, actual = observe([self._eager, self._recorded, compiled])
        comparison = compare(eager, recorded, actual, self._recorded.recorder)
        self._skipped += comparison.skipped
        return comparison

    def _judge_across_streams(
        self, direct: Comparison, aligned: CompiledTwin, lined_up: bool, random: set[int], check_distribution: bool
    ) -> Outcome:
        """What randomness does not reach is judged as it is. The rest is judged on a rerun with eager's draws."""
        tape = self._recorded.tape
        steered = streams.draws_steer(tape, random)
        fixed, drawn = random_streams.split(direct, random, steered)
        outcome, changed = self._rule(fixed, self._results_of, self.real.recording), drawn.first_change()
        if not steered:
            aligned.require_every_graph()
        if aligned.error is not None:
            self._caveat = Caveat.OTHER_DRAWS()
            rerun = Outcome.of(changed or "the result", Doubt.NO_RERUN(error=describe_error(aligned.error)))
            return random_streams.combine(outcome, rerun, changed, tape)
        self._aligned = aligned
        if not lined_up:
            self._caveat = Caveat.OTHER_DRAWS()
        _, redrawn = random_streams.split(self._compare(aligned), random, steered)
        rerun = self._rule(redrawn, self._results_of, aligned.recording)
        if len(aligned.graphs) < len(self.snapshot.graphs):
            self._skipped.append(Skipped.RANDOM_BRANCH())
        rerun.evidence += streams.out_of_range(tape, drawn.pairs)
        rerun.evidence += random_streams.not_finite_alone({p.name: (p.eager, p.compiled) for p in drawn.pairs})
        if rerun.verdict.harmless and check_distribution and not steered:
            with self._recorded.isolated():
                rerun.evidence += streams.implausible(tape, drawn.pairs)
        return random_streams.combine(outcome, rerun, changed, tape)

    def _on_another_branch(self) -> Outcome | None:
        """If Python read a close call, the compiled code may be right about the way that eager mode did not go."""
        with self._recorded.isolated():
            alternatives = flips.close_calls(self._recorded.tape).alternatives
        first = self._eager, self._recorded
        for alternative in alternatives[: policy.MOST_BRANCHES]:
            self._eager, self._recorded = (RecordedTwin(self.snapshot, Recorder(alternative)) for _ in range(2))
            for twin in (self._eager, self._recorded):
                twin.call(self.eager_function)
            if self._eager.error is None and self._rule(self._compare(self.real)).verdict.harmless:
                return Outcome.of("the call", Rounding.OTHER_BRANCH())
        self._eager, self._recorded = first
        return None

    def _rule(
        self, comparison: Comparison, finish: Finish | None = None, recording: CallRecording | None = None
    ) -> Outcome:
        """Without `finish`, the values are only judged end to end."""
        tape, divergences, kernels = self._recorded.tape, comparison.divergences, None
        if finish:
            values = self._value_check(comparison, finish, recording)
            rulings, kernels = values.rule(), values.kernels.summary() if values.kernels else None
            self._skipped += (each for each in values.skipped if not (self._is_blind and each.is_a(Skipped.REWRITES)))
        else:
            with self._recorded.isolated():
                rulings = judge_tensors(tape, comparison.pairs, self._saved)
        if self._is_blind:
            _doubt_coarse(rulings, tape)
        if divergences:
            with self._recorded.isolated():
                add_caveat(divergences, flips.close_calls(tape).caveat)
        add_caveat([*divergences, *rulings], self._caveat)
        # This is the evidence that a call is identical: all of it was compared, and only these things differ.
        rest = Evidence("the rest", [Same.BITS()])
        outcome = Outcome([*divergences, *comparison.mismatches, *rulings, rest], kernels=kernels)
        if outcome.verdict is Verdict.BUG and tape.misdeclared:
            outcome.advice = [next(iter(tape.misdeclared.values())), Advice.OPCHECK()]
        elif self._is_blind and outcome.verdict is Verdict.INCONCLUSIVE:
            outcome.advice = [Advice.COMPILE_ANEW()]
        return outcome

    def _value_check(self, comparison: Comparison, finish: Finish, recording: CallRecording | None) -> ValueCheck:
        reruns = Reruns(self.compiled_function, self._eager, self._recorded, self._own_variant, finish)
        # Graphs of another backend, or from before the session, run unnoticed.
        precedents = self._precedents if self._graphs_with_kernels >= len(self.snapshot.graphs) else None
        recording = recording if self._graphs_with_kernels else None
        return ValueCheck(comparison.pairs, reruns, recording, self._saved, precedents)

    @staticmethod
    def _results_of(twin: Twin) -> Named:
        return twin.tensors


def _doubt_coarse(rulings: list[Ruling], tape: Tape) -> None:
    """The allowance alone passes faults of several percent, and a sharp check is only a new compile away."""
    passed = {each.pair: each for each in rulings if each.pair.differs and each.verdict.harmless}
    for pair, precision in precisions_of(tape, list(passed)).items():
        if precision.is_coarse:
            passed[pair].reasons, passed[pair].smooth = [Doubt.OLDER_GRAPH(precision=precision.name)], False
