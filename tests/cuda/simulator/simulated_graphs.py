"""CUDA graphs and their pools of memory, as far as torch.cuda.graph and Inductor's cudagraph_trees use them.

A replay runs the captured kernels on the captured addresses, and no Python of the program's.
"""

import collections
import ctypes
import functools
import itertools

import simulated_driver as driver
import torch
from torch._prims import rng_prims

_pool_numbers = itertools.count(1)
_pool_users = collections.Counter()
_captures = []


def _stream():
    return torch.cuda.current_stream().stream_id


def _begin_pool(_, pool):
    _pool_users[pool] += 1
    driver.allocate_from(_stream(), pool[1])


def _end_pool(*_):
    driver.allocate_from(_stream(), 0)


def _release_pool(_, pool):
    _pool_users[pool] -= 1
    for block in () if _pool_users[pool] else _blocks_of(pool):
        driver.set_block(block.address, 0, block.is_active)


def _blocks_of(pool):
    return [block for block in driver.blocks() if block.pool == pool[1]]


def _live_addresses(pool):
    return {block.address for block in _blocks_of(pool) if block.is_active}


def _restore_pool(_, checkpoint, __, live_storages):
    pool, live = checkpoint
    for block in _blocks_of(pool):
        driver.set_block(block.address, block.pool, block.address in live)
    for storage in live_storages:
        driver.set_owns_memory(storage, True)


def _free_block(address):
    driver.set_block(address, next(block.pool for block in driver.blocks() if block.address == address), False)


def _free_storage(storage):
    address = torch.UntypedStorage._new_with_weak_ptr(storage).data_ptr()
    if driver.owns_memory(storage):
        driver.set_owns_memory(storage, False)
        _free_block(address)


def _tensor_on(metadata, storage):
    with torch.utils._python_dispatch._disable_current_modes():
        tensor = torch.empty(0, dtype=metadata["dtype"], device=metadata["device"])
        return tensor.set_(storage, metadata["storage_offset"], metadata["size"], metadata["stride"]).data


def _have_addresses(tensors, addresses, indices):
    return all(not isinstance(tensors[n], torch.Tensor) or tensors[n].data_ptr() == addresses[n] for n in indices)


class CUDAGraph:
    def __init__(self):
        self._pool, self._kernels, self._registered = None, [], []

    def capture_begin(self, pool=None, **_):
        self._pool = pool or torch.cuda.graph_pool_handle()
        self._first = driver.steps_captured()
        self._generators = [(each, each.get_state()) for each in (*torch.cuda.default_generators, *self._registered)]
        _begin_pool(None, self._pool)
        _captures.append(self)
        driver.begin_capture(_stream())

    def register_generator_state(self, generator):
        self._registered.append(generator)

    def capture_end(self):
        driver.end_capture()
        _captures.pop()
        _end_pool()
        self._end = driver.steps_captured()
        for generator, state in self._generators:
            generator.set_state(state)

    def replay(self):
        done = self._first
        for position, launch in self._kernels:
            driver.replay_steps(done, done := position)
            launch()
        driver.replay_steps(done, self._end)

    def pool(self):
        return self._pool

    def __del__(self):
        if self._pool and driver:
            _release_pool(None, self._pool)


class _Address:
    """All that a Triton kernel knows of a tensor."""

    def __init__(self, tensor):
        self.dtype, address = tensor.dtype, tensor.data_ptr()
        self.data_ptr = lambda: address
        driver.remember(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())


def capture_kernel(launch, args, kwargs):
    """Add a launch of a Triton kernel to the CUDA graph that is being captured, if one is."""
    if driver.is_capturing():
        args = [_Address(each) if isinstance(each, torch.Tensor) else each for each in args]
        kwargs = {name: _Address(each) if isinstance(each, torch.Tensor) else each for name, each in kwargs.items()}
        _captures[-1]._kernels.append((driver.steps_captured(), lambda: launch(*args, **kwargs)))


def _with_own_generator(run, op, *args, rng_state, **kwargs):
    """A captured operator here reads the default generator, so a replay has to swap that as the capture did."""
    if not driver.is_capturing():
        return run(op, *args, rng_state=rng_state, **kwargs)
    default, kernels = torch.cuda.default_generators[rng_state.device.index], _captures[-1]._kernels
    usual = default.graphsafe_get_state()
    kernels.append((driver.steps_captured(), lambda: default.graphsafe_set_state(rng_state)))
    result = run(op, *args, rng_state=rng_state, **kwargs)
    kernels.append((driver.steps_captured(), lambda: default.graphsafe_set_state(usual)))
    return result


def install():
    rng_prims._impl_graphsafe_rng = functools.partial(_with_own_generator, rng_prims._impl_graphsafe_rng)
    vars(torch._C).update(
        _cuda_beginAllocateCurrentThreadToPool=_begin_pool,
        _cuda_endAllocateToPool=_end_pool,
        _cuda_releasePool=_release_pool,
        _cuda_getCheckpointState=lambda _, pool: (pool, _live_addresses(pool)),
        _cuda_setCheckpointPoolState=_restore_pool,
        _cuda_checkPoolLiveAllocations=lambda _, pool, expected: _live_addresses(pool) == expected,
        _cuda_cudaCachingAllocator_raw_delete=_free_block,
        _cuda_clearCublasWorkspaces=lambda: None,
        _cuda_get_conv_benchmark_empty_cache=lambda: True,
        _cudnn_set_conv_benchmark_empty_cache=lambda _: None,
        _host_emptyCache=lambda: None,
        _construct_CUDA_Tensor_From_Storage_And_Metadata=_tensor_on,
        _tensors_data_ptrs_at_indices_equal=_have_addresses,
        _has_Standard_Deleter=lambda storage: bool(driver.owns_memory(storage)),
        _free_And_Remove_DeleterFn=_free_storage,
        _set_storage_data_ptr_access_error_msg=lambda storage, text: driver.withdraw_storage(storage, _text(text)),
        _set_storage_access_error_msg=lambda tensor, text: driver.withdraw_tensor(tensor._cdata, _text(text)),
    )
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph_pool_handle=lambda: (0, next(_pool_numbers)),
        is_current_stream_capturing=lambda: bool(driver.is_capturing()),
    )


def _text(message):
    return ctypes.c_char_p(message.encode())
