"""Every reason that a report can give, as a code with facts. Its class says what it does to a verdict.

`Fault.RAISES(error=...)` makes a `Reason`. Only `sentences` reads the wording here, which may change. Codes are in
report.json, so they keep their names, and stay for stored reports when nothing gives them any more.
`sentences` defines the conversions, such as !t. The `baseline` is eager mode, unless a fact names another.
"""

import dataclasses
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass(frozen=True)
class Reason:
    code: str
    facts: dict[str, Any] = field(default_factory=dict)

    def is_a(self, *kinds: "type[Code] | Code") -> bool:
        return any(
            self.code == kind.code if isinstance(kind, Code) else self.code.startswith(f"{kind.__name__.lower()}.")
            for kind in kinds
        )

    def adding(self, **facts: Any) -> "Reason":
        return dataclasses.replace(self, facts=self.facts | facts)


def error_outline(described: str) -> str:
    """Return the first words of an error message, without sizes, buffer names and paths.

    Those change from call to call, and as a program is reduced.
    """
    return " ".join(re.sub(r"\S*[\d/\[(]\S*", "", described).split()[:8])


class Code(Enum):
    @property
    def code(self) -> str:
        return f"{type(self).__name__}.{self.name}".lower()

    def __call__(self, **facts: Any) -> Reason:
        return Reason(self.code, facts)


class Same(Code):
    """Reasons that say that a comparison found no difference."""

    BITS = "is the same, bit for bit"
    MATHEMATICS = "is the same without rounding"
    ERROR = "raises as eager mode does"
    RUN = "Compiled and eager agree bit for bit on everything that was compared."
    SIDES = "The candidate and the reference agree bit for bit on everything that was compared."


class Rounding(Code):
    """Reasons that say that rounding explains the difference."""

    WITHIN_ALLOWANCE = "differs by no more than {precision} rounding explains"
    ZERO_SIGNS = "differs only in the sign of zeros, which compare equal"
    STEP_BY_STEP = "differs only by {precision} rounding: within its allowance, each step is right on its own inputs"
    KERNEL_BY_KERNEL = (
        "differs only by {precision} rounding: the compiler's graph is the same mathematics, and each kernel is right "
        "on its own inputs"
    )
    SAME_FORMULA = "differs only by {precision} rounding: in float64, the two compute the same"
    NO_PATTERN = "differs as {precision} rounding does, with no element further off and no wrong scale from {scale:.2%}"
    OTHER_BRANCH = "took another Python branch on a value that was too close to call, and is right for that one"


class Free(Code):
    """Reasons why PyTorch allows both results."""

    CHOICE = "may differ: {freedoms!t}"
    FLUSHED = (
        "differs because Triton's {ops!l} takes a subnormal argument for zero. To keep such numbers, set "
        "torch._inductor.config.eager_numerics.disable_ftz = True"
    )
    AFTER_CHOICE = "may differ: it follows from a step with several legal results"
    LAYOUT = "has strides {compiled} where eager mode gives {eager}, so `view` and `reshape` may treat it differently"
    SAME_OBJECT = (
        "is the very object `{other}`, where eager mode gives two. Changing the shape or `requires_grad` of one in "
        "place changes both"
    )
    OWN_BRANCH = (
        "differs because the program itself asks whether it is being compiled{source!p}. The rest of this verdict is "
        "about eager mode on the branch for compiled code"
    )
    NO_INFERENCE_TENSOR = "is an ordinary tensor, where eager mode gives an inference tensor, which allows less"
    OTHER_ERROR = "raises {error}, where eager mode raises {eager}"
    NOT_RUN = "is not as eager mode leaves it, because Dynamo met the error while tracing, before that code ran"
    RUN_EARLY = (
        "has its items worked out during the call, where eager mode works out each when it is taken. That is the same "
        "as long as nothing that they depend on changes in between"
    )
    LOSSY_HOOKS = (
        "differs because the program's own hooks on saved tensors change their values, and the two sides save other "
        "tensors. Without that loss, the gradients agree up to rounding"
    )
    RECOMPUTED = "is updated again when eager mode recomputes the forward pass, and only once by the compiled code"
    SAME_VERSION = (
        "is written to without its version counter advancing. Autograd would not notice that an earlier graph has "
        "saved it"
    )
    RANDOM = "comes from another random stream; given the same random numbers, the two sides agree up to rounding"


NOT_ABOUT_VALUES = (
    Free.LAYOUT,
    Free.SAME_OBJECT,
    Free.NO_INFERENCE_TENSOR,
    Free.OTHER_ERROR,
    Free.RUN_EARLY,
    Free.SAME_VERSION,
)


class Fault(Code):
    """Reasons that show the compiled code to be wrong, unless a Caveat accompanies them."""

    OUTSIDE_ALLOWANCE = "has {outside:,} of {total:,} elements outside what {precision} rounding can explain{excess!x}"
    REWRITTEN = (
        "is computed by another formula than in {baseline}: without any {precision} rounding, {outside:,} of "
        "{total:,} elements still differ. That moves it by {effect:.2g} of its size, and rounding by {rounding:.2g}"
    )
    KERNEL = (
        "cannot be trusted: a kernel is wrong. The one for {ops!l}{source!e} stores {outside:,} of {total:,} {dtype} "
        "values that no rounding gives from its inputs. On average it is off by {effect:.1g} of their size"
    )
    KERNEL_SCALE = (
        "cannot be trusted: a kernel is wrong. The values that the one for {ops!l}{source!e} stores are off by "
        "{share:+.2%} on average, and rounding explains no more than {explained:.2%}"
    )
    REPLAY = (
        "is not what the compiled kernels give: the replay of their CUDA graph differs from them in {outside:,} of "
        "{total:,} elements. It has read a stale input, or its result has been overwritten"
    )
    ADDED_ROUNDINGS = (
        "comes from a sum that the compiled code rounds to {dtype} {count} times on the way, where eager mode keeps "
        "more digits until the end"
    )
    SYSTEMATIC = (
        "has an error that {precision} rounding does not make: {fit!f}, it is off by {share:+.2%} on average, and "
        "rounding explains no more than {explained:.2%}"
    )
    NOISY = "has errors that are {times:,.0f} times those of rounding every step to {precision}"
    WRITES = "is written to by the candidate, and not by the reference"
    DOES_NOT_WRITE = "is written to by the reference, and not by the candidate"
    UNWRITTEN = "depends in {count:,} of {total:,} elements on memory that was allocated and never written"
    OTHER_FORMAT = (
        "is the same mathematics as the reference, but the candidate rounds to {precision} and the reference to "
        "{expected}. If that is intended, round the reference in the same way"
    )
    UNSTABLE = (
        "is the same mathematics as the reference, but {precision} rounding ruins it: it is off by {error:.2g} of its "
        "size, and the reference by {rounding:.2g}"
    )
    OVERFLOWS = (
        "is the same mathematics as the reference, but in {precision} it is NaN or infinite in {count:,} elements "
        "where the reference is finite"
    )
    EXACT_VALUES = "is wrong in {outside:,} of {total:,} elements, and no rounding can change them"
    OTHER_FORM = "has {quality} {compiled} where {baseline} gives {eager}"
    OTHER_OBJECT = "is {compiled} where in {baseline} it is {eager}"
    OUT_OF_RANGE = "has {outside:,} of {total:,} random numbers outside {range}, the range that they are drawn from"
    MOVES_IDLE_WEIGHT = (
        "gets a gradient of zeros where eager mode leaves None, and so the optimizer moves it by {moved:.2g} where in "
        "eager mode it stays as it is"
    )
    OTHER_ORDER = "has its keys in another order: {compiled} stands where {baseline} has {eager}"
    DETACHED = "is cut off from autograd, where in {baseline} gradients flow back through it"
    ATTACHED = "requires a gradient, where in {baseline} it does not"
    INFERENCE_TENSOR = "is an inference tensor, which autograd refuses, where {baseline} gives an ordinary one"
    NO_PATH = "gets no gradient from `{other}`, which eager mode computes from it"
    NEW_VERSION = (
        "counts as modified after the call, where in eager mode it does not. So a backward pass that had saved it "
        "before raises that it was modified in place"
    )
    SAME_VERSION = (
        "is written to without autograd being told. So a backward pass that had saved it before goes on with the new "
        "values, where in eager mode it raises"
    )
    RUN_EARLY = (
        "has its items worked out during the call, where eager mode works out each when it is taken. The program has "
        "since changed `{changed}`, which items that are taken after that would miss"
    )
    BESIDE_KNOWN = (
        "In compiled {region}, the step for {ops!l}{source!p} is wrong. The call has several bugs, and its values "
        "show them all together."
    )
    IGNORED_CACHE = (
        "is under `functools.lru_cache`, which Dynamo ignores. That matters here, since running it again gives "
        "something else than the cache holds"
    )
    SHARES = "shares memory with `{other}`, where in {baseline} it does not"
    DOES_NOT_SHARE = "does not share memory with `{other}`, where in {baseline} it does"
    REUSES_RESULT = "is written over the result of an earlier call, where eager mode makes a new tensor"
    KEPT_RESULTS = (
        "is kept by the program, and the next replay of its CUDA graph writes over it. So {count} earlier results "
        "are lost. Keep a `.clone()` of each"
    )
    OVERWRITES_GRADIENT = "is overwritten by the backward pass, although other nodes may share it"
    SUCCEEDS = "succeeds where eager mode raises {eager}"
    RAISES = "raises {error}, where {baseline} does not"
    RAISES_ANOTHER = "raises {error}, where eager mode raises {eager}"
    CRASHES = "Compiled {region} crashes the process, where eager mode does not."
    CORRUPTS = "Compiled {region} seems to corrupt memory: the process crashed just after it, and not in eager mode."


WRONG_KERNELS = Fault.KERNEL, Fault.KERNEL_SCALE


class Caveat(Code):
    """Reasons why an apparent fault proves nothing about the compiler."""

    BRANCH = "rounding can also change a Python branch or a shape before it"
    BRANCH_UNKNOWN = "it could not be told whether rounding can change a Python branch or a shape before it"
    PYTHON_ARITHMETIC = (
        "by little beside its own size, and after arithmetic outside torch's operators, as in an optimizer, NumPy or "
        "an extension, which is not modelled"
    )
    UNCOPIED = "it uses tensors that could not be copied before the compiled call ran"
    NUMPY_DRAWS = "it draws from numpy.random, which compiled code may replace with another stream"
    NUMPY_SHARES = "it uses a NumPy array and a tensor that share memory, which the eager twin keeps apart"
    OWN_BACKWARD = "its own backward pass runs on into code outside it, where the eager twin cannot follow"
    OTHER_DRAWS = "eager mode could not be given the same random numbers"
    OWN_DRAWS = "the two sides draw their random numbers in different ways"
    INTERPRETER = "Triton's interpreter cannot compute with bfloat16, which may be why. Use float16, or a GPU"
    SIGNAL = "a signal handler changed what it can reach while it ran"
    BACKWARD_DRAWS = "its backward pass draws random numbers"
    OTHER_STEPS = "run again for its backward pass, eager mode did something else than during the call"
    SKIPPED_EFFECT = "eager mode had to skip the statements that write or send something, which may be why"
    PARTLY_RUN = "Dynamo met an error while tracing, so only some of the code that computes it may have run"
    SHARED_STATE = "other code ran in the same backward pass, and may have changed it too"
    RECOMPUTING = "its backward pass ran under hooks on saved tensors, which may have changed it"
    SAVING_HOOKS = "the program's hooks on saved tensors could not be tried, and may change their values"
    MODIFIED = "`{name}` was modified between the call and its backward pass"


class Doubt(Code):
    """Reasons why a check that was made settles nothing."""

    AMPLIFIED = "differs a lot. Here {cause!t}, which can explain that but could also hide a bug"
    NEAR_ALLOWANCE = "has {outside:,} of {total:,} elements just outside what {precision} rounding explains"
    KERNEL = (
        "may come from a wrong kernel. The one for {ops!l}{source!p} stores {outside:,} of {total:,} {dtype} values "
        "that no rounding was found to give, but it can round in too many ways to try them all"
    )
    OLDER_GRAPH = (
        "differs by what could be {precision} rounding or a fault of several percent. Its graph was compiled before it "
        "was watched, and compiling it again gives another"
    )
    KERNELS = (
        "differs by what could be {precision} rounding or a fault of several percent. Its kernels could not be judged "
        "one by one, because {why!t}"
    )
    OPERATORS = (
        "differs by what could be {precision} rounding or a fault of several percent. Some or all of the kernels for "
        "{ops!l} could not be judged"
    )
    REWRITES = (
        "differs by what could be {precision} rounding or a fault of several percent. The compiler's graph could not "
        "be compared with eager mode's, because {why!t}"
    )
    SYSTEMATIC = (
        "may have a fault: {fit!f}, it is off by {share:+.2%} on average, which is near the {explained:.2%} that "
        "{precision} rounding can explain. Larger inputs would tell"
    )
    NOISY = (
        "has errors without a pattern that are {times:.1f} times those of rounding every step to {precision}. A long "
        "sum that is kept in {precision} gives those, and so may a fault"
    )
    OWN_TABLE = (
        "is off by {error:.1g} of its size. One side reads a table that was worked out beforehand, which may be that "
        "far off by rounding. Work it out in the call, or give both sides the same one"
    )
    NOTHING_COMPARED = "has no tensor and no number to compare, and neither side has written to one"
    ALL_NAN = "is NaN throughout on both sides, so any two formulas would agree"
    FEWER_DIGITS = (
        "is off by {error:.1g} of its size, as if a kernel rounded to fewer digits than its dtype has. Triton's "
        '`tl.dot` does that unless it is given input_precision="ieee"'
    )
    OPAQUE = "is a {type}, whose contents cannot be compared. Return the tensors and numbers themselves"
    MANY_VIEWS = "shares a storage with {count} others that lie otherwise than in eager mode, too many to compare"
    FROZEN = "has the same value as in an earlier call, although each run in eager mode gives another"
    OWN_BRANCH = (
        "differs by more than rounding because the program itself asks whether it is being compiled{source!p}. The "
        "compiler is right about the branch that it was given, so compare the two branches"
    )
    SHARED_WRITE = "is written to by this pass and by other calls, so its value cannot be compared"
    LATE_WRITES = "has changed during the backward pass, after the first {most} graphs, and it is not known by what"
    NEW_VERSION = (
        "counts as modified after each call, where in eager mode it does not. That may be why a backward pass raises "
        "that it was modified in place"
    )
    IDLE_WEIGHT_MOVED = (
        "gets a gradient of zeros where eager mode leaves None, and has since moved by {moved:.2g}. An update that "
        "skips weights without a gradient would not have moved it"
    )
    OUT_OF_MEMORY = "ran out of memory"
    NOT_IN_EAGER = "has nothing to be compared with: eager mode raises {eager}"
    DECLINED = "was not compiled: {error}"
    OTHER_ERROR = "raises {error}, where eager mode fails in another way, with {eager}"
    STUCK_GENERATOR = "is random, but the generator did not advance, so the next call may get the same numbers"
    IMPLAUSIBLE = "is random, but its {statistic} is {value:.4g} where eager mode gives {mean:.4g} ± {spread:.2g}"
    NO_RERUN = "is random, and it could not be rerun with eager mode's random numbers ({error})"
    DIED_IN_EAGER = "The process died while {region} ran in eager mode."
    DIED_IN_CALL = "Compiled {region} crashes the process."
    DIED_AFTER_CALL = "Compiled {region} seems to corrupt memory: the process crashed just after it."
    DIED_IN_BACKWARD = "The process died in a backward pass through compiled {region}."
    LEFT_OUT_RAISED = "Call {call} of {region} was left out by the schedule and raised {error}. Eager mode may not."
    LEFT_OUT_BACKWARD = "A compiled backward pass was left out by the schedule and raised {error}. Eager mode may not."
    LEFT_OUT_GRAPH = "Call {call} of {region} was left out, and ran a graph that no checked call ran."
    SURPRISE = "Call {call} of {region} had {what!t}, and could not be checked afterwards: {why}."
    OWN_DRAWS = "is NaN or infinite with the compiled code's own random numbers, and finite with eager mode's"
    PUT_OFF = "Call {call} of {region} could not be checked: {why}. No call that was checked ran its graph."
    GRADIENTS_PUT_OFF = "The backward pass of call {call} of {region} could not be checked: {why}. No other was."
    FAILED = "A check may have been lost: torchverdict failed with {error}."
    UNWATCHED_CODE = (
        "Code that Inductor compiled ran{source!p}, by a way that has no eager counterpart to compare it with, such as "
        "an artifact that another process saved. `torchverdict.compare` judges it against its source."
    )
    NOT_WATCHED = "Process {process} may have compiled code, and could not be watched: {why}."
    PROCESS_STOPPED = "Process {process} stopped early ({how}), so its later code was not checked."
    PROCESS_GOES_ON = "Process {process} was still running when the command ended."
    TEST_STOPPED = "The test {test} stopped early, so its later code was not checked."
    UNFINISHED = "No bug was found, but the program did not run to its end."
    UNWATCHED = "No bug was found, but torchverdict could not watch the program to its end."
    NOTHING_COMPILED = "No compiled code ran, so there was nothing to compare."
    ASSERTION = "An assertion failed although nothing that was compared differed."
    ASSERTION_ON_RANK = "An assertion failed although nothing that was compared there differed."
    UNCODED = "The report gives the reason only in words."


class Refusal(Code):
    """Reasons why a check could not be made."""

    FAILED = "torchverdict failed with {error}"
    MEMORY = (
        "that would need about {needed:.2g} GB more of {device} memory, and {free:.2g} GB is free. "
        "Try a smaller batch, or compile the model block by block"
    )
    NO_MEMORY = "the check ran out of memory. Try a smaller batch, or compile the model block by block"
    DEVICE_FAILED = "one of its kernels, compiled or not, has made the device unusable ({error})"
    BUSY_THREAD = "the thread {thread} was at work meanwhile, and may use {shared}, which a check swaps for a copy"
    WRITES_TOO_MUCH = "it writes to more than {most} MB of tensors, of which only a planned check keeps a copy"
    STATE_LOST = "it changed more than the calls before it, so its state could not be put back"
    NOT_KEPT = "its arguments could not be kept until then, for lack of room or because a CUDA graph needs them freed"
    PASS_LOST = "its check was to follow the backward pass, which raised or ran under compiled autograd"
    NOT_REPEATED = "made again from the same state, it gave other results"
    UNKNOWN_PACKAGE = "the source of the AOTInductor package {name} is unknown: it was not made while watched"
    UNKNOWN_SOURCE = "it was loaded from a saved file, and this process has not imported its source, {file}"
    NEW_WEIGHTS = "its package was given other weights than those that it was exported with"
    PACKAGE_STATE = "its package keeps state of its own, such as a buffer that it updates"
    OTHER_INPUTS = "its inputs do not suit the package ({why})"
    OTHER_PLACEMENT = "it is spread over the ranks as {compiled}, and in eager mode as {eager}"
    LAZY = "`{name}` belongs to a lazy module, which only a first call initialises"
    DISCARDED = "freezing has discarded the weights that eager mode needs"
    COMPILED_HOOKS = "it is a backward pass of compiled autograd with hooks, which must not run twice"
    CONTEXT = "it is made inside {context}"
    TOO_MANY_OBJECTS = "it can reach more than {most:,} Python objects"
    WRAPPER = "it runs {wrapper}, which must not run twice. Compile the model itself instead"
    SUBCLASS = "`{name}` is a {type}, which has no `__tensor_flatten__` and so cannot be copied"
    EFFECT = "it {action}{source!p}, which must happen only once"
    NOT_WITHOUT_EFFECT = (
        "it writes, sends or starts something, and eager mode cannot run it without that. Its graphs were judged, but "
        "not whether they are the right ones. Move that step out of the compiled function"
    )
    ONLY_EFFECTS = (
        "all that it computes goes into something that it writes or sends. Its graphs were judged, but not whether "
        "they are the right ones. Return a result too"
    )
    RAISES_UNCOMPARED = "it raised {error}, and was not run in eager mode because {why}"
    SIGNAL = "a signal arrived, and its handler could not wait for the check"
    PROFILER = "a profiler was running that a check would have stopped"
    READS_FILE = "it reads from the open file `{name}`"
    USES_FILE = "it calls `{method}` on the open file {name}"
    ITERATES = "it iterates over `{name}`"
    CANNOT_REWIND = "it uses `{name}`, a {type} that cannot be rewound"
    POINT_TO_POINT = "it talks to a single other rank ({op})"
    OWN_CHANNEL = "it talks to other ranks without torch's collectives ({op})"
    OTHER_COLLECTIVE = "the compiled code calls {family} with another group, reduction, root, size or split"
    MISSING_COLLECTIVE = "eager mode calls {family} more often than the compiled code does, outside its CUDA graphs"
    EXTRA_COLLECTIVE = "the compiled code calls a collective that eager mode does not"
    EAGER_BACKWARD = "its eager backward pass raises {error}"
    SHARED_INPUTS = "it modifies inputs that share memory and need gradients"
    HOOKED_RESULT = "it puts a hook on `{name}`, which it also returns"
    MODIFIED_VIEW = "a view that it returns was then modified in place"
    OTHER_INPUT = "gradients leave it through a tensor that is not one of its inputs"
    SECOND_ORDER = "an earlier pass with create_graph=True leads into it by another way than its results"
    EAGER_CHECKPOINT = "its reentrant checkpointing runs in eager mode, on a tensor with hooks or a history of its own"
    UNCOPIED_CHECKPOINT = "it uses reentrant checkpointing on tensors that could not be copied"


class Gap(Code):
    """Reasons why the tape gives no float64 reference."""

    NOT_DENSE = "it is not an ordinary dense tensor"
    LAYOUT = "{op} works on tensors whose values cannot be followed, such as quantized ones"
    OPERATOR = "the operator {op} cannot be replayed"
    RECORDING = "recording its operators failed ({error})"
    RECORDING_BACKWARD = "recording its backward pass failed ({error})"
    REPLAY = "{op} failed when it was replayed ({error})"
    SHAPE = "{op} gives another shape in float64"
    MEMORY = "it needs about {needed:.2g} GB more of {device} memory, and {free:.2g} GB is free. Try a smaller batch"
    DEVICE = "it cannot be computed on its own device, and no other draws the same random numbers"


# The classes from here on take no part in a verdict.


class Detail(Code):
    """Details on how a finding was reached."""

    CLOSE_CALLS = "; {count} of its elements jumped because a comparison, rounding or ranking was too close to call"
    FLIPS = "rounding flips near-ties of {op}{source!p}"
    NOT_FINITE = "; it is NaN or infinite in {count:,} of them, where {baseline} is finite"
    INTERMEDIATES = ", judged from the compiled code's own intermediate values"
    FIRST_KERNEL = "; the first kernel that is wrong on its own inputs is the one for {ops!l}{source!e}"
    MODIFIED_INPUT = "; `{name}` was modified in place after the call, for which eager mode's backward pass raises"
    RESOLUTION = ", as far as can be told: a fault below about {resolution:.0e} of its size would not show"
    SECOND_PASS = "; an earlier pass, from another result, has freed what the compiled graph saved for all of them"
    AFTER_ERROR = ", after both sides have raised"
    SAME_IN_FLOAT32 = "; given float32, its kernels compute the same as the reference"
    SCALE = "; the error is a scale of {share:+.3g} throughout"
    ZEROS = "; the candidate gives zeros, or nothing"
    SHIFT = "; the error is a shift by {shift:+.3g} throughout"
    SLICE = "; only {index} is wrong"
    SMALL_INPUTS = "; the error is largest, at {share:.2g} of the values, where `{name}` is below {size:.2g} in size"
    LARGE_INPUTS = "; the error is largest, at {share:.2g} of the values, where `{name}` is above {size:.2g} in size"
    SAME_DRAWS = ", when both sides are given the same random numbers"


class Skipped(Code):
    """Notes on what a verdict does not cover."""

    OPAQUE = "In {region}: `{name}`, a {type}."
    UNREPEATABLE = "In {region}: `{name}`, which differs between two eager runs."
    RANDOM_BRANCH = "In {region}: a branch that only the compiled code's own random numbers took."
    SHARED_WRITE = "In {region}: `{name}`, which other calls write to as well."
    RECOMPUTED_WRITE = "In {region}: `{name}`, which eager mode updates again when it recomputes."
    HOOKED_WRITES = "In {region}: what its backward pass writes to, which hooks on saved tensors hide."
    LATE_WRITES = "In {region}: what its backward pass writes to weights after its first {most} graphs."
    CUDA_GRAPH_MEMORY = (
        "In {region}: what becomes of earlier results of CUDA graphs, such as `{name}`, whose memory they reuse."
    )
    PUT_OFF = "In {region}: calls that were left out because {why}."
    EFFECT = "In {region}: what it writes or sends. Eager mode skipped that statement, because {why}."
    CUSTOM_OPERATORS = "In {region}: what happens inside {ops!l}. A custom operator is the same code on both sides."
    OWN_STATE = "In {region}: the state that each side keeps for itself, such as `{name}`."
    OWN_WEIGHTS = "In {region}: the gradients of tensors that only one side has, such as `{name}`."
    TEXT = "In {region}: the text that it prints, logs or writes."
    LATER_RUNS = "In {region}: the runs of one graph in one call, beyond the first {most}."
    GRADIENTS_PUT_OFF = "In {region}: backward passes that were left out because {why}."
    SURPRISE = "In {region}: calls with sizes beyond those that had been checked, because {why}."
    BESIDE_KNOWN = "Whether {region} has another bug that its known one hides, because {why}."
    NEVER_CALLED = "{region}, which was compiled{source!p} and never called."
    COMPILED_AUTOGRAD = (
        "In {region}: how compiled autograd captures its backward pass. Its gradients were compared for random "
        "cotangents, and the captured graph was compared with itself in eager mode."
    )
    CAPTURED = "In {region}: calls that the program captures in a CUDA graph of its own, and their replays."
    UNTESTED_DEVICE = (
        "torchverdict itself, on this kind of device ({kind}). To see whether its verdicts hold there, run "
        "`torchverdict selftest --device {device}`."
    )
    IDLE_GRADIENT = (
        "In {region}: what comes of `{name}`{others} getting a gradient of zeros on one side and None on the other. "
        "An optimizer skips only the second."
    )
    LATER_PASS = (
        "In {region}: backward passes after one with create_graph=True. Its second derivatives were compared in a "
        "random direction instead."
    )
    MANY_VIEWS = "In {region}: which views of one storage overlap, beyond the first {most}."
    REWRITES = (
        "In {region}: whether the compiler's graph is the same mathematics as eager mode's, because {why!t}. So a "
        "fault below the {precision} allowance would be missed."
    )
    KERNELS = (
        "In {region}: its kernels one by one, because {why!t}. So a fault inside one that stays below the {precision} "
        "allowance, which can be several percent, would be missed."
    )
    OPERATORS = (
        "In {region}, {phase}: faults that stay below the {precision} allowance, which can be several percent, in some "
        "or all uses of {ops!l}."
    )
    FEWER_TRIES = "In {region}: it is large, so it got as few as {tries} {limit}, in place of {usual}."
    BOTH_RAISED = "A {what} of {region} raised both in eager mode and compiled, and left no results."
    ONLY_KERNELS = (
        "In {region}: some later backward passes were not compared with eager mode. Their kernels and the sizes of "
        "their gradients were checked."
    )
    TORCH_MODULE = (
        "{region} is one of torch.nn's own modules. Dynamo does not compile those inside DDP or FSDP, after their "
        "compile(), or where a hook breaks the graph. Call it from a module or a function of yours."
    )
    MISSING_HOOK = "This torch has no {name}, so {feature!t}. Upgrade torchverdict."
    MORE = "Further things, beyond these {most}."
    UNSEEN_PROCESSES = "Child programs that embed Python and lack torchverdict's variables. Only Linux shows them."
    IDLE_RANKS = "No compiled call was checked."
    STOPPED_RANK = "Another rank stopped early too ({detail})."
    OTHER_RANKS = "The other ranks: this is rank {rank} of {of}, and only torchrun merges them."


class Remark(Code):
    """Remarks on things that are not the compiler's fault."""

    NOT_FINITE = (
        "In call {call} of {region}, {name} has {what}, and so it has in eager mode{inherited!t}. That is the "
        "program's own, not the compiler's."
    )
    SHARING = "In the candidate, {name} {how}."
    INTERPRETER = "Triton's interpreter truncates to bfloat16. Here it was made to round, as a GPU does."


class Advice(Code):
    ONLY_FORWARD = "If the candidate is not meant to have gradients, call `compare` under `torch.no_grad()`."
    NO_DROPOUT = "Compare them without randomness: call `eval()`, or pass the random numbers in as an argument."
    SMALLER_BATCH = "Try a smaller batch."
    OTHER_DTYPE = "Try a dtype that eager mode supports."
    ALLOW_BREAKS = "The compiler declined this code. Drop fullgraph=True, or rewrite the line that it names."
    EAGER_RANDOM = "To get eager mode's random numbers, set torch._inductor.config.fallback_random = True."
    COMPILE_ANEW = "Call torch._dynamo.reset() first, so that it is compiled again while it is watched."
    ONE_PASS = "Add the losses up before one backward pass, or compile the code for each by itself."
    OPCHECK = "Correct its declaration, and test it with torch.library.opcheck."


class Misdeclared(Code):
    """Ways in which a custom operator breaks its declaration. Such a fault is the program's own."""

    WRITE = "{op} writes to its argument `{argument}` without declaring that"
    VIEW = "{op} returns a view of an argument without declaring that"
    SCHEMA = "{op} does not write and alias as its schema declares ({error})"
    FAKE = "{op} returns other shapes, strides or dtypes than its fake implementation{where} ({error})"
    UNCODED = "is described only in words"


class Cause(Code):
    """Causes that `analyze` found. The fact `doing` is the compiler behaviour that a curing setting turns off."""

    MISSING_GUARD = (
        "Dynamo reuses code that it traced for an earlier call, although something that the code depends on has "
        "changed since: a guard is missing. Traced anew for this call, it is right."
    )
    TRANSLATION = (
        "Dynamo's translation of the Python code does something else than Python does. The result is wrong even "
        "when eager mode runs Dynamo's graphs, so no backend is involved."
    )
    FROZEN_STATE = (
        "Dynamo traces a backward function or hook along with the call, and keeps the Python values that it read then. "
        "The program changed {names!l} before the backward pass. Set that before the call, or keep that function "
        "out of the graph with torch.compiler.disable."
    )
    ONE_NODE = (
        "AOTAutograd makes one backward pass for all the results of a graph, so they cannot be differentiated apart."
    )
    DECLARATION = "The compiler relies on the declaration. torch.library.opcheck fails for it."
    BACKEND = "The backend {backend} gets {ops!l} wrong{doing!w}."
    KERNEL = "The {language} code that Inductor generates for {ops!l} is wrong{doing!w}."
    PASSES = "Inductor's graph passes rewrite {ops!l} wrongly."
    REWRITE = "Inductor's {rewrite} rewrites {ops!l} wrongly."
    LAST_REWRITE = "Inductor's {rewrite} (after its {before!l}) rewrites {ops!l} wrongly."
    CUSTOM_PASS = (
        "The {rewrite} rewrites {ops!l} wrongly. It is not PyTorch's own: the program, or a library that it uses, "
        "sets it."
    )
    DECOMPOSITION = "The decomposition of {ops!l} into simpler operators is wrong{doing!w}."
    DERIVATIVE = "AOTAutograd derives the backward pass of {ops!l}, or splits it off, wrongly{doing!w}."
    UNUSED_RESULT = (
        "AOTAutograd runs the backward pass of {ops!l} on zeros, where eager mode skips it because that result gets no "
        "gradient. Detaching the result avoids that."
    )
    SHARED_INPUTS = "AOTAutograd mishandles inputs that share memory at {ops!l}{doing!w}."
    LOST_WRITE = "AOTAutograd, which replaces writes and views by copies, loses track of them at {ops!l}{doing!w}."
    TRACING = "AOTAutograd traces {ops!l} wrongly{doing!w}."
    FAILS_ALONE = "Compiled alone, {detail}."
    KEYWORDS = "It happens only with {keywords}."
    DTYPE = "It happens in {dtype}, and not in float32."
    STRIDES = "It happens only where an operand is not contiguous."
    RUNNING_SUM = "The running sum is kept in {dtype} and rounded after every term, where eager mode keeps more digits."
    STALLED_SUM = (
        "The running sum is kept in {dtype}, and stops at {compiled:,g}, where further terms are too small to "
        "register. It should reach {right:,g}."
    )
    CALL_SETTING = "It goes wrong in {stage!t}{doing!w}."
    CALL_SHARING = "It goes wrong in {stage!t}, which has to rebuild writes to, and views of, inputs that share memory."
    CALL_ONLY = "It goes wrong in {stage!t}, but no part of a graph shows it when compiled alone."
    NOT_FOUND = "The cause was not found: rebuilding the call settled nothing ({detail})."
    INTERRUPTED = "It is in {op}. The analysis was stopped before it had the cause: run it again to go on."
    CACHE_KEY = "AOTAutograd's cache returned code that was compiled for other values: its key misses one."
    STALE_CACHE = (
        "A graph in the compile cache on disk, left by an earlier program or an earlier version of this one, is "
        "reused where it does not fit. With empty graph caches the program is right: delete the folders fxgraph and "
        "aotautograd in {folder}."
    )
    UNGUARDED_SHARING = (
        "AOTAutograd compiled the graph for an earlier call, whose inputs shared no memory or shared it in another "
        "way, and no guard notices that these overlap."
    )
    UNGUARDED = "The backend assumed something about the inputs of an earlier call that no guard checks."
    RIGHT_ANEW = "Built anew for this call, the same graph is right."
    COMES_AND_GOES = "So the fault comes and goes, as a race or a read of unwritten memory does."
    WRONG_NUMBER = "With {right:.8g} in place of the {wrong:.8g} in {ops!l}, the two agree."
    OTHER_VALUES = "The two part at {ops!l}: the reference has its inputs too, but not its result."
    DETACHES = "The candidate calls `detach` here, which the reference does not. That may be where a term is lost."
    LAST_STEP = "The reference has each value up to {ops!l} too, but goes on. A term or a step seems to be missing."
    OWN_KERNEL = "The inputs of the kernel {ops!l} are right, and its result is not."
    UNSEEN_CODE = "The result comes from code outside torch's operators, which begins here."
    NOT_FINITE = "The first NaN or infinity comes from {ops!l}."
    ROUNDS = "The candidate rounds to that format in {ops!l}."
    LOSES_DIGITS = "The digits are lost in {ops!l}."
    BITS_PART = "The bits first differ in {ops!l}. Its inputs are the same on both sides."
    ALLOWED = "PyTorch allows both results: {why}."
    UNDECIDED_KERNEL = "Still undecided, but the kernel for {ops!l} is wrong on its own inputs."
    UNDECIDED = "Still undecided: {right} of {rows} intermediates are shown to be right on their own inputs."
    SETTING = "{why}; {setting} removes {share} of the difference."
    STAGE_ROUNDS = "{rounding!t}."
    STAGE_ROUNDS_TOO = "Besides, {rounding!t}."
    KERNEL_ROUNDS = "It begins in the kernel for {ops!l}, where {rounding!t}."
    NO_SETTING = "No single setting accounts for it."
    SAME_TUNED = "max-autotune gives the same bits as the default mode, with {error:.2f} times eager's error."
    TUNED = "With max-autotune the error is {error:.2f} times eager's, and in the default mode {default:.2f}."
