"""Intercepts the c10d operators, in which functional and compiled collectives all end."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchverdict.compat.redirect import untraced
from torchverdict.compat.runtime import dispatch
from torchverdict.compat.training import autograd
from torchverdict.context import pushed

# For each operator, its family and the position of what it sends. All receive into their first argument.
_COLLECTIVES = {
    name: (family, sent)
    for family, sent, names in (
        ("all_reduce", 0, "allreduce_ allreduce_coalesced_"),
        ("broadcast", 0, "broadcast_"),
        ("reduce", 0, "reduce_"),
        ("all_gather", 1, "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_"),
        ("reduce_scatter", 1, "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
        ("all_to_all", 1, "alltoall_ alltoall_base_"),
        ("gather", 1, "gather_"),
        ("scatter", 1, "scatter_"),
        ("barrier", 0, "barrier"),
    )
    for name in names.split()
}
_OTHERS = ("send", "recv_", "recv_any_source_", "monitored_barrier_")
_KEY = torch._C.DispatchKey.BackendSelect


@dataclass
class Message:
    """One call of a communicating operator."""

    op: dispatch.Operator
    args: tuple[Any, ...]
    # Makes the real call.
    send: Callable[[], Any]

    @property
    def family(self) -> str | None:
        """Return the kind of collective, such as "all_reduce", or None if the operator is not a collective."""
        return _COLLECTIVES.get(self.op.overloadpacket.__name__, (None,))[0]

    @property
    def outgoing(self) -> list[torch.Tensor]:
        return self._tensors_at(_COLLECTIVES[self.op.overloadpacket.__name__][1])

    @property
    def incoming(self) -> list[torch.Tensor]:
        return self._tensors_at(0)

    @property
    def address(self) -> Hashable:
        """Return a key that is equal for an eager collective and the one that the compiler makes of it."""
        named = dispatch.by_name(self.op, self.args, {})
        group = torch.distributed.ProcessGroup.unbox(named["process_group"]).group_name
        reduction = named["reduce_op"].op() if "reduce_op" in named else None
        sizes = (sum(map(torch.numel, side)) for side in (self.outgoing, self.incoming))
        dtypes = {each.dtype for each in self.incoming}
        return self.family, group, reduction, named.get("root_rank"), *sizes, *dtypes, self._split_sizes(named)

    def _split_sizes(self, named: dict[str, Any]) -> Hashable:
        """Return how much of an all-to-all goes to each rank and comes from it. None stands for equal splits."""
        if self.family != "all_to_all":
            return None
        splits = (named.get("input_split_sizes"), named.get("output_split_sizes"))
        sizes = (list(map(torch.numel, side)) for side in (self.outgoing, self.incoming))
        sides = (split or listed for split, listed in zip(splits, sizes, strict=True))
        return tuple(tuple(side) if len(set(side)) > 1 else None for side in sides)

    def send_and_wait(self) -> tuple[Any, Any]:
        """Make the real call and wait for it. Return the operator's result and its finished `Work`."""
        returned = self.send()
        work = returned[-1] if isinstance(returned, tuple) else returned
        if work is not None and (unboxed := torch.distributed.Work.unbox(work)) is not None:
            unboxed.wait()
        return returned, work

    def result_with(self, work: Any) -> Any:
        return (self.args[0], work) if len(self.op._schema.returns) == 2 else work

    def _tensors_at(self, position: int) -> list[torch.Tensor]:
        return [] if self.family == "barrier" else dispatch.tree_leaves(self.args[position])


Handler = Callable[[Message], Any]
_handlers: list[tuple[int, Handler]] = []


def in_a_job() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Route the c10d calls of this thread, and of the backward passes that it starts, through `handler`."""
    if not in_a_job():
        yield
        return
    with contextlib.ExitStack() as stack:
        if not _handlers:
            library = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
            for name in filter(functools.partial(hasattr, torch.ops.c10d), (*_COLLECTIVES, *_OTHERS)):
                kernel = untraced(functools.partial(_on_message, getattr(torch.ops.c10d, name).default))
                library.impl(name, kernel, _KEY.name, with_keyset=True)
        with pushed(_handlers, (threading.get_ident(), handler)):
            yield


def _on_message(op: dispatch.Operator, keys: Any, *args: Any) -> Any:
    message = Message(op, args, lambda: op.redispatch(keys.remove(_KEY), *args))
    thread, handler = _handlers[-1]
    return handler(message) if thread == threading.get_ident() or autograd.in_backward() else message.send()


def run_in_pieces(op: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a collective so that a dispatch mode sees the plain operators that stand in for the communication."""
    if op.namespace == "c10d":
        return _handlers[-1][1](Message(op, args, lambda: None))
    device = next(each.device for each in dispatch.tree_leaves(args) if isinstance(each, torch.Tensor))
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def is_promise(value: Any) -> bool:
    """Tell whether the value is an `AsyncCollectiveTensor`, which a functional collective returns in eager mode."""
    functional = sys.modules.get("torch.distributed._functional_collectives")
    return functional is not None and isinstance(value, functional.AsyncCollectiveTensor)


def delivered(value: Any) -> Any:
    return value.trigger_wait() if is_promise(value) else value
