"""Bounds hold whatever a float32 kernel can compute from values within its inputs' bounds, and little else."""

import itertools
import math

import pytest
import torch
from torch._inductor import inductor_prims  # noqa: F401

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.bounds.rules import bound
from torchverdict.judge.kernels.bounds.selections import reinterpreted
from torchverdict.judge.kernels.intervals import Interval, Unbounded
from torchverdict.tape.model import map_nested

aten, prims = torch.ops.aten, torch.ops.prims
SHAPE = 24, 48
# Stand-ins for floats, the same as an image, small integers, indices of rows and truth values, which are all uncertain.
X, Y, IMAGE, N, K, ROWS, MASK = "X", "Y", "IMAGE", "N", "K", "ROWS", "MASK"
# Indices with duplicates, which are certain.
PLACES = torch.randint(24, SHAPE, generator=torch.Generator().manual_seed(0))
WINNERS = aten.max_pool2d_with_indices(PLACES.float().view(2, 24, 24), [3, 3], [1, 1], [1, 1])[1]
UNARY = """neg abs exp exp2 expm1 log log1p sqrt rsqrt reciprocal tanh erf erfinv sigmoid sin cos tan asin acos atan
sinh cosh asinh acosh atanh floor round relu sign signbit isnan isinf logical_not any lgamma digamma i0 special_i1
special_i0e special_erfcx special_ndtri special_log_ndtr special_bessel_j0 special_bessel_y1 special_modified_bessel_k0
glu argmax median max""".split()  # noqa: SIM905
BINARY = "add sub mul div gt le eq ne copysign remainder fmod ldexp".split()  # noqa: SIM905
CALLS = [
    *((getattr(aten, name).default, X) for name in UNARY),
    *((getattr(aten, name).Tensor, X, Y) for name in BINARY),
    *((getattr(aten, name).default, X, Y) for name in ("maximum", "atan2", "hypot", "logical_xor", "igamma")),
    *((aten.pow.Tensor_Scalar, X, power) for power in (2, 3, -1, -2, 0.5)),
    (aten.pow.Tensor_Tensor, X, N),
    (aten.pow.Tensor_Tensor, X, Y),
    (aten.mul.Tensor, X, X),
    (aten.add.Tensor, X, 0.1),
    (aten.remainder.Scalar, X, 0.7),
    (aten.eq.Scalar, X, 0),
    (aten.ne.Scalar, X, 0),
    (aten.frexp.Tensor, X),
    (aten.special_chebyshev_polynomial_t.n_scalar, X, 5),
    (aten.where.self, MASK, X, Y),
    (aten.addcmul.default, X, Y, X),
    (aten.addcdiv.default, X, X, Y),
    (aten._foreach_mul.List, [X], [Y]),
    *((prims.convert_element_type.default, X, each) for each in (torch.bool, torch.int8, torch.int64)),
    *((prims.convert_element_type.default, N, each) for each in (torch.bool, torch.uint8, torch.float32)),
    *((getattr(aten, name).Tensor, N, K) for name in ("add", "mul", "lt", "eq", "bitwise_xor", "bitwise_and")),
    (aten.mul.Tensor, N, 50),
    (aten.abs.default, N),
    (aten.remainder.Scalar, N, 3),
    (aten.bitwise_not.default, MASK),
    (aten.split.Tensor, X, 16),
    (aten.amax.default, X, [1]),
    *((getattr(aten, name).dim, X, 1) for name in ("max", "min", "median")),
    *(
        (getattr(aten, name).default, X, 0)
        for name in ("argmin", "cummax", "sort", "cumsum", "cumprod", "logcumsumexp")
    ),
    (aten.argmax.default, N, 1, True),
    (aten.topk.default, X, 3),
    (aten.kthvalue.default, X, 3),
    (aten.max_pool2d_with_indices.default, IMAGE, [3, 3], [2, 2], [1, 1]),
    (prims._low_memory_max_pool_with_offsets.default, IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False),
    (aten.max_pool2d_with_indices_backward.default, IMAGE, IMAGE, [3, 3], [1, 1], [1, 1], [1, 1], False, WINNERS),
    (aten.avg_pool2d.default, IMAGE, [3, 3]),
    (aten.bucketize.Tensor, X, torch.linspace(-3, 3, 17)),
    (aten.gather.default, X, 0, ROWS),
    (aten.gather.default, N, 0, ROWS),
    (aten._unsafe_masked_index.default, X, MASK, [ROWS, PLACES], 0.5),
    (aten.scatter.src, X, 0, PLACES, Y),
    (aten.scatter_add.default, X, 0, PLACES, Y),
    (aten.scatter_add.default, N, 0, PLACES, K),
    *((aten.scatter_reduce.two, X, 0, PLACES, Y, each) for each in ("sum", "amin")),
    *((aten.index_put_.default, X, [PLACES[:, 0]], Y, adds) for adds in (False, True)),
    (aten.sum.dim_IntList, X, [1]),
    (aten.sum.dim_IntList, MASK, [1]),
    (aten.mean.dim, X, [0]),
    (aten.prod.dim_int, X, 0),
    (aten.var.correction, X, [1]),
    (aten.var_mean.correction, X, [1]),
    (aten.mv.default, X, torch.linspace(0, 3, 48)),
    (prims.prepare_softmax_online.default, X, 1),
]
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 1, -1, 2, 0.0, -0.0])


def bounds_of(op, *args, dtype=torch.float32, **kwargs):
    return bound(op, dispatch.by_name(op, args, kwargs), dtype)


def floats(radius, special):
    centre = torch.randn(SHAPE) * 10 ** torch.randint(-3, 2, (SHAPE[0], 1)).float() * (torch.rand(SHAPE) > 0.05)
    centre = SPECIAL[torch.randint(len(SPECIAL), SHAPE)].where(torch.rand(SHAPE) < special, centre)
    if not radius:
        return Interval.exactly(centre)
    return Interval(centre - radius, centre + radius).unknown_at(torch.rand(SHAPE) < special / 4)


def integers(low, high, dtype, radius):
    first = torch.randint(low, high, SHAPE)
    last = (first + torch.randint(math.ceil(radius) + 1, SHAPE)).clamp(max=high - 1)
    return Interval(first.to(dtype), last.to(dtype)) if radius else Interval.exactly(first.to(dtype))


def operands(x, y, radius):
    small = {name: integers(-5, 6, torch.int8, radius) for name in (N, K)}
    others = {ROWS: integers(0, 24, torch.int64, radius), MASK: integers(0, 2, torch.bool, radius)}
    return {X: x, Y: y, IMAGE: x.map(lambda end: end.view(2, 24, 24))} | small | others


def somewhere_in(interval, dtype):
    """Often at an end or on an integer. An exact zero keeps its sign, which arithmetic may lose."""
    low, high = interval.low, interval.high
    if not interval.is_float:
        return (low.long() + torch.randint(1000, low.shape) % (high.long() - low.long() + 1)).to(low.dtype)
    inside = low.lerp(high, (torch.rand_like(low) * 1.4 - 0.2).clamp(0, 1))
    inside = inside.round().where(torch.rand_like(low) < 0.2, inside).clamp(low, high).where(low < high, low)
    anything = SPECIAL[torch.randint(len(SPECIAL), low.shape)]
    return anything.where(low.isnan() & ~high.isnan(), inside).to(dtype)


def results_of(call, given, dtype):
    def value(item):
        if isinstance(item, torch.Tensor) and item.is_floating_point():
            return item.to(dtype)
        return somewhere_in(given[item], dtype) if isinstance(item, str) and item in given else item

    results = dispatch.tree_leaves(call[0](*map_nested(value, call[1:])))
    return [each.float() if each.is_floating_point() else each for each in results]


def intervals_of(call, given):
    def interval(item):
        if isinstance(item, str):
            return given.get(item, item)
        return Interval.exactly(item) if isinstance(item, torch.Tensor) else item

    dtype = results_of(call, given, torch.float32)[0].dtype
    return dispatch.tree_leaves(bounds_of(call[0], *map_nested(interval, call[1:]), dtype=dtype))


def name_of(call):
    return " ".join(str(each) for each in call if not isinstance(each, torch.Tensor | list))


@pytest.mark.parametrize("call", CALLS, ids=name_of)
def test_every_legal_result_is_inside(call):
    for radius, special in itertools.product([0, 1e-3, 2], [0, 0.02, 0.3]):
        given = operands(floats(radius, special), floats(radius, special), radius)
        found = intervals_of(call, given)
        # Float64 does not overflow where a kernel does.
        for dtype in (torch.float32, torch.float32 if special else torch.float64) * 3:
            for result, interval in zip(results_of(call, given, dtype), found, strict=True):
                assert not interval.excludes(result).any(), (radius, special, dtype)


@pytest.mark.parametrize("call", CALLS, ids=name_of)
def test_the_bounds_are_far_narrower_than_a_16_bit_step(call):
    x, y = Interval.exactly(torch.rand(SHAPE) + 0.5), Interval.exactly(torch.rand(SHAPE) + 2)
    given = operands(x, y, 0)
    has_free_writes = call[0] is aten.scatter.src or (call[0] is aten.index_put_.default and not call[-1])
    for result, interval in zip(results_of(call, given, torch.float32), intervals_of(call, given), strict=True):
        wrong = result * 1.001 + 1e-3 * result.sign() if interval.is_float else (result == 0).to(result.dtype)
        is_wrong = wrong != result
        assert interval.excludes(wrong)[is_wrong & ~result.isnan()].float().mean() > (0.3 if has_free_writes else 0.95)


@pytest.mark.parametrize("op", [aten.sqrt.default, aten.log.default, aten.sin.default, aten.sum.default], ids=str)
@pytest.mark.parametrize(("given", "stored"), [(2.0, math.nan), (2.0, math.inf), (math.nan, 0.0), (-math.inf, 1.0)])
def test_nan_and_infinity_are_right_only_where_the_inputs_give_them(op, given, stored):
    x = torch.tensor([given])
    interval = bounds_of(op, Interval.exactly(x))
    assert interval.excludes(torch.tensor(stored)) and not interval.excludes(op(x))


def test_any_write_to_one_place_may_win_and_nothing_else():
    target, places, values = map(Interval.exactly, (torch.zeros(2), torch.tensor([0, 0]), torch.tensor([1.0, 2.0])))
    interval = bounds_of(aten.index_put.default, target, [places], values)
    assert (interval.low.tolist(), interval.high.tolist()) == ([1, 0], [2, 0])


def test_equal_scores_leave_a_sort_free_but_not_an_argmax():
    scores = Interval.exactly(torch.tensor([3.0, 1.0, 3.0]))
    assert bounds_of(aten.sort.default, scores)[1].uncertain().tolist() == [False, True, True]
    assert bounds_of(aten.argmax.default, scores, dtype=torch.int64).excludes(torch.tensor(2))


def test_a_scattered_sum_may_round_each_partial_sum_to_16_bits():
    terms, places, total = (
        torch.rand(300).half(),
        torch.zeros(300, dtype=torch.int64),
        torch.zeros((), dtype=torch.half),
    )
    for each in terms:
        total += each
    target, places, values = map(Interval.exactly, (torch.zeros(1), places, terms.float()))
    interval = bounds_of(aten.scatter_add.default, target, 0, places, values, dtype=torch.half)
    assert total != terms.sum() and not interval.excludes(total.float()) and interval.excludes(total.float() * 2)


def test_bits_are_known_where_both_ends_round_alike():
    value = Interval(torch.tensor([1.0, 1.0, math.nan]), torch.tensor([1.001, 1.01, math.nan]))
    bits = reinterpreted(value, torch.bfloat16, torch.int16)
    assert (bits.low[0], bits.uncertain().tolist()) == (0x3F80, [False, True, True])


def test_a_sum_may_add_its_terms_one_by_one():
    x, total = torch.full((3000,), 0.1), torch.zeros(())
    for each in x:
        total += each
    interval = bounds_of(aten.sum.default, Interval.exactly(x))
    assert total != x.sum() and interval.low <= total <= interval.high


def test_a_mask_made_by_arithmetic_stays_exact():
    ones = bounds_of(prims.convert_element_type.default, Interval.exactly(torch.tensor([0, 1])), torch.bfloat16)
    mask = bounds_of(aten.mul.Tensor, bounds_of(aten.sub.Tensor, ones, 1), torch.finfo(torch.bfloat16).max)
    assert mask.is_exact and mask.low.tolist() == [torch.finfo(torch.bfloat16).min, 0]


def test_minus_infinity_stays_itself():
    shifted = bounds_of(aten.sub.Tensor, Interval.exactly(torch.tensor([-math.inf, 1e-9])), 0.3)
    assert bounds_of(aten.exp.default, shifted).high.tolist() == pytest.approx([0, math.exp(-0.3)], abs=1e-5)


def test_a_close_call_allows_both_branches():
    x = Interval(torch.tensor([-1e-9, 1.0]), torch.tensor([1e-9, 1.0]))
    ones, twos = (Interval.exactly(torch.full((2,), each)) for each in (1.0, 2.0))
    picked = bounds_of(aten.where.self, bounds_of(aten.gt.Scalar, x, 0, dtype=torch.bool), ones, twos)
    assert (picked.low.tolist(), picked.high.tolist()) == ([1, 1], [2, 1])


@pytest.mark.parametrize(
    ("op", "args", "dtype"),
    [
        (aten.sinc.default, [], torch.float32),
        (aten.topk.default, [2, 0, True, False], torch.float32),
        (aten.bucketize.Tensor, [Interval.exactly(torch.tensor([2.0, 1.0]))], torch.int64),
        (prims.convert_element_type.default, [torch.float8_e4m3fn], torch.float8_e4m3fn),
    ],
    ids=["no rule", "any order", "unsorted boundaries", "8 bits"],
)
def test_what_has_no_rule_is_not_guessed(op, args, dtype):
    with pytest.raises(Unbounded):
        bounds_of(op, Interval.exactly(torch.randn(4)), *args, dtype=dtype)
