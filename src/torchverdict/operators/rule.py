"""The properties that the table can record for an operator."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

# An operator's arguments, keyed by their names in its schema.
Arguments = dict[str, Any]
Results = list[torch.Tensor | None]
# Takes an operator and its arguments, and stands for calling it.
Apply = Callable[..., Any]


class Kind(Enum):
    """The rounding error that a correct kernel may make. `judge.allowance.rounding` has a model for each."""

    EXACT = auto()  # moves, selects or compares values, or is specified to the last bit
    CAST = auto()
    ARITHMETIC = auto()  # one correctly rounded operation
    FUNCTION = auto()  # a maths library call, good to a few units of its own result
    FORMULA = auto()  # several operations per element, which may cancel
    MATMUL = auto()
    CONVOLUTION = auto()
    REDUCTION = auto()
    SCATTERED_SUM = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    NORM = auto()
    ATTENTION = auto()
    ARANGE = auto()
    LINSPACE = auto()
    LOGSPACE = auto()
    OTHER = auto()  # taken to be backward stable


ELEMENTWISE = (Kind.EXACT, Kind.CAST, Kind.ARITHMETIC, Kind.FUNCTION, Kind.FORMULA)
RANGES = (Kind.ARANGE, Kind.LINSPACE, Kind.LOGSPACE)
PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
SUMS = (*PRODUCTS, Kind.REDUCTION, Kind.SCATTERED_SUM)


class Jump(Enum):
    """How a change in the last bit of an input can make the result jump."""

    STAIRCASE = auto()  # constant between its jumps
    SAWTOOTH = auto()
    COMPARISON = auto()
    SELECTION = auto()
    KINK = auto()  # passes `self` on, or replaces it
    GATE = auto()  # a piecewise gradient, whose piece `self` picks


class Freedom(Enum):
    """What PyTorch leaves unspecified about an operator's result."""

    RANKING = auto()  # which of equal values is picked
    ORDER = auto()  # the same, for several picks that must all differ
    POOLING = auto()  # which of a window's equal maxima is picked
    WRITER = auto()  # which of several writes to one position wins
    SIGNS = auto()  # the signs of a factorisation's vectors


class Bounds(Enum):
    """How bounds on the inputs give bounds on the result. `judge.kernels.bounds` has a function for each."""

    # Elementwise.
    MONOTONE = auto()  # moves one way with each argument
    TURNS_AT_ZERO = auto()  # the same on each side of zero
    SMOOTH = auto()  # a function of any other shape, without jumps
    DISCRETE = auto()  # exact, and keeps no order
    LOGICAL = auto()  # depends only on whether its inputs are zero
    EQUALITY = auto()
    CAST = auto()
    COPY = auto()
    MANTISSA = auto()  # with the exponent as a second result
    # Making, moving and picking values.
    RISING = auto()  # no element falls when an input rises
    UNWRITTEN = auto()
    SCATTER = auto()
    SEARCH = auto()
    RANKING = auto()  # values along a dimension, their indices, or both; values alone if its kind is EXACT
    POOLING = auto()
    # Many terms.
    SUM = auto()
    WINDOW = auto()  # each element is a scaled sum of a few neighbours
    LOG_SUM = auto()
    MATRIX_PRODUCT = auto()
    PRODUCT = auto()
    VARIANCE = auto()  # with the mean as a second result, if it averages
    INTEGERS = auto()  # bounded only where it makes integers from integers that are certain
    FORMULA = auto()  # bounded through the steps of its `formula`


@dataclass(frozen=True)
class Rule:
    """What is known about one operator: how it rounds, what it leaves unspecified, and how to record and replay it."""

    # None leaves it to the operator's tags. `unless` tests the recorded arguments, and gives the kind if that holds.
    kind: Kind | None = None
    unless: tuple[Callable[[Arguments], Any], Kind] | None = None
    jump: Jump | None = None
    freedom: Freedom | None = None
    # Only for operators that Inductor lowers directly, with no 16-bit rounding inside. A kernel that holds an operator
    # without bounds is never accused.
    bounds: Bounds | None = None
    formula: Callable[[Apply, Arguments], Any] | None = None
    # For WRITER: given the flat positions of the result, returns the position and the value of every write.
    writes: Callable[[torch.Tensor, Arguments], tuple[torch.Tensor, torch.Tensor]] | None = None
    # For SCATTER: whether its writes are added to what is there.
    accumulates: Callable[[Arguments], bool] | None = None
    # For SIGNS: the result that has the free columns, and the one whose rows follow them.
    factors: tuple[int, int | None] = (0, None)

    # For a vendor's kernel, which must never be given another dtype: computes its first results with plain operators.
    # Its other results mean something only to the vendor's library.
    plain: Callable[[Arguments], Results] | None = None

    # Memory and recording.
    is_view: bool = False  # it returns a view, although its schema may not say so
    is_constant: bool = False  # its argument is a tensor that Python has just made
    takes_only_shapes: bool = False
    reads_storage: bool = False  # its result depends on how `self` is laid out
    leaves_unwritten: bool = False
    overwrites: bool = False  # it writes all of `self` without reading it
    updates_statistics: bool = False  # in training it writes running statistics, which its schema does not say
    is_sized_by_masks: bool = False  # only a boolean index makes its shape depend on values
    drawn_result: int = 0  # the result that holds its random numbers
    # The documented range of its draws: an inclusive lower bound and an exclusive upper bound.
    drawn_range: Callable[[Arguments], tuple[float, float]] | None = None
    draws_mask: bool = False  # what it draws is 0 or 1, so only the drawing needs its own dtype
    from_mask: Callable[[Arguments, torch.Tensor], torch.Tensor] | None = None  # its first result, given that mask
    # Its result, given what compiled code drew for it, where that is not the whole of its result.
    from_draw: Callable[[Arguments, torch.Tensor], Any] | None = None
    is_seed: bool = False  # Inductor's kernels draw from it, and any value is right
    draws_from_seed: bool = False  # a kernel works out each element from a seed and the element's position
    tells_python: Callable[[Arguments], torch.Tensor | None] | None = None  # what it hands over as a Python value
    needs_own_dtype: Callable[[Arguments], bool] | None = None  # whether it means something else in float64

    asserts_range: bool = False  # it asserts that its floats are in range, and a failure ends all work on a GPU

    # Details of its rounding.
    operation: str = ""  # for ARITHMETIC: "+", "*" or "/"
    scaled: str = "other"  # the argument that `alpha` multiplies
    bias: str = "bias"  # the argument that is added to a product
    counts: Callable[[Arguments], Any] | None = None  # the number of terms in each sum, if its kind does not tell
    error_follows: str = ""  # it adds 1 to what tends to -1, so its error has this argument's size
    cancelling: tuple[str, ...] = ()  # it cancels for a constant gradient; these arguments' product sets its scale
    uses_exp2: bool = False  # on a GPU it first multiplies by log2(e), and so rounds, its argument
    has_short_sums: bool = False  # on a GPU its running sum keeps only about 14 bits
    flushes: bool = False  # in Triton it flushes a subnormal argument to zero, which changes the result a lot
    is_relative: bool = False  # even a fast kernel's error stays small beside a result near zero
    is_extreme: bool = False  # it stores the maximum or minimum of values that other operators may use unrounded
    keeps_size: bool = False  # its result is about as large as its largest input
    averages: bool = False  # its last result is a mean
    merges_means: bool = False  # that mean may come from Welford's updates, and not from a sum
    is_running: bool = False  # it returns every partial sum
    is_backward: bool = False
    is_by_channel: bool = False
    is_recurrent: bool = False
    has_fixed_statistics: bool = False
    sums_rows: bool = False  # the gradients of its weight and bias are sums over rows

    # For naming a cause.
    is_attention: bool = False
    pads: bool = False
    adds_terms: bool = False  # it sums many terms, although its kind is not one of the SUMS

    @property
    def precision_setting(self) -> str | None:
        """Return which of torch's fp32_precision settings applies. Only operators that a library runs have one."""
        if self.kind is Kind.CONVOLUTION or self.is_recurrent:
            return "rnn" if self.is_recurrent else "conv"
        return "matmul" if self.kind is Kind.MATMUL or self.is_attention else None
