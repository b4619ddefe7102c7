"""Measures the sizes of the gradients that leave one compiled call, and copies them only for a late check."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from torchverdict.checking.runs.backward_pass import Gradients
from torchverdict.checking.runs.backward_tap import Guard
from torchverdict.checking.runs.write_watch import has_values
from torchverdict.checking.sizes import Measurement, Size
from torchverdict.compat.compiler import cuda_graphs
from torchverdict.compat.redirect import untraced
from torchverdict.compat.training import autograd
from torchverdict.compat.training.autograd import Target


@dataclass
class SeenPass:
    """What monitoring has recorded of one backward pass."""

    # By the position of each edge that leaves the call, where it leads. None if another edge leads there too.
    targets: list[Target | None]
    # Cotangents are keyed by the position of the result, and sizes by that of the edge.
    cotangents: dict[int, torch.Tensor] = field(default_factory=dict)
    sizes: dict[int, Size] = field(default_factory=dict)
    coming: list[tuple[list[int], Measurement]] = field(default_factory=list)
    # Copies of the gradients, on the host.
    copies: dict[Target, torch.Tensor] = field(default_factory=dict)
    makes_graph: bool = False

    def take_sizes(self, wait: bool) -> bool:
        """Read the sizes that have arrived from the device, and return whether all have."""
        while self.coming and (wait or self.coming[-1][1].has_arrived()):
            edges, measurement = self.coming.pop()
            self.sizes |= zip(edges, measurement.read(), strict=True)
        return not self.coming


class GradientMonitor:
    """Monitors the backward passes through one call, with hooks on the call's autograd nodes.

    The hooks hold this object, so it holds neither the nodes nor the call.
    """

    def __init__(
        self,
        on_start: Callable[["GradientMonitor"], None],
        wants_copies: Callable[["GradientMonitor"], bool],
        guard: Guard,
    ) -> None:
        self._on_start, self._wants_copies, self._guard = on_start, wants_copies, guard
        self._handles: list[RemovableHandle] = []
        self.seen, self._has_started = SeenPass([]), False
        self._internal: dict[int, torch.Tensor] = {}

    def take(self) -> SeenPass:
        """Return the record of the latest pass, and get ready for another."""
        seen, self.seen, self._has_started, self._internal = self.seen, SeenPass(self.seen.targets), False, {}
        return seen

    def attach(self, results: list[torch.Tensor], first_node: int) -> bool:
        """Hook the call's nodes, those numbered from `first_node` on. Return whether a pass can reach them."""

        def is_inside(node: Node | None) -> bool:
            return node is not None and autograd.leaf_of(node) is None and autograd.node_number(node) >= first_node

        entries: dict[Node, dict[int, int]] = defaultdict(dict)
        for position, result in enumerate(results):
            if result.grad_fn is not None and is_inside(result.grad_fn):
                entries[result.grad_fn].setdefault(result.output_nr, position)
        nodes, seen, targets = list(entries), set(entries), list[Target]()
        for node in nodes:
            inner, outer = dict[int, int](), dict[int, int]()
            for n, (following, index) in enumerate(node.next_functions):
                if following is not None and is_inside(following):
                    inner |= {n: entries[following][index]} if index in entries.get(following, ()) else {}
                    if following not in seen:
                        nodes.append(following)
                    seen.add(following)
                elif following is not None:
                    leaf, outer[n] = autograd.leaf_of(following), len(targets)
                    targets.append((autograd.node_number(following), index) if leaf is None else id(leaf))
            if node in entries:
                self._handles.append(node.register_prehook(self._as_hook(self._before, entries[node])))
            if inner or outer:
                self._handles.append(node.register_hook(self._as_hook(self._after, inner, outer)))
        edges = Counter(targets)
        self.seen.targets += (each if edges[each] == 1 else None for each in targets)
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
            self._has_started, self.seen.makes_graph = True, torch.is_grad_enabled()
            self._on_start(self)

    def _before(self, positions: dict[int, int], arriving: Gradients) -> None:
        self._start()
        for index, position in positions.items():
            if (total := arriving[index]) is not None:
                internal = self._internal.pop(position, None)
                self.seen.cotangents[position] = (
                    cuda_graphs.detached(total) if internal is None else total.detach() - internal
                )

    def _after(self, inner: dict[int, int], outer: dict[int, int], leaving: Gradients, _: Gradients) -> None:
        self._start()
        for n, position in inner.items():
            if (gradient := leaving[n]) is not None:
                self._internal[position] = self._internal.get(position, 0) + gradient.detach()
        sent = {edge: gradient for n, edge in outer.items() if (gradient := leaving[n]) is not None}
        if sent:
            self.seen.coming.append((list(sent), Measurement(sent.values())))
            self.seen.take_sizes(wait=False)
            for edge, each in sent.items() if self._wants_copies(self) else ():
                if (target := self.seen.targets[edge]) is not None and has_values(each):
                    self.seen.copies[target] = each.detach().to("cpu", copy=True, non_blocking=each.is_cuda)
