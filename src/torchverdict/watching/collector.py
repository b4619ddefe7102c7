"""Keeps one session's report up to date, on disk too if the session has a run directory."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchverdict.checking.call_check import CallCheck
from torchverdict.checking.outcome import Outcome, wider
from torchverdict.checking.runs.backward_tap import BackwardPass
from torchverdict.checking.runs.quiet import quiet
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import probes, settings
from torchverdict.results import Finding, Region, Report, Source, Tolerance, Verdict
from torchverdict.rundir.directory import RunDirectory
from torchverdict.rundir.inputs import InputStore
from torchverdict.user_code import describe_error, excerpt_at
from torchverdict.watching.schedule import Outline, Planner

_MOST_CAUSES = 4


@dataclass
class CallSite:
    """One call of a compiled region."""

    region: Region
    compiled_at: Source | None
    # The function or module, and its arguments.
    call: tuple[Any, tuple[Any, ...], dict[str, Any]]
    outline: Outline
    # These three take time to find, so only a checked call has them.
    called_from: Source | None = None
    settings: dict[str, str] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    # The numbers of the graphs that it ran, in order.
    graphs: list[int] = field(default_factory=list)
    # What a call that was left out raised.
    unchecked_error: str | None = None
    # Which call of its region this is, by the count of each collector that saw it.
    numbers: dict[Collector, int] = field(default_factory=dict)


class Collector:
    def __init__(
        self, report: Report, directory: RunDirectory | None, progress: Callable[[str], None], keeps_inputs: bool = True
    ) -> None:
        self.report = report
        self.failure: str | None = None
        self._directory, self._progress = directory, progress
        self._store = InputStore(directory) if directory and keeps_inputs else None
        self._regions: dict[str, Region] = {}
        self._groups: dict[tuple[str, str, Verdict], dict[frozenset[str], Finding]] = {}
        self._planner = Planner(report.schedule)
        self._errors: dict[str | None, str] = {}
        self._outcomes = 0
        report.environment = {
            "python": platform.python_version(),
            "machine": platform.machine(),
        } | settings.environment()
        for sentence in filter(None, map(probes.missing, (probes.TAPS, probes.PASSES, probes.LOWERING))):
            self.note(sentence)

    def region(self, site: CallSite) -> Region:
        key = site.region.key
        if key not in self._regions:
            self._regions[key] = Region(site.region.name, site.region.source, site.region.options)
            self.report.regions.append(self._regions[key])
        return self._regions[key]

    def region_number(self, site: CallSite) -> int:
        return list(self._regions).index(site.region.key)

    def begin(self, site: CallSite) -> None:
        region = self.region(site)
        region.calls += 1
        site.numbers[self] = region.calls
        if region.calls == 1:
            self._progress(f"checking {region.name}")

    def wants(self, site: CallSite) -> bool:
        """Whether a call that has just begun is to be checked."""
        return self._planner.wants(site.region.key, site.numbers[self], site.outline)

    def checked(self, site: CallSite) -> None:
        self._planner.checked(site.region.key, site.outline, set(site.graphs))
        if self.report.doubts:
            self._review_doubts()

    def left_out(self, site: CallSite) -> None:
        region, call, error = self.region(site), site.numbers[self], site.unchecked_error
        region.calls_left_out += 1
        if error:
            self._doubt_error(region.key, f"Call {call} of {region.name}", error)
        if self._planner.left_out(region.key, call, site.outline, set(site.graphs), raised=error is not None):
            self._review_doubts()

    def unchecked_backward_raised(self, error: Exception) -> None:
        if self.report.total("calls_left_out"):
            self._doubt_error(None, "A compiled backward pass", describe_error(error))
            self._review_doubts()

    def _doubt_error(self, key: str | None, what: str, error: str) -> None:
        doubt = f"{what} was left out by the schedule and raised {error.rstrip('.')}. Eager mode may not have."
        self._errors.setdefault(key, doubt)

    def _review_doubts(self) -> None:
        doubts = [*self._errors.values()] + [
            f"Call {call} of {region.name} was left out by the schedule, and ran a new graph that no checked call ran."
            for key, region in self._regions.items()
            if (call := self._planner.last_miss(key))
        ]
        if doubts != self.report.doubts:
            self.report.doubts = doubts
            self.save()

    def saw_backward(self, roots: list[torch.Tensor]) -> None:
        """The program is starting a backward pass from these."""

    def note(self, text: str) -> None:
        if text not in self.report.not_checked and len(self.report.not_checked) < 100:
            self.report.not_checked.append(text)

    def expect_crash(self, site: CallSite, phase: str, verdict: Verdict, summary: str) -> None:
        finding = self._placed(Finding(verdict, summary), site, phase)
        if verdict is Verdict.BUG and finding.call == 1:
            finding.inputs = self._save_inputs(site, {})
        self.report.if_crashed = finding
        self.save()

    def record(
        self,
        site: CallSite,
        phase: str,
        outcome: Outcome,
        check: CallCheck | None = None,
        backward_pass: BackwardPass | None = None,
    ) -> None:
        self._outcomes += 1
        if outcome.verdict is not Verdict.IDENTICAL:
            finding = self._group(site, phase, outcome, backward_pass.cotangents if backward_pass else {})
            finding.drew_other_numbers |= bool(check and check.needed_eager_random)
        number = site.numbers[self]
        if number & (number - 1) == 0:
            self._progress(f"{site.region.name}, call {number}, {phase}: {outcome.verdict}")

    def _group(self, site: CallSite, phase: str, outcome: Outcome, cotangents: dict[str, torch.Tensor]) -> Finding:
        causes = self._groups.setdefault((site.region.key, phase, outcome.verdict), {})
        key = outcome.cause
        if key not in causes and len(causes) >= _MOST_CAUSES:
            key = next(reversed(causes))
        finding, tolerance = causes.get(key), outcome.tolerance()
        if finding is None or _needs_much_more(tolerance, finding.tolerance):
            finding = causes[key] = self._show(site, phase, outcome, instead_of=finding)
            # The verdict is on disk before the inputs are, which may be large.
            self.save()
            finding.inputs = self._save_inputs(site, cotangents)
        finding.tolerance = wider(finding.tolerance, tolerance) if finding.calls else tolerance
        rows, changed = outcome.top1_changes()
        finding.calls += 1
        finding.top1_rows += rows
        finding.top1_changed += changed
        return finding

    def _show(self, site: CallSite, phase: str, outcome: Outcome, instead_of: Finding | None) -> Finding:
        """Makes this call the one that stands for its group. It is not counted yet."""
        with quiet():
            finding = self._placed(outcome.finding(site.region.name), site, phase)
        finding.calls = 0
        if instead_of is not None:
            self.report.findings.remove(instead_of)
            totals = ("order", "calls", "tolerance", "top1_rows", "top1_changed")
            finding = dataclasses.replace(finding, **{name: getattr(instead_of, name) for name in totals})
        self.report.add(finding)
        return finding

    def _placed(self, finding: Finding, site: CallSite, phase: str) -> Finding:
        finding.region, finding.source, finding.called_from = site.region.name, site.region.source, site.called_from
        finding.phase, finding.call, finding.order = phase, site.numbers[self], self._outcomes
        finding.settings, finding.compiled_at = site.settings, site.compiled_at
        finding.region_number, finding.excerpt = self.region_number(site), excerpt_at(finding.source)
        return finding

    def _save_inputs(self, site: CallSite, cotangents: dict[str, torch.Tensor]) -> str | None:
        if self._store is None or site.snapshot is None:
            return None
        reached = {each.name: (each.before, each.requires_grad) for each in site.snapshot.tensors.values()}
        saved = self._store.save(self.report, reached, cotangents, site.snapshot.plain_arguments)
        if saved is None:
            self._progress(f"the inputs of {site.region.name} are too large to save")
        return saved

    def settle(self) -> None:
        self.report.if_crashed = None
        self.save()

    def save(self) -> None:
        if self._directory:
            self._directory.write_report(self.report)


def _needs_much_more(tolerance: Tolerance | None, so_far: Tolerance | None) -> bool:
    """Never for a bug, which is best shown by its first call: that has the least history behind it."""
    return so_far is not None and (tolerance is None or tolerance.atol > 4 * so_far.atol)
