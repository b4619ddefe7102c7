"""One reduction, from the call that has the bug to the last checkpoint."""

import dataclasses
import functools
import itertools
import math
import os
import platform
from typing import Any

import torch

from torchverdict.candidates.recipes import INDUCTOR, Level, Recipe
from torchverdict.compat.runtime import settings
from torchverdict.errors import TorchVerdictError
from torchverdict.experiments.answers import Journal, Result, Symptom, Tried, least_error_like, sign_of
from torchverdict.experiments.awaited import Experimenter
from torchverdict.experiments.call import Call
from torchverdict.experiments.culprits import Search
from torchverdict.experiments.trials import Job, Trials
from torchverdict.graphs import cotangents
from torchverdict.graphs.program import Program
from torchverdict.reasons import Cause
from torchverdict.reduction.checkpoints import Checkpoints, Request
from torchverdict.reduction.graph import passes
from torchverdict.reduction.graph.draft import Draft
from torchverdict.reduction.graph.function_text import Unprintable
from torchverdict.reduction.graph.script_text import Setup, script_text
from torchverdict.reduction.reducer import Reducer
from torchverdict.results import Difference, Finding, Repro, Sign
from torchverdict.user_code import describe_error

# How often to call one compiled program: to measure how often a bug shows, and to find a rare one.
_CALLS_FOR_RATE, _CALLS_FOR_RARE = 4, 24
_MOST_REPEATS = 100


def reducer(finding: Finding, request: Request, is_part: bool, *context: Any) -> Experimenter:
    """Return the collector that reduces a finding's graph in a rerun.

    With `is_part`, the program is a part of a case, and is not searched for any other fault.
    """
    return Experimenter(functools.partial(_reduce, request, is_part), True, [finding], *context)


def _reduce(request: Request, is_part: bool, call: Call) -> str | None:
    """Reduce the call's graph to a repro. Return None on success, or else why no repro could be made."""
    if not (call.outcome.verdict.harmless or request.options.strict_accuracy):
        return "it is in Dynamo, before any graph"
    try:
        return _GraphReduction(call, request, is_part).run()
    except Unprintable as problem:
        return str(problem)
    except Exception as error:
        if isinstance(error, TorchVerdictError) or os.environ.get("TORCHVERDICT_DEBUG"):
            raise
        return f"torchverdict failed with {describe_error(error)}"


class _GraphReduction:
    def __init__(self, call: Call, request: Request, is_part: bool) -> None:
        self._call, self._request, self._is_part = call, request, is_part
        self._journal = Journal(request.directory, request.topic)
        self._checkpoints = Checkpoints(request, call.progress)
        symptom = Symptom.of(call.finding, request.options.strict_accuracy).widened({Sign.VALUES, Sign.FORM})
        self._trials = Trials(symptom, call.unanswered, self._journal, fork=request.options.isolate)
        self._search = Search(self._trials, call.progress, call.suspects_in)
        self._trials.may_be_quick = not request.only_real_builds
        # The cache is private to this process. With it, trials that change only values need no new compile.
        self._trials.shortcut = Recipe(settings=((f"{INDUCTOR}fx_graph_cache", True),))
        self._level, self._rate = Level.KERNELS, 1.0
        self._setup = Setup(tuple(settings.setup_statements()), request.options.strict_accuracy)
        self._original: dict[str, Any] = {}
        self._answer = Tried(Result.SAME_BUG)

    def run(self) -> str | None:
        if (program := self._start()) is None:
            return "no graph has it when compiled alone"
        options = {INDUCTOR + name: value for name, value in program.origin.settings.items()}
        changes = settings.named_changes() | options
        self._original = {name: value for name, value in changes.items() if value != settings.default_of(name)}
        program, from_sum = program.keeping(program.names), program.uses_cotangents
        program = cotangents.as_weights(program) if from_sum else program
        wanted = self._original | {f"{INDUCTOR}fallback_random": True} if program.draws else self._original
        draft = Draft(program, wanted, self._call.finding.phase == "backward", from_sum)
        if not self._confirm(draft):
            return "no graph has it when compiled alone"
        reducer = Reducer(draft, lambda drafts: self._trials.run(map(self._job, drafts)), self._improved)
        best = reducer.run(passes.in_order(lambda: self._answer.difference))
        nearest = min(reducer.near_misses, key=lambda each: each.distance, default=None)
        needs = list(dict.fromkeys(each.needs for each in sorted(reducer.near_misses, key=lambda x: x.distance)))
        passing = script_text(nearest.case, self._answer.difference, self._setup)[0] if nearest else None
        self._save(best, Repro(finished=True, depends_on=needs, nearest_passing=passing, notes=self._call.notes))
        return None

    def _start(self) -> Program | None:
        call = self._call
        programs = [each.offloaded(self._request.options.offload_to_disk) for each in call.programs]
        suspected = sorted(programs, key=lambda each: not call.suspects_in(each))
        for program in itertools.chain(suspected, (each for _, each in call.programs_with_own_cotangents())):
            if self._is_part:
                part = program if self._trials.shows(program) else None
            else:
                part = self._search.failing_part(program, call.suspects_in(program))
            if part:
                return part
        if self._is_part:
            return None
        call.progress("it does not show in one call; trying whether it comes and goes")
        self._trials.calls = _CALLS_FOR_RARE
        return next((each for each in programs if self._trials.attempt(each, Recipe()).fails), None)

    def _confirm(self, draft: Draft) -> bool:
        """Return whether the draft has the bug. If so, save it, and fix what counts as the same bug from here on."""
        calls = max(self._trials.calls, _CALLS_FOR_RATE)
        (tried,) = self._trials.run([dataclasses.replace(self._job(draft), calls=calls, counts_all=True)])
        if not tried.fails:
            return False
        self._rate = tried.rate
        if self._rate < 1:
            self._trials.calls = min(_MOST_REPEATS, math.ceil(8 / self._rate))
            self._setup = dataclasses.replace(self._setup, repeats=self._trials.calls)
        sign = sign_of(tried.difference)
        # Wrong values may come of a wrong dtype further up, which shows by itself once the rest is cut.
        signs = {sign, Sign.FORM} if sign is Sign.VALUES else {sign}
        least = min(self._trials.symptom.least_error, least_error_like(tried.difference))
        self._trials.symptom = dataclasses.replace(self._trials.symptom, signs=frozenset(signs), least_error=least)
        self._improved(draft, tried)
        if not self._request.only_real_builds and not self._request.options.strict_accuracy:
            suspect = self._call.finding.suspect
            is_in_a_kernel = self._is_part and suspect and suspect.reasons[0].is_a(Cause.KERNEL)
            self._level = Level.KERNELS if is_in_a_kernel else self._search.first_failing_level(draft.program)
        return True

    def _job(self, draft: Draft) -> Job:
        defaults = {name: settings.default_of(name) for name in self._original if name not in draft.settings}
        recipe = Recipe(self._level, tuple((defaults | draft.settings).items()))
        return Job(draft.program, recipe, self._trials.calls, from_sum=draft.from_sum)

    def _improved(self, draft: Draft, answer: Tried) -> None:
        self._answer = answer
        self._save(draft, Repro())

    def _save(self, draft: Draft, repro: Repro) -> None:
        difference = self._answer.difference
        repro.ops, repro.largest_input = len(draft.program.units), draft.largest_input
        repro.trials, repro.rate = self._journal.trials, self._rate
        repro.sign, repro.difference = sign_of(difference), difference and _without_pictures(difference)
        machine = torch.cuda.get_device_name() if self._call.device == "cuda" else f"{platform.machine()} CPU"
        found = f"Fails with torch {torch.__version__} on {machine} ({torch.backends.cpu.get_cpu_capability()})."
        comments = (found, *([f"It depends on: {'; '.join(repro.depends_on)}."] if repro.depends_on else []))
        text, inputs = script_text(draft, difference, self._setup, comments)
        self._checkpoints.save(text, inputs.data(), repro)


def _without_pictures(difference: Difference) -> Difference:
    measured = difference.measurements and dataclasses.replace(difference.measurements, map=None, histogram=None)
    return dataclasses.replace(difference, measurements=measured)
