"""How much memory is left, so that a check can be refused before the system kills the program."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

from torchverdict.errors import CannotRepeat, NoRoom
from torchverdict.reasons import Refusal

CPU = torch.device("cpu")
# Smaller allocations are not worth the time that it takes to query free memory.
NEGLIGIBLE = 32 << 20
_RESERVE = 256 << 20
_TRIM_THRESHOLD = 256 << 20
_GIGA = 1e9
# Files of a container's limit and its use, in the two versions of cgroups. psutil knows neither.
_CGROUPS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def available(device: torch.device = CPU) -> float:
    """Return how many more bytes this process can allocate on the device."""
    if device.type == "cuda":
        return _available_on_gpu(torch.cuda.current_device() if device.index is None else device.index)
    amounts: list[float] = [psutil.virtual_memory().available]
    for names in _CGROUPS:
        limit, used = (Path("/sys/fs/cgroup", name) for name in names)
        with contextlib.suppress(OSError, ValueError):  # no such limit
            files = re.findall(r"^(?:in)?active_file (\d+)", used.with_name("memory.stat").read_text(), re.M)
            amounts.append(int(limit.read_text()) - int(used.read_text()) + sum(map(int, files)))
    # `ulimit -v` limits the address space.
    if psutil.LINUX and (space := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        amounts.append(space - psutil.Process().memory_info().vms)
    return min(amounts)


def _available_on_gpu(index: int) -> float:
    """Return how many more bytes this process can allocate on a GPU.

    Idle memory in a private pool, such as a CUDA graph's, does not count, since ordinary tensors cannot use it.
    """
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == index]
    cached = sum(each["total_size"] - each["active_size"] for each in segments if not any(each["segment_pool_id"]))
    free, total = torch.cuda.mem_get_info(index)
    allowed = torch.cuda.get_per_process_memory_fraction(index) * total - torch.cuda.memory_reserved(index)
    return float(min(free, allowed) + cached)


def shortage(needed: float, device: torch.device) -> dict[str, Any] | None:
    """Return None if `needed` more bytes will fit, and otherwise the gigabytes needed and free on the device."""
    if needed < NEGLIGIBLE or needed + _RESERVE <= (free := available(device)):
        return None
    return {"needed": (needed + _RESERVE) / _GIGA, "free": free / _GIGA, "device": device.type}


def require(needed: float, device: torch.device) -> None:
    if facts := shortage(needed, device):
        raise (CannotRepeat if device == CPU else NoRoom)(Refusal.MEMORY(**facts))


def give_back() -> None:
    gc.collect()
    trim()


def trim() -> None:
    """Hand freed heap memory back to the system.

    glibc keeps the memory of tensors up to 32 MB for itself, and larger ones cannot use it.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def make_way_for(like: Iterable[torch.Tensor]) -> None:
    """Trim the heap before tensors like these are allocated, if they take much CPU memory.

    Memory that was handed back is slow to get again, so trimming does not pay for small amounts.
    """
    if sum(each.numel() * each.element_size() for each in like if each.is_cpu) > _TRIM_THRESHOLD:
        trim()
