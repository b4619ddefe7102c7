"""Replays in which near-ties go the other way: a comparison, a floor, an argmax, the side of a ReLU, a branch.

Ordinary samples flip too rarely to be relied on, because each flips other elements than the compiled code did.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torchverdict import policy
from torchverdict.errors import NoReference
from torchverdict.judge.allowance.rounding import RoundingModel, Sample
from torchverdict.judge.alternatives.choices import Choice
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.operators.rule import Arguments, Jump
from torchverdict.reasons import Caveat, Reason
from torchverdict.tape.model import Ref, Step, Storage, Tape


class Flips:
    """Replays a tape with a sample's decisions and no other error, so its values are ones that a flip really gives."""

    def __init__(self, replay: Replay, model: RoundingModel, wanted: Sequence[Ref]) -> None:
        self._replay, self._model = replay, model
        self.steps = {step for step in replay.tape.steps_behind(wanted) if step.decides}
        self._exact = operands_of(self.steps, replay, Variation(), wanted)

    def run(self, seed: int, wanted: Sequence[Ref]) -> Iterator[tuple[int, torch.Tensor]]:
        sampled = operands_of(self.steps, self._replay, Sample(self._model, seed), wanted)
        return self._replay.run(_SampledDecisions(self._exact, sampled), wanted)


def operands_of(steps: set[Step], replay: Replay, variation: Variation, wanted: Sequence[Ref]) -> dict[Step, Arguments]:
    listener = _OperandRecorder(variation, steps)
    for _ in replay.run(listener, wanted) if steps else ():
        pass
    return listener.operands


def _boost(exact: torch.Tensor, sampled: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Return `sampled` with its error from `exact` enlarged.

    Whole numbers have no error. They follow from an earlier decision, and so keep this replay's `own` values.
    """
    boosted = torch.lerp(exact, sampled, policy.FLIP_BOOST)
    boosted = torch.where(boosted.isfinite() & (sampled != exact), boosted, sampled)
    return torch.where((exact.frac() == 0) & (sampled.frac() == 0), own, boosted)


class _OperandRecorder(Variation):
    def __init__(self, inner: Variation, steps: set[Step]) -> None:
        self._inner, self._steps = inner, steps
        self.operands: dict[Step, Arguments] = {}

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step in self._steps:
            names = ["self"] if step.rule.jump is Jump.GATE else arguments
            self.operands[step] = {
                name: arguments[name].clone()
                for name in names
                if isinstance(arguments[name], torch.Tensor) and arguments[name].is_floating_point()
            }
        return self._inner.outputs(step, arguments)

    def python_read(self, step: Step, value: torch.Tensor) -> None:
        self._inner.python_read(step, value)

    def constant(self, storage: Storage, values: torch.Tensor) -> torch.Tensor:
        return self._inner.constant(storage, values)


class _SampledDecisions(Variation):
    def __init__(self, exact: dict[Step, Arguments], sampled: dict[Step, Arguments]) -> None:
        self._exact, self._sampled = exact, sampled

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step not in self._sampled:
            return evaluate(step, arguments)
        sampled = self._sampled[step].items()
        operands = {name: _boost(self._exact[step][name], value, arguments[name]) for name, value in sampled}
        decided = evaluate(step, arguments | operands)
        if step.rule.jump is Jump.COMPARISON:
            # An exact tie is not flipped, since that is just what a bug that mixes up > and >= would do.
            return [torch.where(arguments["self"] == arguments["other"], evaluate(step, arguments)[0], decided[0])]
        if step.rule.jump is Jump.KINK:
            exact = evaluate(step, arguments)[0]
            same_side = (decided[0] == operands["self"]) == (exact == arguments["self"])
            return [torch.where(same_side, exact, decided[0])]
        if step.rule.jump is Jump.SELECTION:
            exact_values = evaluate(step, arguments)
            return [a if a.is_floating_point() else b for a, b in zip(exact_values, decided, strict=True)]
        return decided


@dataclass(frozen=True)
class Branches:
    """Whether rounding could change the Python branches that a tape takes, and to what."""

    # None if the tape's branches and shapes are the same however it is rounded.
    caveat: Reason | None
    # Other legal outcomes of near-ties, earliest first: the index among the Python reads, and the value read.
    alternatives: list[tuple[int, int]]


def close_calls(tape: Tape) -> Branches:
    """Find the near-ties at which rounding or a free choice could change a Python branch or a shape."""
    replay = Replay(tape)
    shaped = [step.outputs[0] for step in tape.steps if step.op and step.steers]
    reads = {step: n for n, step in enumerate(step for step in tape.steps if step.op is None)}
    if not reads and not shaped:
        return Branches(None, [])
    try:
        with plain_arithmetic():
            flips = Flips(replay, RoundingModel(), shaped)
            for seed in range(tape.tries(policy.BRANCH_FLIPS)):
                if seed >= policy.FRUITLESS_FLIPS and not replay.other_reads:
                    break
                list(flips.run(seed, shaped))
                list(replay.run(Choice(seed), shaped))
    except NoReference:
        caveat: Reason | None = Caveat.BRANCH_UNKNOWN()
    else:
        caveat = Caveat.BRANCH() if replay.control_flow_varies else None
    return Branches(caveat, sorted((reads[step], value) for step, value in replay.other_reads))
