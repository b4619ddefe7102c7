"""Asks whether a result from another random stream could have come from the eager program."""

from __future__ import annotations

import math

import torch

from torchverdict.judge.allowance.spread import threshold
from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference.evaluate import Arguments, evaluate
from torchverdict.judge.reference.precision import precision_of
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.results import Difference, Verdict
from torchverdict.tape import generators
from torchverdict.tape.model import Step, Tape

_DRAWS = 16
# Below this, a mean says too little.
_FEWEST_ELEMENTS = 256
# Means of a few heavy-tailed draws are far from normal, so this test has to be blunt.
_MARGIN = 2.0


def random_storages(tape: Tape) -> set[int]:
    return tape.storages_after(lambda step: step.random_state is not None)


def draws_steer(tape: Tape, random: set[int]) -> bool:
    """Whether random numbers reach Python, or the shape of a result."""
    return any(step.steers and any(ref.storage in random for ref in step.inputs) for step in tape.steps)


class _FreshDraws(Variation):
    def __init__(self, seed: int) -> None:
        self._seed = seed << 20

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step.random_state is None:
            return evaluate(step, arguments)
        self._seed += 1
        generator = torch.Generator(generators.device_of(arguments)).manual_seed(self._seed)
        return evaluate(step, arguments, generator.get_state())


def implausible(tape: Tape, pairs: list[Pair]) -> list[Difference]:
    """The compiled results with a statistic that no fresh eager draw comes near."""
    pairs = [pair for pair in pairs if pair.ref and pair.ref.numel >= _FEWEST_ELEMENTS]
    drawn: list[list[dict[str, float]]] = [[] for _ in pairs]
    replay = Replay(tape)
    with plain_arithmetic():
        for seed in range(_DRAWS if pairs else 0):
            for n, result in replay.run(_FreshDraws(seed), [pair.ref for pair in pairs if pair.ref]):
                drawn[n].append(_statistics(result))
    found = []
    for pair, draws in zip(pairs, drawn, strict=True):
        actual = _statistics(pair.compiled)
        rounding = precision_of(pair.compiled.dtype).ordinary_error * actual["root mean square"]
        for name, value in actual.items():
            expected = torch.tensor([draw[name] for draw in draws], dtype=torch.float64, device="cpu")
            mean, spread = expected.mean().item(), expected.std().item()
            if math.isfinite(mean) and not abs(value - mean) <= _MARGIN * threshold(_DRAWS, 1) * spread + rounding:
                reason = f"is random, but its {name} is {value:.4g} where eager mode gives {mean:.4g} ± {spread:.2g}"
                found.append(Difference(pair.name, Verdict.INCONCLUSIVE, reason))
                break
    return found


def _statistics(value: torch.Tensor) -> dict[str, float]:
    real = (value.real if value.is_complex() else value).double()
    return {"mean": real.mean().item(), "root mean square": real.square().mean().sqrt().item()}
