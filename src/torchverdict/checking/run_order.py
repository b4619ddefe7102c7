"""Runs both sides of a call, in whichever order the call allows."""

import contextlib
import functools
from typing import Any

import torch

from torchverdict.checking.call import CheckedCall
from torchverdict.checking.state import peers
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call
from torchverdict.compat.training import autograd, collectives
from torchverdict.compat.training.parallel import Shards
from torchverdict.errors import CannotRepeat, NoRoom, NotNow
from torchverdict.judge.judged_graphs import JudgedGraphs
from torchverdict.reasons import Refusal


class RunOrder:
    """Runs the two sides of a call in order.

    Eager mode goes first, so that a crash can be blamed on one side, unless it needs data from other ranks.
    """

    def __init__(
        self,
        compiled: dynamo.Compiled,
        real: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        judged_graphs: JudgedGraphs,
    ) -> None:
        if context := dynamo.untraceable_context():
            raise NotNow(Refusal.CONTEXT(context=context))
        if refusal := compiled.refusal(args, kwargs):
            raise CannotRepeat(refusal)
        if graph := autograd.compiled_pass(compiled.subject):
            if autograd.calls_hooks(graph):
                raise CannotRepeat(Refusal.COMPILED_HOOKS())
            # The compiled graph empties the list of its inputs, to free them early.
            real, args = functools.partial(_with_own_list, real), (list(args[0]), *args[1:])
        self._shards = Shards.of(compiled.subject, args)
        with self._shards.as_plain() if self._shards else contextlib.nullcontext():
            snapshot = Snapshot(compiled.subject, args, kwargs)
        self.check = CheckedCall(snapshot, compiled.eager, real, judged_graphs, retraced=compiled.retraced)
        self.eager_went_first = False

    def run_eager_first(self) -> None:
        """Run the eager twins before the real call, unless they need data from other ranks. Raises CannotRepeat."""
        if self._shards is None and not self.check.snapshot.replicated:
            with contextlib.suppress(peers.Communicates):  # `catch_up` then runs the twins
                self.check.run_eager()
                if any(isinstance(each.error, torch.OutOfMemoryError) for each in self.check.eager.twins):
                    raise NoRoom(Refusal.NO_MEMORY())
                self.eager_went_first = True

    def run_compiled(self, function: Call) -> None:
        with contextlib.ExitStack() as stack:
            if not self.eager_went_first:
                recording = functools.partial(peers.record, self.check.snapshot.exchanges)
                stack.enter_context(collectives.intercepting(recording))
            if self._shards:
                stack.enter_context(self._shards.gathering())
            self.check.run_compiled(function)

    def catch_up(self) -> None:
        """Run the eager twins after the real call, if they could not go first. Raises CannotRepeat."""
        if self.eager_went_first:
            return
        if self._shards:
            self.check.snapshot.adopt_gathered(self._shards.aliases)
            with self._shards.as_plain():
                self.check.real.read_contents()
        self.check.run_eager(after_real_call=True)


def _with_own_list(function: Call, inputs: list[Any], *others: Any) -> Any:
    return function(list(inputs), *others)
