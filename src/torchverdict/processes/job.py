"""Makes one report of a command and the processes that it started."""

import contextlib
import dataclasses
import json
import signal
from collections.abc import Mapping

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.census import CAN_SEE_LIBRARIES, Process
from torchverdict.processes.endings import finish_report
from torchverdict.processes.merging import Part, combined
from torchverdict.reasons import Doubt, Reason, Skipped
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir import codec
from torchverdict.rundir.directory import PROCESSES, RunDirectory

# The JSON of the latest report that each process sent to the journal, by the path of its run directory.
Copies = Mapping[str, str]


def report_of_job(directory: RunDirectory, own: Report, root: int, processes: list[Process], copies: Copies) -> Report:
    """Merge the processes' reports into `own`, which has a `command` if the `root` process has written it."""
    if own.command:
        # Only the root process's first program wrote `own`. Programs that it started by exec are like any other.
        processes = [each for each in processes if each.id != root or each.folder or each.why_unwatched]
    processes = processes + _unannounced(directory, processes)
    reports = {each.folder: _read(directory, each, copies) for each in processes if each.folder}
    whole = _combined(own, root, [(each, reports[each.folder]) for each in processes if each.folder])
    for process in processes:
        report = reports.get(process.folder or "")
        if report and report.ending.kind is Stop.TOOL_ERROR:
            whole.ending = dataclasses.replace(report.ending, exit_status=own.ending.exit_status)
        elif doubt := _doubt_about(process, report, is_root=process.id == root):
            whole.add_doubt(doubt)
    if not CAN_SEE_LIBRARIES:
        whole.note(Skipped.UNSEEN_PROCESSES())
    return whole


def read_whole_report(directory: RunDirectory) -> Report:
    """Read a run's report. If `run` was killed or is not over, add what its child processes have found so far."""
    report = directory.read_report()
    if report.ending.kind is not Stop.RUNNING or any(each.processes for each in report.findings):
        return report
    followed = [
        (each, latest_report(directory.of_process(str(each.folder)), {})) for each in _unannounced(directory, [])
    ]
    return _combined(report, 0, [(process, part) for process, part in followed if part])


def latest_report(directory: RunDirectory, copies: Copies) -> Report | None:
    """Return a process's report from its directory, or the journal's copy if the process could not save it."""
    text = copies.get(str(directory.path))
    copy = codec.decode(json.loads(text)) if text else None
    if copy is None or copy.ending.kind is not Stop.TOOL_ERROR:
        with contextlib.suppress(TorchVerdictError):  # it has been removed, or the process died before it wrote one
            return directory.read_report()
    return copy


def save(directory: RunDirectory, report: Report, tidy: bool = True) -> None:
    """Write a finished report. A failure to do so becomes its ending, so that its findings can still be shown."""
    try:
        directory.write_report(report)
        if tidy:
            directory.remove_unused_inputs(report)
    except TorchVerdictError as error:
        if report.ending.kind is not Stop.TOOL_ERROR:
            report.ending = Ending(Stop.TOOL_ERROR, str(error), exit_status=report.ending.exit_status)


def _unannounced(job: RunDirectory, processes: list[Process]) -> list[Process]:
    """Return the processes that have a run directory but did not reach the journal, such as those on other machines."""
    known = {each.folder for each in processes}
    folders = (each for each in job.process_folders() if each not in known)
    return [Process(None, [f"{PROCESSES}/{each}"], folder=each) for each in folders]


def _read(job: RunDirectory, process: Process, copies: Copies) -> Report:
    directory = job.of_process(str(process.folder))
    report = latest_report(directory, copies) or Report()
    is_done = process.was_replaced or process.status == 0 or (process.status == -signal.SIGTERM and process.is_daemon)
    if is_done and not report.if_crashed and report.ending.kind is not Stop.TOOL_ERROR:
        report.ending = Ending(Stop.FINISHED)
    elif process.status is not None:
        finish_report(report, process.status)
        if report.ending.kind is Stop.FINISHED and process.status > 0:
            report.ending = Ending(Stop.EXIT, f"exit status {process.status}", exit_status=process.status)
    if process.id is not None and not process.is_running:
        save(directory, report)
    return report


def _combined(own: Report, root: int, followed: list[tuple[Process, Report]]) -> Report:
    if not followed:
        return own
    parts = [Part(own)] if own.environment else []
    for process, report in sorted(followed, key=lambda each: each[0].rank or ()):
        rank, name = process.rank and process.rank[0], None if process.id == root else process.name
        parts.append(Part(report, f"{PROCESSES}/{process.folder}", rank, name))
    # `analyze` can rerun only one of the processes. That one goes first, so that its regions keep their numbers.
    lead = max(parts, key=lambda each: max((found.verdict.severity for found in each.report.findings), default=-1))
    lead = lead if lead.report.command else next((each for each in parts if each.report.command), Part(own))
    whole = combined([lead, *(each for each in parts if each is not lead)], reruns_first_alone=True)
    if lead.report is not own:
        whole.launcher = own.launcher or own.command
    whole.processes = sum(bool(each.report.regions) for each in parts)
    whole.ranks = max((each.rank[1] for each, _ in followed if each.rank), default=1)
    whole.ending = dataclasses.replace(_ending_of(own, root, followed), exit_status=own.ending.exit_status)
    return whole


def _ending_of(own: Report, root: int, followed: list[tuple[Process, Report]]) -> Ending:
    """Return how the job ended. Its processes' reports tell a failed assertion from other failures; a status cannot."""
    if own.ending.kind not in (Stop.EXIT, Stop.CRASH):
        return own.ending
    endings = [each.ending for process, each in followed if process.id == root and not process.was_replaced]
    if own.ending.kind is Stop.EXIT and not own.command:
        endings += (each.ending for _, each in followed if each.ending.kind is Stop.ASSERTION)
    return next(iter(endings), own.ending)


def _doubt_about(process: Process, report: Report | None, is_root: bool) -> Reason | None:
    if process.why_unwatched:
        return Doubt.NOT_WATCHED(process=process.name, why=process.why_unwatched)
    if is_root or not process.matters:
        return None
    if process.is_running:
        return Doubt.PROCESS_GOES_ON(process=process.name)
    if report is None:
        report = Report(ending=Ending(Stop.FINISHED if process.has_exited or process.was_replaced else Stop.RUNNING))
        if process.status is not None:
            report.ending = Ending()
            finish_report(report, 0 if process.status == -signal.SIGTERM else process.status)
    # What differs in one process does not explain an assertion that failed in another.
    if report.ending.kind is Stop.FINISHED or (report.ending.kind is Stop.ASSERTION and report.findings):
        return None
    return Doubt.PROCESS_STOPPED(process=process.name, how=report.ending.detail.rstrip(".") or "it was killed")
