"""Listens to the user's own backward pass through one compiled call, without adding a node to their graph.

It records the gradients, and what the pass writes to the program's tensors and to the incoming gradients. An extra
backward pass is not an option: the compiled one may overwrite what it saved, and hooks would fire twice.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from torchverdict.checking.runs.backward_pass import BackwardPass, Gradients, Key, StateChange
from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.runs.write_watch import WriteWatch
from torchverdict.checking.state.since_call import SinceCall
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.compiler import taps
from torchverdict.compat.runtime import dispatch, tensors
from torchverdict.compat.training import autograd
from torchverdict.errors import CannotRepeat
from torchverdict.reasons import Reason, Refusal
from torchverdict.user_code import describe_error

# A context around each hook, which keeps a failure of ours out of the program's backward pass.
Guard = Callable[[], contextlib.AbstractContextManager[None]]
# One input of a backward node, which is one output of the forward operator.
Slot = tuple[Node, int]


class BackwardTap:
    """Records the real backward passes through one call, with hooks on the call's autograd nodes.

    The hooks hold this object, so it must not hold their nodes: Python cannot collect a cycle through autograd.
    """

    def __init__(self, snapshot: Snapshot, on_start: Callable[[BackwardTap], None], guard: Guard) -> None:
        self._snapshot, self._guard = snapshot, guard
        self._may_recompute = autograd.saved_tensor_hooks_active()
        self.saving_hooks = autograd.own_saving_hooks()
        self.since_call: SinceCall | None = None
        # The name of each result, by the number of its node and its output index there.
        self._names: dict[tuple[int, int], str] = {}
        # The results whose gradients the coming pass asks for, and each result's key in `BackwardPass.internal`.
        self._asked: set[str] = set()
        self._totals: dict[str, tuple[int, int]] = {}
        self._watch: WriteWatch | None = None
        self._first_node = autograd.next_node_number()
        self._earlier: dict[Slot, int] = {
            (each.live.grad_fn, each.live.output_nr): key
            for key, each in snapshot.tensors.items()
            if each.live.grad_fn is not None
        }
        self.aliases: dict[int, torch.Tensor] = {}
        # The storages of tensors that were there before the call, although the snapshot missed them.
        self.untracked: set[tensors.StorageKey] = set()
        self._boundary: dict[Key, Node] = {}
        self._listeners: dict[str, Callable[[], bool]] = {}
        self._versions: dict[int, int | None] = {}
        # Leaves that the call made and did not expose.
        self._private: set[int] = set()
        self._leaves: dict[int, torch.Tensor] = {}
        self.problem: Reason | None = None
        self.real_pass: BackwardPass | None = None
        self._on_start = on_start
        self._handles: list[RemovableHandle] = []
        self._recording, self._nested = contextlib.ExitStack(), contextlib.ExitStack()

    def attach(self, results: dict[str, torch.Tensor], feeding: set[str]) -> bool:
        """Hook the call's autograd nodes, and return whether any of the results can start a backward pass.

        In eager mode, the results in `feeding` also get a gradient from inside the call.
        """
        entries: dict[Node, dict[int, str | None]] = defaultdict(dict)
        for name, tensor in results.items():
            if self._is_inside(tensor.grad_fn):
                assert tensor.grad_fn is not None
                self._names.setdefault((autograd.node_number(tensor.grad_fn), tensor.output_nr), name)
                if entries[tensor.grad_fn].setdefault(tensor.output_nr, name) == name and name in feeding:
                    self._listeners[name] = autograd.listeners_on(tensor)
                if autograd.own_hooks_of(tensor):
                    self.problem = Refusal.HOOKED_RESULT(name=name)
        for base in filter(lambda base: base is not None, map(tensors.view_base, results.values())):
            # Writing to a view reroutes its gradient to its base.
            if base is not None and base.grad_fn is not None and self._is_inside(base.grad_fn):
                entries[base.grad_fn].setdefault(base.output_nr, None)
        numbers = {node: n for n, node in enumerate(entries)}
        self._totals = {name: (numbers[node], n) for node in entries for n, name in entries[node].items() if name}
        nodes, pending = set(entries), list(entries)
        while pending:
            node = pending.pop()
            inner, outer = {}, {}
            for n, (following, index) in enumerate(node.next_functions):
                if following is None:
                    continue
                if not self._is_inside(following):
                    outer[n] = self._input_at(following, index, results)
                    continue
                if index in entries.get(following, ()):
                    inner[n] = numbers[following], index
                if following not in nodes:
                    nodes.add(following)
                    pending.append(following)
            self._hook(node, numbers.get(node), entries.get(node, {}), functools.partial(self._after, inner, outer))
        if nodes and self.since_call:
            # The engine runs the latest node first.
            last = min(nodes, key=autograd.node_number)
            self._handles.append(last.register_hook(functools.partial(self._run_hook, self._after_last)))
        self._earlier.clear()
        self._versions = {key: autograd.version_of(each.live) for key, each in self._snapshot.tensors.items()}
        return bool(nodes)

    def _hook(self, node: Node, number: int | None, names: dict[int, str | None], last: Callable[..., None]) -> None:
        pairs: list[tuple[Any, Any]] = [(functools.partial(self._before, number, names), last)]
        has_own_pass = autograd.is_reentrant_checkpoint(node)
        if autograd.runs_python(node):
            pairs.append((self._before_kernels, self._after_kernels))
            pairs.append((functools.partial(self._before_writes, names, has_own_pass), self._after_writes))
        if has_own_pass:
            pairs.append((self._before_nested_pass, self._after_nested_pass))
        self._handles += [node.register_prehook(functools.partial(self._run_hook, before)) for before, _ in pairs]
        self._handles += [node.register_hook(functools.partial(self._run_hook, after)) for _, after in reversed(pairs)]

    def _run_hook(self, hook: Callable[..., None], *gradients: Any) -> None:
        with self._guard(), dispatch.without_modes():
            try:
                if not (self.real_pass and self.real_pass.is_unreadable):
                    hook(*gradients)
            except Exception as error:
                # The record of this pass is incomplete, and would look like a wrong gradient.
                self.problem = Refusal.FAILED(error=describe_error(error))
                if self.real_pass:
                    self.real_pass.problem = self.problem
                raise

    def detach(self) -> BackwardTap:
        """Remove the hooks, which compiled autograd would otherwise trace into the program's graph."""
        while self._handles:
            self._handles.pop().remove()
        return self

    def name_at(self, node: Node | None, index: int) -> str | None:
        """Return the name of the result whose gradient arrives at this slot, if it is one of the call's."""
        return self._names.get((autograd.node_number(node), index)) if node and self._is_inside(node) else None

    def expect_pass_for(self, inputs: list[torch.Tensor]) -> None:
        """Note which of the call's own results are among the `inputs` that the coming pass differentiates for."""
        self._asked = {name for each in inputs if (name := self.name_at(*autograd.slot_of(each))) in self._listeners}

    def made_up_pass(self, cotangents: dict[str, torch.Tensor]) -> BackwardPass:
        return BackwardPass(cotangents, leaves=self._leaves, problem=self.problem, is_made_up=True)

    def take(self) -> BackwardPass:
        assert self.real_pass is not None
        # A node that raised has left these contexts open.
        self._recording.close()
        self._nested.close()
        real_pass = self.real_pass
        if self._watch:
            self._watch.finish()
        if (change := real_pass.state_change) and not change.after:
            self._after_last()
            change.is_shared = True
        # The engine does not run a node only to capture the gradient that arrives at it.
        for name in self._asked - real_pass.gradients.keys():
            if (total := real_pass.internal.get(self._totals[name])) is not None:
                real_pass.gradients[name] = total
        self.real_pass = self._watch = None
        return real_pass

    def _is_inside(self, node: Node | None) -> bool:
        return node is not None and autograd.leaf_of(node) is None and autograd.node_number(node) >= self._first_node

    def _input_at(self, node: Node, index: int, results: dict[str, torch.Tensor]) -> Key:
        leaf = autograd.leaf_of(node)
        if leaf is None and (node, index) not in self._earlier:
            self.problem = Refusal.OTHER_INPUT()
        key = self._earlier.get((node, index), 0) if leaf is None else self._key_of(leaf, results)
        self._boundary[key] = node
        return key

    def _key_of(self, leaf: torch.Tensor, results: dict[str, torch.Tensor]) -> Key:
        leaf = self.aliases.get(id(leaf), leaf)
        is_known = id(leaf) in self._snapshot.tensors
        if is_known or not tensors.is_dense(leaf) or tensors.storage_key(leaf) in self.untracked:
            self._leaves[id(leaf)] = leaf
            return id(leaf)
        # The call made it, as `requires_grad_()` in a hook does, and so each twin has one of its own.
        if (name := next((name for name, each in results.items() if each is leaf), None)) is None:
            self._private.add(id(leaf))
        return name or id(leaf)

    def _new_pass(self) -> BackwardPass:
        not_wanted = {key for key, node in self._boundary.items() if not autograd.will_receive_gradient(node)}
        # A pass for only some of the inputs need not reach every result.
        heard = set() if not_wanted else {name for name, has_listener in self._listeners.items() if has_listener()}
        reached, self._watch = self._snapshot.tensors, WriteWatch(self._snapshot)
        return BackwardPass(
            heard=heard | self._asked | {key for key in self._boundary if isinstance(key, str)},
            not_wanted=not_wanted | self._private,
            private=self._private,
            without_grad={key for key, leaf in self._leaves.items() if leaf.grad is None},
            modified={key for key, then in self._versions.items() if autograd.version_of(reached[key].live) != then},
            makes_graph=torch.is_grad_enabled(),
            leaves=self._leaves,
            problem=self.problem,
            at_start=self._watch.at_start,
            rebound={
                key for key in self._watch.at_start if tensors.storage_key(reached[key].live) != reached[key].storage
            },
            writes=self._watch.writes,
            may_recompute=self._may_recompute,
            judge=KernelJudge(self._snapshot, is_for_program=True),
        )

    def _before(self, number: Any, names: dict[int, str | None], arriving: Gradients) -> None:
        if self.real_pass is None:
            self.real_pass = self._new_pass()
            if self.real_pass.makes_graph:
                self.problem = Refusal.SECOND_ORDER()
            self._on_start(self)
            if autograd.are_unreadable(each for each in arriving if each is not None):
                self.real_pass.is_unreadable, self.real_pass.problem = True, Refusal.CONTEXT(context="vmap or a tracer")
                return
            if self.since_call:
                self._read_state(self.real_pass, self.since_call)
        real_pass = self.real_pass
        real_pass.running += 1
        for index, name in names.items():
            if (total := arriving[index]) is None:
                continue
            if name in real_pass.heard:
                real_pass.gradients[name] = subclasses.copy_of(total)
            if name and total.requires_grad:
                real_pass.differentiable.add(name)
            internal = real_pass.internal.pop((number, index), None)
            if internal is not None and torch.allclose(total, internal, rtol=0, atol=0, equal_nan=True):
                continue
            if name is None:
                real_pass.problem = Refusal.MODIFIED_VIEW()
            else:
                real_pass.cotangents[name] = (
                    subclasses.copy_of(total) if internal is None else total.detach() - internal
                )

    def _read_state(self, real_pass: BackwardPass, since_call: SinceCall) -> None:
        has_hooks = any(autograd.hooks_of(each.live) for each in self._snapshot.tensors.values())
        is_shared = has_hooks or self._may_recompute or any(each() for each in self._listeners.values())
        real_pass.state_change = StateChange(since_call.read(), is_shared=is_shared)
        try:
            real_pass.later_state = since_call.later_state(real_pass.state_change.before)
        except CannotRepeat as refusal:
            real_pass.problem = refusal.reason

    def _after_last(self, *_: Gradients) -> None:
        if self.real_pass and self.real_pass.state_change and self.since_call:
            self.real_pass.state_change.after = self.since_call.read_frozen(self.real_pass.state_change.before)

    def _before_kernels(self, _: Gradients) -> None:
        self._recording.enter_context(taps.collecting(self.real_pass.judge if self.real_pass else None))

    def _after_kernels(self, *_: Gradients) -> None:
        self._recording.close()

    def _before_nested_pass(self, _: Gradients) -> None:
        """Hook the weights, to which reentrant checkpointing sends gradients in a nested pass outside this graph."""
        for key, each in self._snapshot.tensors.items():
            if each.requires_grad and each.live.requires_grad:
                # The program's own hooks would come first, and a tensor with a history passes its gradient on.
                can_record = each.is_leaf and not autograd.hooks_of(each.live)
                self._nested.enter_context(
                    each.live.register_hook(
                        functools.partial(self._run_hook, functools.partial(self._on_nested_gradient, key, can_record))
                    )
                )

    def _on_nested_gradient(self, key: int, can_record: bool, gradient: torch.Tensor) -> None:
        if self.real_pass and can_record:
            self.real_pass.add(self.real_pass.gradients, {0: key}, (gradient,))
        elif self.real_pass:
            self.real_pass.problem = Refusal.EAGER_CHECKPOINT()

    def _after_nested_pass(self, *_: Gradients) -> None:
        self._nested.close()

    def _before_writes(self, names: dict[int, str | None], has_own_pass: bool, arriving: Gradients) -> None:
        if self._watch:
            self._watch.enter_node(names, arriving, has_own_pass)

    def _after_writes(self, *_: Gradients) -> None:
        if self._watch:
            self._watch.leave_node()

    def _after(self, inner: dict[int, Any], outer: dict[int, Key], leaving: Gradients, _: Gradients) -> None:
        if self.real_pass is None:
            return
        self.real_pass.running -= 1
        self.real_pass.add(self.real_pass.internal, inner, leaving)
        self.real_pass.add(self.real_pass.gradients, outer, leaving)
