"""Evaluates a step one simple operator at a time, so that the values inside a fused operator can be seen or changed."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.compat.runtime.decomposing import Decomposing
from torchverdict.judge.reference.evaluate import ShapeChanged, evaluate, runs_in_own_dtype
from torchverdict.operators import attention
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import Step

_FUSED = (None, Kind.FORMULA, Kind.SOFTMAX, Kind.LOG_SOFTMAX, Kind.NORM, Kind.OTHER)


def evaluate_inside(
    step: Step,
    arguments: Arguments,
    on_result: Callable[[torch.Tensor, Kind | None], torch.Tensor] = lambda value, _: value,
    on_number: Callable[[float], float] = lambda number: number,
    on_moved: Callable[[torch.Tensor], object] = lambda _: None,
) -> list[torch.Tensor]:
    """Evaluate the step, passing each float argument through `on_number` and each float result through `on_result`.

    `on_moved` is shown the tensors that are only copied, picked or masked on the way.
    """

    def number(item: Any) -> Any:
        return on_number(item) if type(item) is float else item

    def run(op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _only_moves_values(op):
            returned = op(*args, **kwargs)
            if isinstance(returned, torch.Tensor) and not (op.is_view or rule_of(op).leaves_unwritten):
                on_moved(returned)
            return returned
        returned = op(*map(number, args), **{name: number(item) for name, item in kwargs.items()})
        for value in dispatch.tree_leaves(returned):
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float and (new := on_result(value, rule_of(op).kind)) is not value:
                value.copy_(new)
        return returned

    if step.kind not in (Kind.EXACT, Kind.CAST) and not runs_in_own_dtype(step):
        # A decomposition may refuse arguments that the operator takes. The step is then evaluated whole.
        with contextlib.suppress(RuntimeError, AssertionError, ShapeChanged), Decomposing(_is_fused, run):
            return evaluate(_spelled_out(step), arguments)
    values = evaluate(step, arguments)
    if step.kind is Kind.EXACT:
        return values
    return [on_result(each, step.kind) if each.is_floating_point() else each for each in values]


def _spelled_out(step: Step) -> Step:
    """Return the step with plain mathematics in place of a fused attention kernel."""
    if step.kind is not Kind.ATTENTION or step.rule.plain:
        return step
    step = dataclasses.replace(step)
    step.rule = dataclasses.replace(step.rule, plain=attention.backward if step.rule.is_backward else attention.forward)
    return step


def _is_fused(op: dispatch.Operator) -> bool:
    return rule_of(op).kind in _FUSED and not _only_moves_values(op)


def _only_moves_values(op: dispatch.Operator) -> bool:
    return op.is_view or rule_of(op).kind in (Kind.EXACT, Kind.CAST)
