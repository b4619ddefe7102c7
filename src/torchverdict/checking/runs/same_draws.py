"""Gives an eager twin the random numbers that the compiled code drew, so that the two compute the same thing."""

import contextlib
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import dispatch, provenance, subclasses, tensors
from torchverdict.judge.kernels.draws import Draw, GraphDraws
from torchverdict.judge.reference.pieces import some_of
from torchverdict.judge.reference.precision import unit
from torchverdict.operators.rule import Arguments
from torchverdict.operators.table import rule_named, rule_of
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
    """The generator's state tells where the twin is. So checkpointing, which rewinds that, gets the same draws again.

    Between graphs, both sides are eager code and draw for themselves.
    """

    supports_higher_order_operators = True

    def __init__(self, runs: list[list[GraphDraws]], recorder: Recorder | None) -> None:
        super().__init__()
        self._recorder = recorder
        self._coming: dict[torch.device, deque[GraphDraws]] = defaultdict(deque)
        for graph in (graph for run in runs for graph in run):
            self._coming[graph.device].append(graph)
        self._places: dict[tuple[torch.device, bytes], _Place] = {}
        self._outer_frames: set[int] = set()
        # It would have drawn other numbers by itself, and those were not only dropout masks.
        self.are_other_numbers = self.are_not_only_masks = False
        # It drew something for itself where the compiled code has a graph.
        self.has_strayed = False
        self.implausible: list[Evidence] = []

    @contextlib.contextmanager
    def giving(self) -> Iterator[None]:
        self._outer_frames = {id(frame) for frame, _ in traceback.walk_stack(None)}
        with self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, dispatch.Operator) or not draws.may_draw(func) or dispatch.is_faking():
            return func(*args, **kwargs)
        if types and any(map(subclasses.unwraps_itself, dispatch.tree_leaves((args, kwargs)))):
            return NotImplemented  # it then calls again, with its parts
        if dispatch.is_composite(func):
            with self:
                return dispatch.unpack_composite(func, args, kwargs)
        arguments = dispatch.by_name(func, args, kwargs)
        generator = draws.generator_for(arguments, draws.device_of(arguments))
        if (place := self._place_at(generator)) is None:
            return func(*args, **kwargs)
        before = generator.get_state()
        result, draw = self._draw(func, arguments, generator, place)
        if torch.equal(generator.get_state(), before):
            return result
        self.has_strayed |= draw is None
        self._move_to(generator, _Place(place.graph, tuple(each for each in place.left if each is not draw)))
        return result

    def _place_at(self, generator: torch.Generator) -> _Place | None:
        key, coming = _key_of(generator), self._coming[generator.device]
        if key not in self._places and coming and torch.equal(generator.get_state(), coming[0].start):
            self._places[key] = _Place(graph := coming.popleft(), tuple(graph.draws))
        return self._places.get(key)

    def _move_to(self, generator: torch.Generator, place: _Place) -> None:
        if place.left:
            self._places[_key_of(generator)] = place
            return
        generator.set_state(place.graph.end)
        # One of this graph's draws may by chance have left the state at which the next graph begins.
        if (coming := self._coming[generator.device]) and torch.equal(coming[0].start, place.graph.end):
            self._places.pop(_key_of(generator), None)

    def _draw(
        self, op: dispatch.Operator, arguments: Arguments, generator: torch.Generator, place: _Place
    ) -> tuple[Any, Draw | None]:
        before, candidates = generator.get_state(), self._from_this_line(place.left)
        if draw := next((each for each in candidates if each.state is not None and _is_call_of(op, each)), None):
            assert draw.state is not None
            generator.set_state(draw.state)
            result = dispatch.call(op, arguments)
            if torch.equal(generator.get_state(), draw.state):
                generator.set_state(before)
            elif not torch.equal(before, draw.state):
                self._note_other_numbers(op)
            return result, draw
        rule = rule_of(op)
        if dispatch.is_builtin(op) and not (rule.is_attention or rule.is_recurrent):
            own = _drawn_apart(op, arguments)
            has_drawn = not torch.equal(generator.get_state(), before)
            if has_drawn and (draw := next((each for each in candidates if _fits(op, own, each)), None)):
                return self._given(op, arguments, own, draw), draw
            generator.set_state(before)
        return dispatch.call(op, arguments), None

    def _from_this_line(self, left: tuple[Draw, ...]) -> list[Draw]:
        """Order alone would not do, since the compiler leaves out draws that nothing uses."""
        stack = (each for each in traceback.walk_stack(None) if id(each[0]) not in self._outer_frames)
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
                self._recorder.drawn(drawn)
            is_comparable = draw.is_whole or drawn.dtype is torch.bool
            if not (is_comparable and torch.equal(drawn.to(own.dtype), own)):
                self._note_other_numbers(op)
            if is_comparable and self._recorder:
                self.implausible += _implausible(provenance.original_op(draw.node) or str(op), drawn, own)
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


def _key_of(generator: torch.Generator) -> tuple[torch.device, bytes]:
    with dispatch.without_modes():
        return generator.device, bytes(tensors.readable_bytes(generator.get_state()))


def _is_call_of(op: dispatch.Operator, draw: Draw) -> bool:
    """The compiler calls the form that writes to nothing, and under checkpointing does so through another operator."""
    called = (provenance.op_name(each) for each in (draw.node.target, *draw.node.args[:1]))
    return str(op.overloadpacket).rstrip("_") in {name.removesuffix("_functional") for name in called if name}


def _drawn_apart(op: dispatch.Operator, arguments: Arguments) -> torch.Tensor:
    """Return what the operator draws by itself, unrecorded and without writing to its arguments."""
    with dispatch.without_modes():
        copies = {name: map_nested(torch.clone, arguments[name]) for name in dispatch.declared_writes(op)}
        own: torch.Tensor = dispatch.tree_leaves(dispatch.call(op, arguments | copies))[rule_of(op).drawn_result]
    return own


def _fits(op: dispatch.Operator, own: torch.Tensor, draw: Draw) -> bool:
    rule, origin = rule_of(op), rule_named(provenance.original_op(draw.node) or "")
    if draw.values is None or draw.values.numel() != own.numel():
        return False
    if draw.values.dtype is torch.bool and rule.draws_mask:
        return True
    return origin.draws_mask == rule.draws_mask and (
        draw.values.dtype is own.dtype if draw.is_whole else bool(rule.from_draw)
    )


def _implausible(name: str, drawn: torch.Tensor, own: torch.Tensor) -> list[Evidence]:
    """Compare the shares of the two samples that lie below some of eager mode's values."""
    if drawn.is_complex() or drawn.numel() < policy.FEWEST_RANDOM_ELEMENTS:
        return []
    compiled, eager = (some_of(each, policy.MOST_RANDOM_ELEMENTS).double() for each in (drawn, own))
    limits = eager[: policy.DISTRIBUTION_POINTS].unsqueeze(1)
    shares = [(each <= limits).double().mean(1).tolist() for each in (compiled, eager)]
    for limit, value, expected in zip(limits.flatten().tolist(), *shares, strict=True):
        pooled, count = (value + expected) / 2, len(eager)
        spread = math.sqrt(2 * (pooled * (1 - pooled) + 1 / count) / count)
        # Eager mode draws 16-bit numbers from a grid, and a kernel rounds to it.
        if abs(value - expected) > policy.RANDOM_DEVIATIONS * spread + 2 * unit(own.dtype):
            facts = {"statistic": f"share of values up to {limit:.3g}", "mean": expected, "spread": spread}
            return [Evidence(f"what {name} draws", [Doubt.IMPLAUSIBLE(value=value, **facts)])]
    return []
