"""The random number generator that an operator call draws from."""

from __future__ import annotations

from typing import Any

import torch

from torchverdict.compat.dispatch import Operator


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
