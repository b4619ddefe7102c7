"""Is the compiler's last graph the same mathematics as the eager run? Both tapes are replayed without rounding.

So a wrong rewrite shows as sharply in a 16-bit program as in a float32 one. This only ever accuses: it says nothing
about the kernels that were made from that graph.
"""

import math

import torch

from torchverdict import policy
from torchverdict.compat import tensors
from torchverdict.errors import NoReference
from torchverdict.judge.allowance import dependencies
from torchverdict.judge.allowance.spread import distance, gap_norm
from torchverdict.judge.pairs import Pair, Ruling, as_real
from torchverdict.judge.reference.pieces import pieces
from torchverdict.judge.reference.precision import Precision, is_narrow, precision_of
from torchverdict.judge.reference.replay import Replay, Variation, plain_arithmetic
from torchverdict.judge.reference.widening import Widened, rounds_when_replayed
from torchverdict.judge.rulings import judge_tensors
from torchverdict.reasons import Fault
from torchverdict.tape.model import Ref, Tape
from torchverdict.tape.spool import Spool, release_pages
from torchverdict.verdict import Verdict


class CannotCompare(Exception):
    def __init__(self, why: str) -> None:
        """`why` is one of the terms in `sentences`."""
        self.why = why


def coarsely_judged(tape: Tape, rulings: list[Ruling]) -> dict[Pair, Precision]:
    """The pairs that differ within an allowance that is wider than float32's, and the precision that makes it so."""
    coarsest, found = dependencies.coarsest_precisions(tape), {}
    for ruling in rulings:
        if (ref := ruling.pair.ref) and ref.inexact and ruling.reference is not None and ruling.pair.differs:
            found[ruling.pair] = max(coarsest[ref.storage], precision_of(ref.dtype))
    return {pair: precision for pair, precision in found.items() if precision > precision_of(torch.float32)}


def find_rewrites(tape: Tape, rulings: list[Ruling], compiled: Tape, refs: list[Ref]) -> None:
    """Adds a fault to each ruling whose tensor the `compiled` tape, where it is at `refs`, computes in another way."""
    try:
        with plain_arithmetic():
            _require_comparable(tape, compiled, refs)
            suspects = _suspects(rulings, compiled, refs)
            _convict(tape, suspects)
    except NoReference:
        raise CannotCompare("not_widened") from None
    except torch.OutOfMemoryError:
        raise CannotCompare("no_room") from None


def _require_comparable(eager: Tape, compiled: Tape, refs: list[Ref]) -> None:
    """Whatever only the compiled tape leaves rounded would pass for a rewrite."""
    steps = compiled.steps_behind(refs)
    known = [storage.initial for storage in eager.storages if storage.initial is not None]
    shared = set(map(id, known))
    for number in {ref.storage for ref in (*refs, *(ref for step in steps for ref in step.sources))}:
        initial = compiled.storages[number].initial
        if initial is None or id(initial) in shared:
            continue
        if not any(each.device == initial.device and tensors.same_bytes(each, initial) for each in known):
            raise CannotCompare("opaque")
    eager_ops = {step.op for step in eager.steps}
    for step in steps:
        reads_bits = any(ref.dtype is not compiled.storages[ref.storage].dtype for ref in step.inputs)
        if (reads_bits or (step.sources and rounds_when_replayed(step))) and step.op not in eager_ops:
            raise CannotCompare("not_widened")


def _suspects(rulings: list[Ruling], compiled: Tape, refs: list[Ref]) -> list[tuple[Ruling, torch.Tensor]]:
    """Those whose two float64 values are not plainly the same, each with the compiled one."""
    wide, spool, found = Widened(compiled), Spool(), []
    replay = Replay(wide.tape)
    for n, value in replay.run(Variation(), list(map(wide.ref, refs))):
        reference = rulings[n].reference
        assert reference is not None
        if value.shape != reference.shape:
            raise CannotCompare("unlike_real")
        if not _plainly_same(_flat(reference), _flat(value.to(reference.device))):
            found.append((rulings[n], spool.keep(value)))
        release_pages()
    if found and replay.control_flow_varies:
        raise CannotCompare("branches")
    return found


def _plainly_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    for mine, theirs in pieces(first, second):
        size = mine.abs().nan_to_num_(0.0, 0.0)
        if len(size) and (distance(mine, theirs) > size.add(size.median()).mul_(policy.SAME_MATHEMATICS)).any():
            return False
    return True


def _convict(tape: Tape, suspects: list[tuple[Ruling, torch.Tensor]]) -> None:
    """The compiled tape's value is judged as if it were the result of a float32 program."""
    wide, pairs, why = Widened(tape), {}, None
    for ruling, value in suspects:
        assert ruling.pair.ref is not None and ruling.reference is not None
        ref = wide.ref(ruling.pair.ref)
        dtype = torch.promote_types(torch.float32, torch.float32 if is_narrow(ref.dtype) else ref.dtype)
        device = tape.storages[ref.storage].device
        pairs[Pair(ruling.name, ruling.reference.to(device, dtype), value.to(device, dtype), ref)] = ruling, value
    judged = judge_tensors(wide.tape, list(pairs))
    left_narrow = coarsely_judged(wide.tape, judged)
    precisions = coarsely_judged(tape, [ruling for ruling, _ in suspects])
    for (ruling, value), found in zip(pairs.values(), judged, strict=True):
        assert ruling.reference is not None
        real, eager, reference, rewritten = (
            _flat(each).cpu() for each in (ruling.pair.compiled, ruling.pair.eager, ruling.reference, value)
        )
        if found.verdict is Verdict.INCONCLUSIVE:
            why = "sensitive"
        elif found.verdict.harmless and found.pair in left_narrow:
            why = "left_narrow"
        elif found.verdict is Verdict.BUG and gap_norm(real, rewritten) > policy.FOLLOWS_GRAPH * gap_norm(
            real, reference
        ):
            why = "unlike_real"
        elif found.verdict is Verdict.BUG:
            size = gap_norm(reference, torch.zeros_like(reference)) or math.inf
            facts = found.reasons[0].facts | {"precision": precisions[ruling.pair].name}
            effects = {"effect": gap_norm(rewritten, reference) / size, "rounding": gap_norm(eager, reference) / size}
            ruling.reasons, ruling.excess, ruling.smooth = [Fault.REWRITTEN(**facts, **effects)], found.excess, False
    if why:
        raise CannotCompare(why)


def _flat(value: torch.Tensor) -> torch.Tensor:
    return as_real(value).flatten()
