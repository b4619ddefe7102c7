"""What a run found. These classes are `report.json`, field for field, and import no torch.

A field that is added goes after `KW_ONLY`, with a default. A stored report may lack those, and no others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, Literal

from torchverdict import policy, sentences
from torchverdict.errors import TorchVerdictError
from torchverdict.reasons import WRONG_KERNELS, Doubt, Fault, Reason, Refusal, Same, error_outline
from torchverdict.verdict import Evidence, Verdict, decide

# The prefix of the names of a call's results.
RESULT = "output"


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    module: str | None = None


@dataclass
class Excerpt:
    """Lines of the user's source, kept so that showing a report never opens their files."""

    LINES_AROUND: ClassVar[int] = 6

    first_line: int
    lines: list[str]

    def line_of(self, source: Source) -> str:
        return self.lines[source.line - self.first_line].strip()


@dataclass
class Element:
    """One element of a tensor, with its eager, compiled and float64 reference values."""

    index: list[int]
    eager: float
    compiled: float
    reference: float

    @property
    def gap(self) -> float:
        return abs(self.eager - self.compiled)


@dataclass
class Distance:
    """One side's distance from the float64 reference, over the elements where the reference is finite."""

    largest: float
    rms: float


@dataclass
class Tolerance:
    rtol: float
    atol: float


def wider(first: Tolerance | None, second: Tolerance | None) -> Tolerance | None:
    """Return the tolerance that covers both. None, given or returned, means that no tolerance would do."""
    return first and second and Tolerance(max(first.rtol, second.rtol), max(first.atol, second.atol))


@dataclass
class DifferenceMap:
    """A map of where in a tensor the two sides differ. The last dimension runs across, and the others down."""

    # A character for each block of elements, by its largest difference: "." for none, "!" for NaN or infinity, and
    # the digit d for one in the decade that ends at 10 ** (top - d). 9 also stands for all that are smaller.
    rows: list[str]
    top: int


@dataclass
class ErrorCounts:
    """Counts of one side's elements, by their distance from the float64 reference."""

    exact: int
    bins: list[int]
    not_finite: int


@dataclass
class Histogram:
    """A histogram of both sides' errors against float64.

    Bin n begins at 2 ** (lowest + n * step). The first bin also holds every smaller error.
    """

    lowest: int
    step: int
    eager: ErrorCounts
    compiled: ErrorCounts


@dataclass
class Measurements:
    dtype: str
    shape: list[int]
    differing: int
    typical_size: float
    eager_error: Distance
    compiled_error: Distance
    largest_absolute: Element
    largest_relative: Element
    eager_has_nan: bool = False
    map: DifferenceMap | None = None
    histogram: Histogram | None = None
    _: KW_ONLY
    # If true, the `eager` fields describe the reference, and the `compiled` fields the candidate.
    from_compare: bool = False

    @property
    def sides(self) -> tuple[str, str]:
        """Return what a report calls the two sides."""
        return ("reference", "candidate") if self.from_compare else ("eager", "compiled")


class Sign(str, Enum):
    """The way in which a failure shows itself: wrong values, an exception, a crash and so on."""

    VALUES = "values"
    FORM = "form"
    SHARING = "sharing"
    DETACHED = "detached"
    ERROR = "error"
    CRASH = "crash"


# Every Fault is listed here. Its sign decides what a repro asserts.
_SIGNS = {
    Sign.VALUES: [
        Fault.OUTSIDE_ALLOWANCE,
        Fault.REWRITTEN,
        *WRONG_KERNELS,
        Fault.REPLAY,
        Fault.BESIDE_KNOWN,
        Fault.ADDED_ROUNDINGS,
        Fault.SYSTEMATIC,
        Fault.NOISY,
        Fault.UNSTABLE,
        Fault.OTHER_FORMAT,
        Fault.WRITES,
        Fault.DOES_NOT_WRITE,
        Fault.UNWRITTEN,
        Fault.OVERFLOWS,
        Fault.EXACT_VALUES,
        Fault.OTHER_OBJECT,
        Fault.OTHER_ORDER,
        Fault.OUT_OF_RANGE,
        Fault.MOVES_IDLE_WEIGHT,
        Fault.SUCCEEDS,
        Fault.OVERWRITES_GRADIENT,
        Fault.RUN_EARLY,
        Fault.IGNORED_CACHE,
        Fault.NO_PATH,
        Fault.NEW_VERSION,
        Fault.SAME_VERSION,
    ],
    Sign.FORM: [Fault.OTHER_FORM, Fault.INFERENCE_TENSOR],
    Sign.SHARING: [Fault.SHARES, Fault.DOES_NOT_SHARE, Fault.REUSES_RESULT, Fault.KEPT_RESULTS],
    Sign.DETACHED: [Fault.DETACHED, Fault.ATTACHED],
    Sign.ERROR: [Fault.RAISES, Fault.RAISES_ANOTHER],
    Sign.CRASH: [Fault.CRASHES, Fault.CORRUPTS],
}


@dataclass
class Difference:
    """One thing that a caller can observe and that is not the same on both sides."""

    name: str
    verdict: Verdict
    reason: str
    measurements: Measurements | None = None
    sign: Sign = Sign.VALUES
    _: KW_ONLY
    reasons: list[Reason] = field(default_factory=list)

    @classmethod
    def of(cls, evidence: Evidence, measurements: Measurements | None = None) -> Difference:
        reasons = evidence.reasons
        sign = next((sign for sign, codes in _SIGNS.items() if reasons[0].is_a(*codes)), Sign.VALUES)
        text = sentences.about_difference(reasons)
        return cls(evidence.name, evidence.verdict, text, measurements, sign, reasons=reasons)

    @property
    def error(self) -> str:
        """Return a key that is equal for two failures with the same message, apart from sizes and names."""
        return error_outline(self.fact("error"))

    def fact(self, name: str) -> str:
        return next((str(each.facts[name]) for each in self.reasons if name in each.facts), "")


@dataclass
class Intermediate:
    """One buffer that a kernel wrote. Errors are root mean squares, or None where no node has the buffer's value."""

    graph: str
    buffer: str
    kernel: str
    ops: list[str]
    source: Source | None
    dtype: str
    shape: list[int]
    # The root mean square of the float64 value.
    size: float | None = None
    # Errors against float64, accumulated over all earlier steps, including the last of Inductor's passes.
    eager_error: float | None = None
    compiled_error: float | None = None
    # The difference between compiled and eager, accumulated in the same way.
    difference: float | None = None
    # The distance from any value that the kernel's own inputs can give, its verdict, and that distance as a share.
    local_error: float | None = None
    local_verdict: Verdict | None = None
    local_excess: float = 0.0
    # The least local error that would have shown.
    allowance: float | None = None
    # The buffer has no ruling of its own, but all that its kernel computes went into another buffer's ruling.
    is_partial_result: bool = False
    # How many times larger the relative difference is than in any of its inputs.
    growth: float = 0.0


@dataclass
class Trace:
    """The intermediates of one call."""

    intermediates: list[Intermediate] = field(default_factory=list)
    # Whether the instrumented run gave the same bits as the real one.
    matches_real_run: bool = False
    # For "compiled", "eager" and "float64": the first intermediate, by position, that changed in a second run.
    first_unrepeatable: dict[str, int] = field(default_factory=dict)


@dataclass
class Misfit:
    """The distance of one kernel's buffer, graph pass or decomposition from what its own inputs give."""

    graph: str
    name: str
    ops: list[str]
    source: Source | None
    # None if it could not be judged.
    verdict: Verdict | None
    # The error, and the threshold from which it counts as wrong. Both are relative to the size of the values.
    misfit: float | None = None
    resolution: float | None = None


class Effect(str, Enum):
    NONE = "none"
    CURES = "cures"
    EXACT = "exact"
    CHANGES = "changes"
    UNKNOWN = "unknown"


@dataclass
class Experiment:
    change: str
    effect: Effect
    detail: str = ""
    # For a harmless difference: how much of it is left, and the error against float64 in units of eager mode's.
    remaining: float | None = None
    error: float | None = None
    _: KW_ONLY
    # If the change stopped the compiler early, the last stage that ran: "dynamo", "aot", "decomposed" or "passes".
    stopped_after: str | None = None


@dataclass
class Culprit:
    """One fault, with its stage, cause and source line. A call can have several."""

    stage: str | None
    cause: str
    ops: list[str] = field(default_factory=list)
    source: Source | None = None
    source_text: str = ""
    generated_code: str = ""
    experiments: list[Experiment] = field(default_factory=list)
    # Where a search starts: which of the call's runs of a graph, and the names of the nodes that have the fault.
    graph_run: int | None = None
    nodes: list[str] = field(default_factory=list)
    _: KW_ONLY
    reasons: list[Reason] = field(default_factory=list)

    @classmethod
    def of(cls, stage: str | None, *reasons: Reason, **fields: Any) -> Culprit:
        return cls(stage, sentences.say(*reasons), **fields, reasons=list(reasons))


@dataclass
class Analysis:
    culprits: list[Culprit] = field(default_factory=list)
    trace: Trace | None = None
    # For a harmless difference: the positions in the trace where it begins and where it grows most, and the lines of
    # Python that make both sides agree bit for bit.
    began: int | None = None
    amplified: int | None = None
    exact_settings: list[str] | None = None
    # The real call's error against float64, in units of eager mode's error.
    error: float | None = None
    notes: list[str] = field(default_factory=list)
    _: KW_ONLY
    # If no settings give eager mode's bits: those that come closest, and the share of the difference that is left.
    closest_settings: list[str] | None = None
    remaining: float | None = None
    # The call's time without and with the exact or the closest settings.
    before: Timing | None = None
    after: Timing | None = None


@dataclass
class Timing:
    """The seconds that one call takes, without compile time."""

    eager: float
    compiled: float


@dataclass
class Workaround:
    code: str
    verified: bool
    description: str = ""
    # A sentence on the result of testing it.
    result: str = ""
    before: Timing | None = None
    after: Timing | None = None
    _: KW_ONLY
    # Whether it cures the saved case. `verified` is about the whole program.
    tested_on_case: bool = False


@dataclass
class OtherTorch:
    """The same call under another Python's torch. `gone` is None if the call was not reached or judged there."""

    python: str
    torch: str
    gone: bool | None
    summary: str


@dataclass
class NewFinding:
    """A bug or a doubt that the program has with another Python's torch, and not with its own."""

    python: str
    torch: str
    verdict: Verdict
    summary: str
    # Both are None for a doubt about the whole run.
    id: str | None = None
    source: Source | None = None
    known: bool = False


@dataclass
class Repro:
    """What is known about repro/repro.py."""

    # Whether the reduction has ended, because nothing more can be removed.
    finished: bool = False
    # Whether it failed as expected in a fresh process, and passed with compilation off.
    replayed: bool = False
    lines: int = 0
    # The number of operators, or None if the repro was reduced as source code.
    ops: int | None = None
    largest_input: int | None = None
    # The names of the data files beside the repro.
    data: list[str] = field(default_factory=list)
    sign: Sign = Sign.VALUES
    # The share of calls that had the bug before the reduction.
    rate: float = 1.0
    depends_on: list[str] = field(default_factory=list)
    # The source of a variant that passes, one reduction step away.
    nearest_passing: str | None = None
    trials: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    _: KW_ONLY
    # How the repro's own results differ, if it was reduced as a graph.
    difference: Difference | None = None


@dataclass
class KernelCheck:
    """A count of the compiler's floating-point operators that were checked from their kernel's real inputs."""

    checked: int
    operators: int
    # The smallest relative fault that would not have passed: the median over the tensors that generated kernels stored,
    # or over those of library calls if that is coarser.
    resolution: float


@dataclass
class Choices:
    """The effect of a difference where the program picks among a result's entries, over all checked calls."""

    # How the program picks ("argmax", "sample" or "cross-entropy"), from which result, and on which line.
    way: str
    name: str
    source: Source | None
    # The number of rows of scores, and of those whose largest entry is not the same as in eager mode.
    total: int
    changed: int
    # In log-probability: the widest lead of eager mode's choice in a changed row, and the largest difference in any.
    widest_lead: float
    largest_gap: float
    first_changed_call: int | None
    # Whether the program picks at the last position of each sequence, as text generation does.
    are_tokens: bool


@dataclass
class Finding:
    """The calls of one compiled region that got one verdict in one phase, represented by one of the worst."""

    verdict: Verdict
    summary: str
    region: str = ""
    region_number: int = 0
    phase: str = "forward"
    call: int = 1
    calls: int = 1
    order: int = 0
    # In a job of several ranks, the ranks that had this finding. The other fields come from the first of them.
    ranks: list[int] = field(default_factory=list)
    source: Source | None = None
    # The lines around `source`.
    excerpt: Excerpt | None = None
    compiled_at: Source | None = None
    called_from: Source | None = None
    differences: list[Difference] = field(default_factory=list)
    differences_omitted: int = 0
    excess: float = 0.0
    tolerance: Tolerance | None = None
    # Over all calls of this finding: the rows of the outputs, and how many of them have another argmax.
    top1_rows: int = 0
    top1_changed: int = 0
    torch_same: bool | None = None
    # The compiled call drew other random numbers than eager mode, so a rerun with eager mode's was judged.
    drew_other_numbers: bool = False
    advice: str | None = None
    inputs: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    stage: str | None = None
    ops: list[str] = field(default_factory=list)
    cause: str | None = None
    workaround: Workaround | None = None
    analysis: Analysis | None = None
    repro: Repro | None = None
    other_torches: list[OtherTorch] = field(default_factory=list)
    _: KW_ONLY
    # The reasons behind `summary` and `advice`.
    reasons: list[Reason] = field(default_factory=list)
    kernels: KernelCheck | None = None
    # The smallest relative error that counts as a fault: the median over the tensors that were judged end to end.
    resolution: float | None = None
    # The manifest of its case in the run directory, or why a bug has none.
    case: str | None = None
    no_case: str | None = None
    # The child processes that had this finding, and whether the report's `command` alone would not make its call.
    processes: list[str] = field(default_factory=list)
    in_other_process: bool = False
    # What the program calls its results, as in {"output[0]": "logits"}.
    names: dict[str, str] = field(default_factory=dict)
    choices: Choices | None = None
    # For a bug: the kernel, pass or decomposition that the check found wrong, and every step judged up to that one.
    suspect: Culprit | None = None
    misfits: list[Misfit] = field(default_factory=list)
    # For `compare`, the name of the reference. `region` is then the candidate's name.
    reference: str | None = None
    # The id is the same in every run that has this finding. The finding is `known` if the project accepts it.
    id: str = ""
    known: bool = False
    # True for a bug whose call was searched for other wrong steps, each of which then has a finding.
    others_searched: bool = False
    # In the run directory of a whole pytest run, the tests that had it.
    tests: list[str] = field(default_factory=list)

    @property
    def was_refused(self) -> bool:
        """Tell whether the call could not be checked at all. Then it cannot be in a rerun either."""
        return bool(self.reasons) and self.reasons[0].is_a(Refusal)

    @property
    def culprits(self) -> list[Culprit]:
        """Return the culprits that `analyze` found, or else the check's suspect."""
        return (self.analysis.culprits if self.analysis else []) or ([self.suspect] if self.suspect else [])

    def known_as(self, name: str) -> str:
        """Return the name of a difference as the program spells it, such as "logits" for "output[0]"."""
        for position, own in self.names.items():
            if name == position or name.startswith((f"{position}[", f"{position}.")):
                return own + name.removeprefix(position)
        return name


@dataclass
class Region:
    """One compiled function or module, and how much of its work was checked."""

    name: str
    source: Source | None = None
    options: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    calls_checked: int = 0
    calls_not_compiled: int = 0
    # The calls that the checking schedule left out.
    calls_left_out: int = 0
    calls_with_gradients: int = 0
    gradients_checked: int = 0
    _: KW_ONLY
    # The calls that were left out after the last check.
    calls_since_check: int = 0
    # For a candidate given to `compare`, the name of the reference.
    reference: str | None = None
    # The name with the classes and functions around it. A lambda's also has the names that it uses.
    qualified_name: str = ""

    @property
    def key(self) -> str:
        """Return a key that is equal for the same code compiled in the same way, whichever object or rank holds it."""
        return repr((self.name, self.source, self.options, self.reference))


class Stop(str, Enum):
    RUNNING = "running"
    FINISHED = "finished"
    ASSERTION = "assertion"
    EXCEPTION = "exception"
    EXIT = "exit"
    CRASH = "crash"
    INTERRUPT = "interrupt"
    TOOL_ERROR = "tool_error"


@dataclass
class Ending:
    """The way in which the watched program ended."""

    kind: Stop = Stop.RUNNING
    detail: str = ""
    source: Source | None = None
    exit_status: int | None = None

    @property
    def is_regular(self) -> bool:
        """Tell whether the program finished or failed an assertion, as most programs that show a mismatch do."""
        return self.kind in (Stop.FINISHED, Stop.ASSERTION)


@dataclass
class Drift:
    """The loss of each backward pass, in whole runs of the program."""

    eager: list[float]
    compiled: list[float]
    # Eager runs that are one rounding apart from the first.
    nudged: list[list[float]]
    # Whether compiled strays from eager no more than those do. None if that cannot be told.
    is_ordinary: bool | None
    summary: str


@dataclass(frozen=True)
class Schedule:
    first: int = policy.FIRST_CALLS
    # If None, calls are checked ever more rarely as the run goes on.
    every: int | None = None

    @classmethod
    def from_options(cls, first: int, every: int | None) -> Schedule:
        for name, value in (("first", first), ("every", 1 if every is None else every)):
            if type(value) is not int or value < 1:
                raise TorchVerdictError(f"check-{name} must be a whole number of calls, 1 or more, not {value!r}.")
        return cls(first, every)


@dataclass
class Report:
    """The result of watching a program."""

    findings: list[Finding] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    ending: Ending = field(default_factory=Ending)
    command: list[str] = field(default_factory=list)
    cwd: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    # Names of the environment variables that the program set before it first compiled.
    variables_set: list[str] = field(default_factory=list)
    # How many processes the job had. The counts in `regions` are their totals.
    ranks: int = 1
    drift: Drift | None = None
    # The doubts that rule out a harmless verdict, whatever the checked calls gave.
    doubts: list[str] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    # What to report should the process die now: a crash leaves no chance to write anything.
    if_crashed: Finding | None = None
    _: KW_ONLY
    # The reasons behind `not_checked` and `doubts`, in the same order.
    not_checked_reasons: list[Reason] = field(default_factory=list)
    doubt_reasons: list[Reason] = field(default_factory=list)
    # The environment variables that steer torch or a launcher, for reruns.
    launched_with: dict[str, str] = field(default_factory=dict)
    # The command given to `run`, if it is not `command` but started it, and how many processes compiled something.
    launcher: list[str] = field(default_factory=list)
    processes: int = 1
    # Other observations, which are not the compiler's fault.
    remarks: list[str] = field(default_factory=list)
    remark_reasons: list[Reason] = field(default_factory=list)
    # The display name of each notebook cell, keyed by the file name that Python gives the cell.
    cells: dict[str, str] = field(default_factory=dict)
    # The ids that the project lists as known, and that no finding has.
    known_but_gone: list[str] = field(default_factory=list)
    # What `analyze --python` found that this run does not have.
    new_with_other_torch: list[NewFinding] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return decide((reason for reason, _ in self.about_the_run()), (each.verdict for each in self.findings))

    @property
    def verdict_apart_from_known(self) -> Verdict:
        """Return the verdict that decides the exit status, in which a known finding counts as harmless."""
        reasons = [reason for reason, _ in self.about_the_run()] or [Same.RUN()]
        return decide(reasons, (each.verdict for each in self.findings if not each.known))

    def apart_from_known(self) -> Report:
        """Return a copy without the known findings."""
        return replace(self, findings=[each for each in self.findings if not each.known])

    def mark_known(self, ids: Sequence[str]) -> None:
        """Mark the findings that have these ids, and those on gradients that only follow from such a bug."""
        everything: list[Finding | NewFinding] = [*self.findings, *self.new_with_other_torch]
        for each in everything:
            each.known = each.id in ids and not each.verdict.harmless
        for finding in self.findings:
            causes = self._wrong_results_before(finding)
            finding.known |= finding.verdict is Verdict.BUG and bool(causes) and all(each.known for each in causes)
        self.findings.sort(key=_worst_first)
        found = {each.id for each in everything}
        # A call that raised or could not be judged may still have the bug.
        is_open = any(each.verdict is Verdict.INCONCLUSIVE and not each.known for each in self.findings)
        has_raised = any(it.sign is Sign.ERROR for each in self.findings if not each.known for it in each.differences)
        can_tell = self.ending.is_regular and not (is_open or has_raised)
        self.known_but_gone = [each for each in ids if can_tell and each not in found]

    def region_of(self, finding: Finding) -> Region:
        is_listed = 0 <= finding.region_number < len(self.regions)
        return self.regions[finding.region_number] if is_listed else Region(finding.region)

    @property
    def summary(self) -> str:
        return self.grounds()[1]

    @property
    def is_comparison(self) -> bool:
        """Tell whether the report is only about calls of `compare`."""
        return bool(self.regions) and all(region.reference for region in self.regions)

    def total(
        self, count: Literal["calls", "calls_checked", "calls_left_out", "calls_with_gradients", "gradients_checked"]
    ) -> int:
        return sum(getattr(region, count) for region in self.regions)

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.findings.sort(key=_worst_first)

    def follows_from_forward(self, finding: Finding) -> bool:
        """Tell whether the finding is on the gradients of a call whose results have a bug, and has no other suspect."""
        return bool(self._wrong_results_before(finding))

    def _wrong_results_before(self, finding: Finding) -> list[Finding]:
        call = finding.region_number, finding.call, "forward"
        bugs = (each for each in self.findings if each.verdict is Verdict.BUG and finding.phase == "backward")
        wrong = (each for each in bugs if (each.region_number, each.call, each.phase) == call)
        own = finding.suspect and finding.suspect.cause
        return [each for each in wrong if own is None or (each.suspect and each.suspect.cause == own)]

    def note(self, reason: Reason) -> None:
        if reason not in self.not_checked_reasons:
            self.not_checked_reasons.append(reason)
            self.not_checked.append(sentences.say(reason))

    def remark(self, reason: Reason) -> None:
        self.remark_reasons.append(reason)
        self.remarks.append(sentences.say(reason))

    def add_doubt(self, reason: Reason) -> None:
        self.doubt_reasons.append(reason)
        self.doubts.append(sentences.say(reason))

    def set_doubts(self, reasons: list[Reason]) -> None:
        self.doubt_reasons, self.doubts = reasons, [sentences.say(each) for each in reasons]

    def grounds(self) -> tuple[list[Reason], str]:
        """Return the main reasons for the verdict, and a sentence that states them."""
        verdict, own = self.verdict, self.about_the_run()
        worst = next((each for each in self.findings if each.verdict is verdict), None)
        if worst and (verdict is Verdict.BUG or self.ending.is_regular):
            return worst.reasons, worst.summary
        return [own[0][0]], own[0][1]

    def about_the_run(self) -> list[tuple[Reason, str]]:
        """Return the evidence that belongs to no finding, as pairs of a reason and its sentence."""
        if not self.ending.is_regular:
            reason = Doubt.UNWATCHED() if self.ending.kind is Stop.TOOL_ERROR else Doubt.UNFINISHED()
        elif self.doubts or self.findings:
            reasons = [each for each in self.doubt_reasons if each.is_a(Doubt)] + [Doubt.UNCODED()] * len(self.doubts)
            return list(zip(reasons, self.doubts, strict=False))
        elif not self.total("calls_checked"):
            reason = Doubt.NOTHING_COMPILED()
        elif self.is_comparison:
            reason = Same.SIDES()
        else:
            reason = Doubt.ASSERTION() if self.ending.kind is Stop.ASSERTION else Same.RUN()
        return [(reason, sentences.say(reason))]


def _worst_first(finding: Finding) -> tuple[int, bool, int]:
    return -finding.verdict.severity, finding.known, finding.order
