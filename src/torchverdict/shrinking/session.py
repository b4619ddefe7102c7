"""One reduction, from the call that has the bug to the last checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchverdict.errors import TorchVerdictError
from torchverdict.internals import settings
from torchverdict.internals.recipes import INDUCTOR, Level, Recipe
from torchverdict.lab import tracing
from torchverdict.lab.call import Call
from torchverdict.lab.culprits import Search
from torchverdict.lab.program import Program
from torchverdict.lab.stakeout import Stakeout
from torchverdict.lab.trials import Bench, Job
from torchverdict.leads import Reduction
from torchverdict.minification.checkpoints import Checkpoints
from torchverdict.minification.journal import Answer, Journal
from torchverdict.minification.reducer import Reducer
from torchverdict.results import Repro, Sign
from torchverdict.rundir.directory import RunDirectory
from torchverdict.shrinking.function_text import Unprintable
from torchverdict.shrinking.passes import PASSES
from torchverdict.shrinking.script_text import Staging, script_text
from torchverdict.shrinking.sketch import Sketch
from torchverdict.trials import Result, Symptom, sign_of
from torchverdict.user_code import describe_error

# Calls of one compiled program, to see whether a bug comes and goes.
_CALLS_FOR_RATE, _CALLS_FOR_RARE = 4, 24
_MOST_REPEATS = 100


class Shrinker(Stakeout):
    """Hands in why no repro could be made from a graph, or None if one was."""

    always_defers = True

    def look_into(self, call: Call) -> Any:
        assert self.brief.reduction is not None
        if not (call.outcome.verdict.harmless or self.brief.reduction.strict):
            return "it is in Dynamo, before any graph"
        try:
            return _Session(call, self.brief.reduction).run()
        except Unprintable as problem:
            return str(problem)
        except TorchVerdictError:
            raise
        except Exception as error:
            if os.environ.get("TORCHVERDICT_DEBUG"):
                raise
            return f"torchverdict failed with {describe_error(error)}"


class _Session:
    def __init__(self, call: Call, task: Reduction) -> None:
        self._call, self._task = call, task
        directory = RunDirectory(task.directory)
        self._journal = Journal(directory, task.topic)
        self._checkpoints = Checkpoints(directory, task.topic, task.started, call.progress)
        symptom = Symptom.of(call.finding, task.strict).widened({Sign.VALUES, Sign.FORM})
        self._bench = Bench(symptom, self._journal, fork=task.isolate)
        self._bench.may_go_scalar = not task.only_real_builds
        # The cache is this process's own. It spares the trials that change only values a whole compile.
        self._bench.shortcut = Recipe(settings=((f"{INDUCTOR}fx_graph_cache", True),))
        self._level, self._rate = Level.KERNELS, 1.0
        self._staging = Staging(tuple(settings.setup_statements()), task.strict)
        self._original: dict[str, Any] = {}
        self._answer = Answer(Result.SAME_BUG)

    def run(self) -> str | None:
        if (program := self._start()) is None:
            return "no graph has it when compiled alone"
        options = {INDUCTOR + name: value for name, value in program.origin.settings.items()}
        changes = settings.named_changes() | options
        self._original = {name: value for name, value in changes.items() if value != settings.default_of(name)}
        program = program.keeping(program.names)
        wanted = self._original | {f"{INDUCTOR}fallback_random": True} if program.draws else self._original
        sketch = Sketch(program, wanted, self._call.finding.phase == "backward")
        if not self._confirm(sketch):
            return "no graph has it when compiled alone"
        reducer = Reducer(sketch, self._fingerprint, self._test, Journal(), self._improved)
        best = reducer.run(PASSES)
        nearest = min(reducer.near_misses, key=lambda each: each.distance, default=None)
        needs = list(dict.fromkeys(each.needs for each in sorted(reducer.near_misses, key=lambda x: x.distance)))
        passing = script_text(nearest.case, self._answer.difference, self._staging)[0] if nearest else None
        self._save(best, Repro(finished=True, depends_on=needs, nearest_passing=passing))
        return None

    def _start(self) -> Program | None:
        call = self._call
        search = Search(self._bench, call.progress)
        programs = [each.offloaded(self._task.offload) for each in call.programs]
        culprits = call.finding.analysis.culprits if call.finding.analysis else []
        for culprit in culprits[:1]:
            known = [each for number, each in enumerate(programs) if number == culprit.graph_run]
            if known and (part := search.part_around(known[0], set(culprit.nodes))):
                return part
        traced = functools.cache(lambda: tracing.start_tracing(call)())
        for program in programs:
            if part := search.failing_part(program, functools.partial(tracing.suspects_from, call, traced)):
                return part
        call.progress("it does not show in one call; trying whether it comes and goes")
        self._bench.calls = _CALLS_FOR_RARE
        return next((each for each in programs if self._bench.attempt(each, Recipe()).fails), None)

    def _confirm(self, sketch: Sketch) -> bool:
        """Saves the first checkpoint, and fixes what counts as the same bug from here on."""
        calls = max(self._bench.calls, _CALLS_FOR_RATE)
        (tried,) = self._bench.run([dataclasses.replace(self._job(sketch), calls=calls, counts_all=True)])
        if not tried.fails:
            return False
        self._rate = tried.rate
        if self._rate < 1:
            self._bench.calls = min(_MOST_REPEATS, math.ceil(8 / self._rate))
            self._staging = dataclasses.replace(self._staging, repeats=self._bench.calls)
        sign = sign_of(tried.difference)
        # Wrong values may come of a wrong dtype further up, which shows by itself once the rest is cut.
        signs = {sign, Sign.FORM} if sign is Sign.VALUES else {sign}
        self._bench.symptom = dataclasses.replace(self._bench.symptom, signs=frozenset(signs))
        self._improved(sketch, Answer(tried.result, tried.difference))
        if not self._task.only_real_builds and not self._task.strict:
            self._level = Search(self._bench, self._call.progress).first_failing_level(sketch.program)
        return True

    def _job(self, sketch: Sketch) -> Job:
        defaults = {name: settings.default_of(name) for name in self._original if name not in sketch.settings}
        recipe = Recipe(self._level, tuple((defaults | sketch.settings).items()))
        return Job(sketch.program, recipe, self._bench.calls, from_sum=sketch.from_sum)

    def _fingerprint(self, sketch: Sketch) -> str:
        return self._job(sketch).fingerprint()

    def _test(self, sketches: Iterable[Sketch]) -> Iterator[Answer]:
        return (Answer(tried.result, tried.difference) for tried in self._bench.run(map(self._job, sketches)))

    def _improved(self, sketch: Sketch, answer: Answer) -> None:
        self._answer = answer
        self._save(sketch, Repro())

    def _save(self, sketch: Sketch, repro: Repro) -> None:
        difference = self._answer.difference
        repro.ops, repro.largest_input = len(sketch.program.units), sketch.largest_input
        repro.trials, repro.rate = self._journal.trials, self._rate
        repro.sign = sign_of(difference)
        machine = torch.cuda.get_device_name() if self._call.device == "cuda" else f"{platform.machine()} CPU"
        found = f"Fails with torch {torch.__version__} on {machine} ({torch.backends.cpu.get_cpu_capability()})."
        comments = (found, *([f"It depends on: {'; '.join(repro.depends_on)}."] if repro.depends_on else []))
        text, inputs = script_text(sketch, difference, self._staging, comments)
        self._checkpoints.save(text, inputs.data(), repro)
