"""On a GPU, Dynamo makes an optimizer capturable and keeps its step counts on the device. That is by design."""

from __future__ import annotations

import torch

from torchverdict.checking.comparison.observe import REPLACED, Observation


def overlook_capturing(eager: Observation, compiled: Observation) -> None:
    """Undoes just that in what was seen of the compiled side. The counts themselves are still compared."""
    objects = (value for _, value in eager.run.snapshot.objects.values())
    if not any(issubclass(type(value), torch.optim.Optimizer) for value in objects):
        return
    for name, actual in list(compiled.values.items()):
        expected = eager.values.get(name)
        if name.endswith("['capturable']") and expected is False and actual is True:
            compiled.values[name] = False
        elif (
            name.endswith("['step']")
            and _is_on_host(expected)
            and isinstance(actual, torch.Tensor)
            and not actual.is_cpu
        ):
            compiled.values[name] = actual.cpu()
            compiled.values.pop(f"{REPLACED} {name}", None)


def _is_on_host(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu
