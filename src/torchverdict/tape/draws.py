"""The generator that an operator draws from, and whether a compiled run drew the very numbers that are on a tape."""

from typing import Any

import torch

from torchverdict import policy
from torchverdict.compat import dispatch
from torchverdict.compat.dispatch import Operator
from torchverdict.operators.table import rule_of
from torchverdict.tape.model import Tape


def may_draw(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"


def generator_for(arguments: dict[str, Any], device: torch.device) -> torch.Generator:
    given: torch.Generator | None = arguments.get("generator")
    if given is not None:
        return given
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


def device_of(arguments: dict[str, Any]) -> torch.device:
    tensors = (value for value in arguments.values() if isinstance(value, torch.Tensor))
    return torch.device(arguments.get("device") or next((tensor.device for tensor in tensors), "cpu"))


class DrawLog(dispatch.TorchDispatchMode):
    """Equal generator states are not enough: the same draws land on other elements in another memory layout."""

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
            self._draws.append(results[rule_of(func).drawn_result].detach().clone())
        return returned

    def matches(self, tape: Tape) -> bool:
        """Code between graphs is eager on both sides, so the tape may have more draws."""
        expected = (
            step.eager_results[step.rule.drawn_result]
            for step in tape.steps
            if step.random_state is not None and step.eager_results
        )
        return all(any(_alike(draw, candidate) for candidate in expected) for draw in self._draws)


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.numel() != second.numel():
        return False
    first, second = (
        value.flatten().to(torch.complex128 if value.is_complex() else torch.float64) for value in (first, second)
    )
    return torch.allclose(first, second, *policy.SAME_DRAWS, equal_nan=True)
