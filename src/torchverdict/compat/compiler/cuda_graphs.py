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
    """Return the compiled graph's wrapper with its partitions as they were generated, or None if it has none."""
    if (runner := getattr(compiled, "compiled_fn_runner", None)) is None:
        return None
    variables = runner.call.__globals__
    call: Call = type(runner)([variables[f"partition_{n}"] for n in range(len(runner.partitions))]).call
    return call


def with_aligned_inputs(call: Call, compiled: Any) -> Call:
    """Wrap `call` so that it copies inputs that are not aligned as the kernels assume.

    A CUDA graph does that as it takes them in.
    """
    return align_inputs_from_check_idxs(call, compiled.inputs_to_check, compiled.mutated_input_idxs)


def _managers() -> list[Any]:
    """Return this thread's CUDA graph tree managers, each of which has a memory pool and a stream."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return []
    try:
        containers = trees.get_obj(trees.local, "tree_manager_containers")
    except AssertionError:
        return []  # this thread cannot run CUDA graphs
    return [each.tree_manager for each in containers.values() if each.tree_manager]


def progress() -> str:
    """Return a string that changes whenever a graph warms up or is recorded, and is empty if none ever has."""
    return "".join(f"{each.graph_counter}{each.warmup_node_counter}" for each in _managers())


def is_building() -> bool:
    """Tell whether a CUDA graph is warming up or being recorded.

    Whatever is allocated meanwhile comes from the graph's pool, and must not be kept.
    """
    return devices.is_capturing() or any(each.stream == torch.cuda.current_stream() for each in _managers())


def is_in_pool(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor lies in a CUDA graph's pool, where the next replay may overwrite it by design.

    Keeping such a tensor alive can make a replay fail.
    """
    if not (tensor.is_cuda and (managers := _managers()) and tensors.is_dense(tensor)):
        return False
    # A pool grows only while a graph warms up or is recorded.
    return tensors.lies_in(tensor, _addresses(tuple(each.cuda_graphs_thread_pool for each in managers), progress()))


@functools.lru_cache(maxsize=1)
def _addresses(pools: tuple[Any, ...], _: str) -> list[range]:
    segments = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] in pools)
    return [range(each["address"], each["address"] + each["total_size"]) for each in segments]


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached tensor that is safe to keep: on the same memory, or a copy if that memory is in a pool."""
    return tensor.detach().clone() if is_in_pool(tensor) else tensor.detach()
