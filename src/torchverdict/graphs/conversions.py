"""Runs one call of a graph on float32 or contiguous copies of its operands. That needs no graph break."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from torchverdict.candidates.recipes import Conversion
from torchverdict.compat.capture import provenance
from torchverdict.graphs.program import Kind, facts_of
from torchverdict.judge.reference.precision import dtype_name, is_narrow


def conversions_for(node: Node) -> Iterator[Conversion]:
    """Yield the conversions that would change this call. One that mutates gets none, as it would write to a copy."""
    if facts_of(node).writes or facts_of(node).kind is not Kind.TENSOR:
        return
    given = {key: each for key, each in (*enumerate(node.args), *node.kwargs.items()) if isinstance(each, Node)}
    examples = {key: it for key, each in given.items() if isinstance(it := provenance.example_of(each), torch.Tensor)}
    is_method, result_dtype = node.op == "call_method", facts_of(node).dtype
    if narrow := {key: each.dtype for key, each in examples.items() if is_narrow(each.dtype)}:
        result = dtype_name(result_dtype) if result_dtype and is_narrow(result_dtype) else None
        yield Conversion("float", list(narrow), is_method, dtype_name(next(iter(narrow.values()))), result)
    is_view = provenance.is_view_example(node)
    if not is_view and (strided := [key for key, each in examples.items() if not provenance.is_contiguous(each)]):
        yield Conversion("contiguous", strided, is_method)


def convert(node: Node, conversion: Conversion) -> None:
    """Change the node's graph as the patch for this conversion changes the source."""
    graph = node.graph
    for key in conversion.operands:
        with graph.inserting_before(node):
            copy = graph.call_method(conversion.method, (node.args[key] if isinstance(key, int) else node.kwargs[key],))
        if isinstance(key, int):
            node.update_arg(key, copy)
        else:
            node.update_kwarg(key, copy)
    if conversion.result:
        with graph.inserting_after(node):
            result = graph.call_method("to", (node, getattr(torch, conversion.result)))
        node.replace_all_uses_with(result, lambda user: user is not result, propagate_meta=True)
