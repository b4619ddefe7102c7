"""A tape's storages during a replay, widened to float64."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchverdict.judge.reference.precision import real_dtype, wide_dtype
from torchverdict.tape.model import Ref, Storage


class WideStorage:
    """One storage as a flat tensor, with an element for each real number or integer that the storage holds."""

    def __init__(self, flat: torch.Tensor, dtype: torch.dtype, shared: bool = False) -> None:
        self.flat = flat
        self.dtype = real_dtype(dtype)
        self.shared = shared

    @classmethod
    def at_start(cls, storage: Storage) -> WideStorage:
        real = real_dtype(storage.dtype)
        count = storage.size_in_bytes // real.itemsize
        if storage.initial is None:
            return cls(torch.zeros(count, dtype=wide_dtype(real), device=storage.device), real)
        values = _reinterpret(storage.initial, storage.initial_dtype or real).to(storage.device, wide_dtype(real))
        if len(values) < count:
            values = torch.cat([values, values.new_zeros(count - len(values))])
        return cls(values, real, shared=True)

    def window(self, ref: Ref) -> torch.Tensor:
        real = real_dtype(ref.dtype)
        flat = self.flat if real is self.dtype else self._reinterpreted_as(real)
        if ref.numel == 0:
            return flat.new_empty(ref.shape, dtype=wide_dtype(ref.dtype))
        if ref.dtype.is_complex:
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        return flat.as_strided(ref.shape, ref.strides, flat.storage_offset() + ref.offset)

    def write(self, ref: Ref, value: torch.Tensor) -> None:
        real = real_dtype(ref.dtype)
        if real is not self.dtype:
            self.flat, self.dtype = self._reinterpreted_as(real), real
        if self.shared:
            self.flat, self.shared = self.flat.clone(), False
        window = self.window(ref)
        for dim, stride in enumerate(ref.strides):
            if stride == 0 and ref.shape[dim] > 1:
                window, value = window.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        window.copy_(_apply_flags(ref, value))

    def _reinterpreted_as(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the same bits read as another dtype, as `Tensor.view(dtype)` does."""
        return _reinterpret(self.flat.to(self.dtype).view(torch.uint8), dtype).to(wide_dtype(dtype))


class Memory:
    """The storages of one replay, each loaded when it is first used."""

    def __init__(self, storages: list[Storage], load: Callable[[int], WideStorage]) -> None:
        self._storages = storages
        self._load = load
        self._wide_storages: dict[int, WideStorage] = {}

    def read(self, ref: Ref) -> torch.Tensor:
        return _apply_flags(ref, self._wide(ref.storage).window(ref))

    def write(self, ref: Ref, value: torch.Tensor) -> None:
        storage = self._storages[ref.storage]
        is_whole = (
            ref.storage not in self._wide_storages
            and storage.initial is None
            and not ref.dtype.is_complex
            and value.stride() == ref.strides
            and ref.offset == 0
            and ref.numel * ref.dtype.itemsize == storage.size_in_bytes
            and 0 not in ref.strides
            and value.device == storage.device
        )
        if is_whole:
            # Marked shared because the caller may still hold it.
            self._wide_storages[ref.storage] = WideStorage(value.as_strided((ref.numel,), (1,)), ref.dtype, shared=True)
        else:
            self._wide(ref.storage).write(ref, value)

    def release(self, number: int) -> None:
        self._wide_storages.pop(number, None)

    def _wide(self, number: int) -> WideStorage:
        if number not in self._wide_storages:
            self._wide_storages[number] = self._load(number)
        return self._wide_storages[number]


def _apply_flags(ref: Ref, value: torch.Tensor) -> torch.Tensor:
    value = value.conj_physical() if ref.conjugated else value
    return -value if ref.negated else value


def _reinterpret(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    count = len(data) // dtype.itemsize
    return data[: count * dtype.itemsize].view(dtype) if count else data.new_empty(0, dtype=dtype)
