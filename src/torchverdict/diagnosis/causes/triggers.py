"""Finds what a fault needs in the user's own call: an argument, a 16-bit dtype, or strides."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from torchverdict.candidates.recipes import Conversion, Level, Recipe
from torchverdict.experiments.culprits import Piece
from torchverdict.experiments.trials import Trials
from torchverdict.graphs.conversions import conversions_for, convert
from torchverdict.graphs.program import facts_of
from torchverdict.judge.reference.precision import dtype_name, is_narrow
from torchverdict.operators.rule import Kind
from torchverdict.operators.table import rule_named
from torchverdict.reasons import Cause, Fault, Reason
from torchverdict.results import Effect


@dataclass
class Triggers:
    """What a fault needs in order to show, and the conversions that avoid it."""

    reasons: list[Reason]
    # The conversions that cure the fault.
    conversions: list[Conversion]


def triggers_of(piece: Piece, trials: Trials) -> Triggers:
    node, program = piece.blamed, piece.program
    given = {key: value for key, value in node.kwargs.items() if key != "dim" and not isinstance(value, Node)}
    conversions = list(conversions_for(node))
    variants = [program.without_keyword(node.name, key) for key in given]
    variants += [program.edited(functools.partial(_converting, node.name, each)) for each in conversions]
    cures = [each.effect is Effect.CURES for each in trials.attempts((each, Recipe(piece.level)) for each in variants)]
    needed = [f"{key}={given[key]!r}" for key, is_needed in zip(given, cures, strict=False) if is_needed]
    conversions = [each for each, does_cure in zip(conversions, cures[len(given) :], strict=True) if does_cure]
    reasons = [Cause.KEYWORDS(keywords=" and ".join(needed))] if needed else []
    reasons += (_about_dtype(each.dtype, piece) if each.dtype else Cause.STRIDES() for each in conversions)
    return Triggers(reasons + _dtype_of_a_write(piece, trials), conversions)


def _dtype_of_a_write(piece: Piece, trials: Trials) -> list[Reason]:
    """Return the dtype as a trigger if the blamed call writes, and the piece is right in float32.

    A call that writes cannot work on a converted copy, so the whole piece is tried in float32.
    """
    program = piece.program
    narrow = [each for each in program.inputs if isinstance(each, torch.Tensor) and is_narrow(each.dtype)]
    if not (narrow and facts_of(piece.blamed).writes) or program.inputs_overlap:
        return []
    wide = {id(each): each.detach().float().requires_grad_(each.requires_grad) for each in narrow}
    widened = dataclasses.replace(program, inputs=[wide.get(id(each), each) for each in program.inputs])
    is_cured = trials.attempt(widened, Recipe(piece.level)).effect is Effect.CURES
    return [_about_dtype(dtype_name(narrow[0].dtype), piece)] if is_cured else []


def _converting(name: str, conversion: Conversion, _: Graph, nodes: dict[str, Node]) -> None:
    convert(nodes[name], conversion)


def _about_dtype(dtype: str, piece: Piece) -> Reason:
    difference = piece.failure.difference
    # A kernel adds by index straight into its result, so it accumulates in the result's dtype.
    rules, given = list(map(rule_named, facts_of(piece.blamed).ops)), dict(piece.blamed.kwargs)
    adds_by_index = any(it.kind is Kind.SCATTERED_SUM or (it.accumulates and it.accumulates(given)) for it in rules)
    is_running_sum = difference and any(each.is_a(Fault.ADDED_ROUNDINGS) for each in difference.reasons)
    if not (difference and (is_running_sum or (adds_by_index and piece.level is Level.KERNELS))):
        return Cause.DTYPE(dtype=dtype)
    worst = difference.measurements.largest_absolute if difference.measurements else None
    # At a power of two, the gap to the next value doubles, and smaller terms no longer register.
    if worst and abs(math.frexp(worst.compiled)[0]) == 0.5 and abs(worst.compiled) < abs(worst.reference):
        return Cause.STALLED_SUM(dtype=dtype, compiled=worst.compiled, right=worst.reference)
    return Cause.RUNNING_SUM(dtype=dtype)
