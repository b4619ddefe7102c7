"""The allowlist of functions that a saved case may call by name: operators on tensors and numbers, and nothing else."""

import functools
import math
import operator
import types
from typing import Any

import torch

# These operators read or write files, print, or use an address unchecked.
_UNSAFE_OPERATORS = {"from_file", "_print", "set_", "record_stream"}
_ARITHMETIC = """abs add and_ eq floordiv ge getitem gt index invert le lshift lt matmul mod mul ne neg not_ or_ pos pow
    rshift setitem sub truediv xor iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor"""
# The functions and methods that have no operator of the same name.
_FUNCTIONS = """Size as_tensor broadcast_shapes sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum tensor unique
    _assert _check _check_is_size"""
_METHODS = """bfloat16 bool byte cdouble cfloat char cpu cuda dim double float half int long ndimension nelement new
    new_tensor numel short type unique"""
_WITH_SUBGRAPHS = """autograd_function_apply cond flex_attention map_impl scan tag_activation_checkpoint while_loop wrap
    wrap_with_autocast wrap_with_set_grad_enabled"""
ATTRIBUTES = frozenset({"H", "T", "data", "imag", "mH", "mT", "real", "shape"})


@functools.cache
def _operator_names() -> frozenset[tuple[str, str]]:
    """Return the namespace and name of each allowed aten and prims operator.

    They come from the dispatcher, which unlike `torch.ops` has none of TorchScript's builtins, such as `save`.
    """
    names = (name.partition(".")[0].partition("::") for name in torch._C._dispatch_get_all_op_names())
    return frozenset(
        (space, name) for space, _, name in names if space in ("aten", "prims") and name not in _UNSAFE_OPERATORS
    )


def is_method(name: str) -> bool:
    return name in _METHODS.split() or ("aten", name) in _operator_names()


@functools.cache
def functions() -> dict[str, Any]:
    table: dict[str, Any] = {f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()}
    table |= {f"math.{name}": each for name, each in vars(math).items() if isinstance(each, types.BuiltinFunctionType)}
    table |= {each.__name__: each for each in (abs, getattr, max, min, round)}
    table |= {f"torch.{name}": getattr(torch, name, None) for name in _FUNCTIONS.split()}
    table |= {f"higher_order.{name}": getattr(torch.ops.higher_order, name, None) for name in _WITH_SUBGRAPHS.split()}
    table |= {"set_grad_enabled": torch._C._set_grad_enabled, "log_api_usage": torch._C._log_api_usage_once}
    table |= {"enter_autocast": torch.amp.autocast_mode._enter_autocast}
    table |= {"exit_autocast": torch.amp.autocast_mode._exit_autocast}
    for name, each in vars(torch.nn.functional).items():
        if isinstance(each, types.FunctionType) and each.__module__ == torch.nn.functional.__name__:
            table[f"F.{name}"] = each
    modules = {"torch": torch, "native": torch._C._VariableFunctions, "Tensor": torch.Tensor, "nn": torch._C._nn}
    modules |= {name: getattr(torch._C, f"_{name}") for name in ("fft", "linalg", "special")}
    for space, name in sorted(_operator_names()):
        if space == "aten":
            table |= {f"{prefix}.{name}": getattr(module, name, None) for prefix, module in modules.items()}
        if packet := getattr(getattr(torch.ops, space), name, None):
            table[f"{space}.{name}"] = packet
            table |= {f"{space}.{name}.{each}": getattr(packet, each) for each in packet.overloads()}
    return {name: each for name, each in table.items() if callable(each)}


@functools.cache
def _names() -> dict[int, str]:
    return {id(function): name for name, function in reversed(functions().items())}


def name_of(function: Any) -> str | None:
    return _names().get(id(function))
