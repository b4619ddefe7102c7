"""The order of events in `minify`: a graph if one holds the bug, otherwise the source, and then a replay."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchverdict.cases import manifest
from torchverdict.errors import TorchVerdictError
from torchverdict.processes.consent import Consent, NeedsRerun, how_to_go_on, require_case_or_program
from torchverdict.processes.job import read_whole_report
from torchverdict.processes.rerun import OutOfTime, Reruns
from torchverdict.reduction.checkpoints import Checkpoints, Options, Request
from torchverdict.reduction.source import single_file
from torchverdict.reduction.source.search import SourceReduction
from torchverdict.results import Finding, Report, Repro, Sign, Stop
from torchverdict.rundir.directory import REPRO, REPRO_FOLDER, TORCH_TRACE, RunDirectory
from torchverdict.verdict import Verdict

_STEPS_BACK = (0, 1, 2, 3, 5, 8)


def finding_to_minify(report: Report, strict: bool) -> Finding | None:
    compiled = (each for each in report.findings if not each.reference)
    return next((each for each in compiled if strict or each.verdict is Verdict.BUG), None)


def minify(
    directory: RunDirectory, options: Options, progress: Callable[[str], None] | None, consent: Consent
) -> Report:
    """Reduce the first bug of a run to a repro in its directory. Without consent, use only that bug's saved case."""
    report, started = read_whole_report(directory), time.time()
    if options.budget is not None and not options.budget > 0:
        raise TorchVerdictError("The budget must be a positive number of seconds.")
    if (finding := finding_to_minify(report, options.strict_accuracy)) is None:
        hint = (
            " To reduce a difference that is not a bug, use --strict-accuracy, or strict_accuracy=True."
            if report.findings
            else ""
        )
        raise TorchVerdictError(f"The verdict is `{report.verdict}`, so there is no bug to minify.{hint}")
    require_case_or_program(report, [finding], consent, directory, options.command)
    if finding.case:
        manifest.read(directory, finding.case)  # a damaged one is refused before anything starts

    def reduce() -> None:
        deadline = options.budget and time.monotonic() + options.budget
        with directory.locked(), Reruns(report, consent, progress is not None, deadline=deadline) as reruns:
            source = single_file.as_text(report) if reruns.has_program else None
            question = options.strict_accuracy, finding.case or source or report.command, report.environment
            topic = hashlib.sha256(repr(question).encode()).hexdigest()[:16]
            request = Request(options, directory, RunDirectory(reruns.scratch), topic, started)
            minifier = _Minifier(report, finding, reruns, request, progress or (lambda _: None))
            try:
                with contextlib.suppress(OutOfTime):  # the repro stays marked as unfinished
                    minifier.run(source)
            finally:
                finding.repro = minifier.checkpoints.read() or finding.repro
                directory.write_report(report)
            if finding.repro is None and progress:
                progress("the budget ran out before there was a repro; the same command goes on from here")

    try:
        reduce()
    except NeedsRerun:
        if not consent.request(report, "The saved case did not lead to a repro."):
            raise
        reduce()
    return report


def _graph_reducer(*arguments: Any) -> Any:
    from torchverdict.reduction.graph.search import reducer

    return reducer(*arguments)


class _Minifier:
    def __init__(
        self, report: Report, finding: Finding, reruns: Reruns, request: Request, say: Callable[[str], None]
    ) -> None:
        self._report, self._finding, self._reruns, self._request, self._say = report, finding, reruns, request, say
        self.checkpoints = Checkpoints(request, say)

    def run(self, source: str | None) -> None:
        earlier = self.checkpoints.read()
        if earlier and earlier.replayed:
            return
        if earlier is None and source is not None:
            self.checkpoints.save(
                source, {}, Repro(notes=["It is still the whole program, and fails only if that does."])
            )
        self._reruns.prepare_fresh_process()
        problems = []
        on_case = [self._reduce_case] if self._finding.case and self._finding.stage != "dynamo" else []
        on_program = [self._reduce_graph, self._reduce_source] if self._reruns.has_program else []
        for reduce in (*on_case, *on_program):
            # Trials stop at the stage that has the bug. Later stages could hide what that leads to.
            for only_real_builds in (False, True):
                if reason := reduce(dataclasses.replace(self._request, only_real_builds=only_real_builds)):
                    self._say(reason)
                    problems.append(f"{reason[0].upper()}{reason[1:]}.")
                    break
                if (problem := self._replay()) is None:
                    return
                problems.append(f"In a fresh process {problem}.")
                self._say(f"in a fresh process {problem}")
                if only_real_builds and reduce != self._reduce_source and self._step_back(problem):
                    return
        if not self._reruns.has_program:
            problems.append(how_to_go_on(self._report, self._request.directory, self._request.options.command))
        if (repro := self.checkpoints.read()) is None:
            error = TorchVerdictError if self._reruns.has_program else NeedsRerun
            raise error(" ".join(["No repro could be made.", *problems]))
        repro.notes += dict.fromkeys(problems)
        self.checkpoints.update(repro)

    def _reduce_case(self, request: Request) -> str | None:
        assert self._finding.case is not None
        problem = None
        for part in manifest.read(request.directory, self._finding.case).case.scopes(parts_first=True):
            self._say("running the saved case" if part is None else "running the faulty operators of the saved case")
            command = manifest.command(request.directory, self._finding.case, part)
            if not (problem := self._reduce_call(manifest.as_replayed(self._finding), request, command, part)):
                break
        return problem

    def _reduce_graph(self, request: Request) -> str | None:
        if self._finding.stage == "dynamo" and not request.options.strict_accuracy:
            return "no graph holds the bug: it is in Dynamo"
        self._say("running the program again, up to the call")
        return self._reduce_call(self._finding, request, None, None)

    def _reduce_call(
        self, finding: Finding, request: Request, command: list[str] | None, part: int | None
    ) -> str | None:
        rerun = self._reruns.run(functools.partial(_graph_reducer, finding, request, part is not None), command=command)
        if 0 not in rerun.results and command and rerun.report.ending.is_regular:
            return "the saved case does not show the bug"
        if 0 not in rerun.results:
            ending = rerun.report.ending
            hint = " Leave out --no-isolate." if not request.options.isolate and (ending.exit_status or 0) < 0 else ""
            raise TorchVerdictError(
                f"The program stopped before the reduction ended ({ending.detail or 'no such call'}).{hint}"
            )
        return rerun.results[0] and f"no graph can be the repro: {rerun.results[0]}"

    def _reduce_source(self, request: Request) -> str | None:
        if (path := single_file.main_file(self._report)) is None:
            return "the program is an installed one, whose source cannot be reduced: make the call in a script"
        self._say("reducing the program's source")
        reduction = SourceReduction(path, self._report, self._finding, request, self._reruns, self.checkpoints)
        return None if reduction.run() else "the program could not be made into one file that asserts the difference"

    def _step_back(self, problem: str) -> bool:
        """Try earlier, larger repros until one fails properly in a fresh process, and tell whether one did.

        A kernel that writes out of bounds, say, does other harm in another process, so the smallest repro may not do.
        """
        graphs = [each for each in self.checkpoints.earlier() if each[2].ops is not None][1:]
        for text, data, repro in (graphs[step] for step in _STEPS_BACK if step < len(graphs)):
            note = f"There is a smaller one, but in a fresh process {problem}."
            self.checkpoints.save(text, data, dataclasses.replace(repro, finished=True, notes=[note]))
            if self._replay() is None:
                return True
        return False

    def _replay(self) -> str | None:
        self._say("replaying the repro in a fresh process")
        repro = self.checkpoints.read()
        assert repro is not None
        problem = _problem_with(repro, self._request.directory, self._reruns)
        if self._finding.analysis and len(self._finding.analysis.culprits) > 1:
            repro.notes = list(dict.fromkeys([*repro.notes, "It shows only the first of this call's faults."]))
        repro.replayed, repro.seconds = problem is None, time.time() - self._request.started
        self.checkpoints.update(repro)
        return problem


def _problem_with(repro: Repro, directory: RunDirectory, reruns: Reruns) -> str | None:
    """Return what is wrong with the repro, or None if it fails in a fresh process and passes with compilation off."""
    # Whatever else lies beside the repro may have come with the folder, and Python would import from there.
    alone = Path(tempfile.mkdtemp(dir=reruns.scratch))
    for name in (os.path.basename(REPRO), *repro.data):
        shutil.copyfile(directory.path / REPRO_FOLDER / name, alone / name)
    plain = reruns.run(None, command=[str(alone / os.path.basename(REPRO))], compiling=False).report.ending
    if plain.kind is not Stop.FINISHED:
        return f"it fails with compilation off too ({plain.detail})"
    status, errors, trace = reruns.run_freshly(alone, os.path.basename(REPRO))
    directory.write_text(TORCH_TRACE, trace.decode(errors="replace"))
    if status == 0:
        return "it passes"
    asserted = bool(re.search(r"^AssertionError", errors, re.M))
    expected = {Sign.CRASH: status < 0, Sign.ERROR: status > 0}.get(repro.sign, asserted)
    return None if expected else f"it fails in another way ({_last_error(errors) or f'exit status {status}'})"


def _last_error(errors: str) -> str:
    return next(iter(reversed(re.findall(r"^[\w.]*(?:Error|Exception)\b.*", errors, re.M))), "")[:200]
