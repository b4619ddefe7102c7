"""Is the compiler's last graph the same mathematics as the eager run? Both tapes are replayed without rounding.

So a wrong rewrite shows as sharply in a 16-bit program as in a float32 one. This says nothing about the kernels that
were made from that graph.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from torchverdict import policy
from torchverdict.compat.runtime import tensors
from torchverdict.errors import NoReference
from torchverdict.judge.added_roundings import added_roundings
from torchverdict.judge.allowance import dependencies
from torchverdict.judge.allowance.noise import Noise
from torchverdict.judge.allowance.spread import distance, gap_norm
from torchverdict.judge.gaps import count_unequal
from torchverdict.judge.pairs import Pair, Ruling, as_real
from torchverdict.judge.reference.pieces import mean_size, pieces, some_of, typical_size
from torchverdict.judge.reference.precision import Precision, is_narrow, unit
from torchverdict.judge.reference.replay import Replay, Variation, numbers_in, plain_arithmetic
from torchverdict.judge.reference.widening import Widened, rounds_when_replayed
from torchverdict.judge.rulings import judge_tensors
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.reasons import Doubt, Fault, Reason, Skipped
from torchverdict.tape import free_memory
from torchverdict.tape.disk_store import DiskStore, release_pages
from torchverdict.tape.model import Ref, Step, Tape
from torchverdict.verdict import Verdict

# The reasons for which no sharper comparison of the graphs can exist, as terms in `sentences`.
_INHERENT = ("unseen", "opaque", "not_widened", "left_narrow", "other_branch", "sharded", "no_eager_form", "has_effect")


class CannotCompare(Exception):
    """Raised when the two tapes cannot be compared."""

    def __init__(self, why: str) -> None:
        """Record `why`, which is one of the terms in `sentences`."""
        self.why = why


def status_of(why: str) -> Reason:
    """Return the status of a graph that could not be compared for this reason."""
    return Skipped.REWRITES(why=why) if why in _INHERENT else Doubt.REWRITES(why=why)


def _coarsely_judged(tape: Tape, rulings: list[Ruling]) -> dict[Pair, Precision]:
    """Return the differing pairs whose allowance is wider than float32's, each with the precision that causes it."""
    found = dependencies.precisions_of(tape, [each.pair for each in rulings if each.reference is not None])
    return {pair: precision for pair, precision in found.items() if precision.is_coarse}


class Rewrites:
    """Compares the eager tape with that of the compiler's last graph. Its methods may raise CannotCompare."""

    def __init__(self, eager: Tape, compiled: Tape, refs: dict[str, Ref]) -> None:
        """Take the two tapes, and `refs`, which maps each pair's name to its place on the `compiled` one."""
        self._eager, self._compiled, self._refs = eager, compiled, refs

    def judge(self, rulings: list[Ruling], precisions: dict[Pair, Precision]) -> dict[Pair, Reason | None]:
        """Return for each result None if the two tapes compute it alike, and otherwise what stands against that."""
        statuses: dict[Pair, Reason | None] = dict.fromkeys(each.pair for each in rulings)
        coarse = [each for each in rulings if precisions[each.pair].is_coarse]
        with self._comparing(rulings) as refs:
            wanted = [each.pair.ref for each in coarse if each.pair.ref]
            if coarse and (fault := added_roundings(self._eager, wanted, self._compiled, self._refs_of(coarse))):
                return statuses | {max(coarse, key=lambda each: each.excess).pair: fault}
            suspects = _suspects(rulings, self._eager, self._compiled, refs)
            alike = self._alike_with_exact_numbers([ruling for ruling, _ in suspects])
            suspects = [each for each in suspects if each[0].pair not in alike]
            return statuses | statuses_of(self._eager, suspects, precisions)

    def _alike_with_exact_numbers(self, rulings: list[Ruling]) -> set[Pair]:
        """Return the pairs that agree once no scalar is rounded on either tape.

        Python computes Adam's `1 - beta ** step` in float64, while a graph computes it from a `beta` that it has
        rounded.
        """
        if not (rulings and any(step.after_python_read for step in self._eager.steps)):
            return set()
        refs, disk = self._refs_of(rulings), DiskStore()
        numbers, wide = _numbers_of(self._eager) | _numbers_of(self._compiled), Widened(self._compiled, refs)
        eager, compiled = (Replay(tape, exact=numbers, runs_once=True) for tape in (self._eager, wide.tape))
        wanted = [each.pair.ref for each in rulings if each.pair.ref]
        references = {n: disk.keep(value) for n, value in eager.run(Variation(), wanted)}
        return {
            rulings[n].pair
            for n, value in compiled.run(Variation(), list(map(wide.ref, refs)))
            if _plainly_same(_flat(references[n]), _flat(value.to(references[n].device)), rulings[n].pair)
        }

    def _refs_of(self, rulings: list[Ruling]) -> list[Ref]:
        return [self._refs[each.name] for each in rulings]

    @contextlib.contextmanager
    def _comparing(self, rulings: list[Ruling]) -> Iterator[list[Ref]]:
        refs = self._refs_of(rulings)
        try:
            with plain_arithmetic():
                _require_comparable(self._eager, self._compiled, refs)
                yield refs
        except NoReference:
            raise CannotCompare("not_replayed") from None
        except torch.OutOfMemoryError:
            raise CannotCompare("no_room") from None


def statuses_of(
    eager: Tape, suspects: list[tuple[Ruling, torch.Tensor]], precisions: dict[Pair, Precision]
) -> dict[Pair, Reason | None]:
    """Judge results whose float64 values are not plainly the same on both sides. Each comes with the other side's."""
    statuses = {
        ruling.pair: _status_of_suspect(ruling, value, *judged, precisions[ruling.pair])
        for (ruling, value), judged in zip(suspects, _judged_in_float32(eager, suspects), strict=True)
    }
    sensitive = [each for each in suspects if statuses[each[0].pair] == status_of("sensitive")]
    return statuses | dict.fromkeys(_within_float64_rounding(eager, sensitive))


def is_plainly_same(ruling: Ruling, value: torch.Tensor) -> bool:
    """Tell whether the other side's float64 value is the ruling's reference, but for rounded constants."""
    assert ruling.reference is not None
    return _plainly_same(_flat(ruling.reference), _flat(value.to(ruling.reference.device)), ruling.pair)


def _require_comparable(eager: Tape, compiled: Tape, refs: list[Ref]) -> None:
    """Raise CannotCompare if only the compiled tape has some rounded value, which would pass for a rewrite."""
    steps = compiled.steps_behind(refs)
    known = [storage.initial for storage in eager.storages if storage.initial is not None]
    shared = set(map(id, known))
    for number in {ref.storage for ref in (*refs, *(ref for step in steps for ref in step.sources))}:
        initial = compiled.storages[number].initial
        if initial is None or id(initial) in shared:
            continue
        if not any(each.device == initial.device and tensors.same_bytes(each, initial) for each in known):
            storage = compiled.storages[number]
            raise CannotCompare("other_draws" if storage.is_drawn else "opaque" if storage.is_literal else "unrecorded")
    eager_ops = {step.op for step in eager.steps}
    for step in steps:
        reads_bits = any(ref.dtype is not compiled.storages[ref.storage].dtype for ref in step.inputs)
        if (reads_bits or (step.sources and rounds_when_replayed(step))) and step.op not in eager_ops:
            raise CannotCompare("not_widened")


def _suspects(rulings: list[Ruling], eager: Tape, compiled: Tape, refs: list[Ref]) -> list[tuple[Ruling, torch.Tensor]]:
    """List the rulings whose two float64 values are not plainly the same, each with the compiled tape's value."""
    wide, disk, found = Widened(compiled, refs), DiskStore(), []
    # A constant that a decomposition spells out, as GELU's 1 / sqrt(2), is not rounded in the reference either.
    replay = Replay(wide.tape, exact=_numbers_of(compiled) - _numbers_of(eager), runs_once=True)
    free_memory.make_way_for(each.pair.eager for each in rulings)
    for n, value in replay.run(Variation(), list(map(wide.ref, refs))):
        reference = rulings[n].reference
        assert reference is not None
        if value.shape != reference.shape:
            raise CannotCompare("unlike_real")
        if not is_plainly_same(rulings[n], value):
            found.append((rulings[n], disk.keep(value)))
        release_pages()
    if found and replay.control_flow_varies:
        raise CannotCompare("branches")
    return found


def _numbers_of(tape: Tape) -> set[float]:
    return {number for step in tape.steps for number in numbers_in(step).values()}


def _plainly_same(first: torch.Tensor, second: torch.Tensor, pair: Pair) -> bool:
    """Tell whether two float64 results agree, relative to their size or to that of the terms behind them.

    Where terms cancel, as in a gradient that should be zero, the real errors tell how large they were. Both sides
    count, since one may happen to have no error. A difference goes unseen only if it is thousands of times smaller than
    those errors.
    """
    if pair.is_discrete:
        return torch.equal(first, second)
    sides = (some_of(_flat(each)).to(first) for each in (pair.eager, pair.compiled))
    errors = torch.maximum(*(distance(each, some_of(first)) for each in sides))
    release_pages()
    terms = errors.median().nan_to_num(0.0, 0.0).item() / unit(torch.bfloat16)
    typical = max(terms, typical_size(first), mean_size(first) * policy.SAME_MATHEMATICS)
    return not any(
        (distance(mine, theirs) > mine.abs().nan_to_num_(0.0, 0.0).add_(typical).mul_(policy.SAME_MATHEMATICS)).any()
        for mine, theirs in pieces(first, second)
    )


def _judged_in_float32(tape: Tape, suspects: list[tuple[Ruling, torch.Tensor]]) -> list[tuple[Ruling, bool]]:
    """Judge each compiled value as the result of a float32 program, and say whether all steps could be widened."""
    if not suspects:
        return []
    wide, pairs = Widened(tape, [ruling.pair.ref for ruling, _ in suspects if ruling.pair.ref]), []
    for ruling, value in suspects:
        assert ruling.pair.ref is not None and ruling.reference is not None
        ref = wide.ref(ruling.pair.ref)
        dtype = torch.float32 if is_narrow(ref.dtype) else ref.dtype
        device = tape.storages[ref.storage].device
        pairs.append(Pair(ruling.name, ruling.reference.to(device, dtype), value.to(device, dtype), ref))
    judged = judge_tensors(wide.tape, pairs)
    left_narrow = _coarsely_judged(wide.tape, judged)
    return [(each, each.pair not in left_narrow) for each in judged]


class _Float64Noise(Variation):
    def __init__(self) -> None:
        self._noise = Noise(seed=0)

    def outputs(self, step: Step, arguments: Arguments) -> list[torch.Tensor]:
        share = 0.0 if step.rule.kind is Kind.EXACT else unit(torch.float64)
        exact = super().outputs(step, arguments)
        return [self._noise.scale(each, share) if each.is_floating_point() else each for each in exact]


def _within_float64_rounding(tape: Tape, suspects: list[tuple[Ruling, torch.Tensor]]) -> Iterator[Pair]:
    """Yield the pairs whose difference is no more than float64 rounding.

    A result that is nothing but amplified rounding, as a normalised zero is, differs between two replays as well.
    """
    wanted = [ruling.pair.ref for ruling, _ in suspects if ruling.pair.ref]
    for n, other in Replay(tape, runs_once=True).run(_Float64Noise(), wanted) if wanted else ():
        ruling, value = suspects[n]
        assert ruling.reference is not None
        gap, noise, error = (
            gap_norm(_flat(each).cpu(), _flat(ruling.reference).cpu()) for each in (value, other, ruling.pair.eager)
        )
        if gap <= min(policy.LIKE_LEGAL_ERRORS * noise, policy.FLOAT64_NOISE * error):
            yield ruling.pair


def _status_of_suspect(
    ruling: Ruling, value: torch.Tensor, found: Ruling, is_sharp: bool, precision: Precision
) -> Reason | None:
    """Return the reason against a suspect result, or None if there is none.

    `value` is the compiled tape's result without rounding, and `found` is the ruling on it as a float32 program's.
    """
    if found.verdict is not Verdict.BUG:
        return status_of("sensitive") if not found.verdict.harmless else None if is_sharp else status_of("left_narrow")
    assert ruling.reference is not None
    real, eager, reference, rewritten = (
        _flat(each).cpu() for each in (ruling.pair.compiled, ruling.pair.eager, ruling.reference, value)
    )
    # How far apart two indices lie means nothing.
    gap: Callable[[torch.Tensor, torch.Tensor], float] = count_unequal if ruling.pair.is_discrete else gap_norm
    if gap(real, rewritten) > policy.FOLLOWS_GRAPH * gap(real, reference):
        return status_of("unlike_real")
    size = len(real) if ruling.pair.is_discrete else gap(reference, torch.zeros_like(reference)) or math.inf
    effects = {"effect": gap(rewritten, reference) / size, "rounding": gap(eager, reference) / size}
    return Fault.REWRITTEN(**found.reasons[0].facts | {"precision": precision.name}, **effects)


def _flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value).flatten()
