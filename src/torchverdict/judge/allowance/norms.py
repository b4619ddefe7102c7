"""The error of a normalisation's statistics. All elements of a group share it, so it does not average out."""

import torch

from torchverdict.judge.allowance.noise import Noise, chain_units, finite_size
from torchverdict.judge.reference.precision import accumulator_unit
from torchverdict.operators.rule import Arguments
from torchverdict.tape.model import Step


def with_shared_error(step: Step, arguments: Arguments, values: list[torch.Tensor], noise: Noise) -> list[torch.Tensor]:
    if step.rule.is_backward:
        source, inverse_std = arguments.get("grad_out"), arguments.get("rstd", arguments.get("save_invstd"))
    else:
        source, inverse_std = arguments["input"], values[2] if len(values) > 2 else None
    # Without statistics of its own, it is a batch norm in eval mode.
    uses_running = not arguments.get("training", arguments.get("train", not step.rule.has_fixed_statistics))
    if source is None or inverse_std is None or uses_running or values[0].shape != source.shape or not source.numel():
        return values

    by_channel = step.rule.is_by_channel
    groups = inverse_std.numel()
    grouped = (source.transpose(0, 1) if by_channel else source).reshape(groups, -1)
    roundoff, chain = accumulator_unit(step.outputs[0].dtype), chain_units(grouped.shape[1])
    offset = finite_size(grouped.mean(1) * inverse_std.flatten())
    shift = noise.like(offset) * roundoff * (chain * offset + (not step.rule.is_backward))
    stretch = 1 + noise.like(offset) * roundoff * (1 + chain / 2)
    if (weight := arguments.get("weight")) is not None:
        shift = shift * (weight if by_channel else weight.square().mean().sqrt())

    def spread_out(each: torch.Tensor) -> torch.Tensor:
        if by_channel:
            return each.view(1, groups, *[1] * (source.dim() - 2))
        return each.unsqueeze(1).expand(grouped.shape).reshape(source.shape)

    return [torch.addcmul(spread_out(shift), values[0], spread_out(stretch)), *values[1:]]
