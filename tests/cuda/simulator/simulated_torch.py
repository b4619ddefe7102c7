"""The Python side of the simulated GPUs: what `torch.cuda` would learn from the driver of an H100."""

import collections
import os
import time
from types import SimpleNamespace

import simulated_attention
import simulated_driver as driver
import simulated_graphs
import torch

MEMORY = 16 << 30
PROPERTIES = SimpleNamespace(
    name="Simulated GPU", major=9, minor=0, multi_processor_count=132, total_memory=MEMORY, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, shared_memory_per_block_optin=232448,
    L2_cache_size=50 << 20, gcnArchName="",
)  # fmt: skip
_started_by = []


class Event(torch.Event):
    """Inductor times some of its choices."""

    def __new__(cls, **_):
        return super().__new__(cls, "cuda")

    def __init__(self, **_):
        self._seconds = 0.0

    def record(self, stream=None):
        self._seconds = time.perf_counter()
        super().record(stream or torch.cuda.current_stream())

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


class Stream(torch.Stream):
    def __new__(cls, device="cuda", priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, device or "cuda")

    @property
    def cuda_stream(self):
        return self.stream_id


def new_storage(kind, *size, device="cpu", **options):
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(kind, *size, device=device, **options)
    return torch.empty(*size or [0], dtype=torch.uint8, device=device).untyped_storage()


def start():
    _started_by.append(os.getpid())
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{n}") for n in range(driver.DEVICES))
    for generator in torch.cuda.default_generators:
        driver.make_default(generator._cdata)


def once_started(function):
    def call(*args):
        torch.cuda._lazy_init()
        return function(*args)

    return call


def current_stream(index):
    stream = torch._C._accelerator_getStream(driver.current_device() if index < 0 else index)
    return stream.stream_id, stream.device_index, stream.device_type


def memory_stats(device):
    totals = driver.totals(device)
    allocated = {"all": {"current": totals.allocated, "peak": totals.peak}}
    return {"allocated_bytes": allocated, "reserved_bytes": {"all": {"current": totals.reserved}}}


def memory_snapshot(*_, **__):
    def segment(block):
        state = "active_allocated" if block.is_active else "inactive"
        sizes = dict.fromkeys(("allocated_size", "active_size"), block.size * block.is_active)
        place = {"device": block.device, "address": block.address, "segment_pool_id": (0, block.pool)}
        return place | sizes | {"total_size": block.size, "blocks": [{"size": block.size, "state": state}]}

    return list(map(segment, driver.blocks()))


def install(_):
    simulated_attention.install()
    driver.register_operators()
    simulated_graphs.install()
    fractions = collections.defaultdict(lambda: 1.0)

    def set_fraction(fraction, device):
        fractions[device], driver.totals(device).limit = fraction, int(fraction * MEMORY)

    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: driver.DEVICES,
        _cuda_getDevice=once_started(driver.current_device),
        _cuda_setDevice=once_started(driver.exchange_device),
        _cuda_synchronize=lambda: torch.cuda.current_stream().synchronize(),
        _cuda_getCurrentStream=current_stream,
        _cuda_getDefaultStream=lambda index: (0, *current_stream(index)[1:]),
        _cuda_getCurrentRawStream=once_started(lambda index: current_stream(index)[0]),
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        _cuda_getArchFlags=lambda: None,
        _cuda_cudaCachingAllocator_is_enabled=lambda: True,
        _cuda_hasPrimaryContext=lambda device: driver.totals(device).peak > 0,
        _cuda_emptyCache=driver.empty_cache,
        _cuda_memoryStats=memory_stats,
        _cuda_resetPeakMemoryStats=lambda device: setattr(it := driver.totals(device), "peak", it.allocated or 1),
        _cuda_setMemoryFraction=set_fraction,
        _cuda_getMemoryFraction=fractions.__getitem__,
    )
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(cudaMemGetInfo=lambda device: (MEMORY - driver.totals(device).reserved, MEMORY)),
        _is_in_bad_fork=lambda: any(process != os.getpid() for process in _started_by),
        _exchange_device=once_started(driver.exchange_device),
        _maybe_exchange_device=once_started(driver.exchange_device),
        _get_device_properties=once_started(lambda _=None: PROPERTIES),
        _device_count_nvml=lambda: driver.DEVICES,
        Event=Event,
        Stream=Stream,
        memory_snapshot=memory_snapshot,
    )
    torch.UntypedStorage.__new__ = new_storage
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
