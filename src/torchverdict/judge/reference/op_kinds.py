"""Sorts operators by the rounding error that a correct implementation may make."""

from __future__ import annotations

from enum import Enum, auto

import torch

from torchverdict.compat import dispatch
from torchverdict.judge.reference.precision import real_dtype
from torchverdict.tape.model import Ref, Step
from torchverdict.tape.recorder import CONVOLUTIONS, MATMULS


class Kind(Enum):
    EXACT = auto()  # moves, selects or compares values, or is specified to the last bit
    CAST = auto()
    ARITHMETIC = auto()  # one correctly rounded operation
    FUNCTION = auto()  # a maths library call, good to a few units of its own result
    FORMULA = auto()  # several operations an element, which may cancel
    SUM = auto()
    SOFTMAX = auto()
    NORM = auto()
    ATTENTION = auto()
    RANGE = auto()
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
MAX_POOLS = _names(
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d "
    "fractional_max_pool2d fractional_max_pool3d"
)
STAIRCASES = _names("floor ceil round trunc frac sign sgn heaviside floor_divide remainder fmod copysign")
SELECTIONS = MAX_POOLS | _names("max min topk sort kthvalue median nanmedian mode cummax cummin")
# Either pass their argument on or replace it.
KINKS = _names("relu threshold hardtanh hardshrink clamp clamp_min clamp_max")
# Piecewise gradients, and the argument that picks the piece.
GATED_GRADIENTS = dict.fromkeys(
    _names(
        "threshold_backward hardtanh_backward leaky_relu_backward hardshrink_backward softshrink_backward "
        "hardsigmoid_backward hardswish_backward"
    ),
    "self",
)
SCATTER_SUMS = _names("index_add scatter_add embedding_dense_backward")
REDUCTIONS = _names("sum nansum mean cumsum")

_MOVES = _names(
    """clone cat stack flip roll rot90 repeat repeat_interleave index _unsafe_index index_select gather take embedding
    masked_select masked_fill masked_scatter index_fill index_copy index_put _index_put_impl _unsafe_index_put put
    scatter where tril triu diag_embed block_diag constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    slice_scatter select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward diagonal_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d max_unpool2d max_unpool3d zeros zeros_like new_zeros zero ones ones_like new_ones full
    full_like new_full fill eye scalar_tensor lift_fresh_copy neg conj_physical _conj_physical complex relu threshold
    hardtanh hardshrink clamp clamp_min clamp_max maximum minimum fmax fmin amax amin aminmax nan_to_num frexp
    threshold_backward hardtanh_backward hardshrink_backward softshrink_backward _unique2 unique_dim
    unique_consecutive histc nextafter"""
)
_FUNCTIONS = _names(
    """exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc
    erfinv rsqrt reciprocal sigmoid hypot angle deg2rad rad2deg"""
)
_UNTAGGED_FORMULAS = _names(
    """hardswish hardswish_backward hardsigmoid_backward elu_backward softplus_backward mish_backward glu glu_backward
    log_sigmoid_forward log_sigmoid_backward _prelu_kernel polar native_dropout mse_loss_backward"""
)
_NORMS = _names(
    """native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update
    _native_batch_norm_legit_no_training _batch_norm_no_update cudnn_batch_norm _fused_rms_norm
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward batch_norm_backward
    cudnn_batch_norm_backward _fused_rms_norm_backward"""
)
_BY_NAME = {
    name: kind
    for kind, names in (
        (Kind.EXACT, _MOVES | UNINITIALISED | STAIRCASES | SELECTIONS),
        (Kind.CAST, _names("_to_copy copy")),
        (Kind.ARITHMETIC, _names("add sub rsub mul div sqrt leaky_relu leaky_relu_backward")),
        (Kind.FUNCTION, _FUNCTIONS),
        (Kind.FORMULA, _UNTAGGED_FORMULAS),
        (Kind.SUM, MATMULS | CONVOLUTIONS | SCATTER_SUMS | REDUCTIONS),
        (Kind.SOFTMAX, _names("_softmax _safe_softmax _log_softmax")),
        (Kind.NORM, _NORMS),
        (Kind.RANGE, _names("arange linspace logspace")),
    )
    for name in names
}
_COMPUTED_FROM_DRAWS = _names("native_dropout normal rrelu_with_noise")


def kind_of(step: Step) -> Kind:
    assert step.op is not None
    name, arguments = step.name, step.arguments
    if not any(ref.inexact for ref in step.outputs):
        return Kind.EXACT
    if not dispatch.is_builtin(step.op):
        return Kind.OTHER
    if "scaled_dot_product" in name:
        return Kind.ATTENTION
    if torch.Tag.nondeterministic_seeded in step.op.tags and name not in _COMPUTED_FROM_DRAWS:
        return Kind.EXACT if step.random_state is not None and "rnn" not in name else Kind.OTHER
    if name == "abs":
        return Kind.FUNCTION if step.inputs[0].dtype.is_complex else Kind.EXACT
    if name == "pow":
        return Kind.FORMULA if isinstance(arguments["exponent"], Ref) else Kind.FUNCTION
    if arguments.get("rounding_mode"):
        return Kind.EXACT
    if arguments.get("decimals") or (name == "sgn" and step.inputs[0].dtype.is_complex):
        return Kind.FORMULA
    if arguments.get("accumulate"):
        return Kind.SUM
    if name == "scatter" and arguments.get("reduce"):
        return Kind.OTHER
    if name in _BY_NAME:
        return _BY_NAME[name]
    if torch.Tag.view_copy in step.op.tags:
        return Kind.EXACT
    return Kind.FORMULA if torch.Tag.pointwise in step.op.tags or name in ("lerp", "addcmul", "addcdiv") else Kind.OTHER


def decides(step: Step) -> bool:
    """A change in the last bit of an input can make the result, or its gradient, jump."""
    if step.op is None or step.random_state is not None or not any(ref.inexact for ref in step.inputs):
        return False
    if step.name in STAIRCASES or step.name in SELECTIONS or step.name in GATED_GRADIENTS:
        return True
    if step.name in KINKS:
        return isinstance(step.arguments["self"], Ref) and step.arguments["self"].inexact
    return bool(step.arguments.get("rounding_mode")) or not any(ref.inexact for ref in step.outputs)


def casts_with_rounding(step: Step) -> bool:
    before = real_dtype(step.inputs[-1].dtype) if step.inputs else torch.float64
    after = real_dtype(step.outputs[0].dtype)
    if not after.is_floating_point or before in (after, torch.bool):
        return False
    return not before.is_floating_point or after.itemsize <= before.itemsize
