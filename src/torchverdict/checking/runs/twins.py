"""One execution of a call, and what it left behind. The user's own call and its twins look alike from here."""

import contextlib
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.utils.checkpoint

from torchverdict.checking.runs import effects
from torchverdict.checking.runs.backward_pass import BackwardPass, Key, StateChange
from torchverdict.checking.runs.kernel_judge import KernelJudge
from torchverdict.checking.runs.same_draws import SameDraws
from torchverdict.checking.runs.write_watch import Writes, has_values
from torchverdict.checking.state.caches import Caches, uses_of
from torchverdict.checking.state.holders import Entries, Holder, Variable
from torchverdict.checking.state.modes import Modes
from torchverdict.checking.state.peers import Peers, sent_in
from torchverdict.checking.state.private_copy import PrivateCopy
from torchverdict.checking.state.quiet import quiet
from torchverdict.checking.state.signals import signals
from torchverdict.checking.state.since_call import read_all
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.compiler import taps
from torchverdict.compat.redirect import Call, never_traced, untraced
from torchverdict.compat.runtime import devices, dispatch, global_state, tensors
from torchverdict.compat.training import autograd, collectives, parallel
from torchverdict.context import holding
from torchverdict.errors import CannotRepeat, OutsideEffect
from torchverdict.judge.kernels.draws import GraphDraws
from torchverdict.reasons import Refusal
from torchverdict.tape import free_memory
from torchverdict.tape.disk_store import DiskStore
from torchverdict.tape.draws import DrawLog
from torchverdict.tape.recorder import Recorder
from torchverdict.user_code import describe_error, is_installed_file, is_own_file, is_user_file

# For each storage that the snapshot missed, its live bytes and a copy of them from when it was first seen.
Untracked = list[tuple[torch.Tensor, torch.Tensor]]
# What each graph of the compiled call drew.
Drawn = Sequence[list[GraphDraws]]


class Role(Enum):
    """What the thread is doing, which decides how a compiled function met on the way behaves."""

    PROGRAM = auto()
    REAL_CALL = auto()
    EAGER_TWIN = auto()
    RECORDED_TWIN = auto()
    COMPILED_TWIN = auto()


role: ContextVar[Role] = ContextVar("role", default=Role.PROGRAM)
# A dispatch mode around a whole compiled function would stop Dynamo, so it goes around each graph.
around_graphs: ContextVar[DrawLog | None] = ContextVar("around_graphs", default=None)
# The number of each graph that runs is appended to this list.
graph_log: ContextVar[list[int] | None] = ContextVar("graph_log", default=None)


@dataclass
class CompiledCalls:
    """Which kinds of compiled function the twins of a comparison have met."""

    has_source: bool = False
    # A function with no source cannot run in eager mode, so the twins call it as it is.
    has_no_source: bool = False


compiled_calls: ContextVar[CompiledCalls | None] = ContextVar("compiled_calls", default=None)


class Run:
    """One execution of a call and what it left behind. The base class is the user's own call."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.result: Any = None
        self.error: Exception | None = None
        self.contents: dict[Holder, Entries] = {}
        self.modes_after: Modes | None = None
        self.switched: global_state.State = {}
        # Filled in by `observe`.
        self.tensors: dict[str, torch.Tensor] = {}
        self.made: list[Holder] = []
        self.iterators: dict[str, Iterator[Any]] = {}
        # By the id of an iterator that the call made, the items that were taken from it afterwards.
        self.taken: dict[int, list[Any]] = {}
        # By the id of a real tensor: its version before and after, and the number of hooks that the call added.
        self.new_versions: dict[int, tuple[int, int]] = {}
        self.new_hooks: dict[int, int] = {}
        # The call registered a hook on some tensor or node.
        self.made_hooks = False
        # The ids of the functions under `functools.lru_cache` whose caches the call used.
        self.used_caches: set[int] = set()
        # The judge of the kernels of the latest phase.
        self.judge = KernelJudge(snapshot, is_for_program=type(self) is Run)

    def call(self, function: Call) -> None:
        try:
            with taps.collecting(self.judge), self._noting_changes():
                self.result = function(*self.snapshot.args, **self.snapshot.kwargs)
            devices.wait()
        except Exception as error:
            self.error = error
        self.read_contents()

    @contextlib.contextmanager
    def _noting_changes(self) -> Iterator[None]:
        """Note what the call changes in torch and in autograd, even if it raises."""
        switches, hooks, marks = global_state.read(), autograd.hooks_so_far(), self._autograd_marks()
        uses = [(each, uses_of(each)) for each in self.snapshot.cached_functions]
        try:
            yield
        finally:
            self.switched, self.modes_after = global_state.changed_since(switches), Modes.current()
            self.used_caches = {id(each) for each, count in uses if uses_of(each) != count}
            self.made_hooks = autograd.hooks_so_far() != hooks
            for key, (version, count) in self._autograd_marks().items():
                if version is not None and (before := marks[key][0]) is not None and version != before:
                    self.new_versions[key] = before, version
                if count != marks[key][1]:
                    self.new_hooks[key] = count - marks[key][1]

    def _autograd_marks(self) -> dict[int, tuple[int | None, int]]:
        own = {key: self.stand_in(each.live) for key, each in self.snapshot.tensors.items() if each.copy}
        with dispatch.without_function_overrides():
            return {key: (autograd.version_of(each), len(autograd.own_hooks_of(each))) for key, each in own.items()}

    def read_contents(self) -> None:
        self.contents = {holder: holder.read() for holder in self.snapshot.contents}

    @property
    def sent(self) -> dict[str, torch.Tensor]:
        """The tensors that the run sent to other ranks, by name."""
        return sent_in(self.snapshot.exchanges)

    def stand_in(self, value: Any) -> Any:
        return value

    def original(self, value: Any) -> Any:
        return value


class Twin(Run):
    """The same call on a private copy of the state."""

    role = Role.EAGER_TWIN

    def __init__(
        self,
        snapshot: Snapshot,
        untracked: Untracked,
        drawn: Drawn = (),
        recorder: Recorder | None = None,
        caches: Caches = Caches.COPIED,
    ) -> None:
        super().__init__(snapshot)
        self.draws = SameDraws(list(drawn), recorder) if drawn else None
        # Whether the program's code ran in one of this twin's backward passes.
        self.ran_python = False
        self.has_recomputed = False
        # Autograd's saved tensors are offloaded to the host.
        self.offloads = False
        self.copy = PrivateCopy(snapshot, Caches.REAL if self.role is Role.COMPILED_TWIN else caches)
        # Tensors that the call reaches by a route that the snapshot cannot follow. Twins work on the real ones.
        self.untracked = untracked
        self.peers = Peers(snapshot.exchanges)
        # What the latest backward pass wrote to tensors, and changed in Python state.
        self.writes, self.state_change = Writes(), StateChange()

    @property
    def sent(self) -> dict[str, torch.Tensor]:
        return self.peers.sent

    def stand_in(self, value: Any) -> Any:
        return self.copy.stand_in(value)

    def original(self, value: Any) -> Any:
        return self.copy.original(value)

    def call(self, function: Call) -> None:
        args = [self.stand_in(value) for value in self.snapshot.args]
        kwargs = {name: self.stand_in(value) for name, value in self.snapshot.kwargs.items()}
        with self.isolated(), self.snapshot.modes.restored(), self.snapshot.function_modes.restored(), self._saving():
            try:
                switches = global_state.as_in(self.snapshot.switches)
                with self._without_wrappers(), self._observed(), switches, self._noting_changes(), self._guarded():
                    self.result = self._in_own_context(function, args, kwargs)
                devices.wait()
            except SystemExit:
                raise OutsideEffect(Refusal.EFFECT(action="calls sys.exit", source=None)) from None
            except Exception as error:
                self.copy.refuse_if_caused_by_stand_in(error)
                self.error = error
        self.contents = self.copy.contents

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        if not self.offloads:
            return contextlib.nullcontext()
        held = {tensors.storage_key(self.stand_in(each.live)) for each in self.snapshot.tensors.values() if each.copy}
        return autograd.saving_on_host(lambda each: not tensors.is_dense(each) or tensors.storage_key(each) in held)

    def _in_own_context(self, function: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function in a copy of the context, since a variable that it sets could not be made unset again."""
        context = copy_context()
        try:
            return context.run(function, *args, **kwargs)
        finally:
            # Tracked variables are copied out, to be compared and then restored like any other state.
            for holder in self.snapshot.contents:
                if isinstance(holder, Variable) and holder.target in context:
                    holder.target.set(context[holder.target])

    @contextlib.contextmanager
    def _without_wrappers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if wrappers := self.snapshot.replicated:
                stack.enter_context(parallel.as_plain_modules([each for each, shares in wrappers.items() if shares]))
            if self.snapshot.has_sharded_modules:
                stack.enter_context(parallel.refusing_fsdp(CannotRepeat(Refusal.WRAPPER(wrapper="FSDP"))))
            yield

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Run more of the program's code, from the state that the call left and in its modes."""
        with self.isolated(), self.snapshot.modes.restored(), self._guarded():
            yield

    def take_items(self, iterator: Iterator[Any], most: int) -> None:
        """Use up an iterator that the call has made. An error that ends it counts as its last item."""
        items = self.taken[id(iterator)] = []
        with self.again(), self._observed():
            try:
                items += itertools.islice(iterator, most)
            except Exception as error:
                items.append(describe_error(error))

    def rebind(self, live: torch.Tensor, values: torch.Tensor) -> None:
        """Give the stand-in of `live` a new storage, as assigning to `.data` does. Its views keep the old one."""
        self.stand_in(live).data = self._own(values)

    def overwrite(self, live: torch.Tensor, values: torch.Tensor) -> None:
        """Copy these values into the stand-in of `live`, without autograd noticing."""
        values = values.clone()
        with self._observed():
            self.stand_in(live).data.copy_(values)

    def gradients(self, real_pass: BackwardPass) -> dict[Key, torch.Tensor]:
        """Repeat the user's backward pass on this twin, and return the gradients."""
        self.peers = Peers(real_pass.exchanges)
        names = [name for name in real_pass.cotangents if name in self.tensors and self.tensors[name].requires_grad]
        leaves = self._leaves(real_pass)
        if not names or not leaves:
            return {}
        # The real gradients were recorded before the inputs' hooks ran.
        self.copy.clear_hooks()
        outputs = [self.tensors[name] for name in names]
        cotangents = [self._own(real_pass.cotangents[name]) for name in names]
        directions = {key: self._own(each) for key, each in real_pass.directions.items() if key in leaves}
        if real_pass.directions:
            arriving = (each for each in zip(names, cotangents, strict=True) if each[0] in real_pass.differentiable)
            leaves |= {name: cotangent.requires_grad_() for name, cotangent in arriving}
        if real_pass.later_state:
            self.copy.follow(real_pass.later_state, self.made)
        before = self.copy.contents_of_tensors()
        free_memory.make_way_for(leaves.values())
        with self.isolated(), self._observed(), self._noting_state(real_pass), self._guarded(), self._noting_python():
            if real_pass.directions:
                found = _double_backward(outputs, cotangents, leaves, directions)
            elif any(map(autograd.is_reentrant_checkpoint, autograd.nodes_behind(outputs))):
                found = self._accumulated(outputs, cotangents, leaves, real_pass.keeps_graph)
            else:
                found = torch.autograd.grad(
                    outputs, list(leaves.values()), cotangents, real_pass.keeps_graph, allow_unused=True
                )
        devices.wait()
        given = ((name, each) for name, each in zip(names, cotangents, strict=True) if has_values(each))
        clobbered = [name for name, each in given if not tensors.same_values(each, real_pass.cotangents[name])]
        self.writes = Writes(self.copy.written_since(before), clobbered)
        disk = DiskStore()
        return {key: self._set_aside(each, disk) for key, each in zip(leaves, found, strict=True) if each is not None}

    @contextlib.contextmanager
    def _noting_state(self, real_pass: BackwardPass) -> Iterator[None]:
        holders = (self.snapshot.contents, self.made) if real_pass.state_change else ((), ())
        before = read_all(*holders)
        yield
        self.state_change = StateChange(before, read_all(*holders))

    @contextlib.contextmanager
    def _noting_python(self) -> Iterator[None]:
        """Note whether the backward pass calls the program's code, as it does for a hook or a custom Function."""
        watching = sys.getprofile()

        def on_event(frame: types.FrameType, event: Any, argument: Any) -> None:
            self.ran_python |= event == "call" and _is_program_file(frame.f_code.co_filename)
            self.has_recomputed |= frame.f_code.co_filename == torch.utils.checkpoint.__file__
            watching(frame, event, argument)  # type: ignore[misc]

        if self.role is not Role.EAGER_TWIN:
            yield
            return
        sys.setprofile(never_traced(on_event))
        try:
            yield
        finally:
            sys.setprofile(watching)

    def _leaves(self, real_pass: BackwardPass) -> dict[Key, torch.Tensor]:
        found: dict[Key, torch.Tensor] = {key: self.stand_in(leaf) for key, leaf in real_pass.leaves.items()}
        found.update(self.copy.leaves.items())
        found.update((name, self.tensors[name]) for name in sorted(real_pass.heard) if name in self.tensors)
        return {key: leaf for key, leaf in found.items() if leaf.requires_grad and key not in real_pass.not_wanted}

    def _own(self, cotangent: torch.Tensor) -> torch.Tensor:
        return subclasses.copy_of(cotangent)

    def _accumulated(
        self, outputs: list[torch.Tensor], cotangents: list[torch.Tensor], leaves: dict[Key, torch.Tensor], keep: bool
    ) -> tuple[torch.Tensor | None, ...]:
        """Compute the gradients with `backward`, which reentrant checkpointing needs, and then restore `.grad`.

        Unlike `grad`, it writes to every leaf that it reaches, so each of them must be a stand-in.
        """
        if not leaves.keys() <= self.copy.leaves.keys() or self.untracked:
            raise CannotRepeat(Refusal.UNCOPIED_CHECKPOINT())
        earlier = [(leaf, leaf.grad) for leaf in self.copy.leaves.values()]
        try:
            for leaf, _ in earlier:
                leaf.grad = None
            torch.autograd.backward(outputs, cotangents, keep)
            return tuple(leaf.grad for leaf in leaves.values())
        finally:
            for leaf, gradient in earlier:
                leaf.grad = gradient

    def _set_aside(self, gradient: torch.Tensor, disk: DiskStore) -> torch.Tensor:
        return disk.offload(gradient)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        current = [live.clone() for live, _ in self.untracked]
        try:
            with (
                signals.kept_from_twin(),
                holding(role, self.role),
                taps.collecting(None),
                self.copy.entered(),
                quiet(self.copy.muted),
                dispatch.without_modes(),
                autograd.without_saved_tensor_hooks(),
                autograd.without_compiled_autograd(),
                autograd.on_this_thread(),
                autograd.unprofiled(),
                collectives.intercepting(self.peers.answer),
                effects.forbidden(),
                signals.interruptible(),
            ):
                yield
        finally:
            current += [first for _, first in self.untracked[len(current) :]]
            for (live, _), before in zip(self.untracked, current, strict=True):
                if not tensors.same_bytes(live, before):
                    live.copy_(before)

    def _observed(self) -> contextlib.AbstractContextManager[Any]:
        return self.draws.giving() if self.draws else contextlib.nullcontext()

    def _guarded(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that stops calls with an effect, or one that does nothing for a compiled twin.

        A compiled twin runs only Python that the eager ones got through, and watching its calls slows compilation.
        """
        return contextlib.nullcontext() if self.role is Role.COMPILED_TWIN else effects.watching_calls()


@functools.cache
@untraced
def _is_program_file(file: str) -> bool:
    is_library = is_installed_file(file) and not (file.startswith(torch.__path__[0] + os.sep) or is_own_file(file))
    return is_library or is_user_file(file)


def _double_backward(
    outputs: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    leaves: dict[Key, torch.Tensor],
    directions: dict[Key, torch.Tensor],
) -> tuple[torch.Tensor | None, ...]:
    """Run a backward pass from both the results and their gradients, as a gradient penalty does."""
    inputs = [leaves[key] for key in directions]
    first = torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)
    starts = [(output, cotangent.detach()) for output, cotangent in zip(outputs, cotangents, strict=True)]
    starts += [(each, along) for each, along in zip(first, directions.values(), strict=True) if each is not None]
    roots, arriving = zip(*(each for each in starts if each[0].requires_grad), strict=True)
    return torch.autograd.grad(roots, list(leaves.values()), arriving, allow_unused=True)


class RecordedTwin(Twin):
    """A twin that writes the tape.

    A plain twin normally gives eager mode's values, because a dispatch mode can change their bits.
    """

    role = Role.RECORDED_TWIN

    def __init__(
        self, snapshot: Snapshot, recorder: Recorder, drawn: Drawn = (), caches: Caches = Caches.COPIED
    ) -> None:
        self.recorder = recorder
        self.tape = self.recorder.tape
        Twin.__init__(self, snapshot, recorder.untracked, drawn, recorder, caches)
        self.recorder.python_has_read = snapshot.uses_numpy
        for reached in snapshot.tensors.values():
            if reached.copy is not None:
                self.recorder.declare(self.stand_in(reached.live), reached.copy.data)
            elif subclasses.is_sparse(reached.live):
                self.recorder.given(self.stand_in(reached.live))

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        with self.recorder.recording(), Twin._observed(self):
            yield

    def _own(self, cotangent: torch.Tensor) -> torch.Tensor:
        self.recorder.given(copy := subclasses.copy_of(cotangent))
        return copy

    def _set_aside(self, gradient: torch.Tensor, disk: DiskStore) -> torch.Tensor:
        """Keep the gradient in memory, because the tape identifies it by its storage."""
        return gradient
