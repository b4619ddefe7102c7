"""Bounds hold whatever a float32 kernel can compute from values within its inputs' bounds, and little else."""

import math

import pytest
import torch

from torchverdict.compat import dispatch
from torchverdict.judge.kernels.intervals import Interval, Unbounded, bound

aten, prims = torch.ops.aten, torch.ops.prims
X, Y = object(), object()
UNARY = "neg abs exp expm1 log log1p sqrt rsqrt reciprocal tanh erf sigmoid sin cos atan floor round relu".split()  # noqa: SIM905
CALLS = [
    *((getattr(aten, name).default, X) for name in UNARY),
    *((getattr(aten, name).Tensor, X, Y) for name in ("add", "sub", "mul", "div", "gt", "le", "eq", "ne")),
    *((aten.pow.Tensor_Scalar, X, power) for power in (2, 3, -1, -2, 0.5)),
    (aten.mul.Tensor, X, X),
    (aten.add.Tensor, X, 0.1),
    (aten.eq.Scalar, X, 0),
    (aten.ne.Scalar, X, 0),
    (aten.maximum.default, X, Y),
    (aten.addcmul.default, X, Y, X),
    (aten.amax.default, X, [1]),
    (aten.sum.dim_IntList, X, [1]),
    (aten.mean.dim, X, [0]),
    (aten.var.correction, X, [1]),
    (aten.var_mean.correction, X, [1]),
    (aten.split.Tensor, X, 16),
]


def bounds_of(op, *args, dtype=torch.float32, **kwargs):
    return bound(op, dispatch.by_name(op, args, kwargs), dtype)


def values():
    return torch.randn(64, 48) * 10 ** torch.randint(-3, 2, (64, 1)).float() * (torch.rand(64, 48) > 0.05)


def somewhere_in(interval):
    """An exact zero keeps its sign, which lerp and clamp may lose."""
    low, high = interval.low, interval.high
    return low if interval.is_exact else low.lerp(high, torch.rand_like(low)).clamp(low, high)


def name_of(call):
    return " ".join(str(each) for each in call if each not in (X, Y))


@pytest.mark.parametrize("radius", [0, 1e-3, 2])
@pytest.mark.parametrize("call", CALLS, ids=name_of)
def test_every_legal_result_is_inside(call, radius):
    op, *args = call
    centres = {X: values(), Y: values()}
    given = {
        key: Interval(each - radius, each + radius) if radius else Interval.exactly(each)
        for key, each in centres.items()
    }

    def filled(by_key):
        return [by_key[each] if each in (X, Y) else each for each in args]

    dtype = dispatch.tree_leaves(op(*filled(centres)))[0].dtype
    found = dispatch.tree_leaves(bounds_of(op, *filled(given), dtype=dtype))
    for wide in (torch.float32, torch.float64) * 4:
        inside = {key: somewhere_in(each).to(wide) for key, each in given.items()}
        for result, interval in zip(dispatch.tree_leaves(op(*filled(inside))), found, strict=True):
            assert not ((result < interval.low) | (result > interval.high)).any()


@pytest.mark.parametrize("call", CALLS, ids=name_of)
def test_the_bounds_are_far_narrower_than_a_16_bit_step(call):
    op, *args = call
    x, y = torch.rand(64, 48) + 0.5, torch.rand(64, 48) + 2
    result = dispatch.tree_leaves(op(*(x if each is X else y if each is Y else each for each in args)))[0]
    args = (Interval.exactly(x if each is X else y) if each in (X, Y) else each for each in args)
    low, high = vars(dispatch.tree_leaves(bounds_of(op, *args, dtype=result.dtype))[0]).values()
    assert (high.float() - low.float()).mean() <= 1e-4 * result.float().abs().mean()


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
        (aten.view.dtype, [torch.float16], torch.float16),
        (aten.as_strided.default, [[2], [1]], torch.float32),
        (aten.tan.default, [], torch.float32),
        (aten.any.default, [], torch.bool),
        (prims.convert_element_type.default, [torch.int32], torch.int32),
        (prims.convert_element_type.default, [torch.float8_e4m3fn], torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_what_has_no_rule_is_not_guessed(op, args, dtype):
    with pytest.raises(Unbounded):
        bounds_of(op, Interval.exactly(torch.randn(4)), *args, dtype=dtype)
