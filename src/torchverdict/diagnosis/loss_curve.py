"""A collector that checks nothing, and notes the loss of each backward pass in a whole run of the program."""

from typing import Any

import torch

from torchverdict.candidates.recipes import INDUCTOR, Recipe
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.runtime import settings, tensors
from torchverdict.diagnosis.remedies import Curve
from torchverdict.experiments.awaited import InRerun
from torchverdict.judge.reference.precision import REDUCED
from torchverdict.watching.call_site import CallSite


class LossCurve(InRerun):
    """Records the loss of each backward pass in a rerun."""

    monitors = False

    def __init__(self, eager: bool, seed: int | None, *context: Any) -> None:
        """With `eager`, nothing is compiled. With a `seed`, the weights are moved by one rounding."""
        super().__init__([], None, *context)
        self._curve, self._seed = Curve(), seed
        self._nudged: dict[int, torch.Tensor] = {}
        if eager:
            torch.compiler.set_stance("force_eager")
        # Another dropout mask would move the loss far more than any rounding.
        self.build_from(Recipe(settings=((f"{INDUCTOR}fallback_random", True),)))

    def wants(self, site: CallSite) -> bool:
        if self._seed is not None and site.numbers[self] == 1:
            self._nudge(Snapshot.reachable_tensors(*site.call))
        return False

    def _nudge(self, reached: list[torch.Tensor]) -> None:
        """Move each weight at random by up to one rounding, at the precision in which it is about to be used."""
        generator = torch.Generator().manual_seed(self._seed or 0)
        for weight in reached:
            is_weight = weight.is_leaf and weight.requires_grad and weight.is_floating_point()
            if is_weight and tensors.is_dense(weight) and id(weight) not in self._nudged:
                self._nudged[id(weight)] = weight
                steps = torch.rand(weight.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
                weight.data.copy_(weight.detach().cpu().double() * (1 + steps * _spacing(weight)))
        self._curve.weights_nudged = len(self._nudged)

    def saw_backward(self, roots: list[torch.Tensor]) -> None:
        if len(roots) == 1 and roots[0].numel() == 1 and roots[0].is_floating_point():
            self._curve.losses.append(roots[0].item())
            self._curve.resolution = torch.finfo(roots[0].dtype).eps

    def settle(self) -> None:
        super().settle()
        self.hand_in(0, self._curve)


def _spacing(weight: torch.Tensor) -> float:
    device = weight.device.type
    dtypes = [weight.dtype, torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else [weight.dtype]
    reduced = settings.reduced_float32("matmul", weight.device) if weight.dtype is torch.float32 else None
    return max(2 * REDUCED[reduced].unit if reduced else 0.0, *(torch.finfo(dtype).eps for dtype in dtypes))
