"""Keeps one session's report up to date, on disk too if the session has a run directory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from torchverdict import policy, sentences
from torchverdict.cases.saving import Case, located_case, why_no_case
from torchverdict.checking.call import CheckedCall
from torchverdict.checking.outcome import Outcome
from torchverdict.checking.runs.backward_pass import BackwardPass
from torchverdict.checking.state.quiet import quiet
from torchverdict.compat import probes
from torchverdict.compat.runtime import devices, settings
from torchverdict.errors import TorchVerdictError
from torchverdict.identity import finding_id
from torchverdict.locating.locate import locate_flips
from torchverdict.reasons import Doubt, Reason, Remark, Skipped
from torchverdict.results import Ending, Finding, Region, Report, Source, Stop, Tolerance, wider
from torchverdict.rundir.directory import RunDirectory, holds_real_values
from torchverdict.rundir.inputs import InputStore
from torchverdict.user_code import excerpt_at
from torchverdict.verdict import Verdict, decide
from torchverdict.watching import findings
from torchverdict.watching.anomalies import INPUTS, RESULTS, WRITES, Anomaly, Covered
from torchverdict.watching.call_site import CallSite
from torchverdict.watching.choices import ChoiceLog
from torchverdict.watching.known_bugs import bugs_beside
from torchverdict.watching.progress import Progress, tell, tell_of_failure
from torchverdict.watching.schedule import Planner

_MOST_KINDS, _MOST_NOTES = 4, 100
Cotangents = dict[str, torch.Tensor]


class Collector:
    keeps_inputs = keeps_cases = True
    # Calls that it does not want are monitored, and may be checked afterwards.
    monitors = True
    # Where the search for the list of known bugs starts.
    project = Path()

    def __init__(self, report: Report, directory: RunDirectory | None, progress: Callable[[str], None]) -> None:
        self.report = report
        self._directory, self._progress = directory, Progress(progress)
        self._store = InputStore(directory) if directory and self.keeps_inputs else None
        self._regions: dict[str, Region] = {}
        self._groups: dict[tuple[str, str, Verdict], dict[frozenset[object], Finding]] = {}
        # For each kind of bug, by the graphs of a call that had it, its id if that is not the first such bug's.
        self._faults: dict[tuple[str, str, frozenset[object]], dict[frozenset[int], str | None]] = {}
        # The `order` of each bug whose suspect has been looked for.
        self._located: set[int] = set()
        self._planner = Planner(report.schedule)
        # The first of each kind, for each region.
        self._doubts: dict[tuple[str, str], Reason] = {}
        # By region, the latest call that was put off, and why.
        self._put_off: dict[str, tuple[int, str]] = {}
        # The graphs of the calls whose gradients were judged, and by region a call whose backward pass was put off.
        self._differentiated: set[int] = set()
        self._gradients_put_off: dict[str, tuple[set[int], Reason]] = {}
        self._outcomes = 0
        self._has_told_of_values = False
        self._covered: dict[str, Covered] = defaultdict(Covered)
        self._remarked: set[str] = set()
        self._without_tolerance: set[tuple[int, int]] = set()
        self.choices = ChoiceLog()
        # By the name of what it compiled, a line that did.
        self._compiled: dict[str, Source] = {}
        # Without a run directory, cases wait here until they are asked for.
        self.unsaved: list[Callable[[RunDirectory], None]] = []
        machine = {"python": platform.python_version(), "machine": platform.machine()}
        report.environment = machine | settings.environment()
        for feature in ("taps", "named_passes", "lowering", "packages"):
            if name := probes.missing(feature):
                self.note(Skipped.MISSING_HOOK(name=name, feature=feature))

    @property
    def has_failed(self) -> bool:
        return self.report.ending.kind is Stop.TOOL_ERROR

    def fail(self, message: str) -> None:
        """End this session's watching, and keep the findings so far."""
        if not self.has_failed:
            self.report.ending = Ending(Stop.TOOL_ERROR, message)
            tell_of_failure(message)
            self.settle()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """End only this session if its run directory cannot be written."""
        try:
            yield
        except TorchVerdictError as error:
            self.fail(str(error))

    def region(self, site: CallSite) -> Region:
        return self._own(site.region)

    def _own(self, region: Region) -> Region:
        """Return this report's counts for a region."""
        if (key := region.key) not in self._regions:
            self._regions[key] = dataclasses.replace(region)
            self.report.regions.append(self._regions[key])
        return self._regions[key]

    def add_comparison(self, region: Region, found: list[Finding], has_gradients: bool, judged_gradients: bool) -> None:
        """Count a call of `compare`, and add its findings. Those that an earlier call had are only counted."""
        own = self._own(region)
        own.calls, own.calls_checked = own.calls + 1, own.calls_checked + 1
        own.calls_with_gradients += has_gradients
        own.gradients_checked += judged_gradients
        for finding in found:
            self._outcomes += 1
            numbers = {
                "region_number": list(self._regions).index(region.key),
                "call": own.calls,
                "order": self._outcomes,
            }
            finding = dataclasses.replace(finding, id=finding_id(finding, own), **numbers)  # type: ignore[arg-type]
            if earlier := next((each for each in self.report.findings if each.id == finding.id), None):
                earlier.calls += 1
                earlier.tolerance = wider(earlier.tolerance, finding.tolerance)
            else:
                self.report.add(finding)
        self.save()

    def region_number(self, site: CallSite) -> int:
        return list(self._regions).index(site.region.key)

    def has_bug_in(self, site: CallSite) -> bool:
        """Tell whether a bug has been found in the results of this region."""
        return (site.region.key, "forward", Verdict.BUG) in self._groups

    def begin(self, site: CallSite) -> None:
        region = self.region(site)
        region.calls += 1
        self.choices.forget(region.key)
        site.numbers[self] = region.calls
        if self._progress.calling(region, self.report):
            self.save()

    def wants(self, site: CallSite) -> bool:
        """Tell whether a call that has just begun is to be checked."""
        return self._planner.wants(site.region.key, site.numbers[self], site.outline, bool(self.anomaly(site, INPUTS)))

    def anomaly(self, site: CallSite, *groups: str) -> Anomaly:
        covered = self._covered[site.region.key]
        found = (covered.anomaly(group, site.sizes[group]) for group in groups if self.monitors and group in site.sizes)
        return max(found, default=Anomaly.NONE)

    def wants_late_check(self, site: CallSite, raised: bool) -> bool:
        """Tell whether a call that has just ended should have been checked."""
        is_new = raised or not self._planner.has_checked(set(site.graphs))
        return self.monitors and (is_new or bool(self.anomaly(site, RESULTS, WRITES)))

    def note_sizes(self, site: CallSite, groups: list[str], was_checked: bool) -> None:
        anomaly, key = self.anomaly(site, *groups), site.region.key
        if anomaly and not was_checked and site.why_no_late_check:
            facts = {"region": site.region.name, "why": sentences.wording(site.why_no_late_check)}
            self._planner.missed(key, site.numbers[self], site.outline, set())
            if anomaly is not Anomaly.DRIFT:
                self.doubt(Doubt.SURPRISE(call=site.numbers[self], what=anomaly.name.lower(), **facts), key)
            elif Skipped.PUT_OFF(**facts) not in self.report.not_checked_reasons:
                self.note(Skipped.SURPRISE(**facts))
        for group in site.sizes.keys() & groups:
            self._covered[key].saw(group, site.sizes[group])
            if was_checked or (anomaly and site.why_no_late_check):
                self._covered[key].cover(group, site.sizes[group])

    def checked(self, site: CallSite) -> None:
        self.region(site).calls_since_check = 0
        self._planner.checked(site.region.key, site.outline, set(site.graphs), site.work)
        self.note_sizes(site, [INPUTS, RESULTS, WRITES], was_checked=True)
        if self.report.doubts:
            self._review_doubts()

    def left_out(self, site: CallSite, error: str | None) -> None:
        region, call = self.region(site), site.numbers[self]
        region.calls_left_out += 1
        region.calls_since_check += 1
        self.note_sizes(site, [INPUTS, RESULTS, WRITES], was_checked=False)
        if error:
            self.doubt(Doubt.LEFT_OUT_RAISED(call=call, region=region.name, error=error.rstrip(".")), region.key)
        if error or not self._planner.has_checked(set(site.graphs)):
            self._planner.missed(region.key, call, site.outline, set(site.graphs))
            self._review_doubts()

    def saw_compile(self, name: str, source: Source) -> None:
        self._compiled.setdefault(name, source)

    def finish(self) -> None:
        called = {region.name for region in self.report.regions}
        for name in (name for name in self._compiled if name not in called):
            self.note(Skipped.NEVER_CALLED(region=name, source=dataclasses.asdict(self._compiled[name])))
        self.settle()
        if self._directory:
            with self._writing():
                self._directory.remove_unused_inputs(self.report)

    def put_off(self, site: CallSite, refusal: Reason) -> None:
        """Note that a call will be left out, although the schedule wants it."""
        why = sentences.wording(refusal)
        self._put_off[site.region.key] = site.numbers[self], why
        self.note(Skipped.PUT_OFF(region=site.region.name, why=why))

    def gradients_put_off(self, site: CallSite, refusal: Reason) -> None:
        """Put the run in doubt until a backward pass through these graphs is judged, and check the next call."""
        facts = {"region": site.region.name, "why": sentences.wording(refusal)}
        self.note(Skipped.GRADIENTS_PUT_OFF(**facts))
        doubt = Doubt.GRADIENTS_PUT_OFF(call=site.numbers[self], **facts)
        self._gradients_put_off[site.region.key] = set(site.graphs), doubt
        self._planner.missed(site.region.key, site.numbers[self], site.outline, set())
        self._review_doubts()

    def unchecked_backward_raised(self, error: str) -> None:
        if self.report.total("calls_left_out"):
            self.doubt(Doubt.LEFT_OUT_BACKWARD(error=error.rstrip(".")))

    def doubt(self, reason: Reason, region_key: str = "") -> None:
        """Add a reason that keeps the run from being harmless."""
        self._doubts.setdefault((reason.code, region_key), reason)
        self._review_doubts()

    def _review_doubts(self) -> None:
        doubts = list(self._doubts.values())
        doubts += (
            doubt for graphs, doubt in self._gradients_put_off.values() if graphs.isdisjoint(self._differentiated)
        )
        for key, region in self._regions.items():
            if call := self._planner.last_miss(key):
                put_off, why = self._put_off.get(key, (0, ""))
                doubt = Doubt.PUT_OFF(why=why) if call == put_off else Doubt.LEFT_OUT_GRAPH()
                doubts.append(doubt.adding(call=call, region=region.name))
        if doubts != self.report.doubt_reasons:
            self.report.set_doubts(doubts)
            self.save()

    def saw_backward(self, roots: list[torch.Tensor]) -> None:
        """Hear that the program is starting a backward pass from these tensors."""

    def saw_devices(self, used: set[torch.device]) -> None:
        """Record the devices of a checked call, and note those of a kind that is untested."""
        # Every program uses its CPU a little, so that counts only where there is no accelerator.
        for device in {each for each in used if each.type != "cpu"} or used:
            if device.type == "cuda" and "gpu" not in self.report.environment:
                self.report.environment |= settings.gpu_environment()
            if (kind := devices.kind_of(device)) not in policy.TESTED_DEVICES:
                self.note(Skipped.UNTESTED_DEVICE(kind=kind, device=device.type))

    def note(self, reason: Reason) -> None:
        self.report.note(reason if len(self.report.not_checked) < _MOST_NOTES else Skipped.MORE(most=_MOST_NOTES))

    def expect_crash(self, site: CallSite, phase: str, reason: Reason) -> None:
        finding = self._placed(Finding(decide([reason]), sentences.say(reason), reasons=[reason]), site, phase)
        if finding.verdict is Verdict.BUG and finding.call == 1:
            finding.inputs = self._save_inputs(site, {})
        self.report.if_crashed = finding
        self.save()

    def judged(
        self, site: CallSite, phase: str, outcome: Outcome, check: CheckedCall, real: BackwardPass | None
    ) -> None:
        self._remark_on(site, outcome)
        if phase == "backward":
            self._differentiated.update(site.graphs)
            self._review_doubts()
        fault = self._other_fault(site, phase, outcome, check, real)
        if finding := self.record(site, phase, outcome, real.cotangents if real else {}, fault):
            finding.drew_other_numbers |= check.drew_other_numbers
            if self.keeps_cases and finding.verdict is Verdict.BUG and finding.order not in self._located:
                self._located.add(finding.order)
                self._keep_case(finding, outcome, check, real)
                finding.id = finding_id(finding, site.region)
                self._add_bugs_beside(finding, check, real)
                self.save()
            elif self.keeps_cases and self._is_newly_without_tolerance(finding):
                locate_flips(finding, check)
            if self.monitors and phase == "forward":
                self.choices.expect(site.region.key, site.numbers[self], finding, outcome, check.real.tensors)

    def _other_fault(
        self, site: CallSite, phase: str, outcome: Outcome, check: CheckedCall, real: BackwardPass | None
    ) -> str | None:
        """Return the id of a bug that shows like the region's first one, but has another cause in another graph.

        Counted with the first, it would pass wherever that one is known.
        """
        if not (self.keeps_cases and outcome.verdict is Verdict.BUG):
            return None
        kind, graphs = findings.kind_of(outcome), frozenset(site.graphs)
        first = self._groups.get((site.region.key, phase, outcome.verdict), {}).get(kind)
        faults = self._faults.setdefault((site.region.key, phase, kind), {})
        if first is not None and graphs not in faults:
            with quiet():
                trial = self._placed(findings.finding_of(outcome, site.region.name, site.names), site, phase)
            # A failure to locate it leaves it with no suspect, and so with an id of its own.
            with contextlib.suppress(Exception):
                located_case(trial, outcome, check, real)
            trial.id = finding_id(trial, site.region)
            faults[graphs] = None if trial.id == first.id else trial.id
            if trial.id == first.id:
                self._add_bugs_beside(trial, check, real)
        return faults.setdefault(graphs, None)

    def _add_bugs_beside(self, bug: Finding, check: CheckedCall, real: BackwardPass | None) -> None:
        for other, case in bugs_beside(bug, self.report, self.project, check, real):
            self.report.add(other)
            if case:
                self._save_case(case, other)

    def _is_newly_without_tolerance(self, finding: Finding) -> bool:
        if finding.verdict is not Verdict.ROUNDING or finding.tolerance or finding.phase != "forward":
            return False
        is_new = (finding.order, finding.call) not in self._without_tolerance
        self._without_tolerance.add((finding.order, finding.call))
        return is_new

    def _remark_on(self, site: CallSite, outcome: Outcome) -> None:
        # After a wrong call, both sides may start from a NaN that the compiler made.
        is_all_right = outcome.verdict.harmless and all(each.verdict.harmless for each in self.report.findings)
        if site.region.key in self._remarked or self._doubts or not is_all_right:
            return
        # An infinity that is there from the start is a mask's.
        was_finite = self._covered[site.region.key].was_finite(RESULTS)
        if found := findings.not_finite_in_both(outcome, infinity_counts=was_finite):
            self._remarked.add(site.region.key)
            inherited = "" if all(size.is_finite for size in site.sizes.get(INPUTS, {}).values()) else "from_inputs"
            facts = {"call": site.numbers[self], "region": site.region.name, "inherited": inherited}
            self.report.remark(Remark.NOT_FINITE(name=found[0], what=found[1], **facts))

    def _keep_case(self, finding: Finding, outcome: Outcome, check: CheckedCall, real: BackwardPass | None) -> None:
        try:
            case = located_case(finding, outcome, check, real)
        except Exception as error:
            finding.no_case = why_no_case(error)
            return
        self._save_case(case, finding)

    def _save_case(self, case: Case, finding: Finding) -> None:
        if self._directory:
            with self._writing():
                case.save(self._directory, self.report, finding)
                self._tell_of_values(finding.case)
        else:
            self.unsaved.append(functools.partial(case.save, report=self.report, finding=finding))

    def record(
        self, site: CallSite, phase: str, outcome: Outcome, cotangents: Cotangents, fault: str | None = None
    ) -> Finding | None:
        self._outcomes += 1
        finding = None if outcome.verdict is Verdict.IDENTICAL else self._group(site, phase, outcome, cotangents, fault)
        self._progress.judged(site.region, site.numbers[self], phase, outcome.verdict)
        return finding

    def _group(
        self, site: CallSite, phase: str, outcome: Outcome, cotangents: Cotangents, fault: str | None
    ) -> Finding:
        kinds = self._groups.setdefault((site.region.key, phase, outcome.verdict), {})
        key = findings.kind_of(outcome) | ({fault} if fault else set())
        if key not in kinds and len(kinds) >= _MOST_KINDS:
            key = next(reversed(kinds))
        finding = kinds.get(key)
        tolerance = findings.tolerance_of(outcome) if outcome.is_measured or finding is None else finding.tolerance
        has_figures = all(ruling.reference is not None for ruling in outcome.rulings)
        if finding is None or (has_figures and _needs_much_more(tolerance, finding.tolerance)):
            finding = kinds[key] = self._show(site, phase, outcome, instead_of=finding)
            # The verdict is on disk before the inputs are, which may be large.
            self.save()
            finding.inputs = self._save_inputs(site, cotangents)
            self._tell_of_values(finding.inputs)
        finding.tolerance = wider(finding.tolerance, tolerance) if finding.calls else tolerance
        rows, changed = findings.top1_changes(outcome)
        finding.calls += not site.is_one_graph or site.counts_in(self, phase, outcome.verdict, key)
        finding.top1_rows += rows
        finding.top1_changed += changed
        return finding

    def _show(self, site: CallSite, phase: str, outcome: Outcome, instead_of: Finding | None) -> Finding:
        """Make this call the one that stands for its group, without counting it yet."""
        with quiet():
            finding = self._placed(findings.finding_of(outcome, site.region.name, site.names), site, phase)
        finding.calls = 0
        if instead_of is not None:
            self.report.findings.remove(instead_of)
            totals = ("order", "calls", "tolerance", "top1_rows", "top1_changed", "choices")
            finding = dataclasses.replace(finding, **{name: getattr(instead_of, name) for name in totals})
        self.report.add(finding)
        return finding

    def _placed(self, finding: Finding, site: CallSite, phase: str) -> Finding:
        finding.region, finding.source, finding.called_from = site.region.name, site.region.source, site.called_from
        finding.phase, finding.call, finding.order = phase, site.numbers[self], self._outcomes
        finding.settings, finding.compiled_at = site.settings, site.compiled_at
        finding.region_number, finding.excerpt = self.region_number(site), excerpt_at(finding.source)
        finding.id = finding_id(finding, site.region)
        return finding

    def _save_inputs(self, site: CallSite, cotangents: Cotangents) -> str | None:
        if self._store is None or site.snapshot is None or devices.failure():
            return None
        reached = {each.name: (each.before, each.requires_grad) for each in site.snapshot.tensors.values()}
        with self._writing():
            saved = self._store.save(self.report, reached, cotangents, site.snapshot.plain_arguments)
            if saved is None:
                self._progress.say(f"the inputs of {site.region.name} are too large to save")
            return saved
        return None

    def _tell_of_values(self, manifest: str | None) -> None:
        if manifest and self._directory and not self._has_told_of_values:
            self._has_told_of_values = True
            tell(holds_real_values(self._directory))

    def settle(self) -> None:
        self.report.if_crashed = None
        self.save()

    def save(self) -> None:
        if self._directory:
            with self._writing():
                self._directory.write_report(self.report)


def _needs_much_more(tolerance: Tolerance | None, so_far: Tolerance | None) -> bool:
    """Tell whether a call needs a far wider tolerance than those before it.

    That is never so for a bug, which is best shown by its first call.
    """
    return so_far is not None and (tolerance is None or tolerance.atol > 4 * so_far.atol)
