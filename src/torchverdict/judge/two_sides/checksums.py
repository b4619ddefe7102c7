"""Checksums of a tensor's rows and columns, by which the same bits are recognised in a batch or a shard of any size."""

from dataclasses import dataclass

import torch

from torchverdict.judge.pairs import as_bits

# Odd, and with bits in every byte, so that a change by one in a value changes most of the sum.
_MIXER = 0x2C1B3C6D


@dataclass
class Checksums:
    rows: torch.Tensor
    columns: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor) -> "Checksums":
        # A 16-bit value keeps its checksum when it is widened.
        is_widened = values.is_floating_point() and values.element_size() < torch.float32.itemsize
        bits = as_bits(values.float() if is_widened else values).to(torch.int32, copy=not is_widened)
        table = bits.reshape(-1, bits.shape[-1] if bits.dim() and bits.numel() else 1)
        table.bitwise_xor_(table >> torch.int16.itemsize * torch.iinfo(torch.int8).bits).mul_(table * _MIXER | 1)
        return cls(table.sum(1, dtype=torch.int32), table.sum(0, dtype=torch.int32))
