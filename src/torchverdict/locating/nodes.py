"""Runs Dynamo's graph so that a dispatch mode can tell which node an operator belongs to."""

import bisect
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from torchverdict.compat.training import autograd


class NodeTracker(Interpreter):
    """An interpreter that knows which node is running, in the forward and in the backward pass."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        # Each node that has started, with the sequence number that autograd's next backward function had then.
        self._started: list[tuple[int, Node]] = []

    def run_node(self, node: Node) -> Any:
        self._started.append((autograd.next_node_number(), node))
        return super().run_node(node)

    @property
    def current(self) -> Node:
        """Return the node that is running, or whose backward function is."""
        if (number := autograd.running_node_number()) is None or number < self._started[0][0]:
            return self._started[-1][1]
        return self._started[bisect.bisect_right(self._started, number, key=lambda each: each[0]) - 1][1]
