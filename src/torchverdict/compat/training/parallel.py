"""DistributedDataParallel and FSDP2. Neither is compiled, so a check is of the model that they wrap."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from torchverdict.compat import probes
from torchverdict.compat.redirect import Call, Handler, redirected
from torchverdict.compat.runtime import tensors

_FSDP = "torch.distributed.fsdp._fully_shard"


def replicated_module(subject: Any) -> torch.nn.Module | None:
    """Return the module inside a DistributedDataParallel if Dynamo compiles only that module, and otherwise None."""
    is_wrapper = issubclass(type(subject), DistributedDataParallel) and not getattr(
        subject, "_use_python_reducer", False
    )
    return subject.module if is_wrapper and not probes.missing("ddp") else None


@contextlib.contextmanager
def around_replicated_module(handler: Handler) -> Iterator[None]:
    """Route the next call of a module inside a DistributedDataParallel through `handler`.

    That call comes after buffers are broadcast and before gradients are awaited.
    """

    def on_forward(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        redirects.undo()
        return handler(functools.partial(original, args[0]), args[1:], kwargs)

    with redirected({DistributedDataParallel._run_ddp_forward: on_forward}) as redirects:
        yield


def as_plain_modules(sharing_buffers: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Make each DistributedDataParallel call its module without involving its reducer, as a twin needs.

    Those in `sharing_buffers` first broadcast their buffers, once.
    """

    def before(_: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wrapper, *inputs = args
        if wrapper in sharing_buffers:
            sharing_buffers.remove(wrapper)
            named = wrapper.module.named_buffers()
            with torch.no_grad():
                wrapper._default_broadcast_coalesced(
                    [it for name, it in named if name not in wrapper.parameters_to_ignore]
                )
        if not wrapper.device_ids:
            return tuple(inputs), kwargs
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        return tree_map_only(torch.Tensor, lambda each: each.to(device), (tuple(inputs), kwargs))

    kind = DistributedDataParallel
    return redirected({kind._pre_forward: before, kind._post_forward: lambda _, args, __: args[1]})


def wrapper_of(module: torch.nn.Module) -> str | None:
    """Return the name of the data-parallel wrapper that a call of this module would run, if any."""
    if isinstance(module, DistributedDataParallel):
        return "DistributedDataParallel"
    return "FSDP" if any(map(is_fsdp_hook, getattr(module, "_forward_pre_hooks", {}).values())) else None


def refusing_fsdp(error: BaseException) -> contextlib.AbstractContextManager[Any]:
    """Raise `error` on any use of FSDP's state, before a sharded module is called or changed."""

    def refuse(state: Any, name: str) -> Any:
        # Special attributes such as `__class__` are harmless.
        if name.startswith("__"):
            return object.__getattribute__(state, name)
        raise error

    return mock.patch.object(sys.modules[f"{_FSDP}._fsdp_state"].FSDPState, "__getattribute__", refuse)


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_FSDP)


class Shards:
    """A sharded model, seen as the plain one whose parameters are those that FSDP gathered for one call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = list(model.modules())
        # Maps the id of each parameter that FSDP gathered to the plain parameter that has its values.
        self.aliases: dict[int, torch.Tensor] = {}
        self._no_hooks: dict[int, Any] = {}
        self._gathered: list[torch.Tensor] = []
        slots = [(module, name, each) for module in self._modules for name, each in module._parameters.items()]
        plain = {
            id(each): torch.nn.Parameter(torch.empty(0), each.requires_grad) for *_, each in slots if each is not None
        }
        self._plain = {(module, name): plain[id(each)] for module, name, each in slots if each is not None}
        for slot in slots:
            self._keep(*slot)

    @classmethod
    def of(cls, subject: Any, args: tuple[Any, ...]) -> Shards | None:
        if _FSDP not in sys.modules or probes.missing("fsdp"):
            return None
        is_method = getattr(subject, "__name__", "") == "forward" and args
        model = getattr(subject, "__self__", args[0] if is_method else subject)
        is_sharded = isinstance(model, torch.nn.Module) and "FSDP" in map(wrapper_of, model.modules())
        return cls(model) if is_sharded else None

    def gathering(self) -> contextlib.AbstractContextManager[Any]:
        def on_assign(original: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self._keep(*args)
            return original(*args, **kwargs)

        return redirected({sys.modules[f"{_FSDP}._fsdp_param"].unsafe_setattr_param: on_assign})

    def _keep(self, module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        plain = self._plain.get((module, name))
        if plain is None or parameter is None or id(parameter) in self.aliases:
            return
        if tensors.is_dense(parameter) and not tensors.is_freed(parameter):
            plain.data, self.aliases[id(parameter)] = parameter.detach().clone(), plain
            self._gathered.append(parameter)
            if parameter.is_leaf:
                tensors.copy_gradient_dtype(parameter, plain)

    @contextlib.contextmanager
    def as_plain(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def put(table: dict[Any, Any], key: Any, value: Any) -> None:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = value

            for (module, name), plain in self._plain.items():
                put(module._parameters, name, plain)
            for module in self._modules:
                # FSDP adds to these hooks in its first call.
                put(vars(module), "_state_dict_pre_hooks", self._no_hooks)
                put(vars(module), "_load_state_dict_pre_hooks", self._no_hooks)
                for hooks, casting in (module._forward_pre_hooks, _cast_inputs), (module._forward_hooks, _cast_output):
                    for key in [key for key, hook in hooks.items() if is_fsdp_hook(hook)]:
                        put(hooks, key, casting)
            yield


def _cast_inputs(module: Any, args: Any, kwargs: Any) -> Any:
    policy = module._get_fsdp_state()._mp_policy
    return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)


def _cast_output(module: Any, _: Any, output: Any) -> Any:
    return _cast(output, module._get_fsdp_state()._mp_policy.output_dtype)


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return values
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)
