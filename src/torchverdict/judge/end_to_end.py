"""Tries one explanation after another on the elements that differ, and rules on what is left."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from torchverdict.judge.allowance import dependencies
from torchverdict.judge.allowance.open_elements import CLEAR_EXCESS, OpenElements
from torchverdict.judge.allowance.rounding import RoundingModel
from torchverdict.judge.allowance.spread import MOST_SAMPLES, Spread, distance, gap_norm, threshold
from torchverdict.judge.alternatives.choice_search import try_choices
from torchverdict.judge.alternatives.choices import Garbage
from torchverdict.judge.alternatives.flips import Flips
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.reference.precision import precision_of
from torchverdict.judge.reference.replay import NoReference, Replay, Variation
from torchverdict.results import Verdict
from torchverdict.tape.model import Ref, Step, Tape
from torchverdict.tape.spool import Spool, release_pages

_UNINITIALISED = "it holds memory that was allocated and never written"
_CLOSE_CALL = "a comparison, rounding or ranking was too close to call"


def rule_end_to_end(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """One ruling for each pair that is not both identical and fully specified."""
    allocations = dependencies.uninitialised_steps(tape)
    unwritten = tape.storages_after(allocations.__contains__) if allocations else set()
    differing = {pair for pair in pairs if pair.differs}
    pairs = [pair for pair in pairs if pair in differing or (pair.ref and pair.ref.storage in unwritten)]
    on_tape = [pair for pair in pairs if pair.ref]
    try:
        rulings = _EndToEnd(tape, allocations).climb(on_tape) if on_tape else {}
        failure = tape.gap or "it is not an ordinary dense tensor"
    except NoReference as error:
        rulings, failure = {}, str(error)
    reason = f"differs, and there is no float64 reference to judge it by: {failure}"
    ruled = [rulings.get(pair) or Ruling(pair, Verdict.INCONCLUSIVE, reason) for pair in pairs]
    return [ruling for ruling in ruled if ruling.pair in differing or ruling.verdict is Verdict.UNSPECIFIED]


class _EndToEnd:
    def __init__(self, tape: Tape, allocations: set[Step]) -> None:
        self.tape, self.allocations = tape, allocations
        self.replay = Replay(tape)
        self.model = RoundingModel()
        self.large = tape.is_large
        self.elements = 0

    def climb(self, pairs: list[Pair]) -> dict[Pair, Ruling]:
        coarsest = dependencies.coarsest_precisions(self.tape)
        refs = [pair.ref for pair in pairs if pair.ref]
        self.elements = sum(ref.numel for ref in set(refs))
        spool = Spool()
        tensors = [
            OpenElements(pairs[n], value, max(coarsest[refs[n].storage], precision_of(refs[n].dtype)), spool)
            for n, value in self.replay.run(Variation(), refs)
        ]
        self._set_aside_uninitialised(tensors)
        self._sample_rounding(tensors)
        for rung in (functools.partial(try_choices, self.replay), self._try_flips, self._try_strict_arithmetic):
            if still_open := [elements for elements in tensors if len(elements.open)]:
                rung(still_open)
        return {elements.pair: self._ruling(elements) for elements in tensors}

    def _each(self, variation: Variation, tensors: list[OpenElements]) -> Iterator[tuple[OpenElements, torch.Tensor]]:
        for n, value in self.replay.run(variation, _refs(tensors)):
            yield tensors[n], tensors[n].flatten(value)
            release_pages()

    def _set_aside_uninitialised(self, tensors: list[OpenElements]) -> None:
        if self.allocations.isdisjoint(self.tape.steps_behind(_refs(tensors))):
            return
        for filler in (math.nan, 12345.678, -12345.678):
            for elements, values in self._each(Garbage(self.allocations, filler), tensors):
                if (free := distance(values, elements.spread.centre) > 0).any():
                    elements.ignore(free)
                    elements.unspecified = [_UNINITIALISED]

    def _sample_rounding(self, tensors: list[OpenElements]) -> None:
        """Few samples are enough to clear a result. Accusing one takes more."""
        drawn = 0
        for target in (3, 6, 12, MOST_SAMPLES) if self.large else (12, MOST_SAMPLES):
            for seed in range(drawn, target):
                for elements, values in self._each(self.model.sample(seed), tensors):
                    elements.spread.add(values)
            drawn = target
            sizes = dependencies.sizes_before_cancellation(self.tape, self.model)
            for elements in tensors:
                terms = functools.partial(dependencies.terms_of_elements, self.tape, self.model, elements.ref)
                elements.reassess(self.elements, sizes[elements.ref.storage], terms)
                release_pages()
            beyond_help = 1000 if self.large and drawn >= 6 else math.inf
            tensors = [each for each in tensors if 1 < each.worst <= beyond_help]
            if not tensors:
                return

    def _try_flips(self, tensors: list[OpenElements]) -> None:
        flips = Flips(self.replay, self.model, _refs(tensors))
        if not flips.steps:
            return
        matched = {each: torch.zeros_like(each.open, dtype=torch.bool) for each in tensors}
        spreads = {each: Spread(each.centre) for each in tensors}
        pooled = dict.fromkeys(tensors, 0.0)
        active = tensors
        for seed in range(8 if self.large else 256):
            for n, value in flips.run(seed, _refs(active)):
                elements, flat = active[n], active[n].flatten(value)
                spreads[elements].add(flat[elements.open])
                matched[elements] |= _reproduces(elements, flat[elements.open])
                pooled[elements] = max(pooled[elements], gap_norm(flat, elements.spread.centre) / math.sqrt(len(flat)))
            active = [each for each in active if _worth_another_flip(matched[each], spreads[each])]
            if not active:
                break
        mixed = dependencies.sums_over(self.tape, flips.steps)
        for elements, spread in spreads.items():
            own = (spread.squares / len(spread.norms)).sqrt()
            # After a sum, an element may hang on several flips at once, which no sample need have had.
            own = own.clamp(min=pooled[elements]) if elements.ref.storage in mixed else own
            if count := int(matched[elements].sum()):
                elements.explanations.append(f"{count} of its elements jumped because {_CLOSE_CALL}")
            elements.close_or_doubt(matched[elements], threshold(MOST_SAMPLES, self.elements) * own, _CLOSE_CALL)

    def _try_strict_arithmetic(self, tensors: list[OpenElements]) -> None:
        """A wide allowance is no excuse where it comes from steps that both sides must round alike."""
        tensors = [each for each in tensors if not each.doubt and each.worst <= CLEAR_EXCESS]
        settled = dependencies.settled_steps(self.tape).intersection(self.tape.steps_behind(_refs(tensors)))
        if not tensors or not settled:
            return
        model = RoundingModel(settled)
        spreads = {each: Spread(values[each.open]) for each, values in self._each(model.centre(), tensors)}
        samples = 8 if self.large else MOST_SAMPLES
        for seed in range(samples):
            for elements, values in self._each(model.sample(seed), tensors):
                spreads[elements].add(values[elements.open])
        for elements, spread in spreads.items():
            allowance = threshold(samples, self.elements) * (spread.squares / samples).sqrt()
            allowance += elements.ordinary_gap(spread.centre)
            elements.excess = torch.maximum(elements.excess, elements.excess_over(spread.centre, allowance))

    def _ruling(self, elements: OpenElements) -> Ruling:
        verdict, reason = self._accuse(elements) if len(elements.open) else _acquit(elements)
        smooth = verdict is Verdict.ROUNDING and not elements.explanations and elements.ref.inexact
        release_pages()
        excess = elements.worst if elements.worst > 1 else 0.0
        return Ruling(elements.pair, verdict, reason, elements.reference, excess, smooth)

    def _accuse(self, elements: OpenElements) -> tuple[Verdict, str]:
        precision, worst = elements.precision.name, elements.worst
        if self.replay.control_flow_varies:
            return Verdict.INCONCLUSIVE, "differs, but rounding can also change a Python branch or a shape before it"
        if worst <= 1:
            cause = elements.doubt or "an ill-conditioned step amplifies rounding"
            return (
                Verdict.INCONCLUSIVE,
                f"differs a lot. Here {cause}, which can explain that but could also hide a bug",
            )
        parts = 2 if elements.ref.dtype.is_complex else 1
        outside = len((elements.open[elements.excess > 1] // parts).unique_consecutive())
        counted = f"{outside:,} of {elements.ref.numel:,} elements"
        if worst <= CLEAR_EXCESS:
            return Verdict.INCONCLUSIVE, f"has {counted} just outside what {precision} rounding explains"
        if self._python_took_part(elements) and elements.is_ordinary_from(elements.eager).all():
            return Verdict.INCONCLUSIVE, "differs slightly after arithmetic in Python or NumPy, which is not modelled"
        if not elements.precision.unit or not elements.ref.inexact:
            return Verdict.BUG, f"is wrong in {counted}, and no rounding can change them"
        size = f" (worst: {float(f'{worst:.2g}'):,g} times the allowance)" if worst < 1e6 else ""
        return Verdict.BUG, f"has {counted} outside what {precision} rounding can explain{size}"

    def _python_took_part(self, elements: OpenElements) -> bool:
        steps = self.tape.steps_behind([elements.ref])
        return self.tape.storages[elements.ref.storage].derived or any(step.after_python_read for step in steps)


def _acquit(elements: OpenElements) -> tuple[Verdict, str]:
    if elements.unspecified:
        return Verdict.UNSPECIFIED, "may differ: " + "; ".join(elements.unspecified)
    if elements.only_zero_signs_differ:
        return Verdict.ROUNDING, "differs only in the sign of zeros, which compare equal"
    found = f"differs by no more than {elements.precision.name} rounding explains"
    return Verdict.ROUNDING, "; ".join([found, *elements.explanations])


def _refs(tensors: list[OpenElements]) -> list[Ref]:
    return [elements.ref for elements in tensors]


def _reproduces(elements: OpenElements, values: torch.Tensor) -> torch.Tensor:
    """The open elements that this flip gives to the last bits, or roughly but along with their whole row."""
    gap, moved = distance(elements.compiled, values), distance(values, elements.centre)
    rough = gap <= elements.ordinary_gap(values).minimum(moved / 4)
    rows = elements.open // (elements.ref.shape[-1] if elements.ref.shape else 1)
    return (moved > 0) & ((gap <= elements.last_bits(values)) | ~torch.isin(rows, rows[~rough]))


def _worth_another_flip(matched: torch.Tensor, spread: Spread) -> bool:
    untouched = len(spread.norms) >= 12 and not spread.squares[~matched].any()
    return not matched.all() and not untouched
