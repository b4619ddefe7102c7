"""Reduces the program's own source, for bugs that no graph holds: guards, call history, Python's semantics."""

import ast
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator

from torchverdict.candidates.recipes import Level
from torchverdict.experiments.answers import Journal, Result, Symptom, Tried, sign_of
from torchverdict.experiments.tasks import verifying
from torchverdict.processes.rerun import Rerun, Reruns
from torchverdict.processes.worker import Task
from torchverdict.reduction.checkpoints import Checkpoints, Request
from torchverdict.reduction.reducer import Reducer
from torchverdict.reduction.source import harness, passes, single_file
from torchverdict.reduction.source.file_guard import FileGuard
from torchverdict.results import Finding, Report, Repro, Sign, Stop

_EAGER_RANDOM = "import torch._inductor.config\ntorch._inductor.config.fallback_random = True"
_MOST_HARNESSES = 40
_FEWEST_SECONDS, _TIMEOUT_FACTOR = 60.0, 10
_ENDINGS = {Sign.ERROR: Stop.EXCEPTION, Sign.CRASH: Stop.CRASH}


class SourceReduction:
    """Gathers the user's program into one file, and shrinks that for as long as it has the bug."""

    def __init__(
        self, path: str, report: Report, finding: Finding, request: Request, reruns: Reruns, saved: Checkpoints
    ) -> None:
        self._path, self._report, self._finding, self._request = path, report, finding, request
        self._reruns, self._journal, self._checkpoints = reruns, Journal(request.directory, request.topic), saved
        self._symptom = Symptom.of(finding, request.options.strict_accuracy)
        self._level = Level.KERNELS
        self._seconds: float | None = None
        self._guard: FileGuard | None = None

    def run(self) -> bool:
        """Reduce the source and save the repro. Return False if no single file could be made to show the bug."""
        if (start := self._start()) is None:
            return False
        (answer,) = self._test([start])
        self._save(start, answer)
        log = self._reruns.scratch / "changed-files"
        self._run(None, start, compiling=False, guard=FileGuard(log, is_whole_program=True))
        self._guard = FileGuard(log, is_whole_program=False)
        if not (self._request.only_real_builds or self._request.options.strict_accuracy):
            # Trials that stop at the stage that has the bug are quicker, and cannot slide to a bug of a later one.
            for self._level in (Level.DYNAMO, Level.AOT, Level.PASSES, Level.KERNELS):
                if next(self._test([start])).fails:
                    break
        best = Reducer(start, self._test, self._save).run(passes.PASSES, to_fixed_point=False)
        self._save(best, answer, finished=True)
        return True

    def _start(self) -> str | None:
        tree = single_file.gathered(self._report, self._path)
        if self._finding.drew_other_numbers and not self._request.options.strict_accuracy:
            futures = sum(getattr(each, "module", None) == "__future__" for each in tree.body)
            tree.body[futures:futures] = ast.parse(_EAGER_RANDOM).body
        checked = itertools.islice(harness.with_checks(tree, self._finding), _MOST_HARNESSES)
        fails_by_itself = self._report.ending.kind is Stop.ASSERTION or self._symptom.ends_the_call
        sources = itertools.chain([passes.unparse(tree)] if fails_by_itself else [], checked)
        return next((source for source in sources if next(self._test([source])).fails), None)

    def _test(self, sources: Iterable[str]) -> Iterator[Tried]:
        for source in sources:
            key = passes.fingerprint(f"{self._level} {source}")
            yield self._journal.ask(key, functools.partial(self._answer, source))

    def _run(self, task: Task | None, source: str, compiling: bool, guard: FileGuard | None) -> Rerun:
        edited, command = {self._path: source}, [self._path]
        return self._reruns.run(
            task, edited, command=command, compiling=compiling, seconds=self._seconds, prelude=guard
        )

    def _answer(self, source: str) -> Tried:
        plain = self._run(None, source, compiling=False, guard=self._guard)
        if plain.report.ending.kind is not Stop.FINISHED:
            return Tried(Result.TIMEOUT if plain.timed_out else Result.INVALID)
        task = verifying([], None if self._level is Level.KERNELS else self._level)
        rerun = self._run(task, source, compiling=True, guard=self._guard)
        if rerun.timed_out:
            return Tried(Result.TIMEOUT)
        self._seconds = max(self._seconds or _FEWEST_SECONDS, _TIMEOUT_FACTOR * rerun.seconds)
        report = rerun.report
        result, difference = self._symptom.match(
            next((x for x in report.findings if x.phase == self._symptom.phase), None)
        )
        ending = _ENDINGS.get(sign_of(difference), Stop.ASSERTION)
        # Two random streams would fail the assertion with or without the bug.
        is_random = not self._request.options.strict_accuracy and any(
            each.drew_other_numbers for each in report.findings
        )
        if result is Result.SAME_BUG and (report.ending.kind is not ending or is_random):
            return Tried(Result.INVALID)
        return Tried(result, difference)

    def _save(self, source: str, answer: Tried, finished: bool = False) -> None:
        sign = sign_of(answer.difference)
        repro = Repro(finished=finished, trials=self._journal.trials, sign=sign)
        if packages := _foreign_packages(source):
            repro.notes.append(f"Besides torch it needs {', '.join(packages)}.")
        self._checkpoints.save(source, {}, repro)


def _foreign_packages(source: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
    return sorted({name.partition(".")[0] for name in names} - {"", "torch", *sys.stdlib_module_names})
