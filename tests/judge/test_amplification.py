"""Close calls and ill-conditioned steps, where a large difference can be harmless and a bug can hide."""

import pytest
import torch
from support import changed, in_float64, rule

from torchverdict.judge.allowance.open_elements import OpenElements
from torchverdict.judge.pairs import Pair
from torchverdict.judge.reference.precision import precision_of
from torchverdict.tape.disk_store import DiskStore
from torchverdict.tape.model import Ref


def slope(angles):
    return torch.tan(angles.mean(1))


@pytest.fixture
def angles():
    return 1.5707 + 0.002 * torch.randn(32, 500)


def other_total(angles):
    return torch.from_numpy(angles.numpy().cumsum(1, dtype="float32")[:, -1].copy())


def test_amplified_rounding_is_inconclusive_end_to_end(angles):
    assert rule(slope, angles, compiled=torch.tan(other_total(angles) / 500)).verdict == "inconclusive"


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * 1.001,
        lambda y: y * 1.1,
        lambda y: y + 50,
        lambda y: changed(y, y.abs().argmax(), y.abs().max() * 1.02),
    ],
    ids=["small scale", "scale", "shift", "the worst-conditioned element"],
)
def test_a_bug_behind_an_ill_conditioned_step_is_never_harmless(angles, fault):
    total = other_total(angles)
    compiled = fault(torch.tan(total / 500))
    assert not rule(slope, angles, compiled=compiled).verdict.harmless


@pytest.mark.parametrize(("dtype", "smallest"), [(torch.float64, -14), (torch.float32, -7)])
def test_arithmetic_with_one_legal_result_widens_nothing(dtype, smallest):
    tail = torch.logspace(smallest, -1, 30, dtype=dtype)

    def quantile(tail):
        return torch.erfinv(1 - 2 * tail)

    compiled = changed(quantile(tail), 0, quantile(tail)[0] * (1.0001 if dtype is torch.float64 else 1.01))
    assert rule(quantile, tail, compiled=compiled).verdict == "bug"


def levels(phase):
    return torch.floor(torch.sin(phase) * 50)


def test_a_floor_may_go_either_way_on_a_close_call():
    phase = torch.randn(900).half()
    partly_fused = torch.floor(torch.sin(phase).float() * 50).half()
    assert not torch.equal(partly_fused, levels(phase))
    assert rule(levels, phase, compiled=partly_fused).verdict == "rounding"


def test_close_calls_excuse_no_other_element():
    phase = torch.randn(900).half()
    clear = ((torch.sin(phase.double()) * 50).frac().abs() - 0.5).abs().argmin()
    compiled = in_float64(levels, phase)
    assert rule(levels, phase, compiled=changed(compiled, clear, compiled[clear] + 1)).verdict == "bug"


def test_a_floor_of_exact_values_may_not():
    times, width = torch.tensor([2.0, 4.0, 3.3]), torch.full((3,), 0.2)
    assert rule(torch.floor_divide, times, width, compiled=torch.floor(times / width)).verdict == "bug"


def test_an_argmax_may_pick_only_among_the_close_ones():
    row = torch.randn(300)
    rows = torch.stack([row[torch.randperm(300)] for _ in range(4)] + [row / 2])

    def loudest(rows):
        return rows.square().sum(1).argmax()

    verdicts = [rule(loudest, rows, compiled=torch.tensor(n)).verdict for n in range(5)]
    assert [verdict.harmless for verdict in verdicts] == [True, True, True, True, False]


def test_a_relu_on_the_other_side_of_zero_changes_a_gradient_harmlessly():
    terms = torch.randn(1, 200)
    terms = torch.cat([torch.cat([terms, -terms], 1)[:, torch.randperm(400)], torch.ones(1, 400)])

    def gradient(terms):
        bias = torch.zeros(2, requires_grad=True)
        return torch.autograd.grad(torch.relu(terms.sum(1) + bias).sum(), bias)[0]

    eager = gradient(terms)
    assert rule(gradient, terms, compiled=changed(eager, 0, 1 - eager[0])).verdict == "rounding"
    assert rule(gradient, terms, compiled=changed(eager, 1, 0)).verdict == "bug"


def test_greater_for_greater_or_equal_is_not_taken_for_a_close_call():
    x = torch.arange(9.0)
    assert not rule(lambda x: x >= x.mean(), x, compiled=x > x.mean()).verdict.harmless


@pytest.mark.parametrize(
    ("sensitive", "off", "verdict"), [(1, 1e-4, "rounding"), (1, 1e-3, "inconclusive"), (9, 1e-4, "inconclusive")]
)
def test_a_stray_sensitive_element_among_many_need_only_be_ordinarily_close(sensitive, off, verdict):
    def cancelling(x, large):
        return x.exp() + (large.exp() - (large + 0).exp())

    x, large = torch.zeros(200_000).uniform_(0, 0.1), torch.zeros(200_000)
    large[:sensitive] = 10.1
    compiled = cancelling(x, large)
    compiled[:sensitive] += off
    assert rule(cancelling, x, large, compiled=compiled).verdict == verdict


@pytest.mark.parametrize(("spreads", "still_open"), [(2, 0), (4, 1)])
@pytest.mark.parametrize("elements_in_the_call", [100, 10**8])
def test_how_wide_an_allowance_is_does_not_depend_on_the_other_tensors(spreads, still_open, elements_in_the_call):
    exact, precision = torch.ones(100, dtype=torch.float64), precision_of(torch.float32)
    compiled = changed(exact.float(), 0, 1 + precision.ordinary_error / 2)
    elements = OpenElements(
        Pair("", exact.float(), compiled, Ref(0, torch.float32, (100,), (1,), 0)), exact, precision, DiskStore()
    )
    for _ in range(32):
        elements.spread.add(exact + spreads * precision.ordinary_error)
    elements.reassess(elements_in_the_call, 0.0, lambda: None)
    assert len(elements.open) == still_open


def buckets(times):
    return (times / 0.1).floor()


@pytest.mark.parametrize("error", [0.5, 3])
@pytest.mark.parametrize("where", [slice(None), 3, 8])
def test_a_close_call_excuses_only_the_values_that_it_can_give(error, where):
    times = torch.arange(100_000, 100_064) * 0.1
    wrong = buckets(times)
    wrong[where] += error
    assert not rule(buckets, times, compiled=wrong).verdict.harmless


@pytest.mark.parametrize("after", [lambda x: x, lambda x: (x * 0.3 + 7).sqrt(), torch.Tensor.long])
def test_both_sides_of_a_close_call_are_legal(after):
    times = torch.arange(100_000, 100_064) * 0.1
    other = after((times.double() / torch.tensor(0.1)).floor().float())
    assert rule(lambda times: after(buckets(times)), times, compiled=other).verdict == "rounding"


def test_close_calls_before_a_sum_do_not_excuse_a_scale():
    def gate(x, w, v):
        return (x @ w > 0.5).to(v.dtype) @ v

    args = [each.bfloat16() for each in (torch.randn(64, 32), torch.randn(32, 64) / 32**0.5, torch.randn(64, 16) / 8)]
    assert not rule(gate, *args, compiled=gate(*args) * 1.1).verdict.harmless


def test_duplicate_indices_do_not_excuse_their_sum():
    logits, index = torch.full((16,), -1e9), torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    values = torch.tensor([1.0, 2, 3, 5, -1, 2, 4, 7])
    added = logits.index_put((index,), torch.zeros(())).index_put((index,), values, accumulate=True)
    assert not rule(
        lambda *xs: xs[0].index_put((xs[1],), xs[2]) / 2, logits, index, values, compiled=added / 2
    ).verdict.harmless
