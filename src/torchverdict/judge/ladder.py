"""Tries one explanation after another on the elements that differ, and rules on what is left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchverdict.judge import lineage
from torchverdict.judge.choices import Choice, Garbage, freedom_of, ranks_distinct_positions
from torchverdict.judge.flips import Flips
from torchverdict.judge.inquiry import Inquiry, Pair
from torchverdict.judge.op_kinds import Kind, kind_of
from torchverdict.judge.precision import precision_of
from torchverdict.judge.replay import NoReference, Replay, Variation, plain_arithmetic
from torchverdict.judge.rounding import RoundingModel
from torchverdict.judge.spread import MOST_SAMPLES, Spread, distance, threshold
from torchverdict.results import Verdict
from torchverdict.tape.model import Ref, Step, Tape

# The rounding model is an estimate. Between one allowance and this many, the verdict is inconclusive.
CLEAR_EXCESS = 2.0
# Elements that one replay computes, above which replays are rationed.
_LARGE_TAPE = 1 << 20

UNINITIALISED_MEMORY = "it holds memory that was allocated and never written"


@dataclass
class Ruling:
    pair: Pair
    verdict: Verdict
    reason: str
    reference: torch.Tensor | None = None
    # The worst element's error in allowances, where that is more than one.
    excess: float = 0.0
    # Nothing jumped, so that a tolerance makes sense.
    smooth: bool = False


def judge(tape: Tape, pairs: list[Pair]) -> list[Ruling]:
    """One ruling for each pair that is not both identical and fully specified."""
    with plain_arithmetic():
        return _Ladder(tape).rule(pairs)


def control_flow_varies(tape: Tape) -> bool:
    """Whether rounding or a free choice can change a value that Python branched on, or the shape of a result."""
    replay, model = Replay(tape), RoundingModel()
    wanted = [step.outputs[0] for step in tape.steps if step.op and step.eager_results and step.random_state is None]
    with plain_arithmetic(), contextlib.suppress(NoReference):
        flips = Flips(replay, model, wanted)
        for seed in range(12):
            list(flips.run(seed, wanted))
            list(replay.run(Choice(seed), wanted))
    return replay.control_flow_varies


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = (value.detach().resolve_conj().resolve_neg() for value in (first, second))
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    if first.is_floating_point():
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
        # Which NaN an operation returns is not part of its result.
        return torch.equal(first.view(bits), second.view(bits)) or (
            bool(first.sum().isnan())
            and bool(((first.view(bits) == second.view(bits)) | (first.isnan() & second.isnan())).all())
        )
    return torch.equal(first, second)


class _Ladder:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.replay = Replay(tape)
        self.model = RoundingModel()
        self.allocations = lineage.uninitialised_steps(tape)
        self.large = sum(ref.numel for step in tape.steps for ref in (*step.inputs, *step.outputs)) > _LARGE_TAPE
        self.elements = 0

    def rule(self, pairs: list[Pair]) -> list[Ruling]:
        unwritten = self.tape.storages_after(self.allocations.__contains__) if self.allocations else set()
        differing = {id(pair) for pair in pairs if not same_bits(pair.eager, pair.compiled)}
        pairs = [pair for pair in pairs if id(pair) in differing or (pair.ref and pair.ref.storage in unwritten)]
        try:
            rulings = [self._ruling(inquiry) for inquiry in self._investigate([pair for pair in pairs if pair.ref])]
            failure = self.tape.gap or "it is not an ordinary dense tensor"
        except NoReference as error:
            rulings, failure = [], str(error)
        ruled = {id(ruling.pair) for ruling in rulings}
        reason = f"differs, and there is no float64 reference to judge it by: {failure}"
        rulings += [Ruling(pair, Verdict.INCONCLUSIVE, reason) for pair in pairs if id(pair) not in ruled]
        return [each for each in rulings if id(each.pair) in differing or each.verdict is Verdict.UNSPECIFIED]

    def _investigate(self, pairs: list[Pair]) -> list[Inquiry]:
        if not pairs:
            return []
        coarsest = lineage.coarsest_precisions(self.tape)
        refs = [pair.ref for pair in pairs if pair.ref]
        found = {
            n: Inquiry(pairs[n], value, max(coarsest[refs[n].storage], precision_of(refs[n].dtype)))
            for n, value in self.replay.run(Variation(), refs)
        }
        inquiries = [found[n] for n in range(len(pairs))]
        self.elements = sum(ref.numel for ref in refs)
        self._set_aside_uninitialised(inquiries)
        self._sample_rounding(inquiries)
        self._try_choices(_still_open(inquiries))
        self._try_flips(_still_open(inquiries))
        self._try_strict_arithmetic([each for each in _still_open(inquiries) if not each.doubt])
        return inquiries

    def _each(self, variation: Variation, inquiries: list[Inquiry]) -> Iterator[tuple[Inquiry, torch.Tensor]]:
        for n, value in self.replay.run(variation, _refs(inquiries)):
            yield inquiries[n], inquiries[n].flatten(value)

    def _set_aside_uninitialised(self, inquiries: list[Inquiry]) -> None:
        if self.allocations.isdisjoint(self.tape.steps_behind(_refs(inquiries))):
            return
        for filler in (torch.nan, 12345.678, -12345.678):
            for inquiry, values in self._each(Garbage(self.allocations, filler), inquiries):
                if (free := distance(values, inquiry.spread.centre) > 0).any():
                    inquiry.ignore(free)
                    inquiry.unspecified = [UNINITIALISED_MEMORY]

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
                inquiry.size_before_cancellation = sizes[inquiry.ref.storage]
                inquiry.reassess(self.elements)
            inquiries = [each for each in inquiries if self._more_samples_may_help(each, drawn)]
            if not inquiries:
                return

    def _more_samples_may_help(self, inquiry: Inquiry, drawn: int) -> bool:
        worst = _worst(inquiry)
        return worst > 1 and not (self.large and drawn >= 6 and worst > 1000)

    def _try_choices(self, inquiries: list[Inquiry]) -> None:
        """An element is excused by being what one of the legal choices gives, not by lying somewhere among them."""
        if not any(map(freedom_of, self.tape.steps_behind(_refs(inquiries)))):
            return
        matched = {each: torch.zeros_like(each.open, dtype=torch.bool) for each in inquiries}
        reach = {each: torch.zeros_like(each.excess) for each in inquiries}
        options: dict[Step, int] = {}
        turn, most = 0, 16 if self.large else 256
        while turn < min(most, max(options.values(), default=1)) and not all(map(torch.all, matched.values())):
            choice = Choice(turn)
            for inquiry, flat in self._each(choice, inquiries):
                values = flat[inquiry.open]
                moved = distance(values, inquiry.spread.centre[inquiry.open])
                slack = inquiry.allowance.clamp(min=inquiry.allowance.median()) + 2 * inquiry.last_bits(values)
                near = distance(inquiry.compiled[inquiry.open], values) <= slack.minimum(inquiry.ordinary_gap(values))
                matched[inquiry] |= near & (moved > 0)
                reach[inquiry] = torch.maximum(reach[inquiry], moved)
            options, turn = options | choice.options, turn + 1
        for inquiry in inquiries:
            steps = self.tape.steps_behind([inquiry.ref])
            open_steps = [step for step in steps if step in options]
            if not open_steps or _repeats_a_position(inquiry, open_steps):
                continue
            freedoms = sorted({str(freedom_of(step)) for step in open_steps})
            if matched[inquiry].any():
                inquiry.unspecified += freedoms
            only_moved = all(
                kind_of(step) in (Kind.EXACT, Kind.CAST) for step in steps[steps.index(open_steps[0]) :] if step.op
            )
            every_option_tried = len(open_steps) == 1 and only_moved and options[open_steps[0]] <= most
            if not every_option_tried:
                # Choices combine, so a value that no tried one gives may still be legal.
                self._widen(inquiry, 2 * CLEAR_EXCESS * reach[inquiry], ~matched[inquiry], f"{freedoms[0]}, which")
            inquiry.keep(~matched[inquiry])

    def _widen(self, inquiry: Inquiry, extra: torch.Tensor, unmatched: torch.Tensor, because: str) -> None:
        if ((extra > 0) & unmatched).any():
            inquiry.doubt = inquiry.doubt or because
        inquiry.allowance = inquiry.allowance + extra
        inquiry.excess = inquiry.excess_over(inquiry.spread.centre[inquiry.open], inquiry.allowance)

    def _try_flips(self, inquiries: list[Inquiry]) -> None:
        flips = Flips(self.replay, self.model, _refs(inquiries))
        if not flips.steps:
            return
        matched = {each: torch.zeros_like(each.open, dtype=torch.bool) for each in inquiries}
        spreads = {each: Spread(each.spread.centre[each.open]) for each in inquiries}
        active = inquiries
        for seed in range(12 if self.large else 256):
            for n, value in flips.run(seed, _refs(active)):
                inquiry = active[n]
                values = inquiry.flatten(value)[inquiry.open]
                spreads[inquiry].add(values)
                matched[inquiry] |= _reproduces(inquiry, values)
            active = [each for each in active if _worth_another_flip(matched[each], spreads[each])]
            if not active:
                break
        for inquiry in inquiries:
            spread = spreads[inquiry]
            extra = threshold(MOST_SAMPLES, self.elements) * (spread.squares / len(spread.norms)).sqrt()
            self._widen(inquiry, extra, ~matched[inquiry], "a comparison, rounding or ranking was a close call, which")
            if matched[inquiry].any():
                count = int(matched[inquiry].sum())
                inquiry.explanations.append(
                    f"{count} of them jumped because a comparison, rounding or ranking was too close to call"
                )
            inquiry.keep(~matched[inquiry])

    def _try_strict_arithmetic(self, inquiries: list[Inquiry]) -> None:
        """A wide allowance is no excuse where it comes from steps that both sides must round alike."""
        inquiries = [each for each in inquiries if _worst(each) <= CLEAR_EXCESS]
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
        verdict, reason = self._conclude(inquiry)
        smooth = verdict is Verdict.ROUNDING and not inquiry.explanations and inquiry.ref.inexact
        worst = _worst(inquiry)
        return Ruling(inquiry.pair, verdict, reason, inquiry.reference, worst if worst > 1 else 0.0, smooth)

    def _conclude(self, inquiry: Inquiry) -> tuple[Verdict, str]:
        precision, worst = inquiry.precision.name, _worst(inquiry)
        parts = 2 if inquiry.ref.dtype.is_complex else 1
        if not len(inquiry.open):
            if inquiry.unspecified:
                return Verdict.UNSPECIFIED, "may differ: " + "; ".join(inquiry.unspecified)
            if torch.equal(inquiry.eager, inquiry.compiled):
                return Verdict.ROUNDING, "differs only in the sign of zeros, which compare equal"
            found = f"differs by no more than {precision} rounding explains" if inquiry.precision.unit else "is exact"
            return Verdict.ROUNDING, "; ".join([found, *inquiry.explanations])
        if self.replay.control_flow_varies:
            return Verdict.INCONCLUSIVE, "differs, but rounding can also change a Python branch or a shape before it"
        if worst <= 1:
            cause = inquiry.doubt or "an ill-conditioned step amplifies rounding, which"
            return Verdict.INCONCLUSIVE, f"differs a lot. Here {cause} can explain that, but could also hide a bug"
        outside = len((inquiry.open[inquiry.excess > 1] // parts).unique_consecutive())
        counted = f"{outside} of {inquiry.ref.numel} elements"
        if worst <= CLEAR_EXCESS:
            return Verdict.INCONCLUSIVE, f"has {counted} just outside what {precision} rounding explains"
        if self._python_took_part(inquiry) and inquiry.is_ordinary_from_eager().all():
            return Verdict.INCONCLUSIVE, "differs slightly after arithmetic in Python or NumPy, which is not modelled"
        if not inquiry.precision.unit or not inquiry.ref.inexact:
            return Verdict.BUG, f"is wrong in {counted}, and no rounding can change them"
        size = f" (worst: {worst:,.0f} times the allowance)" if worst < 1e9 else ""
        return Verdict.BUG, f"has {counted} outside what {precision} rounding can explain{size}"

    def _python_took_part(self, inquiry: Inquiry) -> bool:
        steps = self.tape.steps_behind([inquiry.ref])
        return self.tape.storages[inquiry.ref.storage].derived or any(step.after_python_read for step in steps)


def _refs(inquiries: list[Inquiry]) -> list[Ref]:
    return [inquiry.ref for inquiry in inquiries]


def _still_open(inquiries: list[Inquiry]) -> list[Inquiry]:
    return [inquiry for inquiry in inquiries if len(inquiry.open)]


def _worst(inquiry: Inquiry) -> float:
    return inquiry.excess.max().item() if len(inquiry.excess) else 0.0


def _repeats_a_position(inquiry: Inquiry, steps: list[Step]) -> bool:
    """Each index of a ranking may be legal alone, while the ranking names one position twice."""
    for step in filter(ranks_distinct_positions, steps):
        if inquiry.ref == step.outputs[1]:
            dim = step.arguments.get("dim", -1)
            return bool((inquiry.pair.compiled.sort(dim).values.diff(dim=dim) == 0).any())
    return False


def _reproduces(inquiry: Inquiry, values: torch.Tensor) -> torch.Tensor:
    """The open elements that this flip gives to the last bits, or roughly but along with their whole row."""
    gap = distance(inquiry.compiled[inquiry.open], values)
    moved = distance(values, inquiry.spread.centre[inquiry.open])
    rough = gap <= inquiry.ordinary_gap(values).minimum(moved / 4)
    rows = inquiry.open // (inquiry.ref.shape[-1] if inquiry.ref.shape else 1)
    return (moved > 0) & ((gap <= inquiry.last_bits(values)) | ~torch.isin(rows, rows[~rough]))


def _worth_another_flip(matched: torch.Tensor, spread: Spread) -> bool:
    untouched = len(spread.norms) >= 12 and not spread.squares[~matched].any()
    return not matched.all() and not untouched
