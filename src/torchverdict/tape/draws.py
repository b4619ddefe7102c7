"""The generator that an operator draws from, and whether a compiled run drew the same numbers as a tape holds."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.compat.runtime.dispatch import Operator
from torchverdict.operators.rule import Rule
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import Tape


def may_draw(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"


def generator_for(arguments: dict[str, Any], device: torch.device) -> torch.Generator:
    given: torch.Generator | None = arguments.get("generator")
    return devices.default_generator(device) if given is None else given


@contextlib.contextmanager
def drawing_from(arguments: dict[str, Any], state: torch.Tensor) -> Iterator[None]:
    generator = generator_for(arguments, device_of(arguments))
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


def device_of(arguments: dict[str, Any]) -> torch.device:
    tensors = (value for value in arguments.values() if isinstance(value, torch.Tensor))
    return torch.device(arguments.get("device") or next((tensor.device for tensor in tensors), "cpu"))


class DrawLog(dispatch.TorchDispatchMode):
    """A dispatch mode that keeps the random numbers that operators draw.

    Equal generator states are not enough: the same draws land on other elements in another memory layout.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, dispatch.Operator) or not may_draw(func):
            return func(*args, **kwargs)
        arguments = dispatch.by_name(func, args, kwargs)
        generator = generator_for(arguments, device_of(arguments))
        before = generator.get_state()
        returned = func(*args, **kwargs)
        results = [leaf for leaf in dispatch.tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
        if results and not torch.equal(before, generator.get_state()):
            self._draws.append(_drawn(rule_of(func), before, results).detach().clone())
        return returned

    def matches(self, tape: Tape) -> bool:
        """Tell whether every logged draw is on the tape, in the same order.

        Code between graphs is eager on both sides, so the tape may have more draws.
        """
        expected = (
            _drawn(step.rule, step.random_state, step.eager_results)
            for step in tape.steps
            if step.random_state is not None and step.eager_results
        )
        return all(any(_same_draw(draw, candidate) for candidate in expected) for draw in self._draws)


def _drawn(rule: Rule, state: torch.Tensor, results: list[torch.Tensor]) -> torch.Tensor:
    """Return the tensor that identifies an operator's draw.

    For attention that is the generator's state: it does not return its mask, which depends on nothing else.
    """
    return state if rule.is_attention else results[rule.drawn_result]


def _same_draw(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.numel() != second.numel() or first.device != second.device:
        return False
    if first.dtype is second.dtype is torch.uint8:
        return torch.equal(first.flatten(), second.flatten())
    first, second = (
        value.flatten().to(torch.complex128 if value.is_complex() else torch.float64) for value in (first, second)
    )
    return torch.allclose(first, second, *policy.SAME_DRAWS, equal_nan=True)


def is_name_of_a_draw(name: str) -> bool:
    """Tell whether this names a public aten operator that may draw random numbers, such as `normal_` or `dropout`."""
    packet: Any = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    return hasattr(packet, "overloads") and any(may_draw(getattr(packet, each)) for each in packet.overloads())
