"""Private parts of the autograd engine."""

import contextlib
import functools
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeGuard
from unittest import mock

import torch
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call, Handler, Redirects, untraced
from torchverdict.compat.runtime import devices, dispatch
from torchverdict.compat.training import parallel

# The pack hook and the unpack hook for saved tensors.
SavingHooks = tuple[Call, Call]
NO_HOOKS: SavingHooks = torch.Tensor.detach, lambda tensor: tensor


def intercept_backward(redirects: Redirects, handler: Handler) -> None:
    """Route every backward pass through `handler`.

    `Tensor.backward`, `autograd.backward` and `autograd.grad` all end in the one function that this reroutes.
    """
    redirects.add(torch.autograd.graph._engine_run_backward, handler)


def roots_of(engine_args: tuple[Any, ...]) -> list[torch.Tensor]:
    return [root for root in engine_args[0] if isinstance(root, torch.Tensor)]


def inputs_of(engine_args: tuple[Any, ...], engine_kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors whose gradients a pass is asked for, if it is not for all leaves."""
    inputs = engine_args[4] if len(engine_args) > 4 else engine_kwargs.get("inputs")
    return [each for each in inputs or () if isinstance(each, torch.Tensor)]


def keeps_graph(engine_args: tuple[Any, ...], engine_kwargs: dict[str, Any]) -> bool:
    return bool(engine_args[2] if len(engine_args) > 2 else engine_kwargs.get("keep_graph"))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_waiting_for_this_thread(innermost: FrameType) -> bool:
    """Tell whether another thread, given its innermost frame, is waiting for the backward pass that this one runs.

    On a GPU, the thread that starts a backward pass waits while one of the engine's threads runs it.
    """
    return in_backward() and innermost.f_code.co_name == "_engine_run_backward"


def is_recomputing() -> bool:
    """Tell whether activation checkpointing is repeating a forward pass, which it may cut short with an exception."""
    return in_backward() and saved_tensor_hooks_active()


def came_from_compiled_backward(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("torch._functorch._aot_autograd") for module in modules)


def start_without_threads() -> None:
    """On Linux with no accelerator, start the autograd engine now, so that it creates no device threads.

    The first backward pass starts a thread for each GPU, after which no fork can use autograd. Where a CUDA build finds
    no GPU, compiling invents one for its fake tensors, so this has to run before any compile.
    """
    if sys.platform == "linux" and not torch.accelerator.is_available():
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()


def has_device_threads() -> bool:
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread may just have ended
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """Return the number of the node whose backward function is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def node_number(node: Node) -> int:
    return node._sequence_nr()


def leaf_of(node: Node) -> torch.Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def will_receive_gradient(node: Node) -> bool:
    """Tell whether the running backward pass reaches this node. It does not if it was asked only for other inputs."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # Raised exactly for the leaves that autograd.grad is capturing.
        return True


def are_unreadable(gradients: Iterable[torch.Tensor]) -> bool:
    """Tell whether the backward pass runs under vmap, a tracer or CUDA graph capture, where no value can be read."""
    under_vmap = any(map(torch._C._functorch.is_legacy_batchedtensor, gradients))
    return under_vmap or dynamo.untraceable_context() is not None or devices.is_capturing()


def version_of(tensor: torch.Tensor) -> int | None:
    """Return the tensor's version, which counts the writes that autograd knows of, or None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def as_if_modified(tensors: list[torch.Tensor]) -> Iterator[None]:
    with torch.autograd._unsafe_preserve_version_counter(tuple(tensors)):
        torch.autograd.graph.increment_version(tensors)
        yield


@contextlib.contextmanager
def at_version(tensor: torch.Tensor, version: int) -> Iterator[None]:
    with torch.autograd._unsafe_preserve_version_counter(tensor):
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        yield


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return an empty tensor that shares the version counter of `tensor`."""
    with dispatch.without_function_overrides(), torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


def modified_since_saved(nodes: list[Node]) -> list[tuple[int, int]]:
    """Return the present and the saved version of each tensor over which one of these nodes would raise."""
    found = []
    for node in nodes:
        for name in ["_raw_saved_tensors"] if runs_python(node) else _saved_names(type(node)):
            try:
                # Reading through a hook may recompute a forward pass, and autograd compares no versions there.
                if not any(each and each.unpack_hook for each in tree_leaves(getattr(node, name))):
                    getattr(node, name.removeprefix("_raw_" if runs_python(node) else "_raw"))
            except RuntimeError as error:
                versions = re.findall(r"is at version (\d+); expected version (\d+)", str(error))
                found += [(int(now), int(saved)) for now, saved in versions]
    return found


def frees_saved_tensors(node: Node) -> bool:
    """Tell whether one of PyTorch's own nodes can run only once."""
    return bool(_saved_names(type(node)))


def avoids(result: torch.Tensor, nodes: set[Node]) -> bool:
    """Tell whether a backward pass from `result` reaches none of these nodes."""
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) in nodes:
            return False
        if node is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return True


def slot_of(tensor: torch.Tensor) -> tuple[Node | None, int]:
    """Return the node and the input number at which the gradient of a non-leaf tensor arrives."""
    return tensor.grad_fn, tensor.output_nr


def edges_behind(results: Iterable[torch.Tensor]) -> set[tuple[Node | None, int]]:
    """Return the `slot_of` of every tensor that these results were computed from."""
    return {edge for node in nodes_behind(results) for edge in node.next_functions}


def listeners_on(result: torch.Tensor) -> Callable[[], bool]:
    """Return a function that tells whether a hook or `retain_grad` is waiting for the gradient of `result`.

    It keeps neither the tensor nor its hooks alive.
    """
    # Hooks live in a dict that outlives the tensor. Registering a hook creates that dict.
    result.register_hook(lambda _: None).remove()
    hooks, tensor, version = weakref.ref(result._backward_hooks), weakref.ref(result), result._version

    def has_listener() -> bool:
        alive = tensor()
        if alive is not None and alive._version != version:
            return False  # they wait for the gradient of its new value
        return (alive is not None and alive.retains_grad) or not all(
            map(parallel.is_fsdp_hook, (hooks() or {}).values())
        )

    return has_listener


def feeding_others(results: dict[str, torch.Tensor]) -> set[str]:
    """Return the names of the results from which other results were computed."""
    used = edges_behind(results.values())
    return {name for name, each in results.items() if each.grad_fn and slot_of(each) in used}


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor's forward-mode tangent, if it has one."""
    return forward_ad.unpack_dual(tensor).tangent if forward_ad._current_level >= 0 else None


def hooks_of(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def own_hooks_of(tensor: torch.Tensor) -> list[Any]:
    """Return the hooks that are not FSDP's."""
    return [hook for hook in hooks_of(tensor) if not parallel.is_fsdp_hook(hook)]


def hooks_so_far() -> int:
    """Return a number that grows whenever a hook is registered on a tensor, a node or a module."""
    return RemovableHandle.next_id


def copy_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def clear_hooks(tensor: torch.Tensor) -> None:
    if tensor._backward_hooks:
        tensor._backward_hooks.clear()
    if tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks.clear()


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Bypass any saved-tensor hooks. This hides saved tensors from an enclosing `checkpoint`, which counts them all."""
    if not saved_tensor_hooks_active():
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(*NO_HOOKS):
        yield


def own_saving_hooks() -> SavingHooks | None:
    """Return the hooks on saved tensors that are in force, unless they are those of activation checkpointing."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None or _belong_to_checkpoint(hooks) else hooks


@contextlib.contextmanager
def replacing_saving_hooks(replace: Callable[[SavingHooks], SavingHooks]) -> Iterator[None]:
    """Pass the saved-tensor hooks that this thread installs through `replace`, except for checkpointing's."""
    thread, push = threading.get_ident(), torch._C._autograd._push_saved_tensors_default_hooks

    def pushing(*hooks: Any) -> None:
        push(*hooks if threading.get_ident() != thread or _belong_to_checkpoint(hooks) else replace(hooks))

    with mock.patch.object(torch._C._autograd, "_push_saved_tensors_default_hooks", untraced(pushing)):
        yield


def _belong_to_checkpoint(hooks: SavingHooks) -> bool:
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_compiled() -> bool:
    """Tell whether compiled autograd is on."""
    return bool(compiled_autograd.compiled_autograd_enabled)


def without_compiled_autograd() -> contextlib.AbstractContextManager[Any]:
    return compiled_autograd._disable() if is_compiled() else contextlib.nullcontext()


def compiled_pass(subject: Any) -> torch.fx.GraphModule | None:
    """Return the graph if `subject` is what compiled autograd has made of a backward pass, and otherwise None."""
    graph = getattr(subject, "__self__", subject)
    return graph if compiled_autograd.in_compiled_autograd_region and isinstance(graph, torch.fx.GraphModule) else None


def calls_hooks(graph: torch.fx.GraphModule) -> bool:
    hooks = ("call_hook", "call_cpp_tensor_pre_hooks")
    return any(getattr(node.target, "__name__", "") in hooks for node in graph.graph.nodes)


def gradients_apart(
    function: Callable[..., list[Any]], inputs: list[Any], cotangents: list[Any]
) -> list[torch.Tensor | None]:
    """Return the input gradients of one of torchverdict's own functions, unseen by the program and the watcher.

    Any of the inputs and cotangents may be None.
    """
    with torch.inference_mode(False), torch.enable_grad(), without_saved_tensor_hooks(), on_this_thread():
        leaves = [None if each is None else each.clone().requires_grad_() for each in inputs]
        pairs = [pair for pair in zip(function(*leaves), cotangents, strict=False) if pair[1] is not None]
        wanted = tuple(each for each in leaves if each is not None)
        outputs, grad_outputs = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, grad_outputs, allow_unused=True, materialize_grads=True))
        return [None if each is None else next(found).detach() for each in leaves]


def on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which backward passes run on the calling thread.

    On a GPU they otherwise run on one of the engine's threads, which has none of this thread's context.
    """
    return torch.autograd.set_multithreading_enabled(False)


def runs_python(node: Node) -> TypeGuard[torch.autograd.function.BackwardCFunction]:
    """Tell whether the node belongs to a compiled graph or a custom Function. Other nodes mutate nothing."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.name() == "CheckpointFunctionBackward"


def nodes_behind(results: Iterable[torch.Tensor]) -> list[Node]:
    nodes = list(dict.fromkeys(tensor.grad_fn for tensor in results if tensor.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def release_saved(results: Iterable[torch.Tensor]) -> None:
    """Free the tensors saved for the backward pass of these results, which can then no longer be run."""
    for node in nodes_behind(results):
        for saved in tree_leaves([getattr(node, name) for name in _saved_names(type(node))]):
            with contextlib.suppress(RuntimeError):  # it is None or freed, or a hook has it already
                saved.register_hooks(lambda _: None, lambda _: None)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    # A custom Function's saved tensors may have been freed, and then cannot be listed.
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return [] if is_custom else [name for name in dir(kind) if name.startswith("_raw_saved_")]


# Where a gradient goes: the id of a leaf, or the number of a node and one of its inputs.
Target = int | tuple[int, int]


def target_of(tensor: torch.Tensor) -> Target:
    return id(tensor) if tensor.grad_fn is None else (node_number(tensor.grad_fn), tensor.output_nr)


def saving_on_host(stays: Callable[[torch.Tensor], bool]) -> contextlib.AbstractContextManager[None]:
    """Have autograd keep what it saves in the host's memory, except for the tensors that `stays` accepts."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
        return tensor.detach() if stays(tensor) else tensor.detach().cpu(), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def global_module_hooks() -> list[dict[int, Any]]:
    return [value for name, value in vars(torch.nn.modules.module).items() if name.startswith("_global_") and value]


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Keep this thread's operators out of a profile that the program is recording."""
    if not torch.autograd.profiler._is_profiler_enabled:
        yield
        return
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
