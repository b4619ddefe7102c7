"""The report on one screen: the verdict, what it rests on, what to do, and what was not checked.

The full report has everything that this leaves out.
"""

import os
import shlex
import textwrap
from enum import IntEnum

from torchverdict import sentences
from torchverdict.reasons import Cause, Detail, Free, Rounding, Skipped
from torchverdict.reporters import evidence, explanation, files
from torchverdict.reporters.evidence import number
from torchverdict.reporters.page import Page, count
from torchverdict.results import Analysis, Culprit, Difference, Finding, Report, Stop
from torchverdict.rundir.directory import REPRO, RunDirectory
from torchverdict.verdict import Verdict

_HARMLESS_LINES, _OTHER_LINES = 10, 24
_MOST_OTHERS = 3
_MUCH_MORE = 2
# In seconds. The time of a shorter call is mostly that of waking threads.
_SHORTEST_TIMED = 0.01


class Room(IntEnum):
    """The space that the brief report has. Each lower level drops what matters least."""

    LEAST = 0
    FOR_ALL_CAUSES = 1
    FOR_LONG_CODE = 2
    FOR_NOTES = 3
    FOR_FIGURES = 4
    FOR_ALL_THAT_WAS_NOT_CHECKED = 5


def most_lines(report: Report) -> int:
    was_explained = report.is_comparison or any(
        each.analysis or each.repro or each.other_torches for each in report.findings
    )
    is_short = report.verdict.harmless and not (was_explained or report.new_with_other_torch or report.known_but_gone)
    return _HARMLESS_LINES if is_short else _OTHER_LINES


class Brief:
    def __init__(self, report: Report, directory: RunDirectory | None, room: Room, line_length: int) -> None:
        self._directory, self._room, self._line_length = directory, room, line_length
        self.page, known = Page(report), [each for each in report.findings if each.known]
        has_only_known = bool(known) and report.verdict_apart_from_known.harmless
        self._report = report if has_only_known or not known else report.apart_from_known()
        explanation.add_new_with_other_torch(self.page, report)
        if has_only_known:
            self._add_only_known(known[0])
        else:
            self._add_findings()
        lines = [
            f"{each.id} {self._in_one_line(each, None)}" for each in known if not report.follows_from_forward(each)
        ]
        self._add_some("Known", lines, Room.FOR_ALL_CAUSES)
        evidence.add_gone(self.page, report)
        self.page.rows("Drift", [report.drift.summary] if report.drift else [])
        self._add_some("Note", report.remarks, Room.FOR_NOTES)
        self._add_not_checked()
        self.page.rows("Try", [] if has_only_known else evidence.advice_on(self._report))

    def _add_only_known(self, first: Finding) -> None:
        text = "Each finding that is not harmless is listed as known."
        self.page.heading(self._report.verdict, text, label="KNOWN")
        if first.analysis:
            self._add_explanation(first)

    def _add_findings(self) -> None:
        is_harmless = self._report.verdict.harmless
        if shown := self._add_harmless() if is_harmless else self._add_trouble():
            self._add_explanation(shown)
        if not is_harmless:
            self._add_other_findings(shown)

    def _add_harmless(self) -> Finding | None:
        report, page = self._report, self.page
        finding = max((each for each in report.findings if each.verdict is report.verdict), key=_weight, default=None)
        limits = evidence.limit_of(report) + evidence.calls_covered(report)
        page.heading(report.verdict, f"Harmless: {_why_harmless(report, finding)}{limits}")
        if finding:
            gradients = _larger_gradients(report, finding)
            page.row("Found", self._what_differs(finding, gradients))
            self._add_choices(report.findings)
            has_exact_settings = finding.analysis and finding.analysis.exact_settings
            has_flips = any(each.is_a(Detail.FLIPS) for each in finding.reasons)
            is_a_warning = finding.verdict is Verdict.ROUNDING and finding.tolerance is None
            if (self._room > Room.LEAST or is_a_warning) and (finding.tolerance or has_flips or not has_exact_settings):
                evidence.add_tolerance(page, finding, gradients)
        page.rows("Checked", _depth_of_checks(report))
        return next((each for each in report.findings if each.analysis), finding)

    def _what_differs(self, finding: Finding, gradients: Finding | None) -> str:
        if not finding.differences:
            return finding.summary
        has_other_draws = any(map(evidence.is_random, finding.differences))
        first = min(_that_matter(finding.differences), key=evidence.is_random)
        subject, measured = f"In {finding.region}, {finding.known_as(first.name)}", first.measurements
        if first.verdict is not Verdict.ROUNDING or not (measured and measured.largest_absolute.gap):
            return f"{subject} {first.reason}."
        sizes = (
            f"by up to {number(measured.largest_absolute.gap)}, among values of about {number(measured.typical_size)}"
        )
        jumps = "".join(sentences.of_stored(each) for each in first.reasons if each.is_a(Detail.CLOSE_CALLS))
        has_same_draws = any(each.is_a(Detail.SAME_DRAWS) for each in first.reasons)
        then = " then" if has_other_draws and has_same_draws else ""
        closer = f" {evidence.which_is_closer(measured)}" if self._room >= Room.FOR_FIGURES else ""
        if gradients and (largest := max(gradients.differences, key=_gap)).measurements:
            gap, size = largest.measurements.largest_absolute.gap, largest.measurements.typical_size
            name = largest.name[0].upper() + largest.name[1:]
            closer = closer if finding.reference else ""
            closer += f" {name} differs by up to {number(gap)}, among values of {number(size)}."
        return f"{subject}{then} differs {sizes}{jumps}.{closer}"

    def _add_choices(self, findings: list[Finding]) -> None:
        chosen = [(each.choices, each.drew_other_numbers) for each in findings if each.choices]
        if most := max(chosen, key=lambda each: each[0].changed, default=None):
            self.page.row("Choices", evidence.about_choices(self.page, *most))

    def _add_trouble(self) -> Finding | None:
        report, page = self._report, self.page
        page.heading(report.verdict, f"{evidence.meaning_of(report)} {report.summary}")
        if not report.findings or report.findings[0].summary != report.summary:
            return None
        finding = report.findings[0]
        page.rows("Call", [] if finding.reference else [evidence.about_call(page, finding)])
        evidence.add_id(page, finding)
        measured = finding.differences[0].measurements if finding.differences else None
        if measured and self._room >= Room.FOR_FIGURES:
            page.row("Values", evidence.largest_difference(measured))
        self._add_choices([finding])
        page.rows("Try", [finding.advice] if finding.advice and (finding.reference or not finding.cause) else [])
        return finding

    def _add_explanation(self, finding: Finding) -> None:
        page, analysis, is_bug = self.page, finding.analysis or Analysis(), finding.verdict is Verdict.BUG
        for n, culprit in enumerate(finding.culprits):
            is_told = not n or self._room >= Room.FOR_ALL_CAUSES
            if culprit.source:
                label = "Also at" if n else "Place" if is_bug else "Began"
                page.row(label, explanation.located(page, culprit.source, []))
                page.rows("", [culprit.source_text] if culprit.source_text and is_told else [], is_code=True)
            page.rows("Cause", [_cause_of(culprit)] if is_told and culprit.cause else [])
        if not is_bug and analysis.trace and analysis.amplified is not None:
            page.rows("Growth", explanation.about_growth(page, analysis, analysis.trace.intermediates))
        explanation.add_settings(page, analysis, _SHORTEST_TIMED)
        self._add_fix(finding)
        explanation.add_other_torches(page, finding, with_summaries=False)
        self._add_some("Note", analysis.notes, Room.FOR_NOTES)

    def _add_fix(self, finding: Finding) -> None:
        if (workaround := finding.workaround) is None:
            return
        self.page.row("Fix", workaround.description)
        if self._room >= Room.FOR_LONG_CODE or workaround.code.count("\n") < 2:
            self.page.code("", workaround.code, indent=4)
        explanation.add_verification(self.page, workaround)
        if self._room >= Room.FOR_FIGURES and workaround.before and workaround.before.compiled > _SHORTEST_TIMED:
            self.page.rows("Cost", explanation.cost_of(workaround))

    def _add_other_findings(self, shown: Finding | None) -> None:
        report = self._report
        others = [each for each in report.findings if each is not shown and not each.verdict.harmless]
        own = (each for each in others if not report.follows_from_forward(each))
        lines = [f"{each.id} {self._in_one_line(each, shown)}".strip() for each in own]
        most = _MOST_OTHERS if self._room >= Room.FOR_ALL_CAUSES else 1
        more = [f"And {len(lines) - most} more."] if len(lines) > most else []
        self.page.rows("Also", lines[:most] + more)

    def _in_one_line(self, finding: Finding, shown: Finding | None) -> str:
        opening, what = f"{finding.verdict.value.upper()}, {finding.phase}, call {finding.call}", finding.summary
        if finding.cause and finding.source:
            is_known = shown is not None and (shown.source, shown.cause) == (finding.source, finding.cause)
            opening += f" of {finding.region}"
            what = "the same fault." if is_known else f"{self.page.place(finding.source)}. {finding.cause}"
        return self._shortened(f"{opening}: {what}", lines=1 + (self._room >= Room.FOR_NOTES))

    def _add_not_checked(self) -> None:
        report = self._report
        devices = [each for each in report.not_checked_reasons if each.is_a(Skipped.UNTESTED_DEVICE)]
        said_below = set(map(sentences.of_stored, devices))
        lesser = {sentences.of_stored(each) for each in report.not_checked_reasons if each.is_a(Skipped.FEWER_TRIES)}
        items = sorted((each for each in report.not_checked if each not in said_below), key=lesser.__contains__)
        items = [*_early_stop(self.page, report), *items, *evidence.calls_not_checked(report)]
        self._add_some("Doubt", [each for each in report.doubts if each != report.summary], Room.FOR_NOTES)
        self._add_some("Not checked", items, Room.FOR_ALL_THAT_WAS_NOT_CHECKED)
        for device in devices[:1]:
            command = f"torchverdict selftest --device {device.facts.get('device')}"
            self.page.row("Device", f"We have not tested on this kind. Run `{command}`.")

    def _add_some(self, label: str, items: list[str], room_for_all: Room) -> None:
        """Add all the items if there is room, and otherwise the first one and a count of the rest."""
        if self._room >= room_for_all:
            self.page.rows(label, items)
        elif items:
            more = f" (And {len(items) - 1} more.)" if len(items) > 1 else ""
            self.page.row(label, self._shortened(items[0], 1 + (self._room >= Room.FOR_NOTES), len(more)) + more)

    def _shortened(self, text: str, lines: int, spare: int = 0) -> str:
        # A line that is broken between words is seldom full.
        length = lines * self._line_length - (lines - 1) * 12 - spare
        return textwrap.shorten(text, max(length, 12), placeholder=" ...")

    def add_commands(self, in_python: list[str] | None) -> None:
        """Add the run's files and the next commands.

        If the reader has the report as an object, `in_python` lists the Python calls to show in place of commands.
        """
        page, report = self.page, self._report
        if self._directory:
            self._add_files(self._directory)
        if self._directory and in_python is None:
            folder = self._directory.given
            steps = [command for _, command in explanation.next_commands(report, folder)]
            details = f"torchverdict report {shlex.quote(folder)} --details"
        else:
            steps, details = [", ".join(in_python)] if in_python else [], "print(report.details)"
        if not all(each.verdict.harmless for each in report.findings):
            page.rows("Next", steps[:1], is_code=True)
        page.row("Details", details, is_code=True)

    def _add_files(self, directory: RunDirectory) -> None:
        page, report = self.page, self._report
        page.rows("Patch", list(filter(None, [files.patch_command(report, directory)])), is_code=True)
        if self._room >= Room.FOR_FIGURES and any(each.case for each in report.findings):
            page.row("Saved", "The case, which holds real inputs and weights of yours.")
        for repro in [each.repro for each in report.findings if each.repro][:1]:
            page.row("Repro", f"python {shlex.quote(os.path.join(directory.given, REPRO))}", is_code=True)
            page.row("", explanation.state_of(repro))
            self._add_some("", repro.notes, Room.FOR_FIGURES)


def _weight(finding: Finding) -> tuple[bool, float]:
    """Return a sort key that ranks findings on results above those on gradients, and then by relative difference."""
    return finding.phase == "forward", max(map(_gap, finding.differences), default=0.0)


def _gap(difference: Difference) -> float:
    """Return the largest difference, as a share of the size of the values."""
    measured = difference.measurements
    return measured.largest_absolute.gap / measured.typical_size if measured and measured.typical_size else 0.0


def _larger_gradients(report: Report, shown: Finding) -> Finding | None:
    """Return the finding on gradients that differ much more than the results that are shown."""
    backward = (each for each in report.findings if each.phase == "backward" and each is not shown)
    largest = max(backward, key=_weight, default=None)
    return largest if largest and _weight(largest)[1] > _MUCH_MORE * _weight(shown)[1] else None


def _that_matter(differences: list[Difference]) -> list[Difference]:
    """Return the differences to show. If random numbers differ, strides and the like are left to the details."""
    has_other_draws = any(map(evidence.is_random, differences))
    return [each for each in differences if not (has_other_draws and evidence.has_equal_values(each))]


def _why_harmless(report: Report, finding: Finding | None) -> str:
    if finding is None:
        return f"{'the two' if report.is_comparison else 'compiled and eager'} agree bit for bit."
    differences = _that_matter([each for found in report.findings for each in found.differences])
    reasons = [reason for each in differences for reason in each.reasons]
    if finding.verdict is Verdict.ROUNDING:
        precisions = {str(each.facts["precision"]) for each in reasons if "precision" in each.facts}
        return f"only {precisions.pop() + ' ' if len(precisions) == 1 else ''}rounding differs."
    free = [each for each in reasons if each.is_a(Free)]
    if not free or not all(each.is_a(Free.RANDOM) for each in free):
        return "PyTorch allows both results."
    kind, things = ("dropout", "masks") if all(each.facts.get("are_masks") for each in free) else ("random", "numbers")
    rest = "nothing" if all(map(evidence.is_random, differences)) else "only rounding"
    return f"the {kind} {things} differ, as they may. With the same {things}, {rest} differs."


def _depth_of_checks(report: Report) -> list[str]:
    parts = ["Forward and backward."] if report.total("gradients_checked") else []
    if report.is_comparison:
        parts = (parts or ["Forward only."]) + _depth_of_comparison(report)
    if kernels := [each.kernels for each in report.findings if each.kernels]:
        checked, operators = sum(each.checked for each in kernels), sum(each.operators for each in kernels)
        resolution = max(each.resolution for each in kernels)
        parts.append(
            f"{checked:,} of {count(operators, 'operator')} one by one, for relative faults over {resolution:.0e}."
        )
    left = (each for each in report.findings if not each.kernels or each.kernels.checked < each.kernels.operators)
    if resolutions := [each.resolution for each in left if each.resolution and not each.reference]:
        parts.append(f"{'The rest' if kernels else 'Only the results,'} for faults over {max(resolutions):.0e}.")
    return [" ".join(parts)] if parts else []


def _depth_of_comparison(report: Report) -> list[str]:
    reasons = [reason for finding in report.findings for each in finding.differences for reason in each.reasons]
    scales = [each.facts["scale"] for each in reasons if each.is_a(Rounding.NO_PATTERN)]
    if not scales:
        is_sharp = any(each.is_a(Rounding.SAME_FORMULA) for each in reasons) and not evidence.limit_of(report)
        return ["In float64, the two compute the same."] if is_sharp else []
    if evidence.limit_of(report):
        return [f"A wrong scale would show from {max(scales):.2%}."]
    return [
        "Given float32, the kernels compute the same as the reference.",
        f"A wrong scale that they have only in 16 bits would show from {max(scales):.2%}.",
    ]


def _early_stop(page: Page, report: Report) -> list[str]:
    ending = report.ending
    if ending.kind is Stop.ASSERTION and ending.source:
        return [f"The code after the assertion that failed at {page.place(ending.source)}."]
    return [evidence.early_stop(page, ending)] if ending.kind is not Stop.FINISHED else []


def _cause_of(culprit: Culprit) -> str:
    """Return the culprit's cause without the sentence on how wrong it is, which the report has already given."""
    repeated = next((sentences.of_stored(each) for each in culprit.reasons if each.is_a(Cause.FAILS_ALONE)), "")
    return culprit.cause.replace(f" {repeated}", "") if repeated else culprit.cause
