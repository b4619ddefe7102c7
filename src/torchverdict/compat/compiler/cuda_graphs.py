"""The CUDA graphs that Inductor makes under mode="reduce-overhead", and the memory that they reuse."""

import functools
import sys
from typing import Any

import torch
from torch._inductor.utils import align_inputs_from_check_idxs

from torchverdict.compat.redirect import Call
from torchverdict.compat.runtime import devices, tensors


def is_replayed(compiled: Any) -> bool:
    """Tell whether the program may run one of Inductor's compiled graphs as CUDA graphs."""
    info = compiled.cudagraph_info
    return info is not None and not (info.cudagraph_fail_reasons or compiled.disabled_cudagraphs_reason)


def without_replays(compiled: Any) -> Call | None:
    """Return its wrapper with the partitions as they were generated. One without partitions gives None."""
    if (runner := getattr(compiled, "compiled_fn_runner", None)) is None:
        return None
    variables = runner.call.__globals__
    call: Call = type(runner)([variables[f"partition_{n}"] for n in range(len(runner.partitions))]).call
    return call


def with_aligned_inputs(call: Call, compiled: Any) -> Call:
    """Copy the inputs that are not aligned as its kernels assume. A CUDA graph does that as it takes them in."""
    return align_inputs_from_check_idxs(call, compiled.inputs_to_check, compiled.mutated_input_idxs)


def _managers() -> list[Any]:
    """Each has a pool of memory and a stream."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return []
    try:
        containers = trees.get_obj(trees.local, "tree_manager_containers")
    except AssertionError:
        return []  # this thread cannot run CUDA graphs
    return [each.tree_manager for each in containers.values() if each.tree_manager]


def progress() -> str:
    """Return a text that changes whenever a graph warms up or is recorded, and is empty if none ever has."""
    return "".join(f"{each.graph_counter}{each.warmup_node_counter}" for each in _managers())


def is_building() -> bool:
    """What is allocated meanwhile comes from the graph's pool, and must not be kept."""
    return devices.is_capturing() or any(each.stream == torch.cuda.current_stream() for each in _managers())


def is_in_pool(tensor: torch.Tensor) -> bool:
    """Tell whether it lies where the next replay may write, by design. Keeping it alive can make a replay fail."""
    if not (tensor.is_cuda and (managers := _managers()) and tensors.is_dense(tensor)):
        return False
    # A pool grows only while a graph warms up or is recorded.
    return tensors.lies_in(tensor, _addresses(tuple(each.cuda_graphs_thread_pool for each in managers), progress()))


@functools.lru_cache(maxsize=1)
def _addresses(pools: tuple[Any, ...], _: str) -> list[range]:
    segments = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] in pools)
    return [range(each["address"], each["address"] + each["total_size"]) for each in segments]


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Return its values in a form that may be kept: the same memory, or a copy if that is in a pool."""
    return tensor.detach().clone() if is_in_pool(tensor) else tensor.detach()
