"""Gives a call's optional arguments their names. A module's forward passes them all, and by position."""

import inspect
import typing
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.operator_schemas import get_signature_for_torch_op

from torchverdict.compat.capture import provenance

# This many leading arguments stay positional, since they are clear without a name.
_UNNAMED = 1


def with_keywords(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the node's arguments, with the trailing optional constants by name and without those at their default."""
    args, named = list(node.args), dict[str, Any]()
    overloads = [each for each in _signatures(node) if _accepts(each, node)]
    while overloads and len(args) > _UNNAMED and _is_constant(args[-1]):
        first, *others = (list(each.parameters.values())[len(args) - 1] for each in overloads)
        is_optional = first.default is not first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
        if not is_optional or any((each.name, each.default) != (first.name, first.default) for each in others):
            break
        value = args.pop()
        named = named if _is_default(value, first.default) else {first.name: value} | named
    return tuple(args), named | dict(node.kwargs)


def _signatures(node: Node) -> Iterator[inspect.Signature]:
    function = getattr(torch, str(node.target), None) if node.op == "call_method" else node.target
    if inspect.isfunction(function) and node.op == "call_function":
        yield inspect.signature(function)
    elif inspect.isbuiltin(function) and (packet := getattr(torch.ops.aten, provenance.name_of(node), None)):
        yield from get_signature_for_torch_op(packet) or ()


def _accepts(signature: inspect.Signature, node: Node) -> bool:
    try:
        given = signature.bind(*node.args, **node.kwargs).arguments
    except TypeError:
        return False
    parameters = signature.parameters
    has_star = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    return not has_star and all(_fits(value, parameters[name].annotation) for name, value in given.items())


def _fits(value: Any, annotation: Any) -> bool:
    """Tell whether a value suits an annotation.

    It only tells a bool from a number, and both from a tensor or a string, which is how most overloads differ.
    """
    kinds = {annotation, *typing.get_args(annotation)}
    if isinstance(value, bool):
        return kinds.isdisjoint((int, float, str, torch.Tensor)) or bool in kinds
    return not (isinstance(value, int | float) and kinds & {bool, str, torch.Tensor} and not kinds & {int, float})


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | torch.dtype | None)


def _is_default(value: Any, default: Any) -> bool:
    """Tell whether a value equals the parameter's default. A size may be given once for all dimensions."""
    if isinstance(default, list) and default:
        return all(each == default[0] for each in (*default, *(value if isinstance(value, tuple | list) else [value])))
    return bool(value == default) and isinstance(value, bool) == isinstance(default, bool)
