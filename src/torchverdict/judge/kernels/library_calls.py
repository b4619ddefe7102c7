"""A library call runs eager mode's own code, so only its arguments can be wrong.

They are compared with the graph's where they are known. Otherwise the call is made again from the graph's.
"""

import contextlib
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler.lowered import LibraryCall
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.judge.kernels.estimates import values_of
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.judge.kernels.layout import rule_at
from torchverdict.judge.kernels.memory import RunMemory, Stored
from torchverdict.judge.kernels.registers import EstimatedRegisters
from torchverdict.operators.rule import Arguments, Kind
from torchverdict.tape import draws

# In elements. Fused attention needs the rows of its mask aligned.
_ALIGNMENT = 16


class LibraryCalls:
    """Checks the library calls of one run of a graph, by their arguments or by making them again."""

    def __init__(self, memory: RunMemory) -> None:
        self._memory = memory
        self._latest: dict[Node, tuple[Any, set[Node]]] = {}

    def has_right_arguments(self, stored: Stored, made: LibraryCall) -> bool:
        """Tell, without reading any value, whether a matmul was called with the memory and scalars in the graph.

        A convolution is not checked this way, since its operands may be in another layout.
        """
        node, keywords = stored.node, dict(made.kwargs)
        if rule_at(node).kind is not Kind.MATMUL or provenance.op_name(node.target) != f"aten.{made.name}":
            return False
        out, operands = keywords.pop("out", None), [self._as_stored(each, node) for each in node.all_input_nodes]
        if node.all_input_nodes != list(node.args) or len(operands) != len(made.args):
            return False
        # `alpha` and `beta` default to 1.
        numbers = ({name: it for name, it in each.items() if it != 1} for each in (keywords, node.kwargs))
        pairs = zip((stored.value, *operands), (out, *made.args), strict=True)
        if next(numbers) != next(numbers) or not all(tensors.is_same_memory(*each) for each in pairs):
            return False
        return tensors.storage_key(stored.value) not in map(tensors.storage_key, made.args)

    def repeat(self, stored: Stored) -> tuple[torch.Tensor, set[Node]]:
        """Make the call again, and return its result and the nodes that took part. Raise Unbounded if it cannot."""
        call = provenance.producer_of(stored.node)
        if call not in self._latest:
            self._latest = {}
            self._memory.require_room(2 * stored.value.nbytes, stored.value.device)
            self._latest = {call: self._make(call, stored)}
        result, computed = self._latest[call]
        if call is stored.node:
            self._latest = {}
        value = _picked(stored.node, result)
        if not isinstance(value, torch.Tensor) or value.dtype is not stored.value.dtype:
            raise Unbounded
        return value, computed

    def _make(self, call: Node, stored: Stored) -> tuple[Any, set[Node]]:
        # A custom operator may do anything, and a collective must not be made twice.
        op, args, kwargs = provenance.unwrapped(call)
        if not (isinstance(op, dispatch.Operator) and dispatch.is_pytorchs(op)):
            raise Unbounded
        registers = EstimatedRegisters(self._memory, stored.node)

        def operand(source: Node) -> Any:
            if (in_memory := self._as_stored(source, call)) is not None:
                return Interval.exactly(in_memory)
            value, example = registers.operand(call, source, call), provenance.first_result(source)
            return Interval.exactly(value.low.to(example.dtype)) if example is not None else value

        try:
            arguments = values_of(op, dispatch.by_name(op, *map_arg((args, kwargs), operand)))
            source = provenance.random_state_of(call)
            state = operand(source).low.cpu() if source else self._memory.random_states.get(call)
            with contextlib.nullcontext() if state is None else draws.drawing_from(arguments, state):
                result = dispatch.call(op, self._as_called(call, arguments, stored))
        except (RuntimeError, IndexError, TypeError) as error:
            raise Unbounded from error
        return (state, result) if provenance.saves_random_state(call) else result, {call, *registers.computed}

    def _as_stored(self, node: Node, reader: Node) -> torch.Tensor | None:
        """Return the node's value if it is a buffer or a fixed-size view of one, and so needs no registers."""
        memory = self._memory
        if memory.layout.last_write(node, reader):
            return None
        if isinstance(value := memory.values.get(node), torch.Tensor):
            return value
        if not (provenance.is_view(node) and len(node.all_input_nodes) == 1 and callable(node.target)):
            return None
        base = self._as_stored(node.all_input_nodes[0], reader)
        return None if base is None else node.target(base, *node.args[1:], **node.kwargs)

    def _as_called(self, call: Node, arguments: Arguments, stored: Stored) -> Arguments:
        """Return the arguments with the changes that Inductor makes to them before it calls the library."""
        if stored.is_without_bias:
            arguments["bias"] = None
        if (mask := arguments.get("attn_bias")) is not None:
            length = mask.shape[-1]
            arguments["attn_bias"] = torch.nn.functional.pad(mask, (0, -length % _ALIGNMENT)).narrow(-1, 0, length)
        # The layouts decide which of its algorithms a library takes, and some of those add up in 16 bits.
        if rule_at(call).kind is Kind.CONVOLUTION and (kernel := self._memory.layout.library_calls.get(call)):
            names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
            for name, operand in zip(names, kernel.operands, strict=False):
                if len(operand.order) == (value := arguments[name]).dim():
                    layout = {"dtype": value.dtype, "device": value.device}
                    arguments[name] = torch.empty_permuted(value.shape, operand.order, **layout).copy_(value)
        return arguments


def _picked(node: Node, result: Any) -> Any:
    """Return the part of a call's result that the node stands for."""
    return _picked(node.all_input_nodes[0], result)[node.args[1]] if node.target is operator.getitem else result
