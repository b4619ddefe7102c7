"""Notices when the program picks among scores, as with argmax, and tells the collectors that wait for that."""

import contextlib
import os
from collections.abc import Iterator

from torchverdict.checking.runs.twins import Role, role
from torchverdict.compat.runtime import devices, dispatch, tensors
from torchverdict.operators.choosing import WAYS, Choice, choice_by
from torchverdict.operators.rule import Arguments
from torchverdict.results import Source
from torchverdict.user_code import calling_line
from torchverdict.watching.collectors import Collectors, is_watching

# Each choice inside a call keeps a tensor of scores alive until the call has been judged.
_MOST_INSIDE = 4


class ChoiceListener:
    """Listens for the operators that pick among scores, in the program and in the eager twin of a checked call."""

    def __init__(self, collectors: Collectors) -> None:
        self._collectors, self._process = collectors, 0
        # The choices that the eager twin of the current call has made.
        self._inside: list[tuple[Choice, Source | None]] | None = None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return dispatch.overhearing(WAYS, self._on_operator)

    @contextlib.contextmanager
    def around_check(self) -> Iterator[None]:
        """Collect the choices that are made inside a checked call, and report them once it has been judged.

        A model that returns its loss beside its logits picks among them before they are compared.
        """
        made = self._inside = []
        self._process = os.getpid()
        try:
            yield
        finally:
            self._inside = None
        for choice, source in made:
            for collector in self._collectors.open:
                collector.choices.saw(choice, source)

    def _on_operator(self, op: dispatch.Operator, given: Arguments) -> None:
        inside = self._inside if role.get() is Role.EAGER_TWIN else None
        logs = [each.choices for each in self._collectors.open if each.choices.is_waiting]
        # Measuring a difference takes an argmax too.
        is_programs = role.get() is Role.PROGRAM and not is_watching.get()
        is_wanted = len(inside) < _MOST_INSIDE if inside is not None else logs and is_programs
        if not is_wanted or os.getpid() != self._process:
            return
        with self._collectors.guarded():
            if not tensors.is_dense(given["self"]) or dispatch.is_faking() or devices.is_capturing():
                return
            choice, source = choice_by(op, given), calling_line()
            if inside is not None:
                inside.append((choice, source))
            else:
                for log in logs:
                    log.saw(choice, source)
