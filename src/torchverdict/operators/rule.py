"""What can be said about an operator."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

# By the names in the operator's schema.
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
    FORMULA = auto()  # several operations an element, which may cancel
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
    """What PyTorch leaves open."""

    RANKING = auto()  # which of equal values is picked
    ORDER = auto()  # the same, for several picks that must all differ
    POOLING = auto()  # which of a window's equal maxima is picked
    WRITER = auto()  # which of several writes to one position wins
    SIGNS = auto()  # of the vectors of a factorisation


class Bounds(Enum):
    """How bounds on the inputs give bounds on the result. `judge.kernels.bounds` has a function for each."""

    # Elementwise.
    MONOTONE = auto()  # moves one way with each argument
    TURNS_AT_ZERO = auto()  # the same on each side of zero
    SMOOTH = auto()  # a function of any other shape, without jumps
    DISCRETE = auto()  # exact, and keeps no order
    LOGICAL = auto()  # of whether its inputs are zero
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
    FORMULA = auto()  # those of the steps of its `formula`


@dataclass(frozen=True)
class Rule:
    # None leaves it to the operator's tags. `unless` tests the recorded arguments, and gives the kind if that holds.
    kind: Kind | None = None
    unless: tuple[Callable[[Arguments], Any], Kind] | None = None
    jump: Jump | None = None
    freedom: Freedom | None = None
    # Only for what Inductor lowers as it stands, with no 16-bit rounding inside. Without them no kernel is accused.
    bounds: Bounds | None = None
    formula: Callable[[Apply, Arguments], Any] | None = None
    # For WRITER: given the flat positions of the result, the position and the value of every write.
    writes: Callable[[torch.Tensor, Arguments], tuple[torch.Tensor, torch.Tensor]] | None = None
    # For SCATTER: whether its writes are added to what is there.
    accumulates: Callable[[Arguments], bool] | None = None
    # For SIGNS: the result that has the free columns, and the one whose rows follow them.
    factors: tuple[int, int | None] = (0, None)

    # For a vendor's kernel, which must never be given another dtype: its first results, by plain mathematics.
    # The others mean something only to the vendor.
    plain: Callable[[Arguments], Results] | None = None

    # Memory and recording.
    is_view: bool = False  # although its schema may not say so
    is_constant: bool = False  # its argument is a tensor that Python has just made
    takes_only_shapes: bool = False
    reads_storage: bool = False  # its result depends on how `self` is laid out
    leaves_unwritten: bool = False
    overwrites: bool = False  # all of `self`, without reading it
    updates_statistics: bool = False  # in training, although its schema does not say so
    is_sized_by_masks: bool = False  # only a boolean index makes its shape depend on values
    drawn_result: int = 0  # the result that holds its random numbers
    # The least that it is documented to draw, and what every draw is below.
    drawn_range: Callable[[Arguments], tuple[float, float]] | None = None
    draws_mask: bool = False  # what it draws is 0 or 1, so only the drawing needs its own dtype
    from_mask: Callable[[Arguments, torch.Tensor], torch.Tensor] | None = None  # its first result, given that mask
    # Its result, given what compiled code drew for it, where that is not the whole of its result.
    from_draw: Callable[[Arguments, torch.Tensor], Any] | None = None
    is_seed: bool = False  # Inductor's kernels draw from it, and any value is right
    draws_from_seed: bool = False  # a kernel works out each element from a seed and the element's position
    tells_python: Callable[[Arguments], torch.Tensor | None] | None = None  # what it hands over as a Python value
    needs_own_dtype: Callable[[Arguments], bool] | None = None  # whether it means something else in float64

    asserts_range: bool = False  # of its floats, which on a GPU ends all work there

    # Details of its rounding.
    operation: str = ""  # for ARITHMETIC: "+", "*" or "/"
    scaled: str = "other"  # the argument that `alpha` multiplies
    bias: str = "bias"  # the argument that is added to a product
    counts: Callable[[Arguments], Any] | None = None  # the terms in each sum, where its kind does not tell
    error_follows: str = ""  # it adds 1 to what tends to -1, so its error has this argument's size
    cancelling: tuple[str, ...] = ()  # it vanishes for a constant gradient, and their product sets its scale
    uses_exp2: bool = False  # on a GPU it first multiplies by log2(e), and so rounds, its argument
    has_short_sums: bool = False  # on a GPU its running sum keeps only about 14 bits
    flushes: bool = False  # in Triton it takes a subnormal argument for zero, and that is no small change
    is_relative: bool = False  # even a fast kernel's error stays small beside a result near zero
    is_extreme: bool = False  # it stores the largest or smallest of values that others may go on with unrounded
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
    adds_terms: bool = False  # although it is not one of the SUMS

    @property
    def precision_setting(self) -> str | None:
        """Which of torch's fp32_precision settings applies. These are the operators that a library runs."""
        if self.kind is Kind.CONVOLUTION or self.is_recurrent:
            return "rnn" if self.is_recurrent else "conv"
        return "matmul" if self.kind is Kind.MATMUL or self.is_attention else None
