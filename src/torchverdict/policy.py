"""Every number that can move a verdict, with its reason. u is the unit roundoff. docs/method.md has the whole picture.

Sizes that only trade time for memory stand beside the code that they tune.
"""

from typing import NamedTuple


class Tries(NamedTuple):
    """A number of replays. A large tape gets fewer, and `Tape.tries` then notes that in the report."""

    name: str
    usual: int
    when_large: int


# A tape's size is the number of elements that its steps read and write. Above this, the usual replays take minutes.
LARGE_TAPE = 1 << 20
# Above this even a few replays take longer than the compile, so float32 too is first judged by its kernels and graph.
HUGE_TAPE = 1 << 25
# If the forward tape is larger than this, the twins keep no activations, and later backward passes may skip the twins.
HEAVY_CALL = 1 << 23
# One in this many of those backward passes is still compared with eager mode.
PASSES_BETWEEN_TWINS = 8
FIRST_SAMPLES = Tries("rounding samples", 12, 3)
STRICT_SAMPLES = Tries("samples of strict arithmetic", 32, 8)
FLIPS = Tries("flips of close calls", 256, 8)
CHOICES = Tries("tries of free choices", 256, 16)
FRUITLESS_CHOICES = Tries("tries of choices that change nothing", 16, 2)
BRANCH_FLIPS = Tries("flips of Python's branches", 192, 12)
UNSEEN_SAMPLES = Tries("samples of a kernel's rounding", 32, 16)

# The allowance.
# A few samples are enough to accept a result. Calling one wrong takes all of them.
SAMPLE_ROUNDS = (3, 6, 12, 32)
MOST_SAMPLES = SAMPLE_ROUNDS[-1]
# After the first round, one sample in this many has independent errors. In the rest, equal values get equal ones.
INDEPENDENT_EVERY = 4
# The chance that a correct result has an element outside its allowance, if errors are as large as they legally may be.
FALSE_ALARM_RATE = 1e-3
# A smaller tensor counts as this large, because a run has many of them.
FEWEST_ELEMENTS = 100
# The rounding model is an estimate. Between one allowance and this many, an error proves nothing.
CLEAR_EXCESS = 2.0
# After this many samples, more will not bring an error of this many allowances within one.
HOPELESS_AFTER, HOPELESS_EXCESS = 6, 1000
# A small scale or shift hides in each element, but not in the norm of the whole error. That norm is too large if it
# exceeds all of: this many times the samples' mean norm, this many deviations above that mean, this many times eager's.
LENGTH_MEANS, LENGTH_DEVIATIONS, LENGTH_OVER_EAGER = 3, 6, 3
# If the norm is too large, the elements that are more than this many spreads off count as its cause.
STRICT_THRESHOLD = 1.5
# Eager mode is a legal execution, so where its median error is above this many spreads, the samples understate.
# The median is taken over some elements, if there are enough, and the correction is at most this factor.
EXPECTED_MEDIAN, EAGER_PROBES, FEWEST_EAGER_PROBES, MOST_UNDERSTATED = 0.75, 4096, 32, 8.0
# A shorter row or column says too little about the elements in it.
SHORTEST_ROW = 16

# The ordinary error. Deep networks lose up to half their digits, so it is the square root of u.
# Formats with a larger u than this have so few digits that they lose two bits more.
COARSE_UNIT, COARSE_FACTOR = 1e-6, 4
# An allowance this many times the ordinary error proves nothing, so the error that passes unexamined shrinks as much.
WIDE = 16
# Among a million elements, a few follow a cancellation by chance. That is no sign of an ill-conditioned step.
STRAY_SHARE = 1e-5
# A typical size is the mean of about this many values. The number is prime, so that the sample meets every column. The
# size is capped at a quantile, because the largest values may be masks or poles.
SIZE_PROBES, SIZE_QUANTILE = 65521, 0.9
# Values of this magnitude or more may come from an attention mask, which is -10,000 or lower.
MASK_SIZE = 8192
# A value within this many u of one that a flip or a choice gives counts as that value.
LAST_BITS = 4

# The legal error of one operator, in u.
# The standard deviation of the relative error of rounding to nearest.
ROUNDING_SPREAD = 0.42
# Real errors are bounded, so the noise is cut off at this many deviations.
NOISE_LIMIT = 3.5
# Maths libraries promise one to four units in the last place.
FUNCTION_UNITS = 3.0
# The few roundings of its own that each element of a softmax, norm, attention, GELU or unknown operator goes through.
OWN_UNITS = 2
# Welford's merge of two means, a + (b - a) * share, rounds three times, and `a` may be the largest term alone.
MERGED_MEAN_UNITS = ROUNDING_SPREAD * 3**0.5
# The compiler may redo in float32 what eager mode's Python did in float64, cancellation included.
PYTHON_ARITHMETIC_UNITS = 64
# The error of adding n terms one by one is this times the square root of n. Kernels split chains longer than this.
CHAIN_UNITS, LONGEST_CHAIN = 0.3, 4096
# The same factor for a softmax's denominator, and the share of an exponent's size that subtracting the maximum costs.
SOFTMAX_CHAIN_UNITS, EXPONENT_UNITS = 0.25, 0.5
# How many terms a kernel adds in one chain. Matmuls work in blocks that fit a cache; direct convolutions do not.
MATMUL_CHAIN, CONVOLUTION_CHAIN = 512, 8192
# Neighbouring pixels are alike, so a short convolution's partial sums run as if it were this many times longer.
ALIKE_PIXELS = 4
# Operands that are cut to TF32 err by this much, whether they are rounded or truncated.
TRUNCATED_TERMS, TRUNCATED_RESULT = 0.8, 0.5
# Triton's matmul truncates its operands. That shrinks every product by 1.44 u, and layer after layer adds to it.
# Half of it counts as one deviation.
TRUNCATION_SHRINK = 0.72
# Terms too small to change a sum are all lost, and do not average out. This share of them counts as one deviation.
ABSORBED_SHARE = 1 / 4
# Adding one number repeatedly makes the same error each time, until the sum has doubled. That comes to this much for
# each term, by calculation and in float32 sums of up to 1,024 terms. How often terms repeat is estimated from about
# this many terms in each of about this many sums.
REPEATED_UNITS, REPEAT_PROBES, REPEAT_SUMS = 1 / 8, 512, 32
# Larger products are sampled in float32, one more legal execution, if their squared terms lie in this range.
HEAVY_CONVOLUTION, HEAVY_MATRIX_SIDE, FLOAT32_SQUARES = 1 << 14, 128, (1e-20, 1e15)

# Comparing the compiler's graph with eager mode's, both in float64.
# Constants differ by a float32 rounding. Within this share of an element's and its tensor's size, nothing is sampled.
SAME_MATHEMATICS = 2.0**-21
# The real result follows the compiler's graph if it is at most this many times as far from it as from eager's graph.
FOLLOWS_GRAPH = 1.5
# Where float64's own rounding explains the difference, it must be below this share of eager mode's error.
FLOAT64_NOISE = 2.0**-10

# Bounds on what a kernel stores. It computes in float32, and these are multiples of that type's u.
# The error of one operation. Triton's division may be two ulps off, a constant is rounded first, and so is the bound.
OPERATION_UNITS = 8
# The error of a maths function, relative to its result, and also to 1 unless its rule is relative. The fast exp on a
# CPU is good to 20 ulps.
KERNEL_FUNCTION_UNITS = 48
# A function of no known shape counts as linear where its argument varies by less than this, and its result by less
# than this share of its size plus 1. That is two bfloat16 ulps. Elsewhere nothing is known about it.
NEARLY_STRAIGHT = 2.0**-6
# A stored value is right if it is this near to one legal value: this many u, plus this many times the square root of a
# sum's length. Both are relative to the value's size plus its row's mean, which is capped at this many times the
# tensor's median.
ESTIMATE_UNITS, ESTIMATE_CHAIN_UNITS, ROW_OVER_TYPICAL = 24, 2, 16
# That median is taken over about this many values.
ROW_PROBES = 256
# Tensor cores cut their running sum and its terms toward zero, so their error grows with the depth itself: by about a
# ninth of u for each term of one sign (Fasi and others, "Numerical Behavior of the NVIDIA Tensor Cores", 2021).
TENSOR_CORE_UNITS = 1 / 4
# In a float8 product, Hopper's tensor cores cut each term to 14 bits below the running sum's first (DeepSeek-V3's
# report, sections 3.3.2 and 3.5.2). Without `use_fast_accum`, the sum is moved to float32 after this many terms.
SHORT_SUM_UNIT, SHORT_SUM_TERMS = 2.0**-14, 128
# A term loses half an ulp of a sum that is on average half its final size. That counts as one deviation.
SHORT_SUM_BIAS = 1 / 4
# A CUDA graph's replay may be this many times as far from its kernels' result as two runs of those are from each other.
REPLAY_SPREADS = 4
# Flex attention rounds its weights and its result. The first two limit the error of the average element and of any
# element, in u of its own dtype. A scale is fitted only where at least this many rows bear on it.
FLEX_AVERAGE_UNITS, FLEX_UNITS, FEWEST_FITTED_ROWS = 1.5, 8, 16
# By chance, this many estimates plus this share of them lie midway between two 16-bit values and round the other way.
STRAY_TIES, STRAY_TIE_SHARE = 2, 2.0**-10
# The most ways of rounding that are tried for one kernel. If it has more, and none that is tried fits, it is
# inconclusive.
MOST_GUESSES = 256
# A stored tensor counts as checked if its bounds are narrower than this share of its size. That is a float16 rounding.
# A tensor of only a few elements, such as a loss, is then right to within its own rounding.
COARSEST_BOUNDS = 2.0**-11

# Once every kernel is right, errors up to this many times a legal run's pass without sampling. Larger ones are sampled.
LIKE_LEGAL_ERRORS = 4
# The counts of large relative errors may also be twice a legal run's, plus this many.
STRAY_ERRORS = 8
# A running sum that only the compiler keeps in 16 bits is a fault from this many roundings, which make four times the
# error of one. It is no fault if eager mode has such a sum that is more than this share as long.
ADDED_ROUNDINGS, EAGER_ROUNDINGS_SHARE = 16, 1 / 4

# Comparing two implementations.
# Inputs are moved by this share, which is less than a bfloat16 rounding. A formula's error then changes by about as
# much, and a rounding error by a fifth or more. One that changes by less than this share is the formula's.
NUDGE, STEADY_ERROR = 2.0**-9, 1 / 20
# An equivalent formula is a bug only if it loses half its digits, and has this many times the reference's error.
UNSTABLE_ERRORS = 16
# An opaque kernel's error is fitted in this many ranges of the exact values, and to this many reference constants.
VALUE_RANGES, FITTED_NUMBERS = 16, 8
# If every step rounds at least this many values, and a result has as many slices, the scatter of the slices' scales
# gives the uncertainty of the overall scale. It is multiplied by this, and is at least this share of what samples give.
FEWEST_SLICES, OWN_SCATTER, LEAST_OF_SAMPLED = 8, 2, 1 / 4
# Beyond this share of what rounding explains, a fit is too near to that limit to be called harmless.
NEAR_LIMIT = 0.8
# The median size of a normal error, in deviations.
MEDIAN_DEVIATION = 0.6745
# Errors without a pattern may be this many times those of rounding each step once. Up to the second number, which is a
# chain of 64 roundings, they are inconclusive, unless the kernel is shown to be right in float32.
ORDINARY_NOISE, MOST_NOISE = 2, 8
# A check that would miss a wrong scale of this size proves nothing.
COARSEST_RESOLUTION = 1 / 8
# A pattern is named if it leaves no more than this share of the error's norm.
PATTERN_REST = 1 / 8
# An error depends on the size of an input if it is this many times larger for the smallest or largest quarter.
SIZE_DEPENDENCE = 6
# A number with up to this many digits counts as a literal, not computed from a tensor, unless a tensor gave one too.
TYPED_DIGITS = 4
# A constant with at least this many values that only one side has may be a table, which carries errors of its own.
SHORTEST_TABLE = 8
# Checksums of tensors are taken modulo this, so that their squares do not overflow.
CHECKSUM_PRIME = 65521

# Near-ties and free choices.
# Decisions see this multiple of a sample's error, so that a flip that is possible at all happens often.
FLIP_BOOST = 3.0
# Elements that this many flips have not moved will not be moved by more.
FRUITLESS_FLIPS = 12
# A flip reproduces a whole row roughly if it leaves no more than this share of the distance that it moved it.
ROUGH_SHARE = 1 / 4
# A basis vector has changed its sign where an element moved by this many ordinary errors.
SIGN_CHANGE = 4
# Where the options cannot be enumerated, this many random ones are tried.
RANDOM_CHOICES = 48
# A relative and an absolute nudge that break ties in float64 and reorder nothing else.
TIE_BREAKERS = 1e-15, 1e-300
# At most this many other Python branches are followed, because each one reruns the twins.
MOST_BRANCHES = 32
# Fill values for unwritten memory. NaN passes through arithmetic, and the two signs through comparisons.
GARBAGE = (float("nan"), 12345.678, -12345.678)

# Random numbers.
# rtol and atol for the same draws. Loose, because a draw may have been scaled by a computed mean.
SAME_DRAWS = 1e-2, 1e-3
# The compiled code's draws are compared with eager mode's own if there are enough, and up to this many of them.
FEWEST_RANDOM_ELEMENTS, MOST_RANDOM_ELEMENTS = 256, 1 << 17
# The two empirical distributions are compared at this many points, and may be this many deviations apart there. The
# margin is wide because a run has many draws.
DISTRIBUTION_POINTS, RANDOM_DEVIATIONS = 32, 7

# Limits on how much of a call is inspected. The report names what the first four leave out.
MOST_OBJECTS = 500_000
# The most views on one storage that the two sides lay out differently. The pairs to compare grow with its square.
MOST_VIEWS = 64
# Each scan during a backward pass reads every tensor. After this many nodes, the scans leave out the weights.
MOST_FULL_SCANS = 8
# Each call that waits for its backward pass holds two eager graphs.
MOST_WAITING = 256
# On a GPU, such calls may together hold this share of the free memory. Beyond it they are checked after the pass.
WAITING_SHARE = 1 / 8
# A program that has kept one more reference to a CUDA graph's result at each of this many calls is collecting them.
KEPT_RESULTS = 2
# About this many elements of a result are kept, to tell whether a repeated call gives the same values.
RESULT_PROBES = 256
# Twins skip at most this many statements that have a side effect or depend on one.
MOST_SKIPPED_STATEMENTS = 16
# This many versions of a tensor are remembered, among those that only compiled calls have made.
MOST_VERSIONS = 64

# Which calls are checked. The first runs a new graph, and the second is the first to reuse one.
FIRST_CALLS = 2
# Small calls are all checked until their work adds up to this, which covers the whole of a short script. A check counts
# as this much work, each operator as 1, and this many elements as 1.
HEAD_START_WORK, WORK_OF_A_CHECK, ELEMENTS_AS_WORK = 3000, 40, 50_000
# After that, each gap between checks is as long as the run so far, up to this many calls. A check costs about ten
# calls, so the overhead is then 2%.
LONGEST_GAP = 509
# Up to this much work a check takes a fraction of a second, and a gap is only this share of the run.
SMALL_WORK, SMALL_GAPS = 200, 1 / 8
# This many new shapes in a row are checked although they bring no new graph. They cover each length of a loop's tail.
FIRST_SHAPES = 16
# How deep, and for how many items, a call's arguments are searched for shapes. It reaches the tensors in a KV cache.
OUTLINE_DEPTH, OUTLINE_ITEMS = 5, 16

# Monitoring, which every call gets. A tensor triggers a check if it is this many times larger, or smaller, than in any
# checked call. Gradients vary more from batch to batch.
GROWTH, GRADIENT_GROWTH, SHRINKING = 2, 4, 1024
# If a tensor is this many times larger and the call cannot be checked, the run is not harmless.
LEAP = 32
# Results that stop being finite, as under a GradScaler, trigger a check the first this many times, then ever less.
MOST_ONSETS = 32
# How deep monitoring goes into arguments and results, and how many objects it reads on each level.
MONITOR_DEPTH, MOST_MONITORED = 6, 1024
# Up to this many bytes of the tensors that a call writes to are copied beforehand, for a check afterwards.
MOST_KEPT_BYTES = 64 << 20
# Up to this many bytes of arguments are held for the calls whose sizes have not yet come from a GPU.
MOST_UNREAD_BYTES = 256 << 20
# An argument up to this size is then copied, because the program may refill it for the next call.
MOST_REFILLED_BYTES = 16 << 20

# The kinds of device on which `selftest` has passed. docs/benchmarks.md has the runs.
TESTED_DEVICES = ("x86_64",)

# Loss curves. Compiled code differs by a rounding in every operator of every step, and a nudged run only once.
NUDGED_RUNS, DRIFT_MARGIN = 3, 10

# How long a check waits for the program's other threads to come to rest, as a prefetcher does when its queue is full.
THREAD_WAIT_SECONDS, THREAD_POLL_SECONDS = 3.0, 0.002
# Up to this many calls, a trial of a whole graph costs about as much as one of a part, and all its faults are sought.
SMALL_GRAPH = 24
# A part of a graph stands for the user's bug if its error is at least this share of theirs. Later steps may enlarge an
# error many times, but an inaccurate function beside a wrong loop is smaller by a factor of about a million.
SHARE_OF_ERROR = 1e-3
# A graph pass or a decomposition is named without a trial only if it moves its graph's results by this share of that
# error. Folding a constant in 16 bits moves them too, and must not be blamed for a larger fault elsewhere.
SHARE_OF_REWRITE = 1 / 20
# Beside a known bug there is no error to take a share of. A model may amplify a folded float32 constant up to this.
LEAST_OTHER_FAULT = 1e-5
# A top-k or a threshold is named if flipping its near-ties gives this share of a harmless difference.
SHARE_OF_FLIPS = 1 / 4
# A result that is smaller than this share of its graph's largest is taken to be a zero that rounding has disturbed.
DISTURBED_ZERO = 1e-9
