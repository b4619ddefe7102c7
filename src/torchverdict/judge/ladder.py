"""Tries one explanation after another on the elements that differ, and rules on what is left."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from torchverdict.judge import lineage
from torchverdict.judge.choice_search import try_choices
from torchverdict.judge.choices import Garbage
from torchverdict.judge.flips import Flips
from torchverdict.judge.inquiry import CLEAR_EXCESS, Inquiry
from torchverdict.judge.pairs import Pair, Ruling
from torchverdict.judge.precision import precision_of
from torchverdict.judge.replay import NoReference, Replay, Variation
from torchverdict.judge.rounding import RoundingModel
from torchverdict.judge.spread import MOST_SAMPLES, Spread, distance, gap_norm, threshold
from torchverdict.results import Verdict
from torchverdict.tape.model import Ref, Step, Tape
from torchverdict.tape.spool import Spool, release_pages

_UNINITIALISED = "it holds memory that was allocated and never written"
_CLOSE_CALL = "a comparison, rounding or ranking was too close to call"


def rule_end_to_end(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """One ruling for each pair that is not both identical and fully specified."""
    allocations = lineage.uninitialised_steps(tape)
    unwritten = tape.storages_after(allocations.__contains__) if allocations else set()
    differing = {pair for pair in pairs if pair.differs}
    pairs = [pair for pair in pairs if pair in differing or (pair.ref and pair.ref.storage in unwritten)]
    on_tape = [pair for pair in pairs if pair.ref]
    try:
        rulings = _Ladder(tape, allocations).climb(on_tape) if on_tape else {}
        failure = tape.gap or "it is not an ordinary dense tensor"
    except NoReference as error:
        rulings, failure = {}, str(error)
    reason = f"differs, and there is no float64 reference to judge it by: {failure}"
    ruled = [rulings.get(pair) or Ruling(pair, Verdict.INCONCLUSIVE, reason) for pair in pairs]
    return [ruling for ruling in ruled if ruling.pair in differing or ruling.verdict is Verdict.UNSPECIFIED]


class _Ladder:
    def __init__(self, tape: Tape, allocations: set[Step]) -> None:
        self.tape, self.allocations = tape, allocations
        self.replay = Replay(tape)
        self.model = RoundingModel()
        self.large = tape.is_large
        self.elements = 0

    def climb(self, pairs: list[Pair]) -> dict[Pair, Ruling]:
        coarsest = lineage.coarsest_precisions(self.tape)
        refs = [pair.ref for pair in pairs if pair.ref]
        self.elements = sum(ref.numel for ref in set(refs))
        spool = Spool()
        inquiries = [
            Inquiry(pairs[n], value, max(coarsest[refs[n].storage], precision_of(refs[n].dtype)), spool)
            for n, value in self.replay.run(Variation(), refs)
        ]
        self._set_aside_uninitialised(inquiries)
        self._sample_rounding(inquiries)
        for rung in (functools.partial(try_choices, self.replay), self._try_flips, self._try_strict_arithmetic):
            if still_open := [inquiry for inquiry in inquiries if len(inquiry.open)]:
                rung(still_open)
        return {inquiry.pair: self._ruling(inquiry) for inquiry in inquiries}

    def _each(self, variation: Variation, inquiries: list[Inquiry]) -> Iterator[tuple[Inquiry, torch.Tensor]]:
        for n, value in self.replay.run(variation, _refs(inquiries)):
            yield inquiries[n], inquiries[n].flatten(value)
            release_pages()

    def _set_aside_uninitialised(self, inquiries: list[Inquiry]) -> None:
        if self.allocations.isdisjoint(self.tape.steps_behind(_refs(inquiries))):
            return
        for filler in (math.nan, 12345.678, -12345.678):
            for inquiry, values in self._each(Garbage(self.allocations, filler), inquiries):
                if (free := distance(values, inquiry.spread.centre) > 0).any():
                    inquiry.ignore(free)
                    inquiry.unspecified = [_UNINITIALISED]

    def _sample_rounding(self, inquiries: list[Inquiry]) -> None:
        """Few samples are enough to clear a result. Accusing one takes more."""
        drawn = 0
        for target in (3, 6, 12, MOST_SAMPLES) if self.large else (12, MOST_SAMPLES):
            for seed in range(drawn, target):
                for inquiry, values in self._each(self.model.sample(seed), inquiries):
                    inquiry.spread.add(values)
            drawn = target
            sizes = lineage.sizes_before_cancellation(self.tape, self.model)
            for inquiry in inquiries:
                terms = functools.partial(lineage.terms_of_elements, self.tape, self.model, inquiry.ref)
                inquiry.reassess(self.elements, sizes[inquiry.ref.storage], terms)
                release_pages()
            beyond_help = 1000 if self.large and drawn >= 6 else math.inf
            inquiries = [each for each in inquiries if 1 < each.worst <= beyond_help]
            if not inquiries:
                return

    def _try_flips(self, inquiries: list[Inquiry]) -> None:
        flips = Flips(self.replay, self.model, _refs(inquiries))
        if not flips.steps:
            return
        matched = {each: torch.zeros_like(each.open, dtype=torch.bool) for each in inquiries}
        spreads = {each: Spread(each.centre) for each in inquiries}
        pooled = dict.fromkeys(inquiries, 0.0)
        active = inquiries
        for seed in range(8 if self.large else 256):
            for n, value in flips.run(seed, _refs(active)):
                inquiry, flat = active[n], active[n].flatten(value)
                spreads[inquiry].add(flat[inquiry.open])
                matched[inquiry] |= _reproduces(inquiry, flat[inquiry.open])
                pooled[inquiry] = max(pooled[inquiry], gap_norm(flat, inquiry.spread.centre) / math.sqrt(len(flat)))
            active = [each for each in active if _worth_another_flip(matched[each], spreads[each])]
            if not active:
                break
        mixed = lineage.sums_over(self.tape, flips.steps)
        for inquiry, spread in spreads.items():
            own = (spread.squares / len(spread.norms)).sqrt()
            # After a sum, an element may hang on several flips at once, which no sample need have had.
            own = own.clamp(min=pooled[inquiry]) if inquiry.ref.storage in mixed else own
            if count := int(matched[inquiry].sum()):
                inquiry.explanations.append(f"{count} of its elements jumped because {_CLOSE_CALL}")
            inquiry.close_or_doubt(matched[inquiry], threshold(MOST_SAMPLES, self.elements) * own, _CLOSE_CALL)

    def _try_strict_arithmetic(self, inquiries: list[Inquiry]) -> None:
        """A wide allowance is no excuse where it comes from steps that both sides must round alike."""
        inquiries = [each for each in inquiries if not each.doubt and each.worst <= CLEAR_EXCESS]
        settled = lineage.settled_steps(self.tape).intersection(self.tape.steps_behind(_refs(inquiries)))
        if not inquiries or not settled:
            return
        model = RoundingModel(settled)
        spreads = {each: Spread(values[each.open]) for each, values in self._each(model.centre(), inquiries)}
        samples = 8 if self.large else MOST_SAMPLES
        for seed in range(samples):
            for inquiry, values in self._each(model.sample(seed), inquiries):
                spreads[inquiry].add(values[inquiry.open])
        for inquiry, spread in spreads.items():
            allowance = threshold(samples, self.elements) * (spread.squares / samples).sqrt()
            allowance += inquiry.ordinary_gap(spread.centre)
            inquiry.excess = torch.maximum(inquiry.excess, inquiry.excess_over(spread.centre, allowance))

    def _ruling(self, inquiry: Inquiry) -> Ruling:
        verdict, reason = self._accuse(inquiry) if len(inquiry.open) else _acquit(inquiry)
        smooth = verdict is Verdict.ROUNDING and not inquiry.explanations and inquiry.ref.inexact
        release_pages()
        excess = inquiry.worst if inquiry.worst > 1 else 0.0
        return Ruling(inquiry.pair, verdict, reason, inquiry.reference, excess, smooth)

    def _accuse(self, inquiry: Inquiry) -> tuple[Verdict, str]:
        precision, worst = inquiry.precision.name, inquiry.worst
        if self.replay.control_flow_varies:
            return Verdict.INCONCLUSIVE, "differs, but rounding can also change a Python branch or a shape before it"
        if worst <= 1:
            cause = inquiry.doubt or "an ill-conditioned step amplifies rounding"
            return (
                Verdict.INCONCLUSIVE,
                f"differs a lot. Here {cause}, which can explain that but could also hide a bug",
            )
        parts = 2 if inquiry.ref.dtype.is_complex else 1
        outside = len((inquiry.open[inquiry.excess > 1] // parts).unique_consecutive())
        counted = f"{outside:,} of {inquiry.ref.numel:,} elements"
        if worst <= CLEAR_EXCESS:
            return Verdict.INCONCLUSIVE, f"has {counted} just outside what {precision} rounding explains"
        if self._python_took_part(inquiry) and inquiry.is_ordinary_from(inquiry.eager).all():
            return Verdict.INCONCLUSIVE, "differs slightly after arithmetic in Python or NumPy, which is not modelled"
        if not inquiry.precision.unit or not inquiry.ref.inexact:
            return Verdict.BUG, f"is wrong in {counted}, and no rounding can change them"
        size = f" (worst: {float(f'{worst:.2g}'):,g} times the allowance)" if worst < 1e6 else ""
        return Verdict.BUG, f"has {counted} outside what {precision} rounding can explain{size}"

    def _python_took_part(self, inquiry: Inquiry) -> bool:
        steps = self.tape.steps_behind([inquiry.ref])
        return self.tape.storages[inquiry.ref.storage].derived or any(step.after_python_read for step in steps)


def _acquit(inquiry: Inquiry) -> tuple[Verdict, str]:
    if inquiry.unspecified:
        return Verdict.UNSPECIFIED, "may differ: " + "; ".join(inquiry.unspecified)
    if inquiry.only_zero_signs_differ:
        return Verdict.ROUNDING, "differs only in the sign of zeros, which compare equal"
    found = f"differs by no more than {inquiry.precision.name} rounding explains"
    return Verdict.ROUNDING, "; ".join([found, *inquiry.explanations])


def _refs(inquiries: list[Inquiry]) -> list[Ref]:
    return [inquiry.ref for inquiry in inquiries]


def _reproduces(inquiry: Inquiry, values: torch.Tensor) -> torch.Tensor:
    """The open elements that this flip gives to the last bits, or roughly but along with their whole row."""
    gap, moved = distance(inquiry.compiled, values), distance(values, inquiry.centre)
    rough = gap <= inquiry.ordinary_gap(values).minimum(moved / 4)
    rows = inquiry.open // (inquiry.ref.shape[-1] if inquiry.ref.shape else 1)
    return (moved > 0) & ((gap <= inquiry.last_bits(values)) | ~torch.isin(rows, rows[~rough]))


def _worth_another_flip(matched: torch.Tensor, spread: Spread) -> bool:
    untouched = len(spread.norms) >= 12 and not spread.squares[~matched].any()
    return not matched.all() and not untouched
