"""A graph as plain data, and back. FX pastes names into the code that it generates, so each is checked."""

import keyword
import math
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchverdict.cases.manifest import NotInACase, SavedNode
from torchverdict.compat.capture import provenance
from torchverdict.compat.runtime import callables, devices
from torchverdict.errors import TorchVerdictError
from torchverdict.rundir import codec

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_KINDS = {"placeholder": "input", "call_function": "function", "call_method": "method", "get_attr": "graph"}


def nodes_of(module: GraphModule) -> list[SavedNode]:
    """Return the graph's nodes as plain data. Raise NotInACase if one of them cannot be saved."""
    return [_saved(node) for node in module.graph.nodes]


def _saved(node: Node) -> SavedNode:
    target, graph = "", []
    if node.op == "get_attr" and isinstance(inner := provenance.constant_of(node), GraphModule):
        graph = codec.plain(nodes_of(inner))
    elif node.op not in ("placeholder", "output"):
        target = str(node.target) if node.op == "call_method" else callables.name_of(node.target) or ""
        if not _is_allowed(_KINDS.get(node.op, ""), target, node.args):
            raise NotInACase(provenance.name_of(node))
    args = () if node.op == "placeholder" else node.args
    place = provenance.frames_of(node), provenance.module_of(node)
    return SavedNode(
        node.name, _KINDS.get(node.op, node.op), target, plain(args), plain(dict(node.kwargs)), *place, graph
    )


def _is_allowed(kind: str, target: str, args: tuple[Any, ...]) -> bool:
    if kind == "method":
        return callables.is_method(target) and bool(args) and isinstance(args[0], Node)
    if callables.functions().get(target) is getattr:
        return len(args) == 2 and isinstance(args[0], Node) and args[1] in tuple(callables.ATTRIBUTES)
    return kind == "function" and target in callables.functions()


def module_from(nodes: list[SavedNode]) -> GraphModule:
    """Rebuild a graph from its saved nodes. Raise ValueError, LookupError or TypeError if they are damaged."""
    graph, root, made = Graph(), torch.nn.Module(), dict[str, Node]()
    if [each.kind for each in nodes].index("output") != len(nodes) - 1:
        raise ValueError("a graph goes on after its output")
    for number, saved in enumerate(nodes):
        args, kwargs, name = (
            tuple(value_from(saved.args, made)),
            dict(value_from(saved.kwargs, made)),
            _validated_name(saved.name),
        )
        if saved.kind == "input":
            node = graph.placeholder(f"input_{number}")
        elif saved.kind == "output":
            node = graph.output(*args[:1])
        elif saved.kind == "graph":
            root.add_module(f"graph_{number}", module_from(codec.typed(list[SavedNode], saved.graph, "graph")))
            node = graph.get_attr(f"graph_{number}")
        elif not _is_allowed(saved.kind, saved.target, args):
            raise ValueError(f"it calls {saved.target[:80]!r}, which is no operator")
        else:
            target = saved.target if saved.kind == "method" else callables.functions()[saved.target]
            node = graph.create_node(
                f"call_{saved.kind}", target, args, {_validated_name(k): v for k, v in kwargs.items()}, name
            )
        provenance.set_place(node, saved.frames, saved.module)
        made[saved.name] = node
    return GraphModule(root, graph)


def _validated_name(text: str) -> str:
    if not (text.isascii() and text.isidentifier()) or keyword.iskeyword(text):
        raise ValueError(f"{text[:80]!r} is not a name")
    return text


def plain(value: Any) -> Any:
    """Convert a node's argument to JSON data. A type that JSON lacks becomes an object whose one key names it."""
    if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    match value:
        case Node():
            return {"node": value.name}
        case list():
            return list(map(plain, value))
        case tuple():
            return {"tuple": list(map(plain, value))}
        case dict() if all(type(key) is str for key in value):
            return {"dict": {key: plain(each) for key, each in value.items()}}
        case slice():
            return {"slice": plain([value.start, value.stop, value.step])}
        case float():
            return {"float": str(value)}
        case complex():
            return {"re_im": str(value)}
        case torch.device():
            return {"device": str(value)}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise NotInACase(f"a {type(value).__name__} as an argument")


def device_from(text: str) -> torch.device:
    """Return the device to use for a saved one. An index that this machine lacks becomes 0."""
    if (device := torch.device(text)).type in ("cpu", "meta"):
        return device
    if not (torch.accelerator.is_available() and device.type in devices.kinds()):
        raise TorchVerdictError(f"The case ran on {device}, and this torch finds no such device.")
    return device if (device.index or 0) < torch.accelerator.device_count() else torch.device(device.type, 0)


def value_from(data: Any, nodes: dict[str, Node]) -> Any:
    match data:
        case list():
            return [value_from(each, nodes) for each in data]
        case {"node": name}:
            return nodes[name]
        case {"tuple": list(items)}:
            return tuple(value_from(items, nodes))
        case {"dict": dict(items)}:
            return {key: value_from(each, nodes) for key, each in items.items()}
        case {"slice": list(items)}:
            return slice(*value_from(items, nodes))
        case {"float": str(text)}:
            return float(text)
        case {"re_im": str(text)}:
            return complex(text)
        case {"device": str(text)}:
            return device_from(text)
        case {"torch": str(name)} if isinstance(constant := vars(torch).get(name), _CONSTANTS):
            return constant
        case {"ellipsis": None}:
            return ...
        case dict():
            raise ValueError("an argument is of no known type")
    return data
