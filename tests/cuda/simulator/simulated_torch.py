"""The Python side of the simulated GPU: what `torch.cuda` would learn from a driver."""

import ctypes
import os
import time
from types import SimpleNamespace

import torch

MEMORY = 16 << 30
PROPERTIES = SimpleNamespace(
    name="Simulated GPU", major=8, minor=0, multi_processor_count=4, total_memory=MEMORY, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, shared_memory_per_block_optin=1 << 17,
    L2_cache_size=1 << 22, gcnArchName="",
)  # fmt: skip
_started_by = []


class Event:
    """Inductor times some of its choices."""

    def __init__(self, **_):
        self._seconds = 0.0

    def record(self, _=None):
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


def new_storage(kind, *size, device="cpu", **options):
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(kind, *size, device=device, **options)
    return torch.empty(*size or [0], dtype=torch.uint8, device=device).untyped_storage()


def install(library):
    library.register_operators()

    def start():
        _started_by.append(os.getpid())
        generator = torch.Generator("cuda")
        library.make_default(ctypes.c_void_p(generator._cdata))
        torch.cuda.default_generators = (generator,)

    def only_device(*_, **__):
        torch.cuda._lazy_init()
        return 0

    def properties(_=None):
        torch.cuda._lazy_init()
        return PROPERTIES

    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=only_device,
        _cuda_setDevice=only_device,
        _cuda_synchronize=only_device,
        _cuda_getCurrentRawStream=only_device,
        _cuda_getArchFlags=lambda: None,
        # Inductor then leaves out CUDA graphs, which cannot be simulated.
        _cuda_cudaCachingAllocator_is_enabled=lambda: False,
        _cuda_hasPrimaryContext=lambda _: True,
        _cuda_emptyCache=lambda: None,
        _cuda_memoryStats=lambda _: {},
    )
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(cudaMemGetInfo=lambda _: (MEMORY, MEMORY)),
        _is_in_bad_fork=lambda: any(process != os.getpid() for process in _started_by),
        _exchange_device=only_device,
        _maybe_exchange_device=lambda _: only_device(),
        _get_device_properties=properties,
        Event=Event,
        is_current_stream_capturing=lambda: False,
        _device_count_nvml=lambda: 1,
        current_stream=lambda device=None: torch.accelerator.current_stream(),
    )
    torch.UntypedStorage.__new__ = new_storage
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
