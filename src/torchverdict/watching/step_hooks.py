"""Hooks on the step of every eager optimizer, which are there only while they are needed."""

import contextlib
from collections.abc import Callable, Iterator

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Hook = Callable[..., None]


class StepHooks:
    """A pair of global optimizer step hooks, registered only when `are_needed` says so."""

    def __init__(self, are_needed: Callable[[], object], before: Hook, after: Hook = lambda *_: None) -> None:
        self._are_needed, self._before, self._after = are_needed, before, after
        self._handles: list[RemovableHandle] = []
        self._is_paused = False

    def add_if_needed(self) -> None:
        if self._are_needed() and not (self._handles or self._is_paused):
            self._handles = [
                register_optimizer_step_pre_hook(self._before),
                register_optimizer_step_post_hook(self._after),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Remove the hooks for the block, since Dynamo would trace them if it compiles an optimizer."""
        self.remove()
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            self.add_if_needed()
