"""The call that a finding is about, as it happens again, with the means to repeat it in other ways."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from torchverdict.candidates.candidate import Candidate
from torchverdict.candidates.recipes import Recipe, Variant
from torchverdict.checking.backward import compare_retry, judge_retry
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.comparison.compare import Comparison
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.retry import retried
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.checking.runs.twins import Twin
from torchverdict.compat.capture import provenance
from torchverdict.compat.compiler import inductor, passes, taps
from torchverdict.experiments.answers import Symptom, Tried
from torchverdict.experiments.trials import answer_from
from torchverdict.graphs import cotangents
from torchverdict.graphs.capture import graph_runs
from torchverdict.graphs.program import Program
from torchverdict.judge.reference.precision import is_narrow
from torchverdict.processes import forks
from torchverdict.results import Finding, Sign, Source
from torchverdict.user_code import describe_error, is_user_file
from torchverdict.watching.findings import finding_of

_MOST_REASONS = 2


@dataclass
class Call:
    """A finding's call during a rerun, which experiments repeat with other builds."""

    finding: Finding
    check: CheckedCall
    real_pass: BackwardPass | None
    outcome: Outcome
    progress: Callable[[str], None]
    # Receives the partial result to keep if the work is interrupted.
    so_far: Callable[[Any], None] = lambda _: None
    # Formats a source location as the report will show it.
    place: Callable[[Source], str] = str
    # The reason for each experiment that gave no result.
    unanswered: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        why = "; ".join(list(dict.fromkeys(self.unanswered))[:_MOST_REASONS])
        if not why:
            return []
        return [f"{len(self.unanswered)} of the experiments gave no result, so this may be less exact: {why}."]

    @property
    def symptom(self) -> Symptom:
        # Memory corruption that gives wrong values in one run may crash another.
        return Symptom.of(self.finding).widened({Sign.VALUES, Sign.FORM, Sign.CRASH})

    @property
    def device(self) -> str:
        return next((each.device.type for each in self.check.tape.storages if each.device.type != "cpu"), "cpu")

    @property
    def has_narrow_floats(self) -> bool:
        return any(is_narrow(storage.dtype) for storage in self.check.tape.storages)

    def variant(self, recipe: Recipe | None) -> Variant:
        """Return a build that has eager mode's random numbers, which are the same in every build."""
        return Variant(self.check.drew_other_numbers, recipe=recipe)

    def compare(self, variant: Variant, sink: taps.Sink | None = None) -> Comparison:
        """Line up the two sides in another build, up to the finding's phase. Raises what the compiled side raises."""
        return compare_retry(retried(self.check, variant, sink), self.real_pass)

    def attempts(self, recipes: Iterable[Recipe]) -> Iterator[Tried]:
        """Yield, for each recipe, whether the whole call still has the bug when its graphs are built from it."""
        retries = (functools.partial(retried, self.check, self.variant(recipe)) for recipe in recipes)
        works = (functools.partial(self._judge, retry) for retry in retries)
        return (answer_from(tried, self.symptom, self.unanswered) for tried in forks.each(works))

    def attempt_without_history(self) -> Tried:
        """Try the call with Dynamo tracing the function anew, and eager mode running its graphs."""

        def retry() -> CheckedCall:
            fresh = torch.compile(self.check.eager_function, backend=lambda graph, _: graph.forward)
            return retried(self.check, None, compiled=fresh)

        return answer_from(forks.run(functools.partial(self._judge, retry)), self.symptom, self.unanswered)

    def _judge(self, retry: Callable[[], CheckedCall]) -> Tried:
        with passes.noting() as fired:
            outcome = judge_retry(retry(), self.real_pass)
        return Tried(
            *self.symptom.match(None if outcome.verdict.harmless else finding_of(outcome, "", {})), fired=fired
        )

    @cached_property
    def _graph_runs(self) -> list[Program]:
        return graph_runs(self.check, self.real_pass, may_trace=True)

    @property
    def graphs(self) -> list[inductor.Graph]:
        return list(dict.fromkeys(run.origin for run in self._graph_runs))

    @property
    def candidate(self) -> Candidate:
        return self.graphs[0].candidate if self.graphs else Candidate("unknown")

    @cached_property
    def programs(self) -> list[Program]:
        """A program for each run of a graph that can run alone, in order."""
        programs = []
        for run in self._graph_runs:
            try:
                programs.append(run.surveyed())
            except Exception as error:
                self.unanswered.append(f"a graph could not be run alone ({describe_error(error)})")
        return programs

    def suspects_in(self, program: Program) -> set[str]:
        """Return the names of the program's nodes in which an earlier analysis, or else the check, found the fault."""
        if (culprit := next(iter(self.finding.culprits), None)) is None:
            return set()
        placed = {
            each.name
            for each in program.units
            if provenance.source_of(each, self.finding.called_from) == culprit.source
        }
        # The nodes of a saved case are traced again, and may get other names.
        named = set(culprit.nodes) & set(program.names)
        return named if culprit.source is None or named & placed else placed

    def programs_with_own_cotangents(self) -> Iterator[tuple[int, Program]]:
        """Yield the programs with their real cotangents, each with its index in `programs`.

        Each costs an eager step.
        """
        for number, program in enumerate(self.programs):
            try:
                if program.cotangents:
                    yield number, cotangents.traced_back(program)
            except RuntimeError as error:
                self.unanswered.append(f"a graph's backward pass could not be run alone ({describe_error(error)})")

    def user_functions(self) -> list[Source]:
        """Return where each user function that the call runs is defined, the most deeply nested first."""
        depths: dict[Source, int] = {}
        depth = 0

        def note(frame: FrameType, event: str, _: Any) -> None:
            nonlocal depth
            depth += {"call": 1, "return": -1}.get(event, 0)
            if event == "call" and is_user_file(frame.f_code.co_filename):
                depths.setdefault(Source(frame.f_code.co_filename, frame.f_code.co_firstlineno), depth)

        def profiled(*args: Any, **kwargs: Any) -> None:
            before = sys.getprofile()
            sys.setprofile(note)
            try:
                self.check.eager_function(*args, **kwargs)
            finally:
                sys.setprofile(before)

        Twin(self.check.snapshot, []).call(profiled)
        return sorted(depths, key=lambda source: -depths[source])
