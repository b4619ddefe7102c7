"""Keeps copies of tensors in a temporary file, so that a model's intermediates are never all in memory."""

import errno
import mmap
import os
import tempfile
import weakref

import torch

from torchverdict.compat.runtime import tensors
from torchverdict.errors import TorchVerdictError
from torchverdict.tape import free_memory

_KEPT_IN_MEMORY = 32 << 20
_TRIM_EVERY = 128 << 20
# Each file is mapped whole, which counts against a limit on the address space. So they start small.
_SMALLEST_FILE, _LARGEST_FILE = 32 << 20, 1 << 30
_ALIGNMENT = 64

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class DiskStore:
    """A store of tensor copies, which it returns as ordinary tensors.

    Small copies, and the first `kept_in_memory` bytes, stay where they are. The others become CPU tensors whose pages
    are read from a file when they are used.
    """

    def __init__(self, kept_in_memory: int = _KEPT_IN_MEMORY) -> None:
        self._kept_in_memory = kept_in_memory
        self._total = self._used = 0
        self._map: mmap.mmap | None = None

    def keep(self, tensor: torch.Tensor, is_mine: bool = False) -> torch.Tensor:
        """Return a compact copy of the tensor, with its dimensions in the same order in memory.

        With `is_mine` the caller gives up the tensor, so it is not cloned first.
        """
        copy = tensor if is_mine else tensor.detach().clone()
        return tensors.on_storage(self._store(tensors.storage_bytes(copy), is_private=True), copy)

    def offload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take over a tensor that is large and seldom needed.

        Its device must not change, so only a CPU tensor is moved.
        """
        return self.keep(tensor, is_mine=True) if tensor.is_cpu and tensors.is_dense(tensor) else tensor

    def keep_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the bytes of the tensor's whole storage."""
        return self._store(tensors.storage_bytes(tensor), is_private=False)

    def _store(self, data: torch.Tensor, is_private: bool) -> torch.Tensor:
        size = len(data)
        self._total += size
        if self._total <= self._kept_in_memory or size < mmap.PAGESIZE:
            return data if is_private else data.clone()
        try:
            if self._map is None or self._used + size > len(self._map):
                self._open(max(size, _SMALLEST_FILE, min(self._total, _LARGEST_FILE)))
            assert self._map is not None
            # Written through the file, where a full disk is an error and not a signal.
            self._file.seek(self._used)
            self._file.write(data.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError from error
            where = tempfile.gettempdir()
            raise TorchVerdictError(f"Cannot keep intermediates in {where}: {error.strerror}. Set TMPDIR.") from error
        stored = torch.frombuffer(self._map, dtype=torch.uint8, count=size, offset=self._used)
        self._used += size + -size % _ALIGNMENT
        release_pages()
        if self._total // _TRIM_EVERY > (self._total - size) // _TRIM_EVERY:
            free_memory.trim()
        return stored

    def _open(self, size: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        os.ftruncate(self._file.fileno(), size)
        self._map, self._used = mmap.mmap(self._file.fileno(), size), 0
        _maps.add(self._map)


def release_pages() -> None:
    """Release the memory of all pages that have been read from any disk store. The tensors stay readable."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for each in _maps:
            each.madvise(mmap.MADV_DONTNEED)
