"""Private parts of the dispatcher: operators, their schemas, and the mode that sees them."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from torchverdict.compat.redirect import untraced

__all__ = ["HigherOrderOperator", "Operator", "TorchDispatchMode", "tree_leaves"]

Operator = OpOverload

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which no dispatch mode sees the operators that are called."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return _disable_current_modes() if has_modes else contextlib.nullcontext()


def overloads_of(name: str) -> list[Operator]:
    """Return all overloads of the operator with this name, such as aten.add."""
    packet = pkgutil.resolve_name(f"torch:ops.{name}")
    return [getattr(packet, overload) for overload in packet.overloads()]


def is_builtin(op: Operator) -> bool:
    return op.namespace in ("aten", "prims")


@functools.cache
def is_pytorchs(op: Operator) -> bool:
    """Tell whether the operator is built in, or calls one of the libraries that PyTorch comes with."""
    return is_builtin(op) or op.namespace in (
        "mkl",
        "mkldnn",
        "onednn",
        "quantized",
        "_quantized",
        "quantized_decomposed",
    )


def is_builtin_name(name: str) -> bool:
    return name.startswith(("aten.", "prims."))


def fake_implementation(op: Any) -> CodeType | None:
    """Return the code of the fake implementation of a `torch.library.custom_op`, or None if there is none."""
    definition = getattr(torch._library.custom_ops, "OPDEFS", {}).get(str(op).replace(".", "::", 1).partition(".")[0])
    return getattr(getattr(definition, "_abstract_fn", None), "__code__", None)


def python_function_of(value: Any) -> Any:
    """Return the function that `torch.library.custom_op` was given, or else `value` itself."""
    return value._init_fn if isinstance(value, torch.library.CustomOpDef) else value


def is_collective(op: Operator) -> bool:
    return "c10d" in op.namespace


def bypasses_collectives(op: Operator) -> bool:
    """Tell whether the operator reaches other ranks in a way that cannot be intercepted."""
    return op.namespace == "symm_mem" or op.name() == "_dtensor::shard_dim_alltoall"


def is_active(mode: TorchDispatchMode) -> bool:
    """Tell whether the mode sees calls now.

    It does not on other threads, nor inside an operator that it is handling.
    """
    return mode in _get_current_dispatch_mode_stack()


@functools.cache
def argument_names(op: Operator) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def is_scalar(op: Operator, name: str) -> bool:
    """Tell whether a number passed as this argument is a value, rather than a size or a dimension."""
    kind = next(str(each.type) for each in op._schema.arguments if each.name == name)
    return "number" in kind or "Tensor" in kind


def by_name(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


@functools.cache
def _positional_names(op: Operator) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if not argument.kwarg_only)


def call(op: Operator, arguments: dict[str, Any]) -> Any:
    keywords = dict(arguments)
    positional = []
    for name in _positional_names(op):
        if name not in keywords:
            break
        positional.append(keywords.pop(name))
    return op(*positional, **keywords)


@functools.cache
def declared_writes(op: Operator) -> tuple[str, ...]:
    return tuple(each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)


@functools.cache
def output_arguments(op: Operator) -> tuple[str, ...]:
    """Return the names of the `out=` arguments, which are written but not read."""
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


@functools.cache
def declares_aliasing(op: Operator) -> bool:
    return any(result.alias_info for result in op._schema.returns)


@functools.cache
def is_composite(op: Operator) -> bool:
    """Tell whether the operator is implemented by calling other operators.

    Except for `_foreach_` operators, a dispatch mode sees these only under inference_mode, where autograd is off.
    """
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    if is_loop(op):
        return bool(has("CompositeExplicitAutograd"))
    return has("CompositeImplicitAutograd") and not any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd")))


def unpack_composite(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Not op.decompose, which prefers the compiler's Python decompositions to what eager mode runs.
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd if is_loop(op) else _COMPOSITE, *args, **kwargs)


@functools.cache
def is_loop(op: Operator) -> bool:
    """Tell whether this is a `_foreach_` operator, which applies one operator to many tensors, as GPU optimizers do."""
    return str(op.name()).startswith("aten::_foreach_")


def out_of_place(op: Any) -> Any:
    """Return the form of an in-place operator that gives new tensors, or the operator itself if it has none."""
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(packet, op._overloadname, op)


def dense_implementation(op: HigherOrderOperator) -> Any:
    keys = torch._C.DispatchKey
    return op.py_kernels.get(keys.CompositeExplicitAutograd) or op.py_kernels.get(keys.BackendSelect)


class OperatorLog(TorchDispatchMode):
    """A dispatch mode that lists the operators that run."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, Operator):
            self.operators.append(func)
        return func(*args, **kwargs or {})


def without_function_overrides() -> Any:
    """Return a context in which `__torch_function__` is off, for subclasses and modes alike."""
    return torch._C.DisableTorchFunction()


def is_faking(types: Iterable[type] = ()) -> bool:
    """Tell whether an operator on tensors of these types is only traced, or run to learn the shape of its result."""
    keys = torch._C._TorchDispatchModeKey
    has_mode = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
    return has_mode or torch._subclasses.FakeTensor in types


@contextlib.contextmanager
def overhearing(ops: Iterable[Operator], listener: Callable[[Operator, dict[str, Any]], None]) -> Iterator[None]:
    """Call `listener` after each successful call of one of these aten operators.

    This registers kernels instead of a dispatch mode, on which Dynamo would guard and recompile.
    """
    key = torch._C.DispatchKey.BackendSelect

    def kernel(op: Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(keys.remove(key), *args, **kwargs)
        listener(op, by_name(op, args, kwargs))
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ops:
            library.impl(op, untraced(functools.partial(kernel, op)), key.name, with_keyset=True)
        yield
