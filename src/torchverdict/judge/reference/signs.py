"""Eigenvectors, singular vectors and QR factors are defined only up to a sign for each column."""

import torch

from torchverdict.tape.model import Step


def columns_of(step: Step, outputs: list[torch.Tensor]) -> torch.Tensor | None:
    columns = outputs[step.rule.factors[0]]
    return columns if columns.dim() >= 2 and columns.numel() else None


def with_signs(step: Step, outputs: list[torch.Tensor], signs: torch.Tensor) -> list[torch.Tensor]:
    columns, rows = step.rule.factors
    outputs = list(outputs)
    outputs[columns] = outputs[columns] * signs.unsqueeze(-2)
    if rows is not None:
        count = min(signs.shape[-1], outputs[rows].shape[-2])
        outputs[rows] = outputs[rows].clone()
        outputs[rows][..., :count, :] *= signs[..., :count].conj().unsqueeze(-1)
    return outputs


def like_eager(step: Step, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    columns = columns_of(step, outputs)
    if columns is None or not step.eager_results:
        return outputs
    overlap = (columns.conj() * step.eager_results[step.rule.factors[0]]).sum(-2)
    return with_signs(step, outputs, torch.where(overlap == 0, 1, overlap.sgn()))
