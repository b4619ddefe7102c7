"""Makes one report of a command and the processes that it started."""

import dataclasses
import signal

from torchverdict.errors import TorchVerdictError
from torchverdict.processes.census import CAN_SEE_PROCESSES, Process
from torchverdict.processes.endings import finish_report
from torchverdict.processes.merging import Part, combined
from torchverdict.reasons import Doubt, Reason, Skipped
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir.directory import PROCESSES, RunDirectory


def report_of_job(directory: RunDirectory, own: Report, root: int, processes: list[Process]) -> Report:
    """`own` is the report in `directory` itself. It has a `command` if the `root` process has written it."""
    processes = [each for each in processes if not (own.command and each.id == root)]
    reports = {each.folder: _read(directory, each) for each in processes if each.folder}
    whole = _combined(own, root, [(each, reports[each.folder]) for each in processes if each.folder])
    for process in processes:
        report = reports.get(process.folder or "")
        if report and report.ending.kind is Stop.TOOL_ERROR:
            whole.ending = report.ending
        elif doubt := _doubt_about(process, report, speaks_for_itself=process.id == root):
            whole.add_doubt(doubt)
    if not CAN_SEE_PROCESSES:
        whole.note(Skipped.UNSEEN_PROCESSES())
    return whole


def _read(job: RunDirectory, process: Process) -> Report:
    directory = RunDirectory(job.path / PROCESSES / str(process.folder))
    try:
        report = directory.read_report()
    except TorchVerdictError:
        return Report()  # it died before it could write one
    is_done = process.status == -signal.SIGTERM and process.is_daemon and not report.if_crashed
    if is_done or (process.status == 0 and not report.if_crashed and report.ending.kind is not Stop.TOOL_ERROR):
        report.ending = Ending(Stop.FINISHED)
    elif process.status is not None:
        finish_report(report, process.status)
        if report.ending.kind is Stop.FINISHED and process.status > 0:
            report.ending = Ending(Stop.EXIT, f"exit status {process.status}", exit_status=process.status)
    if not process.is_running:
        directory.write_report(report)
        directory.remove_unused_inputs(report)
    return report


def _combined(own: Report, root: int, followed: list[tuple[Process, Report]]) -> Report:
    if not followed:
        return own
    parts = [Part(own)] if own.environment else []
    for process, report in sorted(followed, key=lambda each: each[0].rank or ()):
        rank, name = process.rank and process.rank[0], None if process.id == root else process.name
        parts.append(Part(report, f"{PROCESSES}/{process.folder}", rank, name))
    # `analyze` can run one of them again. It goes first, so that its regions keep their numbers.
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
    """A command's status does not tell a failed assertion from any other failure, but its processes do."""
    if own.command or own.ending.kind is not Stop.EXIT:
        return own.ending
    endings = (each.ending for process, each in followed if process.id == root or each.ending.kind is Stop.ASSERTION)
    return next(endings, own.ending)


def _doubt_about(process: Process, report: Report | None, speaks_for_itself: bool) -> Reason | None:
    if process.why_unwatched:
        return Doubt.NOT_WATCHED(process=process.name, why=process.why_unwatched)
    if speaks_for_itself or not process.matters:
        return None
    if process.is_running:
        return Doubt.PROCESS_GOES_ON(process=process.name)
    if report is None:
        report = Report(ending=Ending(Stop.FINISHED if process.has_exited else Stop.RUNNING))
        if process.status is not None:
            report.ending = Ending()
            finish_report(report, 0 if process.status == -signal.SIGTERM else process.status)
    # What differs in one process does not explain an assertion that failed in another.
    if report.ending.kind is Stop.FINISHED or (report.ending.kind is Stop.ASSERTION and report.findings):
        return None
    return Doubt.PROCESS_STOPPED(process=process.name, how=report.ending.detail.rstrip(".") or "it was killed")
