"""Gives an eager twin the random numbers that the compiled code drew, so that the two compute the same thing."""

import contextlib
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import subclasses
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.judge.alternatives import streams
from torchverdict.judge.kernels.draws import Draw, GraphDraws
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import unit
from torchverdict.operators.rule import Arguments
from torchverdict.operators.table import rule_of
from torchverdict.reasons import Doubt
from torchverdict.tape import draws
from torchverdict.tape.model import map_nested
from torchverdict.tape.recorder import Recorder
from torchverdict.verdict import Evidence


@dataclass(frozen=True)
class _Place:
    """How far the twin has come through the draws of one graph."""

    graph: GraphDraws
    left: tuple[Draw, ...]


class SameDraws(dispatch.TorchDispatchMode):
    """A dispatch mode that gives a twin's random operators the numbers that the compiled graphs drew.

    The generator's state tells where the twin is, so checkpointing, which rewinds that state, gets the same draws
    again. Between graphs, both sides are eager code and draw their own numbers.
    """

    supports_higher_order_operators = True

    def __init__(self, runs: list[list[GraphDraws]], recorder: Recorder | None) -> None:
        super().__init__()
        self._recorder = recorder
        self._coming: dict[torch.device, deque[GraphDraws]] = defaultdict(deque)
        for graph in (graph for run in runs for graph in run):
            self._coming[graph.device].append(graph)
        self._places: dict[tuple[torch.device, bytes], _Place] = {}
        self._outer_frames: set[FrameType] = set()
        # The twin would have drawn other numbers by itself, and those were not only dropout masks.
        self.are_other_numbers = self.are_not_only_masks = False
        # The twin drew numbers of its own where the compiled code has a graph.
        self.has_strayed = False
        self.implausible: list[Evidence] = []
        self.impossible: list[Evidence] = []

    @contextlib.contextmanager
    def giving(self) -> Iterator[None]:
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(None)}
        try:
            with self:
                yield
        finally:
            self._outer_frames = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, dispatch.Operator) or not draws.may_draw(func) or dispatch.is_faking(types):
            return func(*args, **kwargs)
        if types and any(map(subclasses.unwraps_itself, dispatch.tree_leaves((args, kwargs)))):
            return NotImplemented  # the subclass then dispatches again, on its inner tensors
        if dispatch.is_composite(func):
            with self:
                return dispatch.unpack_composite(func, args, kwargs)
        arguments = dispatch.by_name(func, args, kwargs)
        generator = draws.generator_for(arguments, draws.device_of(arguments))
        if (place := self._place_at(generator)) is None:
            return func(*args, **kwargs)
        before = generator.get_state()
        result, draw = self._draw(func, arguments, generator, place)
        if _same(generator.get_state(), before):
            return result
        self.has_strayed |= draw is None
        self._move_to(generator, _Place(place.graph, tuple(each for each in place.left if each is not draw)))
        return result

    def _place_at(self, generator: torch.Generator) -> _Place | None:
        key, coming = _key_of(generator), self._coming[generator.device]
        if key not in self._places and coming and _same(generator.get_state(), coming[0].start):
            self._places[key] = _Place(graph := coming.popleft(), tuple(graph.draws))
        return self._places.get(key)

    def _move_to(self, generator: torch.Generator, place: _Place) -> None:
        if place.left:
            self._places[_key_of(generator)] = place
            return
        generator.set_state(place.graph.end)
        # One of this graph's draws may by chance have left the state at which the next graph begins.
        if (coming := self._coming[generator.device]) and _same(coming[0].start, place.graph.end):
            self._places.pop(_key_of(generator), None)

    def _draw(
        self, op: dispatch.Operator, arguments: Arguments, generator: torch.Generator, place: _Place
    ) -> tuple[Any, Draw | None]:
        """Return the operator's result, and the draw that it was given if one fits."""
        before, rule, own = generator.get_state(), rule_of(op), None
        if dispatch.is_builtin(op) and not (rule.is_attention or rule.is_recurrent):
            own = _drawn_apart(op, arguments)
            if _same(generator.get_state(), before):
                return dispatch.call(op, arguments), None
        fitting = [each for each in self._from_this_line(place.left) if _fits(op, own, each)]
        # One line may draw twice, and the compiler may have swapped the two.
        draw = min(fitting, key=lambda each: not _shares_a_number(arguments, each), default=None)
        if draw and draw.values is not None and own is not None:
            if self._recorder:
                self.implausible += filter(None, [_implausible(draw, own)])
                self.impossible += filter(None, [_impossible(op, arguments, draw)])
            return self._given(op, arguments, own, draw), draw
        generator.set_state(start := before if draw is None or draw.state is None else draw.state)
        result = dispatch.call(op, arguments)
        if _same(generator.get_state(), start):
            generator.set_state(before)
        elif not _same(start, before):
            self._note_other_numbers(op)
        return result, draw

    def _from_this_line(self, left: tuple[Draw, ...]) -> list[Draw]:
        """Return the remaining draws that come from a line on the stack, then those from a file that is not on it.

        Matching by order alone would not do, since the compiler drops draws that nothing uses.
        """
        stack = (each for each in traceback.walk_stack(None) if each[0] not in self._outer_frames)
        lines = {(frame.f_code.co_filename, line) for frame, line in stack}
        files = {file for file, _ in lines}
        places = {
            draw: next(((it.file, it.line) for it in provenance.frames_of(draw.node)[-1:]), ("", 0)) for draw in left
        }
        return [draw for draw in left if places[draw] in lines] + [
            draw for draw in left if places[draw][0] not in files
        ]

    def _given(self, op: dispatch.Operator, arguments: Arguments, own: torch.Tensor, draw: Draw) -> Any:
        assert draw.values is not None
        rule = rule_of(op)
        with dispatch.without_modes():
            drawn = draw.values.reshape(own.shape)
            if self._recorder:
                self._recorder.drawn(drawn, may_be_unrounded=draw.seed is not None)
            if not torch.equal(drawn.to(own.dtype), own):
                self._note_other_numbers(op)
        value = rule.from_draw(arguments, drawn) if rule.from_draw and (rule.from_mask or not draw.is_whole) else drawn
        if isinstance(value, tuple):
            return value
        targets = [arguments[name] for name in dispatch.declared_writes(op) if name in ("self", "out")]
        layout = {"dtype": own.dtype, "device": own.device}
        return (targets[0] if targets else torch.empty_strided(own.shape, own.stride(), **layout)).copy_(value)  # type: ignore[arg-type]

    def _note_other_numbers(self, op: dispatch.Operator) -> None:
        rule = rule_of(op)
        # On a CPU, dropout draws its mask in place.
        is_dropout = rule.draws_mask and bool(dispatch.declared_writes(op) or rule.from_mask)
        self.are_other_numbers = True
        self.are_not_only_masks |= not (is_dropout or rule.is_attention or rule.is_recurrent)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two generator states are equal, without putting the comparison on the tape."""
    with dispatch.without_modes():
        return torch.equal(first, second)


def _key_of(generator: torch.Generator) -> tuple[torch.device, bytes]:
    with dispatch.without_modes():
        return generator.device, bytes(tensors.readable_bytes(generator.get_state()))


def _drawn_apart(op: dispatch.Operator, arguments: Arguments) -> torch.Tensor:
    """Return what the operator draws by itself, unrecorded and without writing to its arguments."""
    with dispatch.without_modes():
        copies = {name: map_nested(torch.clone, arguments[name]) for name in dispatch.declared_writes(op)}
        own: torch.Tensor = dispatch.tree_leaves(dispatch.call(op, arguments | copies))[rule_of(op).drawn_result]
    return own


def _fits(op: dispatch.Operator, own: torch.Tensor | None, draw: Draw) -> bool:
    """Tell whether a draw of the compiled code matches an eager operator, by its name and its size.

    The compiler calls the functional form of the operator, and under checkpointing does so through another one.
    """
    called = (provenance.original_op(draw.node), *map(provenance.op_name, (draw.node.target, *draw.node.args[:1])))
    is_same = str(op.overloadpacket).rstrip("_") in {name.removesuffix("_functional") for name in called if name}
    if draw.values is None:
        return is_same and (own is None or own.numel() in draw.sizes)
    rule = rule_of(op)
    if own is None or draw.values.numel() != own.numel():
        return False
    # On a CPU, eager mode's dropout draws its mask with another operator than the compiler's.
    return (is_same and (draw.is_whole or bool(rule.from_draw))) or (
        rule.draws_mask and draw.values.dtype is torch.bool
    )


def _shares_a_number(arguments: Arguments, draw: Draw) -> bool:
    """Tell whether the operator and the draw have a float argument in common, counting p and 1 - p as the same.

    A mask is drawn with the probability of dropping an element, or with that of keeping it.
    """
    mine, theirs = ([it for it in each if type(it) is float] for each in (arguments.values(), draw.node.args))
    return any(math.isclose(first, second) or math.isclose(first, 1 - second) for first in mine for second in theirs)


def _impossible(op: dispatch.Operator, arguments: Arguments, draw: Draw) -> Evidence | None:
    if draw.values is None or not (draw.is_whole and draw.are_stored):
        return None
    with dispatch.without_modes():
        fault = streams.outside_range(rule_of(op), arguments, draw.values)
    return Evidence(_name_of(draw), [fault]) if fault else None


def _name_of(draw: Draw) -> str:
    return f"what {provenance.original_op(draw.node)} draws"


def _implausible(draw: Draw, own: torch.Tensor) -> Evidence | None:
    """Return a doubt if the draw's empirical distribution is far from that of eager mode's own draw.

    The shares of values below a limit are compared, with some of eager mode's values as the limits.
    """
    if draw.values is None or not (draw.is_whole or draw.values.dtype is torch.bool):
        return None
    if own.is_complex() or own.numel() < policy.FEWEST_RANDOM_ELEMENTS:
        return None
    with dispatch.without_modes():
        compiled, eager = (some_of(each, policy.MOST_RANDOM_ELEMENTS).double() for each in (draw.values, own))
        limits = eager[: policy.DISTRIBUTION_POINTS].unique()
        limits = torch.cat([limits, eager.min()[None]])
        shares = [(each <= limits[:, None]).sum(1).div(len(each)) for each in (compiled, eager)]
        # The recorder would take `tolist` for the program's own reading.
        rows = [[each.item() for each in row] for row in torch.stack([limits, *shares], 1).cpu()]
    for limit, value, expected in rows:
        pooled, count = (value + expected) / 2, eager.numel()
        spread = math.sqrt(2 * (pooled * (1 - pooled) + 1 / count) / count)
        # Eager mode draws 16-bit numbers from a grid, and a kernel rounds to it.
        if abs(value - expected) > policy.RANDOM_DEVIATIONS * spread + 2 * unit(draw.values.dtype):
            facts = {"statistic": f"share of values up to {limit:.3g}", "mean": expected, "spread": spread}
            return Evidence(_name_of(draw), [Doubt.IMPLAUSIBLE(value=value, **facts)])
    return None
