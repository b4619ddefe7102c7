"""Asks whether a result from another random stream could have come from the eager program."""

import math
from collections.abc import Iterator

import torch

from torchverdict import policy
from torchverdict.judge.allowance.spread import threshold
from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference.evaluate import evaluate
from torchverdict.judge.reference.precision import precision_of
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.operators.rule import Arguments
from torchverdict.reasons import Doubt, Fault
from torchverdict.tape import draws
from torchverdict.tape.model import Step, Tape
from torchverdict.verdict import Evidence

# Each draw of one replay gets a seed of its own.
_SEED_BITS = 20


def random_storages(tape: Tape) -> set[int]:
    return tape.storages_after(lambda step: step.random_state is not None)


def draws_steer(tape: Tape, random: set[int]) -> bool:
    """Whether random numbers reach Python, or the shape of a result."""
    return any(step.steers and any(ref.storage in random for ref in step.inputs) for step in tape.steps)


class _FreshDraws(Variation):
    def __init__(self, seed: int) -> None:
        self._seed = seed << _SEED_BITS

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        if step.random_state is None:
            return evaluate(step, arguments)
        self._seed += 1
        generator = torch.Generator(draws.device_of(arguments)).manual_seed(self._seed)
        return evaluate(step, arguments, generator.get_state())


def implausible(tape: Tape, pairs: list[Pair]) -> list[Evidence]:
    """The compiled results with a statistic that no fresh eager draw comes near."""
    pairs = [pair for pair in pairs if pair.ref and pair.ref.numel >= policy.FEWEST_RANDOM_ELEMENTS]
    drawn: list[list[dict[str, float]]] = [[] for _ in pairs]
    replay = Replay(tape)
    with plain_arithmetic():
        for seed in range(policy.FRESH_DRAWS if pairs else 0):
            for n, result in replay.run(_FreshDraws(seed), [pair.ref for pair in pairs if pair.ref]):
                drawn[n].append(_statistics(result))
    found = []
    for pair, fresh in zip(pairs, drawn, strict=True):
        actual = _statistics(pair.compiled)
        rounding = precision_of(pair.compiled.dtype).ordinary_error * actual["root mean square"]
        for name, value in actual.items():
            expected = torch.tensor([draw[name] for draw in fresh], dtype=torch.float64, device="cpu")
            mean, spread = expected.mean().item(), expected.std().item()
            allowed = policy.RANDOM_MARGIN * threshold(policy.FRESH_DRAWS, 1) * spread + rounding
            if math.isfinite(mean) and not abs(value - mean) <= allowed:
                reason = Doubt.IMPLAUSIBLE(statistic=name, value=value, mean=mean, spread=spread)
                found.append(Evidence(pair.name, [reason]))
                break
    return found


def out_of_range(tape: Tape, pairs: list[Pair]) -> Iterator[Evidence]:
    """The compiled results that are draws themselves, and have values that their distribution excludes."""
    last_writers = {ref.storage: step for step in tape.steps for ref in step.outputs}
    for pair in pairs:
        step = last_writers.get(pair.ref.storage) if pair.ref else None
        if step and step.rule.drawn_range and not pair.compiled.is_complex():
            low, high = step.rule.drawn_range(step.arguments)
            # A bound may be a tensor, or the draws may fill only part of the result.
            applies = isinstance(high, int | float) and not _outside(pair.eager, low, high)
            if applies and (count := _outside(pair.compiled, low, high)):
                reason = Fault.OUT_OF_RANGE(outside=count, total=pair.compiled.numel(), range=f"[{low}, {high})")
                yield Evidence(pair.name, [reason])


def _outside(values: torch.Tensor, low: float, high: float) -> int:
    wide = values.double() if values.is_floating_point() else values.long()
    return int((~((low <= wide) & (wide < high))).sum())


def _statistics(value: torch.Tensor) -> dict[str, float]:
    real = (value.real if value.is_complex() else value).double()
    return {"mean": real.mean().item(), "root mean square": real.square().mean().sqrt().item()}
