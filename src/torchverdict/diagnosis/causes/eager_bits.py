"""Experiments on a harmless difference: what each setting leaves of it, and the fewest that give eager mode's bits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict.candidates.recipes import Recipe
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import taps
from torchverdict.compat.runtime import settings
from torchverdict.experiments import switches
from torchverdict.experiments.call import Call
from torchverdict.experiments.recording import checksum
from torchverdict.experiments.switches import Switch
from torchverdict.judge.allowance.spread import gap_norm
from torchverdict.judge.pairs import as_real
from torchverdict.judge.reference.precision import REDUCED
from torchverdict.processes import forks
from torchverdict.processes.forks import Lost
from torchverdict.results import Effect, Experiment
from torchverdict.tape.disk_store import release_pages

_MOST_PATTERNS = 4


@dataclass(frozen=True)
class Measured:
    """How the results of one build of the call compare with eager mode's."""

    checksums: tuple[int, ...]
    is_exact: bool
    difference: float
    # The error against float64, in units of eager mode's own error.
    error: float | None


@dataclass
class Choice:
    """Settings that were tried together, and the share of the difference that they leave."""

    switches: list[Switch]
    remaining: float

    @property
    def recipe(self) -> Recipe:
        return switches.together(self.switches)


def measure(call: Call, recipe: Recipe | None) -> Measured:
    comparison = call.compare(call.variant(recipe), taps.Sink())
    references = {each.pair.name: each.reference for each in call.outcome.rulings}
    differences, errors, checksums = [], [], []
    for pair in comparison.pairs:
        eager, compiled = _flat(pair.eager), _flat(pair.compiled)
        differences.append(gap_norm(compiled, eager) if pair.differs else 0.0)
        if (reference := references.get(pair.name)) is not None and reference.shape == pair.eager.shape:
            own = gap_norm(eager, _flat(reference))
            errors.append((gap_norm(compiled, _flat(reference)) if pair.differs else own, own))
        checksums.append(checksum(pair.compiled))
        release_pages()
    compiled_error, eager_error = (math.hypot(*(each[side] for each in errors)) for side in (0, 1))
    return Measured(
        tuple(checksums),
        not comparison.divergences and not any(pair.differs for pair in comparison.pairs),
        math.hypot(*differences),
        compiled_error / eager_error if eager_error else None,
    )


def _flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value).flatten()


class Experiments:
    """Measures what each switch leaves of a harmless difference. Each experiment compiles the whole call again."""

    def __init__(self, call: Call, baseline: Measured) -> None:
        self._call, self._baseline = call, baseline
        self.results: dict[Switch, Experiment] = {}
        if call.check.drew_other_numbers:
            effect = Effect.EXACT if baseline.is_exact else Effect.CURES
            self.results[switches.RANDOM] = Experiment(switches.RANDOM.label, effect)
        ops = [name for step in call.check.tape.steps if (name := provenance.op_name(step.op))]
        self._candidates = switches.that_bear_on(call.graphs[0], ops, call.device, call.has_narrow_floats)

    def on_each_stage(self) -> None:
        self._sift([[switches.stopping_after(level)] for level in self._call.candidate.stops])

    def on_each_setting(self, fired: list[str]) -> None:
        patterns = [switches.leaving_out(name) for name in fired if name.startswith("pattern")][:_MOST_PATTERNS]
        solo = [*self._full_precision(), *(switch for switch in self._candidates if switch.rounds), *patterns]
        self._sift([*([switch] for switch in solo), [switch for switch in self._candidates if switch.often_blamed]])

    def on_likely_settings(self) -> None:
        likely = (each for each in self._candidates if each.is_likely or (each.rounds and each.affects))
        self._sift([[switch] for switch in (*self._full_precision(), *likely)])

    def _sift(self, groups: list[list[Switch]]) -> None:
        self.results |= switches.sift([] if self._baseline.is_exact else groups, self._attempts)

    def closest(self, is_thorough: bool) -> Choice | None:
        """Return the fewest settings that give eager mode's bits, or else those that come closest to them.

        Unless it `is_thorough`, it tries one combination, and does not look for settings that this can do without.
        """
        if self._baseline.is_exact:
            return Choice([], 0.0)
        tried = {it: each for it, each in self.results.items() if it.recipe.settings and it is not switches.RANDOM}
        choices = [Choice([switch], left_by(each)) for switch, each in tried.items()]
        helpful = [switch for switch, each in tried.items() if each.effect is Effect.CHANGES]
        narrow = [switch for switch in helpful if not switch.broad]
        combinations = [narrow, helpful] if is_thorough else []
        if self._call.candidate.has_kernels and (uncompiled := settings.for_eager_kernels()):
            combinations.append([*narrow, *(switches.setting(name, value) for name, value in uncompiled.items())])
        if all(each.remaining for each in choices):
            together = [each for n, each in enumerate(combinations) if len(each) > 1 and each not in combinations[:n]]
            results = self._attempts([switches.together(each) for each in together], fork=is_thorough)
            choices += map(Choice, together, map(left_by, results))
        best = min(choices, key=lambda each: (each.remaining, len(each.switches)), default=None)
        if best is None or best.remaining >= 1:
            return None
        return self._fewest(best) if is_thorough and not best.remaining else best

    def _fewest(self, exact: Choice) -> Choice:
        for switch in list(exact.switches):
            rest = Choice([other for other in exact.switches if other is not switch], 0.0)
            if rest.switches and next(self._attempts([rest.recipe])).effect is Effect.EXACT:
                exact = rest
        return exact

    def _full_precision(self) -> list[Switch]:
        steps = [step for step in self._call.check.tape.steps if step.reduced_precision]
        if not steps:
            return []
        name = REDUCED[steps[0].reduced_precision or ""].name
        doing = f"the program allows {name}, in which matmuls or convolutions round their float32 inputs"
        recipe = Recipe(settings=settings.full_float32(self._call.device))
        return [Switch(f"{name} turned off", recipe, doing, rounds=True)]

    def _attempts(self, recipes: list[Recipe], fork: bool = True) -> Iterator[Experiment]:
        """Yield an experiment for each recipe. Without `fork`, the builds stay in this process, for later timing."""
        for measured in forks.each((functools.partial(measure, self._call, each) for each in recipes), fork=fork):
            if isinstance(measured, Lost):
                yield Experiment("", Effect.UNKNOWN, measured.reason)
                continue
            effect = Effect.NONE if measured.checksums == self._baseline.checksums else Effect.CHANGES
            remaining = measured.difference / self._baseline.difference if self._baseline.difference else None
            yield Experiment("", Effect.EXACT if measured.is_exact else effect, "", remaining, measured.error)


def left_by(experiment: Experiment) -> float:
    """Return the share of the difference that an experiment leaves. It is 0 only if the bits are eager mode's."""
    return 0.0 if experiment.effect is Effect.EXACT else experiment.remaining or 1.0
