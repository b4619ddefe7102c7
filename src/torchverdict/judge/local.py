"""Judges each stretch of the tape from the values that the compiled code really had at its start.

End to end, an ill-conditioned step or a flipped branch widens the allowance until it could hide a bug. Cut at the
compiled code's own intermediates, nothing is amplified: each stretch is either legal rounding or it is not.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from torchverdict.internals import tensors
from torchverdict.judge import lineage
from torchverdict.judge.evaluate import Arguments, evaluate_as_eager
from torchverdict.judge.ladder import rule_end_to_end
from torchverdict.judge.op_kinds import UNINITIALISED, Kind, decides, kind_of
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.precision import Precision, precision_of
from torchverdict.judge.replay import NoReference, Replay, Variation
from torchverdict.judge.spread import gap_norm
from torchverdict.judge.witnesses import Witnesses
from torchverdict.results import Verdict
from torchverdict.tape.model import Ref, Step, Storage, Tape

Place = tuple[Step, int]


@dataclass
class _Cut:
    # What eager mode's kernel gives on the compiled code's inputs, and what the compiled code has.
    eager: torch.Tensor
    compiled: torch.Tensor


def rule_locally(tape: Tape, pairs: list[Pair], intermediates: list[torch.Tensor]) -> dict[Pair, Ruling]:
    """Rulings for the pairs that the intermediates settle. They have no reference."""
    pairs = [pair for pair in pairs if pair.ref]
    rejected: set[Place] = set()
    for _ in range(2 if tape.is_large else 3):
        guide = _Guide(tape, Witnesses(intermediates), rejected)
        try:
            values = dict(Replay(tape).run(guide, [pair.ref for pair in pairs if pair.ref]))
        except NoReference:
            return {}
        if not guide.cuts:
            return {}
        cut_tape, places, splices = _cut(tape, guide.cuts)
        finals = {
            dataclasses.replace(pair, eager=values.pop(n).to(pair.eager.dtype)): pair for n, pair in enumerate(pairs)
        }
        rulings = {ruling.pair: ruling for ruling in rule_end_to_end(cut_tape, [*places, *finals])}
        verdicts = {place: rulings[pair].verdict for pair, place in places.items() if pair in rulings}
        illegal = {place for place, verdict in verdicts.items() if not verdict.harmless}
        if not illegal:
            break
        rejected |= illegal
    free = {place for place, verdict in verdicts.items() if verdict is Verdict.UNSPECIFIED}
    after_illegal, after_free = (
        cut_tape.storages_after({splices[place] for place in group}.__contains__) for group in (illegal, free)
    )
    settled = {}
    for local, pair in finals.items():
        assert pair.ref is not None
        ruling = rulings.get(local) or Ruling(pair, Verdict.ROUNDING, "")
        if pair.ref.storage not in after_illegal and ruling.verdict is not Verdict.INCONCLUSIVE:
            settled[pair] = _restated(pair, ruling, guide.precision_of(pair.ref), pair.ref.storage in after_free)
    return settled


def _restated(pair: Pair, local: Ruling, precision: Precision, after_free_choice: bool) -> Ruling:
    if local.verdict is Verdict.BUG:
        reason = f"{local.reason}, judged from the compiled code's own intermediate values"
        return Ruling(pair, Verdict.BUG, reason, excess=local.excess)
    if local.verdict is Verdict.UNSPECIFIED:
        return Ruling(pair, Verdict.UNSPECIFIED, local.reason)
    if after_free_choice:
        return Ruling(pair, Verdict.UNSPECIFIED, "may differ: it follows from a step with several legal results")
    reason = f"differs only by {precision.name} rounding, amplified or not: each step is right on its own inputs"
    return Ruling(pair, Verdict.ROUNDING, reason, smooth=pair.eager.is_floating_point() and _stays_close(pair))


def _stays_close(pair: Pair) -> bool:
    """Near enough for a tolerance to be worth suggesting."""
    eager, compiled = pair.eager.flatten(), pair.compiled.flatten()
    return gap_norm(compiled, eager) <= 0.1 * float(torch.linalg.vector_norm(eager, dtype=torch.float64))


class _Guide(Variation):
    """Runs eager mode's own kernels, and goes on from the compiled code's value wherever it finds one."""

    def __init__(self, tape: Tape, witnesses: Witnesses, rejected: set[Place]) -> None:
        self._witnesses, self._rejected = witnesses, rejected
        self._coarsest = lineage.coarsest_precisions(tape)
        self.cuts: dict[Place, _Cut] = {}

    def precision_of(self, ref: Ref) -> Precision:
        return max(self._coarsest[ref.storage], precision_of(ref.dtype))

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        values = evaluate_as_eager(step, arguments)
        if step.name in UNINITIALISED or (kind_of(step) is Kind.EXACT and not decides(step)):
            return values
        for n, (ref, value) in enumerate(zip(step.outputs, values, strict=True)):
            if (step, n) not in self._rejected:
                found = self._witnesses.find(step, arguments, ref, value, self.precision_of(ref))
                if found is not None:
                    self.cuts[step, n] = _Cut(
                        value.to(ref.dtype), found.new_empty(ref.shape, dtype=ref.dtype).copy_(found)
                    )
                    values[n] = found
        return values


def _cut(tape: Tape, cuts: dict[Place, _Cut]) -> tuple[Tape, dict[Pair, Place], dict[Place, Step]]:
    """After each matched step, sets its result aside to be judged, and puts the compiled code's in its place."""
    cut_tape = Tape(list(tape.storages))
    places, splices = {}, {}

    def new_ref(like: torch.Tensor, initial: torch.Tensor | None) -> Ref:
        size = like.numel() * like.element_size()
        cut_tape.storages.append(Storage(size, like.dtype, like.device, initial, approximate=initial is not None))
        return Ref(len(cut_tape.storages) - 1, like.dtype, tuple(like.shape), like.stride(), 0)

    for step in tape.steps:
        cut_tape.steps.append(step)
        for n, ref in enumerate(step.outputs):
            if cut := cuts.get((step, n)):
                compiled = cut.compiled
                aside, given = new_ref(compiled, None), new_ref(compiled, tensors.storage_bytes(compiled))
                splices[step, n] = Step(torch.ops.aten.clone.default, {"self": given}, results=(ref,))
                cut_tape.steps += [
                    Step(torch.ops.aten.clone.default, {"self": ref}, results=(aside,)),
                    splices[step, n],
                ]
                places[Pair(step.name, cut.eager, compiled, aside)] = step, n
    return cut_tape, places, splices
