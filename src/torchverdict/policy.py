"""Every number that can move a verdict, with its reason. u is the unit roundoff. docs/method.md has the whole picture.

Sizes that only trade time for memory stand beside the code that they tune.
"""

from typing import NamedTuple


class Tries(NamedTuple):
    """How often to replay. A large tape gets fewer tries, and `Tape.tries` then has the report say so."""

    name: str
    usual: int
    when_large: int


# In elements that a tape's steps read and write. Beyond it, the usual numbers of replays take minutes.
LARGE_TAPE = 1 << 20
# Beyond this even a few take longer than the compile, so float32 too is first judged by its kernels and its graph.
HUGE_TAPE = 1 << 25
# Beyond this in its forward pass, a call's twins keep no activations, and later backward passes may do without them.
HEAVY_CALL = 1 << 23
# Of so many such passes, one is compared with eager mode all the same.
PASSES_BETWEEN_TWINS = 8
FIRST_SAMPLES = Tries("rounding samples", 12, 3)
STRICT_SAMPLES = Tries("samples of strict arithmetic", 32, 8)
FLIPS = Tries("flips of close calls", 256, 8)
CHOICES = Tries("tries of free choices", 256, 16)
FRUITLESS_CHOICES = Tries("tries of choices that change nothing", 16, 2)
BRANCH_FLIPS = Tries("flips of Python's branches", 192, 12)
UNSEEN_SAMPLES = Tries("samples of a kernel's rounding", 32, 16)

# The allowance.
# Few samples are enough to clear a result. Accusing one takes all of them.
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
# A small scale or shift hides in each element, but not in the length of the whole error. That is too long beyond all
# of: this many mean lengths of a sample's error, this many deviations above that mean, this many times eager mode's.
LENGTH_MEANS, LENGTH_DEVIATIONS, LENGTH_OVER_EAGER = 3, 6, 3
# When it is too long, this many spreads mark the elements that make it so.
STRICT_THRESHOLD = 1.5
# Eager mode is a legal execution, so where its median error is above this many spreads, the samples understate.
# That is measured on some elements, if there are enough, and corrected by no more than this factor.
EXPECTED_MEDIAN, EAGER_PROBES, FEWEST_EAGER_PROBES, MOST_UNDERSTATED = 0.75, 4096, 32, 8.0
# A shorter row or column says too little about the elements in it.
SHORTEST_ROW = 16

# What is ordinarily close. Deep networks lose up to half their digits, so that is the root of u.
# Formats with a larger u than this have so few digits that they lose two bits more.
COARSE_UNIT, COARSE_FACTOR = 1e-6, 4
# An allowance this many times the ordinary error vouches for nothing, and what passes unexamined shrinks as much.
WIDE = 16
# Among a million elements, a few follow a cancellation by chance. That is no sign of an ill-conditioned step.
STRAY_SHARE = 1e-5
# A typical size is the mean of about this many values, a prime so as to meet every column. It is capped at a quantile,
# because the largest may be masks or poles.
SIZE_PROBES, SIZE_QUANTILE = 65521, 0.9
# Values from this size may be an attention mask's, which is -10,000 or lower.
MASK_SIZE = 8192
# In u. A value this near to one that a flip or a choice gives is that value.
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
# Adding n terms one by one errs by this times the root of n. Kernels split longer chains than this.
CHAIN_UNITS, LONGEST_CHAIN = 0.3, 4096
# The same factor for a softmax's denominator, and the share of an exponent's size that subtracting the maximum costs.
SOFTMAX_CHAIN_UNITS, EXPONENT_UNITS = 0.25, 0.5
# How many terms a kernel adds in one chain. Matmuls work in blocks that fit a cache; direct convolutions do not.
MATMUL_CHAIN, CONVOLUTION_CHAIN = 512, 8192
# Neighbouring pixels are alike, so a short convolution's partial sums run as if it were this many times longer.
ALIKE_PIXELS = 4
# Operands that are cut to TF32 err by this much, whether they are rounded or truncated.
TRUNCATED_TERMS, TRUNCATED_RESULT = 0.8, 0.5
# Triton's matmul truncates them. That shrinks every product by 1.44 u, and layer after layer adds to it.
# Half of it counts as one deviation.
TRUNCATION_SHRINK = 0.72
# Terms too small to register are all lost, not lost on average. This share of them counts as one deviation.
ABSORBED_SHARE = 1 / 4
# Adding one number over and over makes one error over and over, until the sum has doubled. That comes to this much for
# each term, by calculation and in float32 sums of up to 1,024. Some terms of some of the sums tell how often.
REPEATED_UNITS, REPEAT_PROBES, REPEAT_SUMS = 1 / 8, 512, 32
# Larger products are sampled in float32, one more legal execution, if their squared terms lie in this range.
HEAVY_CONVOLUTION, HEAVY_MATRIX_SIDE, FLOAT32_SQUARES = 1 << 14, 128, (1e-20, 1e15)

# Comparing the compiler's graph with eager mode's, both in float64.
# Constants differ by a float32 rounding. Within this share of an element's and its tensor's size, nothing is sampled.
SAME_MATHEMATICS = 2.0**-21
# The real result follows the compiler's graph if it is no more than this many times as far from that as from eager's.
FOLLOWS_GRAPH = 1.5
# Where float64's own rounding explains the difference, it must be below this share of eager mode's error.
FLOAT64_NOISE = 2.0**-10

# Bounds on what a kernel stores. It computes in float32, and these are multiples of that type's u.
# One operation. Triton's division may be two steps off, a constant is rounded first, and so is the bound itself.
OPERATION_UNITS = 8
# A maths function, of its result, and of 1 unless its rule is relative. The fast exp on a CPU is good to 20 steps.
KERNEL_FUNCTION_UNITS = 48
# A function of no known shape counts as straight where its argument varies by less than this, and its result by less
# than this share of its size and 1. That is two bfloat16 steps. Elsewhere nothing is known about it.
NEARLY_STRAIGHT = 2.0**-6
# A stored value this near to one legal value is right: so many u, and so many for the root of a sum's length. That is
# of its own size and its row's mean, which counts up to this many times the tensor's median.
ESTIMATE_UNITS, ESTIMATE_CHAIN_UNITS, ROW_OVER_TYPICAL = 24, 2, 16
# That median is of about this many values.
ROW_PROBES = 256
# Tensor cores cut their running sum and its terms toward zero, so their error grows with the depth itself: by about a
# ninth of u for each term of one sign (Fasi and others, "Numerical Behavior of the NVIDIA Tensor Cores", 2021).
TENSOR_CORE_UNITS = 1 / 4
# In a float8 product, Hopper's tensor cores cut each term to 14 bits below the running sum's first (DeepSeek-V3's
# report, sections 3.3.2 and 3.5.2). Without `use_fast_accum`, the sum is moved to float32 after so many terms.
SHORT_SUM_UNIT, SHORT_SUM_TERMS = 2.0**-14, 128
# A term loses half a step of a sum that is on average half grown. That counts as one deviation.
SHORT_SUM_BIAS = 1 / 4
# A CUDA graph's replay may be so many times as far from its kernels' result as two runs of those are from each other.
REPLAY_SPREADS = 4
# Flex attention rounds its weights and its result, in u of its own dtype. So far may that take the average element, and
# any one. A scale is fitted only where at least so many rows bear on it.
FLEX_AVERAGE_UNITS, FLEX_UNITS, FEWEST_FITTED_ROWS = 1.5, 8, 16
# By chance, so many estimates and such a share of them lie exactly between two 16-bit values and round the other way.
STRAY_TIES, STRAY_TIE_SHARE = 2, 2.0**-10
# Ways in which one kernel may round. If it has more, and none of those tried fits, it is inconclusive.
MOST_GUESSES = 256
# A stored tensor counts as checked if its bounds are narrower than this share of its size. That is a float16 rounding.
# One of only a few elements, such as a loss, is then right to within its own rounding.
COARSEST_BOUNDS = 2.0**-11

# Once every kernel is right, errors may be this many times those of a legal run, with no sampling. Others are sampled.
LIKE_LEGAL_ERRORS = 4
# For the largest relative errors, the counts may also be twice as large, and this many more.
STRAY_ERRORS = 8
# A running sum that only the compiler keeps in 16 bits is a fault from this many roundings, which make four times the
# error of one, unless eager mode has such a sum of over this share of the length.
ADDED_ROUNDINGS, EAGER_ROUNDINGS_SHARE = 16, 1 / 4

# Comparing two implementations.
# Inputs are moved by this share, which is less than a bfloat16 rounding. A formula's error then changes by about as
# much, and a rounding error by a fifth or more. One that changes by less than this share is the formula's.
NUDGE, STEADY_ERROR = 2.0**-9, 1 / 20
# The same mathematics is a bug only if rounding takes half of its digits, and this many times the reference's error.
UNSTABLE_ERRORS = 16
# An unseen kernel's error is fitted in so many ranges of the exact values, and to so many of the reference's constants.
VALUE_RANGES, FITTED_NUMBERS = 16, 8
# Where no step rounds fewer than so many values, and a result has so many slices, the scatter of their scales tells how
# uncertain the scale of the whole is. It counts this many times, and as at least this share of what samples give.
FEWEST_SLICES, OWN_SCATTER, LEAST_OF_SAMPLED = 8, 2, 1 / 4
# Beyond this share of what rounding explains, a fit is too near to that limit to be called harmless.
NEAR_LIMIT = 0.8
# The median size of a normal error, in deviations.
MEDIAN_DEVIATION = 0.6745
# Errors without a pattern may be so many times those of rounding each step once. Up to the second, which is a chain
# of 64 roundings, they are inconclusive, unless the kernel is shown to be right in float32.
ORDINARY_NOISE, MOST_NOISE = 2, 8
# A check that would miss a wrong scale of this size vouches for nothing.
COARSEST_RESOLUTION = 1 / 8
# A pattern is named if it leaves no more than this share of an error's length.
PATTERN_REST = 1 / 8
# An error depends on the size of an input if it is so many times larger for the smallest or largest quarter.
SIZE_DEPENDENCE = 6
# A number with up to so many digits was typed, and not worked out from a tensor, unless a tensor gave such a number.
TYPED_DIGITS = 4
# A constant with at least so many values that only one side has may be a table, which carries errors of its own.
SHORTEST_TABLE = 8
# Checksums of tensors are taken modulo this, so that their squares do not overflow.
CHECKSUM_PRIME = 65521

# Close calls and free choices.
# Decisions see this multiple of a sample's error, so that a flip that is possible at all happens often.
FLIP_BOOST = 3.0
# What this many flips have not moved, more will not.
FRUITLESS_FLIPS = 12
# A flip reproduces a whole row roughly if it leaves no more than this share of the distance that it moved it.
ROUGH_SHARE = 1 / 4
# A basis vector has changed its sign where an element moved by this many ordinary errors.
SIGN_CHANGE = 4
# Where the options cannot be counted off, this many random ones are tried.
RANDOM_CHOICES = 48
# A relative and an absolute nudge that break ties in float64 and reorder nothing else.
TIE_BREAKERS = 1e-15, 1e-300
# Each reruns the twins, so only this many other branches of Python's are followed.
MOST_BRANCHES = 32
# For unwritten memory. NaN passes through arithmetic, and the two signs through comparisons.
GARBAGE = (float("nan"), 12345.678, -12345.678)

# Random numbers.
# rtol and atol for the same draws. Loose, because a draw may have been scaled by a computed mean.
SAME_DRAWS = 1e-2, 1e-3
# The compiled code's draws are compared with eager mode's own if there are enough, and up to so many of them.
FEWEST_RANDOM_ELEMENTS, MOST_RANDOM_ELEMENTS = 256, 1 << 17
# At so many values, the shares of the two samples that lie below may be so many deviations apart. A run has many draws.
DISTRIBUTION_POINTS, RANDOM_DEVIATIONS = 32, 7

# How much of a call is looked at. The report names what the first four leave out.
MOST_OBJECTS = 500_000
# Of views on one storage that the two sides lay out differently. The pairs to compare grow with the square of this.
MOST_VIEWS = 64
# Each look at a backward pass reads every tensor. Beyond this many nodes, weights are left out of it.
MOST_FULL_SCANS = 8
# Each call that waits for its backward pass holds two eager graphs.
MOST_WAITING = 256
# On a GPU, such calls may together hold this share of the free memory. Beyond it they are checked after the pass.
WAITING_SHARE = 1 / 8
# A program that has kept one more reference to a CUDA graph's result at each of so many calls is collecting them.
KEPT_RESULTS = 2
# Of a result's elements, to tell whether a call that is made again gives what it gave.
RESULT_PROBES = 256
# Twins pass over at most this many statements with an effect, or that depend on one.
MOST_SKIPPED_STATEMENTS = 16
# So many versions of a tensor are remembered that only compiled calls have made.
MOST_VERSIONS = 64

# Which calls are checked. The first runs a new graph, and the second is the first to reuse one.
FIRST_CALLS = 2
# Small calls are all checked until their work adds up to this, which covers a short script whole. A check counts as so
# much, each operator as 1, and so do this many elements.
HEAD_START_WORK, WORK_OF_A_CHECK, ELEMENTS_AS_WORK = 3000, 40, 50_000
# After that each gap is as long as the run has been, up to this. A check costs about ten calls, so that is 2%.
LONGEST_GAP = 509
# Up to this much work a check takes a fraction of a second, and a gap is only this share of the run.
SMALL_WORK, SMALL_GAPS = 200, 1 / 8
# So many new shapes in a row are checked although they bring no new graph. They meet each length of a loop's tail.
FIRST_SHAPES = 16
# How far into its arguments a call's shapes are read. Deep enough for the tensors in a KV cache.
OUTLINE_DEPTH, OUTLINE_ITEMS = 5, 16

# The cheap look at every call. A tensor brings a check if it is this many times as large as in any checked call, or as
# small. Gradients vary more from batch to batch.
GROWTH, GRADIENT_GROWTH, SHRINKING = 2, 4, 1024
# If it is this many times as large and the call cannot be checked, the run is not harmless.
LEAP = 32
# So often, results that stop being finite bring a check each time. Then they thin out, as under a GradScaler.
MOST_ONSETS = 32
# How deep it looks into arguments and results, and at how many objects on each level.
MONITOR_DEPTH, MOST_MONITORED = 6, 1024
# Of the tensors that a call writes to, so much is copied beforehand, for a check afterwards.
MOST_KEPT_BYTES = 64 << 20
# So much of their arguments is held for the calls whose sizes have not yet come from a GPU.
MOST_UNREAD_BYTES = 256 << 20
# An argument up to this size is then copied, because the program may refill it for the next call.
MOST_REFILLED_BYTES = 16 << 20

# The kinds of device on which `selftest` has passed. docs/benchmarks.md has the runs.
TESTED_DEVICES = ("x86_64",)

# Loss curves. Compiled code differs by a rounding in every operator of every step, and a nudged run only once.
NUDGED_RUNS, DRIFT_MARGIN = 3, 10

# How long a check waits for the program's other threads to come to rest, as a prefetcher does when its queue is full.
THREAD_WAIT_SECONDS, THREAD_POLL_SECONDS = 3.0, 0.002
# Up to so many calls, a trial of a whole graph costs about as much as one of a part, and all its faults are sought.
SMALL_GRAPH = 24
# A part of a graph stands for the user's bug if its error is at least this share of theirs. Later steps may enlarge an
# error many times, but an inaccurate function beside a wrong loop is smaller by a factor of about a million.
SHARE_OF_ERROR = 1e-3
# A graph pass or a decomposition is named without a trial only if it moves its graph's results by this share of that
# error. Folding a constant in 16 bits moves them too, and must not be blamed for a larger fault elsewhere.
SHARE_OF_REWRITE = 1 / 20
# A top-k or a threshold is named if flipping its near-ties gives this share of a harmless difference.
SHARE_OF_FLIPS = 1 / 4
# A result that is smaller than this share of its graph's largest is taken to be a zero that rounding has disturbed.
DISTURBED_ZERO = 1e-9
