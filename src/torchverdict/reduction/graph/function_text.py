"""Writes a graph as a Python function, in the public names that a person would use."""

import builtins
import functools
import math
import operator
import pkgutil
from typing import Any

import torch
from torch.fx import Node

from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import dispatch
from torchverdict.graphs.program import Kind, Program, facts_of, unpacks
from torchverdict.reduction.graph.formulas import literal

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_BINARY = {getattr(operator, name): symbol for name, symbol in _INFIX.items()}
_IN_PLACE = {
    getattr(operator, f"i{name.rstrip('_')}"): symbol
    for name, symbol in _INFIX.items()
    if hasattr(operator, f"i{name.rstrip('_')}")
}
_PREFIX = {operator.neg: "-", operator.pos: "+", operator.invert: "~", operator.not_: "not "}
_RESERVED = ("f", "run", "function", "F", "data", "base", "results", "expected", "actual")


class Unprintable(Exception):
    """The graph needs something that only the user's program defines."""


def input_names(program: Program) -> list[str]:
    count = len(program.inputs)
    return list("xyzw"[:count]) if count <= 4 else [f"x{n}" for n in range(count)]


def function_text(program: Program) -> list[str]:
    parameters = input_names(program)
    names: dict[Node, str] = dict(zip(program.placeholders, parameters, strict=True))
    body: list[str] = []
    for node in program.module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            raise Unprintable(f"{node.target} is a module or a constant")
        if unpacks(node):
            names[node] = _expression(node, names)
        elif node.op.startswith("call"):
            body += _statements(node, names)
    results = [_value(each, names) for each in program.outputs]
    if len(results) == 1 and body and body[-1].startswith(f"{results[0]} = "):
        body[-1] = f"return {body[-1].partition(' = ')[2]}"
    elif results or not body:
        body.append(f"return {', '.join(results)}".strip())
    return [f"def f({', '.join(parameters)}):", *(f"    {line}" for line in body)]


def _statements(node: Node, names: dict[Node, str]) -> list[str]:
    values = [_value(each, names) for each in node.args]
    if node.target is operator.setitem:
        return [f"{values[0]}[{_index(node.args[1], names)}] = {values[2]}"]
    if node.target in _IN_PLACE and isinstance(node.args[0], Node) and facts_of(node).kind is Kind.TENSOR:
        names[node] = values[0]
        return [f"{values[0]} {_IN_PLACE[node.target]}= {values[1]}"]
    expression = _expression(node, names)
    if not node.users:
        return [expression]
    name = node.name.rstrip("_0123456789").lstrip("_") or "value"
    name = "out" if name in (*_RESERVED, *_INFIX) or hasattr(builtins, name) or not _is_plain(name) else name
    numbered = (name + str(number or "") for number in range(len(names) + 2) if number != 1)
    names[node] = next(each for each in numbered if each not in names.values())
    return [f"{names[node]} = {expression}"]


def _is_plain(name: str) -> bool:
    try:
        compile(f"{name} = 0", "", "exec")
    except SyntaxError:
        return False
    return name not in ("torch", "math")


def _expression(node: Node, names: dict[Node, str]) -> str:
    values = [_value(each, names) for each in node.args]
    operands = [f"({each})" if each.startswith("-") else each for each in values]
    if symbol := _BINARY.get(node.target) or _IN_PLACE.get(node.target):
        return f"{operands[0]} {symbol} {values[1]}"
    if node.target in _PREFIX:
        return f"{_PREFIX[node.target]}{operands[0]}"
    if node.target is operator.getitem:
        return f"{values[0]}[{_index(node.args[1], names)}]"
    if node.target is getattr:
        return f"{values[0]}.{node.args[1]}"
    keywords = [f"{name}={_value(each, names)}" for name, each in node.kwargs.items()]
    if node.op == "call_method":
        return f"{values[0]}.{node.target}({', '.join([*values[1:], *keywords])})"
    return f"{_function_name(node.target)}({', '.join([*values, *keywords])})"


def _function_name(target: Any) -> str:
    if op := provenance.op_name(target):
        if not dispatch.is_builtin_name(op):
            raise Unprintable(f"{op} is a custom operator")
        return f"torch.ops.{target}"
    if name := _public_names().get(id(target)):
        return name
    module, qualified = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
    if module == "torch._C._nn" and hasattr(torch.nn.functional, qualified):
        return f"F.{qualified}"
    if module == "builtins":
        return qualified
    try:
        if module.partition(".")[0] in ("torch", "math") and pkgutil.resolve_name(f"{module}:{qualified}") is target:
            return f"{module}.{qualified}"
    except (ImportError, AttributeError, ValueError):
        pass
    raise Unprintable(f"{qualified or target} has no name in torch")


@functools.cache
def _public_names() -> dict[int, str]:
    modules = {"torch.Tensor": torch.Tensor, "torch.fft": torch.fft, "torch.linalg": torch.linalg}
    modules |= {"torch.special": torch.special, "F": torch.nn.functional, "torch": torch}
    return {
        id(value): f"{prefix}.{name}"
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    }


def _index(index: Any, names: dict[Node, str]) -> str:
    if isinstance(index, tuple) and index:
        return ", ".join(_index(each, names) for each in index) + ("," if len(index) == 1 else "")
    if isinstance(index, slice):
        parts = ("" if each is None else _value(each, names) for each in (index.start, index.stop, index.step))
        return ":".join(parts).removesuffix(":")
    return _value(index, names)


def _value(value: Any, names: dict[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, tuple | list):
        items = ", ".join(_value(each, names) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
    if isinstance(value, float) and not math.isfinite(value):
        return literal(value)
    if isinstance(value, torch.device | str):
        return repr(str(value)).replace("'", '"') if str(value).isidentifier() else repr(str(value))
    if isinstance(value, slice):
        return f"slice{_value((value.start, value.stop, value.step), names)}"
    if value is Ellipsis:
        return "..."
    if isinstance(value, int | float | complex | torch.dtype | torch.memory_format | torch.layout | None):
        return repr(value)
    raise Unprintable(f"an argument is a {type(value).__name__}")
