"""What a run found. These classes are `report.json`, field for field, and import no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from torchverdict.watching.schedule import Schedule

# How a cause or a piece of advice begins when the fault is the program's own.
OWN_FAULT = "This is yours to fix, not PyTorch's"


class Verdict(str, Enum):
    """Declared from best to worst."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    UNSPECIFIED = "unspecified"
    INCONCLUSIVE = "inconclusive"
    BUG = "bug"

    def __str__(self) -> str:
        return self.value

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def harmless(self) -> bool:
        return self.severity < Verdict.INCONCLUSIVE.severity


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    module: str | None = None


@dataclass
class Excerpt:
    """Lines of the user's source, kept so that showing a report never opens their files."""

    first_line: int
    lines: list[str]


@dataclass
class Element:
    """One element of a tensor, three ways."""

    index: list[int]
    eager: float
    compiled: float
    reference: float


@dataclass
class Distance:
    """How far one side is from the float64 reference, over the elements where the reference is finite."""

    largest: float
    rms: float


@dataclass
class Tolerance:
    rtol: float
    atol: float


@dataclass
class DifferenceMap:
    """Where in a tensor the two sides differ. The last dimension runs across, and the others down."""

    # A character for each block of elements, by its largest difference: "." for none, "!" for NaN or infinity, and
    # the digit d for one in the decade that ends at 10 ** (top - d). 9 also stands for all that are smaller.
    rows: list[str]
    top: int


@dataclass
class ErrorCounts:
    """How many elements of one side are how far from the float64 reference."""

    exact: int
    bins: list[int]
    not_finite: int


@dataclass
class Histogram:
    """Bin n begins at 2 ** (lowest + n * step). The first also holds every smaller error."""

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


class Sign(str, Enum):
    """How a failure shows."""

    VALUES = "values"
    FORM = "form"
    SHARING = "sharing"
    DETACHED = "detached"
    ERROR = "error"
    CRASH = "crash"


@dataclass
class Difference:
    """One thing that a caller can observe and that is not the same on both sides."""

    name: str
    verdict: Verdict
    reason: str
    measurements: Measurements | None = None
    sign: Sign = Sign.VALUES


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
    # Of the float64 value.
    size: float | None = None
    # Against float64, with everything that went before, the last of Inductor's passes included.
    eager_error: float | None = None
    compiled_error: float | None = None
    # Between compiled and eager, likewise.
    difference: float | None = None
    # Against float64 on the kernel's own inputs, and the judge's ruling on that.
    local_error: float | None = None
    local_verdict: Verdict | None = None
    local_excess: float = 0.0
    # An estimate of how large rounding can make the local error.
    allowance: float | None = None
    # It has no ruling of its own, but all that its kernel computes went into one.
    is_partial_result: bool = False
    # How many times larger the relative difference is than in any of its inputs.
    growth: float = 0.0


@dataclass
class Trace:
    """The intermediates of one call."""

    intermediates: list[Intermediate] = field(default_factory=list)
    # Whether the tapped run gave the very bits of the real one.
    matches_real_run: bool = False
    # For "compiled", "eager" and "float64": the first intermediate, by position, that changed in a second run.
    first_unrepeatable: dict[str, int] = field(default_factory=dict)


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


@dataclass
class Culprit:
    """One fault. A call can have several."""

    stage: str | None
    cause: str
    ops: list[str] = field(default_factory=list)
    source: Source | None = None
    source_text: str = ""
    generated_code: str = ""
    experiments: list[Experiment] = field(default_factory=list)
    # Where `minify` starts: which of the call's runs of a graph, and the names of the nodes that fail alone.
    graph_run: int | None = None
    nodes: list[str] = field(default_factory=list)


@dataclass
class Analysis:
    culprits: list[Culprit] = field(default_factory=list)
    trace: Trace | None = None
    # Of a harmless difference: positions in the trace, and Python lines after which both sides agree bit for bit.
    began: int | None = None
    amplified: int | None = None
    exact_settings: list[str] | None = None
    # Of the real call against float64, in units of eager mode's error.
    error: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Timing:
    """Seconds for one call, compile time aside."""

    eager: float
    compiled: float


@dataclass
class Workaround:
    code: str
    verified: bool
    description: str = ""
    # What the whole program gave with it.
    result: str = ""
    before: Timing | None = None
    after: Timing | None = None


@dataclass
class OtherTorch:
    """The same call under another Python's torch. `gone` is None if the call was not reached or judged there."""

    python: str
    torch: str
    gone: bool | None
    summary: str


@dataclass
class Repro:
    """What is known about repro/repro.py."""

    # Nothing more can be taken from it.
    finished: bool = False
    # In a fresh process it failed as it should, and passed with compilation off.
    replayed: bool = False
    lines: int = 0
    # None if it was reduced as source.
    ops: int | None = None
    largest_input: int | None = None
    # Files beside it.
    data: list[str] = field(default_factory=list)
    sign: Sign = Sign.VALUES
    # The share of calls that had the bug before the reduction.
    rate: float = 1.0
    depends_on: list[str] = field(default_factory=list)
    # The text of a program one step away that passes.
    nearest_passing: str | None = None
    trials: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)


@dataclass
class Finding:
    """The calls of one compiled region that got one verdict in one phase, shown by one of the worst."""

    verdict: Verdict
    summary: str
    region: str = ""
    region_number: int = 0
    phase: str = "forward"
    call: int = 1
    calls: int = 1
    order: int = 0
    # In a job of several ranks, those that had it. The rest of the finding is the first one's.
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
    # Over all those calls: rows of the outputs, and how many have their largest value in another place.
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


@dataclass
class Region:
    """One compiled function or module, and how much of its work was checked."""

    name: str
    source: Source | None = None
    options: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    calls_checked: int = 0
    calls_not_compiled: int = 0
    # By the checking schedule.
    calls_left_out: int = 0
    calls_with_gradients: int = 0
    gradients_checked: int = 0

    @property
    def key(self) -> str:
        """Equal for the same code compiled in the same way, whichever object or rank holds it."""
        return repr((self.name, self.source, self.options))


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
    """How the watched program ended."""

    kind: Stop = Stop.RUNNING
    detail: str = ""
    source: Source | None = None
    exit_status: int | None = None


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
    # What stands in the way of a harmless verdict, whatever the checked calls gave.
    doubts: list[str] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    # What to report should the process die now: a crash leaves no chance to write anything.
    if_crashed: Finding | None = None

    @property
    def verdict(self) -> Verdict:
        return self._conclusion()[0]

    @property
    def summary(self) -> str:
        return self._conclusion()[1]

    def total(self, count: Literal["calls", "calls_checked", "calls_left_out"]) -> int:
        return sum(getattr(region, count) for region in self.regions)

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.findings.sort(key=lambda each: (-each.verdict.severity, each.order))

    def _conclusion(self) -> tuple[Verdict, str]:
        worst = self.findings[0] if self.findings else None
        if worst and worst.verdict is Verdict.BUG:
            return worst.verdict, worst.summary
        if self.ending.kind not in (Stop.FINISHED, Stop.ASSERTION):
            return Verdict.INCONCLUSIVE, "No bug was found, but the program did not run to its end."
        if self.doubts and not (worst and worst.verdict is Verdict.INCONCLUSIVE):
            return Verdict.INCONCLUSIVE, self.doubts[0]
        if worst:
            return worst.verdict, worst.summary
        if not self.total("calls_checked"):
            return Verdict.INCONCLUSIVE, "No compiled code ran, so there was nothing to compare."
        if self.ending.kind is Stop.ASSERTION:
            return Verdict.INCONCLUSIVE, "An assertion failed although nothing that was compared differed."
        return Verdict.IDENTICAL, "Compiled and eager agree bit for bit on everything that was compared."
