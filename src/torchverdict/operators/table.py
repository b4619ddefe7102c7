"""The rule for each operator. An operator stands in one row.

Without a kind, an operator that torch tags as pointwise is a FORMULA, and any other is OTHER (see `Step.kind`).
Names are those of aten and prims, without overload, trailing underscore or `_foreach_`. A name with a * is a pattern.
The first that fits applies to an operator that is not named in full.
"""

import fnmatch
import functools
import math
from numbers import Number
from typing import Any

import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.operators import attention, formulas, plain
from torchverdict.operators.rule import SUMS, Arguments, Bounds, Freedom, Jump, Kind, Rule

Writes = tuple[torch.Tensor, torch.Tensor]


def _indexed(positions: torch.Tensor, given: Arguments) -> Writes:
    targets, values = torch.ops.aten.index(positions, given["indices"]), given["values"]
    return targets, values.reshape(values.shape[max(0, values.dim() - targets.dim()) :]).expand(targets.shape)


def _scattered(positions: torch.Tensor, given: Arguments) -> Writes:
    targets = positions.gather(given["dim"], given["index"])
    return targets, given["src"][tuple(map(slice, targets.shape))]


def _copied(positions: torch.Tensor, given: Arguments) -> Writes:
    return positions.index_select(given["dim"], given["index"]), given["source"]


def _taken(positions: torch.Tensor, given: Arguments) -> Writes:
    return positions.take(given["index"]), given["source"]


def _all_equal(given: Arguments) -> torch.Tensor | None:
    return torch.eq(given["self"], given["other"]).all() if given["self"].shape == given["other"].shape else None


def _times_looked_up(given: Arguments) -> torch.Tensor:
    looked_up: torch.Tensor = given["indices"].flatten().bincount(minlength=given["num_weights"])
    return looked_up.double().unsqueeze(1)


def _dropped(given: Arguments, mask: torch.Tensor) -> torch.Tensor:
    kept: torch.Tensor = given["input"] * mask
    return kept / (1 - given["p"]) if given["p"] < 1 else kept


def _bernoulli_from_draw(given: Arguments, drawn: torch.Tensor) -> torch.Tensor:
    """Return the result of `bernoulli`, given what compiled code drew for it.

    A mask is the result already, while uniform numbers have yet to be compared with the probabilities.
    """
    return drawn if drawn.dtype is torch.bool else drawn.lt(given["p" if "p" in given else "self"])


def _shifted_normal(given: Arguments, drawn: torch.Tensor) -> Any:
    """Return the result of `normal`, given its draw.

    A standard deviation that is a plain number is in the draw already.
    """
    return given["mean"] + (drawn * given["std"] if isinstance(given.get("std"), torch.Tensor) else drawn)


def _with_drawn_slopes(given: Arguments, slopes: torch.Tensor) -> Any:
    return given["self"] * given["noise"].copy_(torch.where(given["self"] <= 0, slopes, 1))


def _accumulates(given: Arguments) -> bool:
    return bool(given.get("accumulate")) or given.get("reduce") in ("add", "sum")


def _is_complex(given: Arguments) -> bool:
    return bool(given["self"].dtype.is_complex)


def _always(_: Arguments) -> bool:
    return True


def _mask_is_unknown(given: Arguments) -> bool:
    return bool(given.get("dropout_p")) and attention.KEPT not in given


def _drops_between_layers(given: Arguments) -> bool:
    return bool(given["train"] and given["dropout"] and given["num_layers"] > 1)


def _has_unusual_scales(given: Arguments) -> bool:
    """Tell whether `_scaled_mm` is scaled other than by float32 input scales per tensor, or per row and column."""
    sizes = given["scale_a"].numel, given["scale_b"].numel
    is_plain = sizes in ((1, 1), (given["self"].shape[0], given["mat2"].shape[1]))
    return not (is_plain and given["scale_a"].dtype is torch.float32 and given.get("scale_result") is None)


_ADDS = (lambda given: given.get("accumulate"), Kind.SCATTERED_SUM)
_REDUCES = (lambda given: given.get("reduce"), Kind.OTHER)
_ROUNDS = (lambda given: given.get("rounding_mode"), Kind.EXACT)
_UNWRITTEN = functools.partial(Rule, Kind.EXACT, bounds=Bounds.UNWRITTEN, leaves_unwritten=True)
_WRITER = functools.partial(Rule, Kind.EXACT, freedom=Freedom.WRITER, bounds=Bounds.SCATTER, accumulates=_accumulates)
_SELECTION = functools.partial(Rule, Kind.EXACT, jump=Jump.SELECTION)
_SAWTOOTH = functools.partial(Rule, Kind.EXACT, jump=Jump.SAWTOOTH)
_FUSED_ATTENTION = functools.partial(Rule, Kind.ATTENTION, is_attention=True, needs_own_dtype=_mask_is_unknown)
_BATCH_NORM_BACKWARD = functools.partial(Rule, Kind.NORM, is_by_channel=True, is_backward=True)
_RECURRENT = functools.partial(Rule, Kind.OTHER, is_recurrent=True, needs_own_dtype=_drops_between_layers)
_FIXED_POWER = (lambda given: isinstance(given["exponent"], Number), Kind.FUNCTION)

ROWS: dict[str, Rule] = {
    # Making, moving and picking values.
    """flip repeat _unsafe_index index_select gather embedding slice_scatter select_scatter diagonal_scatter full
    scalar_tensor maximum minimum upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d""": Rule(Kind.EXACT, bounds=Bounds.RISING),
    "amax amin": Rule(Kind.EXACT, bounds=Bounds.RISING, is_extreme=True),
    "aminmax": Rule(Kind.EXACT, is_extreme=True),
    """roll rot90 repeat_interleave take masked_select masked_fill masked_scatter index_fill tril triu diag_embed
    block_diag reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col select_backward diagonal_backward max_unpool2d max_unpool3d
    zeros ones eye conj_physical _conj_physical complex fmax fmin _unique2 unique_dim unique_consecutive
    histc""": Rule(Kind.EXACT),
    """view reshape permute transpose t expand squeeze unsqueeze slice select split split_with_sizes chunk unbind
    diagonal unfold alias detach lift rev iota broadcast_in_dim view_of squeeze_copy diagonal_copy copy_strided
    device_put inductor_force_stride_order _unsafe_masked_index""": Rule(bounds=Bounds.RISING),
    "as_strided as_strided_copy": Rule(bounds=Bounds.RISING, reads_storage=True),
    "as_strided_scatter": Rule(Kind.EXACT, bounds=Bounds.RISING, reads_storage=True),
    "xor_sum _low_memory_max_pool_offsets_to_indices": Rule(bounds=Bounds.INTEGERS),
    "frexp": Rule(Kind.EXACT, bounds=Bounds.MANTISSA),
    "clone cat": Rule(Kind.EXACT, bounds=Bounds.RISING, keeps_size=True),
    "stack slice_backward": Rule(Kind.EXACT, keeps_size=True),
    "neg": Rule(Kind.EXACT, bounds=Bounds.MONOTONE, keeps_size=True),
    "where": Rule(Kind.EXACT, bounds=Bounds.MONOTONE),
    "zeros_like ones_like full_like new_zeros new_ones new_full": Rule(Kind.EXACT, takes_only_shapes=True),
    "empty empty_strided empty_permuted": _UNWRITTEN(),
    "empty_like new_empty new_empty_strided": _UNWRITTEN(takes_only_shapes=True),
    "fill zero": Rule(Kind.EXACT, bounds=Bounds.RISING, overwrites=True),
    "constant_pad_nd": Rule(Kind.EXACT, bounds=Bounds.RISING, pads=True),
    "index": Rule(Kind.EXACT, bounds=Bounds.RISING, is_sized_by_masks=True),
    "_unsafe_view": Rule(bounds=Bounds.RISING, is_view=True),
    "lift_fresh": Rule(bounds=Bounds.RISING, is_view=True, is_constant=True),
    "lift_fresh_copy": Rule(Kind.EXACT, bounds=Bounds.RISING, is_constant=True),
    "_to_copy": Rule(Kind.CAST, keeps_size=True),
    "convert_element_type": Rule(bounds=Bounds.CAST),
    "copy": Rule(Kind.CAST, bounds=Bounds.COPY, keeps_size=True, overwrites=True),
    "nextafter": Rule(Kind.EXACT, needs_own_dtype=_always),
    "nan_to_num": Rule(Kind.EXACT, needs_own_dtype=lambda given: None in (given.get("posinf"), given.get("neginf"))),
    "arange": Rule(Kind.ARANGE, bounds=Bounds.INTEGERS),
    "linspace": Rule(Kind.LINSPACE),
    "logspace": Rule(Kind.LOGSPACE),
    "_local_scalar_dense": Rule(tells_python=lambda given: given["self"]),
    "equal": Rule(tells_python=_all_equal),
    # Writing by index.
    "index_put _index_put_impl _unsafe_index_put": _WRITER(_ADDS, writes=_indexed),
    "put": _WRITER(_ADDS, writes=_taken),
    "index_copy": _WRITER(writes=_copied),
    "scatter": _WRITER(_REDUCES, writes=_scattered),
    "index_add": Rule(Kind.SCATTERED_SUM),
    "scatter_add": Rule(Kind.SCATTERED_SUM, bounds=Bounds.SCATTER, accumulates=_always),
    "_unsafe_masked_index_put_accumulate": Rule(bounds=Bounds.SCATTER, accumulates=_always, adds_terms=True),
    "scatter_reduce": Rule(bounds=Bounds.SCATTER, accumulates=_accumulates),
    "embedding_dense_backward": Rule(Kind.SCATTERED_SUM, counts=_times_looked_up),
    # Jumps. PyTorch documents that max, min, argmax and argmin return the first of equal values.
    "floor ceil": Rule(Kind.EXACT, jump=Jump.STAIRCASE, bounds=Bounds.MONOTONE, flushes=True),
    "trunc sign": Rule(Kind.EXACT, jump=Jump.STAIRCASE, bounds=Bounds.MONOTONE),
    "heaviside floor_divide": Rule(Kind.EXACT, jump=Jump.STAIRCASE),
    "frac": _SAWTOOTH(),
    "remainder": _SAWTOOTH(bounds=Bounds.FORMULA, formula=formulas.remainder),
    "fmod": _SAWTOOTH(bounds=Bounds.FORMULA, formula=formulas.truncated_remainder),
    "copysign": _SAWTOOTH(bounds=Bounds.TURNS_AT_ZERO),
    "isnan isinf signbit": Rule(bounds=Bounds.TURNS_AT_ZERO),
    "any logical_and logical_or logical_xor logical_not": Rule(bounds=Bounds.LOGICAL),
    "bucketize searchsorted": Rule(bounds=Bounds.SEARCH),
    "round": Rule(
        Kind.EXACT, (lambda given: given.get("decimals"), Kind.FORMULA), Jump.STAIRCASE, bounds=Bounds.MONOTONE
    ),
    "sgn": Rule(Kind.EXACT, (_is_complex, Kind.FORMULA), Jump.STAIRCASE),
    "ge gt le lt": Rule(jump=Jump.COMPARISON, bounds=Bounds.MONOTONE),
    "eq ne": Rule(jump=Jump.COMPARISON, bounds=Bounds.EQUALITY),
    "max min cummax cummin": _SELECTION(bounds=Bounds.RANKING, is_extreme=True),
    "argmax argmin": Rule(bounds=Bounds.RANKING),
    "kthvalue median": _SELECTION(freedom=Freedom.RANKING, bounds=Bounds.RANKING),
    "nanmedian mode": _SELECTION(freedom=Freedom.RANKING),
    "sort topk": _SELECTION(freedom=Freedom.ORDER, bounds=Bounds.RANKING),
    """max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d
    fractional_max_pool3d""": _SELECTION(freedom=Freedom.POOLING, bounds=Bounds.POOLING),
    "_low_memory_max_pool_with_offsets": Rule(bounds=Bounds.POOLING, adds_terms=True),
    "relu": Rule(Kind.EXACT, jump=Jump.KINK, bounds=Bounds.RISING),
    "clamp clamp_min clamp_max": Rule(Kind.EXACT, jump=Jump.KINK, bounds=Bounds.RISING),
    "threshold hardtanh hardshrink": Rule(Kind.EXACT, jump=Jump.KINK),
    "threshold_backward hardtanh_backward hardshrink_backward softshrink_backward": Rule(Kind.EXACT, jump=Jump.GATE),
    "leaky_relu_backward": Rule(Kind.ARITHMETIC, jump=Jump.GATE),
    "hardsigmoid_backward hardswish_backward": Rule(Kind.FORMULA, jump=Jump.GATE),
    # Arithmetic on each element.
    "add sub": Rule(Kind.ARITHMETIC, bounds=Bounds.MONOTONE, operation="+", keeps_size=True),
    "rsub": Rule(Kind.ARITHMETIC, operation="+", scaled="self"),
    "mul": Rule(Kind.ARITHMETIC, bounds=Bounds.MONOTONE, operation="*"),
    "div": Rule(Kind.ARITHMETIC, _ROUNDS, bounds=Bounds.TURNS_AT_ZERO, operation="/"),
    "sqrt": Rule(Kind.ARITHMETIC, bounds=Bounds.MONOTONE),
    "leaky_relu": Rule(Kind.ARITHMETIC),
    "abs": Rule(Kind.EXACT, (_is_complex, Kind.FUNCTION), bounds=Bounds.TURNS_AT_ZERO),
    "pow": Rule(Kind.FORMULA, _FIXED_POWER, bounds=Bounds.TURNS_AT_ZERO, is_relative=True),
    "exp2": Rule(bounds=Bounds.MONOTONE, is_relative=True),
    "fma": Rule(bounds=Bounds.MONOTONE, is_relative=True),
    "rsqrt": Rule(Kind.FUNCTION, bounds=Bounds.MONOTONE, is_relative=True, flushes=True),
    "exp": Rule(Kind.FUNCTION, bounds=Bounds.MONOTONE, is_relative=True, uses_exp2=True),
    "sigmoid": Rule(Kind.FUNCTION, bounds=Bounds.MONOTONE, uses_exp2=True),
    "reciprocal": Rule(Kind.FUNCTION, bounds=Bounds.TURNS_AT_ZERO, is_relative=True),
    "expm1 log log2 log10 log1p asin acos atan sinh tanh asinh acosh atanh erf erfc erfinv": Rule(
        Kind.FUNCTION, bounds=Bounds.MONOTONE
    ),
    "cosh atan2 hypot": Rule(Kind.FUNCTION, bounds=Bounds.TURNS_AT_ZERO),
    "sin cos tan": Rule(Kind.FUNCTION, bounds=Bounds.SMOOTH),
    "ldexp lgamma digamma polygamma igamma igammac i0 erfcx ndtri zeta": Rule(bounds=Bounds.SMOOTH),
    "angle deg2rad rad2deg": Rule(Kind.FUNCTION),
    """hardswish elu_backward softplus_backward mish_backward glu_backward log_sigmoid_forward log_sigmoid_backward
    _prelu_kernel polar mse_loss_backward lerp""": Rule(Kind.FORMULA),
    "glu": Rule(Kind.FORMULA, bounds=Bounds.FORMULA, formula=formulas.gated_half),
    "addcdiv": Rule(Kind.FORMULA, bounds=Bounds.TURNS_AT_ZERO, is_relative=True),
    "addcmul": Rule(Kind.FORMULA, bounds=Bounds.MONOTONE, is_relative=True),
    "gelu": Rule(Kind.FORMULA, error_follows="self"),
    "gelu_backward": Rule(Kind.FORMULA, error_follows="grad_output"),
    # Sums.
    "sum": Rule(Kind.REDUCTION, bounds=Bounds.SUM),
    "nansum": Rule(Kind.REDUCTION),
    "mean": Rule(Kind.REDUCTION, bounds=Bounds.SUM, averages=True),
    "cumsum": Rule(Kind.REDUCTION, bounds=Bounds.SUM, is_running=True),
    "logcumsumexp": Rule(bounds=Bounds.LOG_SUM, is_running=True, adds_terms=True),
    "prod": Rule(bounds=Bounds.PRODUCT, adds_terms=True),
    "cumprod": Rule(bounds=Bounds.PRODUCT, is_running=True, adds_terms=True),
    "prepare_softmax_online": Rule(bounds=Bounds.FORMULA, formula=formulas.softmax_statistics, adds_terms=True),
    "var_mean": Rule(bounds=Bounds.VARIANCE, averages=True, merges_means=True),
    "var": Rule(bounds=Bounds.VARIANCE, adds_terms=True),
    "std_mean": Rule(averages=True, merges_means=True),
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d": Rule(bounds=Bounds.WINDOW, averages=True),
    """avg_pool2d_backward avg_pool3d_backward max_pool2d_with_indices_backward
    upsample_nearest2d_backward""": Rule(bounds=Bounds.WINDOW, adds_terms=True),
    "mm bmm mv dot": Rule(Kind.MATMUL, bounds=Bounds.MATRIX_PRODUCT),
    "_int_mm": Rule(bounds=Bounds.MATRIX_PRODUCT, adds_terms=True),
    "vdot _addmm_activation": Rule(Kind.MATMUL),
    "addmm baddbmm addmv": Rule(Kind.MATMUL, bounds=Bounds.MATRIX_PRODUCT, bias="self"),
    "addbmm": Rule(Kind.MATMUL, bias="self", counts=lambda given: len(given["batch1"]) * given["batch1"].shape[-1]),
    "_scaled_mm": Rule(
        Kind.MATMUL, plain=plain.scaled_product, needs_own_dtype=_has_unusual_scales, has_short_sums=True
    ),
    "convolution _convolution": Rule(Kind.CONVOLUTION, bounds=Bounds.MATRIX_PRODUCT),
    "convolution_backward": Rule(Kind.CONVOLUTION, is_backward=True),
    "_softmax _safe_softmax": Rule(Kind.SOFTMAX, adds_terms=True),
    "_log_softmax": Rule(Kind.LOG_SOFTMAX, adds_terms=True),
    "_softmax_backward_data": Rule(cancelling=("grad_output", "output")),
    "_log_softmax_backward_data": Rule(cancelling=("grad_output",)),
    # Normalisations.
    "native_layer_norm native_group_norm": Rule(Kind.NORM),
    "_fused_rms_norm": Rule(Kind.NORM, needs_own_dtype=lambda given: given.get("eps") is None),
    "native_layer_norm_backward": Rule(Kind.NORM, is_backward=True, cancelling=("grad_out", "rstd"), sums_rows=True),
    "native_group_norm_backward": Rule(Kind.NORM, is_backward=True, cancelling=("grad_out", "rstd")),
    "_fused_rms_norm_backward": Rule(Kind.NORM, is_backward=True, cancelling=("grad_out", "rstd")),
    "native_batch_norm": Rule(Kind.NORM, is_by_channel=True, updates_statistics=True),
    "cudnn_batch_norm miopen_batch_norm": Rule(
        Kind.NORM, plain=plain.batch_norm, is_by_channel=True, updates_statistics=True
    ),
    "_native_batch_norm_legit _batch_norm_with_update": Rule(Kind.NORM, is_by_channel=True),
    "_native_batch_norm_legit_no_training _batch_norm_no_update": Rule(Kind.NORM, has_fixed_statistics=True),
    "batch_norm_backward": _BATCH_NORM_BACKWARD(cancelling=("grad_out", "save_var")),
    "native_batch_norm_backward": _BATCH_NORM_BACKWARD(cancelling=("grad_out", "save_invstd")),
    "cudnn_batch_norm_backward miopen_batch_norm_backward": _BATCH_NORM_BACKWARD(
        cancelling=("grad_output", "save_var"), plain=plain.batch_norm_backward
    ),
    # Factorisations.
    "_linalg_eigh linalg_eig": Rule(freedom=Freedom.SIGNS, factors=(1, None)),
    "_linalg_svd": Rule(freedom=Freedom.SIGNS, factors=(0, 2)),
    "linalg_qr": Rule(freedom=Freedom.SIGNS, factors=(0, 1)),
    # Random numbers. Without a kind, the result is the draws themselves.
    "bernoulli": Rule(overwrites=True, draws_mask=True, from_draw=_bernoulli_from_draw),
    "rand rand_like": Rule(drawn_range=lambda _: (0, 1)),
    "randint randint_like": Rule(drawn_range=lambda given: (given.get("low", 0), given["high"])),
    "exponential": Rule(overwrites=True, drawn_range=lambda _: (0, math.inf)),
    "uniform random": Rule(overwrites=True),
    "normal": Rule(Kind.OTHER, overwrites=True, from_draw=_shifted_normal),
    "native_dropout": Rule(
        Kind.FORMULA,
        drawn_result=1,
        draws_mask=True,
        from_mask=_dropped,
        from_draw=lambda given, mask: (_dropped(given, mask), mask.clone()),
    ),
    "rrelu_with_noise": Rule(Kind.OTHER, from_draw=_with_drawn_slopes),
    "inductor_seed inductor_seeds inductor_rand_eager_offset inductor_rand_eager_offsets": Rule(
        Kind.EXACT, is_seed=True
    ),
    "inductor_lookup_seed": Rule(Kind.EXACT, bounds=Bounds.RISING),
    "inductor_random inductor_randint": Rule(Kind.EXACT, draws_from_seed=True),
    # Fused kernels.
    "_scaled_dot_product_flash_attention_for_cpu": Rule(Kind.ATTENTION, is_attention=True),
    "_scaled_dot_product_flash_attention_for_cpu_backward": Rule(Kind.ATTENTION, is_attention=True, is_backward=True),
    "_scaled_dot_product_flash_attention": _FUSED_ATTENTION(plain=functools.partial(attention.forward, from_end=True)),
    "_scaled_dot_product_flash_attention_backward": _FUSED_ATTENTION(
        plain=functools.partial(attention.backward, from_end=True), is_backward=True
    ),
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _FUSED_ATTENTION(
        plain=attention.forward
    ),
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward": _FUSED_ATTENTION(
        plain=attention.backward, is_backward=True
    ),
    "_cudnn_rnn": _RECURRENT(plain=plain.recurrent),
    "_cudnn_rnn_backward": _RECURRENT(plain=plain.recurrent_backward),
    "binary_cross_entropy": Rule(adds_terms=True, asserts_range=True),
    # Families. A vendor's kernel may read any dtype as the one that it was written for.
    "*scaled_dot_product*backward*": _FUSED_ATTENTION(needs_own_dtype=_always, is_backward=True),
    "*scaled_dot_product*": _FUSED_ATTENTION(needs_own_dtype=_always),
    "*flash_attention* *efficient_attention* *cudnn_attention*": Rule(is_attention=True, needs_own_dtype=_always),
    "*rnn* *lstm_mps*": Rule(Kind.OTHER, needs_own_dtype=_always),
    "*cudnn* miopen* mkldnn* *mps_* _cslt* _scaled*mm* *pack_mm* _triton*": Rule(
        adds_terms=True, needs_own_dtype=_always
    ),
    "bitwise_* __*": Rule(bounds=Bounds.DISCRETE),
    "special_* *bessel*": Rule(bounds=Bounds.SMOOTH),
    "*attention*": Rule(is_attention=True),
    "*_like new_*": Rule(takes_only_shapes=True),
    "*sum* var* std* *norm* *softmax* *_mm* *prod *pool* *loss*": Rule(adds_terms=True),
}
_BY_NAME = {name: rule for names, rule in ROWS.items() for name in names.split()}
_CUSTOM = Rule(Kind.OTHER)


@functools.cache
def rule_named(name: str) -> Rule:
    """Return the rule for a name such as aten.add_. Nothing is known about a custom operator, whatever it is called."""
    if not dispatch.is_builtin_name(name):
        return _CUSTOM
    base = name.partition(".")[2].removeprefix("_foreach_").rstrip("_")
    fitting = (rule for pattern, rule in _BY_NAME.items() if fnmatch.fnmatchcase(base, pattern))
    return _BY_NAME.get(base) or next(fitting, Rule())


@functools.cache
def rule_of(op: dispatch.Operator) -> Rule:
    return rule_named(str(op.overloadpacket))


def is_view(name: str) -> bool:
    return rule_named(name).is_view or any(op.is_view for op in dispatch.overloads_of(name))


def draws(name: str) -> bool:
    """Tell whether the operator draws random numbers.

    Attention does not count: it is tagged as drawing, but for a dropout that it seldom has.
    """
    is_tagged = any(torch.Tag.nondeterministic_seeded in op.tags for op in dispatch.overloads_of(name))
    return is_tagged and not rule_named(name).is_attention


def adds_terms(name: str) -> bool:
    rule = rule_named(name)
    is_known_sum = rule.kind in (*SUMS, Kind.NORM) or rule.averages or bool(rule.cancelling)
    return is_known_sum or rule.is_attention or rule.adds_terms
