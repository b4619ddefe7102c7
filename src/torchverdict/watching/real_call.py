"""The program's own compiled call or backward pass, which is made exactly once whatever happens around it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from torchverdict.checking.runs.twins import Role, graph_log, role
from torchverdict.checking.state.signals import signals
from torchverdict.compat.redirect import Call
from torchverdict.context import holding


@dataclass
class RealCall:
    """Calling it makes the call if that has not happened yet, and returns or raises what the call did."""

    function: Call
    is_backward: bool = False
    is_made: bool = False
    result: Any = None
    error: Exception | None = None
    graphs: list[int] = field(default_factory=list)
    # A signal handler of the program's ran during it, and the error is a handler's.
    had_signal: bool = False
    was_interrupted: bool = False

    def make(self) -> None:
        if self.is_made:
            return
        handled = signals.handled
        with contextlib.ExitStack() as stack:
            # A compiled call inside a backward pass is a call of its own.
            if not self.is_backward:
                stack.enter_context(holding(role, Role.REAL_CALL))
                stack.enter_context(holding(graph_log, self.graphs))
            try:
                stack.enter_context(signals.released())
            except Exception as error:
                if not signals.raised(error):
                    raise
                self.is_made, self.error = True, error  # as if the signal had come at its very start
            else:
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
