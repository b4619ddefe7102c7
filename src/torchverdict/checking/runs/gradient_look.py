"""Takes the sizes of the gradients that leave one compiled call. It copies only those that are surprising."""

from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from torchverdict.checking.runs.backward_pass import Gradients
from torchverdict.checking.runs.backward_tap import Guard
from torchverdict.checking.runs.write_watch import has_values
from torchverdict.checking.sizes import Size, sizes_of
from torchverdict.compat import autograd
from torchverdict.compat.redirect import untraced

# Where a gradient goes: the id of a leaf, or the number of a node and one of its inputs.
Target = int | tuple[int, int]


def target_of(tensor: torch.Tensor) -> Target:
    return id(tensor) if tensor.grad_fn is None else (autograd.node_number(tensor.grad_fn), tensor.output_nr)


class GradientLook:
    """Hooks hold this object, so it holds neither nodes nor the call."""

    def __init__(
        self, on_start: Callable[["GradientLook"], None], is_surprising: Callable[["GradientLook"], bool], guard: Guard
    ) -> None:
        self._on_start, self._is_surprising, self._guard = on_start, is_surprising, guard
        self._handles: list[RemovableHandle] = []
        self._targets: list[Target] = []
        self._edges: Counter[Target] = Counter()
        self.forget()

    def forget(self) -> None:
        """All that is about one backward pass."""
        # By the position of the result, and of the edge that leaves the call.
        self.cotangents: dict[int, torch.Tensor] = {}
        self.sizes: dict[int, Size] = {}
        self.surprising: dict[Target, torch.Tensor] = {}
        self.makes_graph = self._has_started = False
        self._internal: dict[int, torch.Tensor] = {}

    def attach(self, results: list[torch.Tensor], first_node: int) -> bool:
        """Whether a backward pass can come. Nodes from the number `first_node` on are the call's."""

        def is_inside(node: Node | None) -> bool:
            return node is not None and autograd.leaf_of(node) is None and autograd.node_number(node) >= first_node

        entries: dict[Node, dict[int, int]] = defaultdict(dict)
        for position, result in enumerate(results):
            if result.grad_fn is not None and is_inside(result.grad_fn):
                entries[result.grad_fn].setdefault(result.output_nr, position)
        nodes, seen = list(entries), set(entries)
        for node in nodes:
            inner, outer = dict[int, int](), dict[int, int]()
            for n, (following, index) in enumerate(node.next_functions):
                if following is not None and is_inside(following):
                    inner |= {n: entries[following][index]} if index in entries.get(following, ()) else {}
                    nodes += [following] * (following not in seen)
                    seen.add(following)
                elif following is not None:
                    leaf, outer[n] = autograd.leaf_of(following), len(self._targets)
                    self._targets.append((autograd.node_number(following), index) if leaf is None else id(leaf))
            if node in entries:
                self._handles.append(node.register_prehook(self._as_hook(self._before, entries[node])))
            if inner or outer:
                self._handles.append(node.register_hook(self._as_hook(self._after, inner, outer)))
        self._edges.update(self._targets)
        return bool(nodes)

    def _as_hook(self, method: Callable[..., None], *first: object) -> Callable[..., None]:
        def hook(*gradients: Gradients) -> None:
            with self._guard():
                if not autograd.are_unreadable(each for each in gradients[-1] if each is not None):
                    method(*first, *gradients)

        return untraced(hook)

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _start(self) -> None:
        if not self._has_started:
            self._has_started, self.makes_graph = True, torch.is_grad_enabled()
            self._on_start(self)

    def _before(self, positions: dict[int, int], arriving: Gradients) -> None:
        self._start()
        for index, position in positions.items():
            if (total := arriving[index]) is not None:
                internal = self._internal.pop(position, None)
                self.cotangents[position] = total.detach() if internal is None else total.detach() - internal

    def _after(self, inner: dict[int, int], outer: dict[int, int], leaving: Gradients, _: Gradients) -> None:
        self._start()
        for n, position in inner.items():
            if (gradient := leaving[n]) is not None:
                self._internal[position] = self._internal.get(position, 0) + gradient.detach()
        sent = {edge: gradient for n, edge in outer.items() if (gradient := leaving[n]) is not None}
        if sent:
            self.sizes |= zip(sent, sizes_of(sent.values()), strict=True)
            if self._is_surprising(self):
                whole = {self._targets[edge]: each for edge, each in sent.items() if has_values(each)}
                self.surprising |= {key: each.detach().clone() for key, each in whole.items() if self._edges[key] == 1}
