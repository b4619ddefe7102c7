"""The answer to every trial so far, on disk. Reduction is deterministic, so replaying these answers resumes it."""

import contextlib

from torchverdict.experiments.symptom import Result, Tried
from torchverdict.rundir import codec
from torchverdict.rundir.directory import JOURNAL, RunDirectory


class Journal:
    def __init__(self, directory: RunDirectory | None = None, topic: str = "") -> None:
        """Answers hold for one `topic`: the same question, with the same torch."""
        self._directory, self._topic = directory, topic
        self._answers: dict[str, Tried] = {}
        # Those that this reduction has needed, in this process or an earlier one.
        self._used: set[str] = set()
        for entry in directory.logged(JOURNAL, topic) if directory else ():
            with contextlib.suppress(ValueError, TypeError):  # a damaged answer is asked for again
                key, answer = entry
                self._answers[key] = codec.typed(Tried, answer, "answer")

    @property
    def trials(self) -> int:
        return len(self._used)

    def get(self, key: str) -> Tried | None:
        if key in self._answers:
            self._used.add(key)
        return self._answers.get(key)

    def add(self, key: str, answer: Tried, is_final: bool = True) -> None:
        self._answers[key] = answer
        self._used.add(key)
        if self._directory and is_final and answer.result is not Result.TIMEOUT:
            self._directory.log(JOURNAL, self._topic, [key, codec.plain(answer)])
