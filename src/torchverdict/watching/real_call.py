"""The program's own compiled call or backward pass, which is made exactly once whatever happens around it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from torchverdict.checking.runs.twins import Role, graph_log, role
from torchverdict.checking.state.signals import signals
from torchverdict.compat.compiler import generators
from torchverdict.compat.redirect import Call
from torchverdict.context import holding


@dataclass
class RealCall:
    """The program's own call, which is made at most once.

    Calling this object makes the call if that has not happened yet, and returns or raises what the call did.
    """

    function: Call
    is_backward: bool = False
    is_made: bool = False
    result: Any = None
    error: Exception | None = None
    graphs: list[int] = field(default_factory=list)
    generator_states: generators.States = field(default_factory=list)
    # Whether one of the program's signal handlers ran during the call, and whether `error` is a handler's.
    had_signal: bool = False
    was_interrupted: bool = False

    def take_signals(self) -> None:
        """Run the signal handlers that were held back. If one raises, so does the call, before it has begun."""
        try:
            signals.run_waiting()
        except Exception as error:
            if not signals.raised(error):
                raise
            self.is_made, self.error, self.was_interrupted = True, error, True

    def make(self) -> None:
        handled = signals.handled
        if not self.is_made:
            self.take_signals()
        if self.is_made:
            return
        with contextlib.ExitStack() as stack:
            # A compiled call inside a backward pass is a call of its own.
            if not self.is_backward:
                stack.enter_context(holding(role, Role.REAL_CALL))
                stack.enter_context(holding(graph_log, self.graphs))
                stack.enter_context(generators.noting(self.generator_states))
            stack.enter_context(signals.released())
            self.is_made = True
            try:
                self.result = self.function()
            except Exception as error:
                self.error = error
        self.had_signal, self.was_interrupted = signals.handled != handled, signals.raised(self.error)

    def __call__(self, /, *_: Any, **__: Any) -> Any:
        self.make()
        if self.error is not None:
            raise self.error
        return self.result
