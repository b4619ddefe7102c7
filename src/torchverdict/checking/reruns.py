"""Runs the compiled side again on a twin, to see what the real call could not show."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from torchverdict.candidates.recipes import Variant
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.observe import observe
from torchverdict.checking.replays import Named, judge_replay
from torchverdict.checking.runs.compiled_twins import CompiledTwin, RecordedCompiledTwin
from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.runs.twins import Twin
from torchverdict.compat import subclasses
from torchverdict.compat.compiler import inductor, taps
from torchverdict.compat.compiler.lowered import Lowered
from torchverdict.compat.runtime import tensors
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.judge.pairs import Pair, same_bits
from torchverdict.judge.rewrite import CannotCompare, Rewrites

# Given a twin that has made the call, this runs it to the end of the phase being judged and returns its tensors.
Finish = Callable[[Twin], Named]


@dataclass
class Reruns:
    """Runs a checked call's compiled function again on twins, to tap its kernels or to record its graphs."""

    call: CheckedCall
    finish: Finish = lambda twin: twin.tensors

    def kernels(self, real: list[KernelJudge], pairs: list[Pair]) -> list[KernelFindings]:
        """Judge kernels that ran untapped, as those of a CUDA graph do. Return findings for each `real` phase.

        A twin runs the program's own kernels if it is known how to tap them. Otherwise a new build shows how, and later
        calls then need no new build. That build stands for the program's kernels only if it is the same code, or gives
        the same bits.
        """
        ran = [each for judge in real for each in judge.runs]
        has_replays = any(judge.has_replays for judge in real)
        if not (has_replays and _can_be_tapped(ran)):
            twin, results = self._run(self._compiled_twin, dataclasses.replace(self.call.variant, anew=True))
            if not _has_judged(twin, results, len(real)):
                return self._not_tapped(len(real))
            is_same_code = _recognise(ran, [each for judge in twin.judges for each in judge.runs])
            if (is_same_code and not has_replays) or _reproduces(results, pairs):
                return [judge.findings for judge in twin.judges]
            if not _can_be_tapped(ran):
                return [KernelFindings(unseen="other_bits", draws=each.findings.draws) for each in twin.judges]
        twin, results = self._run(self._compiled_twin, self.call.variant)
        if not _has_judged(twin, results, len(real)):
            return self._not_tapped(len(real))
        if has_replays:
            judge_replay(twin, results, pairs, again=lambda: self._run(self._compiled_twin, self.call.variant)[1])
        return [judge.findings for judge in twin.judges]

    def _not_tapped(self, phases: int) -> list[KernelFindings]:
        return [KernelFindings(unseen="sharded" if self.call.snapshot.aliases else "not_tapped") for _ in range(phases)]

    def kernels_apart(self, pairs: list[Pair]) -> KernelFindings | None:
        """Judge a build in which every buffer reaches a tap. Return None unless it gives the same bits."""
        twin, results = self._run(self._compiled_twin, dataclasses.replace(self.call.variant, tapped=True))
        if not (results and _reproduces(results, pairs)):
            return None
        forward, *later = (judge.findings for judge in twin.judges)
        return later[-1].after(forward, is_fault_known=False) if later else forward

    def rewrites(self, pairs: list[Pair], anew: bool = False) -> Rewrites:
        """Record the compiler's last graphs. Raises CannotCompare."""
        call = self.call
        if call.has_effect:
            raise CannotCompare("has_effect")
        # Another backend's kernels might write to tensors that no twin has a copy of.
        if call.untracked and call.has_foreign_kernels:
            raise CannotCompare("unseen")
        twin, results = self._run(self._recorded_twin, dataclasses.replace(call.variant, anew=anew))
        assert isinstance(twin, RecordedCompiledTwin)
        if twin.without_kernels.met_unknown_graph and not anew:
            return self.rewrites(pairs, anew=True)
        if not all(pair.name in results and tensors.is_dense(results[pair.name]) for pair in pairs):
            raise CannotCompare(twin.error.why if isinstance(twin.error, taps.CannotRun) else "not_rebuilt")
        return Rewrites(call.tape, twin.tape, {pair.name: twin.recorder.ref(results[pair.name]) for pair in pairs})

    def _compiled_twin(self, variant: Variant | None) -> CompiledTwin:
        return CompiledTwin(self.call.snapshot, self.call.untracked, variant)

    def _recorded_twin(self, variant: Variant | None) -> CompiledTwin:
        return RecordedCompiledTwin(self.call.snapshot, variant, self.call.kernels.draws)

    def _run(self, make_twin: Callable[[Variant | None], CompiledTwin], variant: Variant) -> tuple[CompiledTwin, Named]:
        """Run the call on a new twin, and return the twin and its tensors. There are no tensors if it fails."""
        call = self.call
        if variant.anew and call.ran_older_graph and call.retraced:
            with inductor.building(inductor.TAPPABLE):
                (twin := make_twin(None)).call(call.retraced)
        else:
            (twin := make_twin(variant)).call(call.compiled_function)
        if twin.error is None:
            observe([call.eager.plain, twin])
        elif twin.was_rejected and call.real.judge.calls and not variant.tapped:
            (twin := make_twin(None)).call_graphs(call.real)
        named = {} if twin.error is not None else self.finish(twin)
        return twin, {
            path: part for name, each in named.items() for path, part in subclasses.innermost(each, name).items()
        }


def _can_be_tapped(ran: list[Lowered | taps.Loaded]) -> bool:
    return all(isinstance(each, Lowered) or each.graph for each in ran)


def _has_judged(twin: CompiledTwin, results: Named, phases: int) -> bool:
    return bool(results) and len(twin.judges) >= phases and not any(judge.findings.unseen for judge in twin.judges)


def _recognise(ran: list[Lowered | taps.Loaded], rebuilt: list[Lowered | taps.Loaded]) -> bool:
    """Give each untapped graph the notes on its new build. Return whether all of them are the same code."""
    if len(ran) != len(rebuilt):
        return False
    both = zip(ran, rebuilt, strict=True)
    same = [old.recognise(new) for old, new in both if isinstance(old, taps.Loaded) and isinstance(new, Lowered)]
    return all(same)


def _reproduces(results: Named, pairs: list[Pair]) -> bool:
    return all(pair.name in results and same_bits(results[pair.name], pair.compiled) for pair in pairs if pair.ref)
