"""With random numbers, it is the program's own kernels that are judged, and eager mode is given what they drew."""

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat, found
from torch._inductor import config, decomposition, inductor_prims, lowering
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

from torchverdict import check
from torchverdict.operators import philox

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def without_caches():
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def is_shown_right(report):
    is_sharp = all(each.kernels.checked == each.kernels.operators and not each.resolution for each in report.findings)
    return report.verdict == "unspecified" and is_sharp


def dropped(x):
    return F.dropout(x.tanh(), 0.1) * 1.3


def values(requires_grad=True):
    return torch.randn(2, 32, 16).bfloat16().requires_grad_(requires_grad)


def test_the_numbers_are_those_of_inductors_kernels():
    def draw(seeds):
        seed, size = inductor_prims.lookup_seed(seeds, 0), [5, 40]
        floats = [inductor_prims.random(size, seed, mode) for mode in ("rand", "randn")]
        return *floats, inductor_prims.randint(-3, 1000, size, seed)

    seeds, positions = torch.tensor([-0x1234_5678_9ABC_DEF1]), torch.arange(200).view(5, 40)
    kinds = {"mode": "rand"}, {"mode": "randn"}, {"low": -3, "high": 1000}
    for arguments, real in zip(kinds, torch.compile(draw)(seeds), strict=True):
        torch.testing.assert_close(philox.drawn("cpp", arguments, seeds[0], positions), real, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dropout_needs_no_second_build(monkeypatch, requires_grad):
    builds, real = [], GraphLowering.codegen
    monkeypatch.setattr(GraphLowering, "codegen", lambda self: builds.append(self) or real(self))
    assert is_shown_right(check(dropped, values(requires_grad)))
    assert len(builds) == 1 + requires_grad


@pytest.mark.parametrize(
    ("op", "spoil"),
    [
        (aten.tanh.default, lambda real, x: lowering.mul(real(x), 1.001)),
        (aten.gt.Scalar, lambda real, x, chance: real(x, chance * 1.1)),
        (inductor_prims.random, lambda real, size, *rest: lowering.expand(real([1, *size[1:]], *rest), size)),
    ],
    ids=["a scale", "the chance", "one mask for the whole batch"],
)
def test_a_fault_in_the_build_that_draws_for_itself(monkeypatch, op, spoil):
    real = lowering.lowerings[op]
    monkeypatch.setitem(
        lowering.lowerings, op, lambda *args: real(*args) if config.fallback_random else spoil(real, *args)
    )
    assert check(dropped, values()).verdict == "bug"


def test_each_kind_of_draw():
    def draws(x):
        chances = x.detach().float().sigmoid()
        return (
            F.dropout(x.transpose(1, 2), 0.1) * 1.3 + F.alpha_dropout(x.transpose(1, 2), 0.3, training=True),
            F.dropout2d(x[None], 0.2) + F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.1),
            x * torch.empty_like(x).exponential_() + torch.empty_like(x).uniform_(2, 3) + 0.3 * torch.randn_like(x),
            x * torch.bernoulli(chances) + torch.normal(chances, 2.0) + F.rrelu(x, training=True),
            torch.randint(5, (300,)),
            torch.randperm(9) + torch.multinomial(chances[0], 1),
        )

    assert is_shown_right(check(draws, values()))


def test_normal_numbers_that_never_reach_memory_in_float32():
    report = check(lambda x: x + torch.randn_like(x), torch.randn(256, 256))
    assert codes(report.findings[0])[0] == "free.random"


def test_draws_are_found_by_their_lines_call_after_call():
    def inner(x):
        return F.dropout(F.dropout(x, 0.1).repeat(1, 1, 2).tanh(), 0.2)

    fast = torch.compile(lambda x: F.dropout(inner(F.dropout(x, 0.3)), 0.1) * 1.3)
    assert all(is_shown_right(check(fast, values())) for _ in range(8))


def test_draws_that_checkpointing_makes_again():
    def block(x):
        return F.dropout2d(F.dropout(x.sin(), 0.3).cos()[None], 0.3).exp()

    assert is_shown_right(check(lambda x: checkpoint(block, x, use_reentrant=False) * 1.1, values()))


def test_draws_between_graphs_and_draws_that_pick_a_branch():
    def layer(x):
        x = F.dropout(x * 1.1, 0.2)
        return x.sin() if torch.rand(()) > 0.5 else x

    def model(x):
        return layer(layer(x) + torch.compiler.disable(torch.randn_like)(x)) * 1.3

    assert is_shown_right(check(model, values()))


def test_a_mask_that_is_drawn_with_another_chance_is_not_harmless(monkeypatch):
    def too_many(x, chance, train):
        mask = torch.rand_like(x) > 3 * chance
        return mask * x / (1 - chance), mask

    monkeypatch.setitem(decomposition.fast_random_decomps(), aten.native_dropout.default, too_many)
    report = check(dropped, values(requires_grad=False))
    assert (report.verdict, "share of values up to 0" in flat(report)) == ("inconclusive", True)


def test_one_draw_that_stands_for_two_is_not_harmless():
    def merge(graph):
        first, second = graph.find_nodes(op="call_function", target=inductor_prims.random)
        second.replace_all_uses_with(first)
        graph.erase_node(second)

    with config.patch(post_grad_custom_post_pass=merge):
        report = check(lambda x: (x + torch.randn_like(x), x * torch.randn_like(x)), torch.randn(32, 32))
    assert "caveat.other_draws" in codes(report.findings[0])


@pytest.mark.parametrize("use", [lambda drawn: drawn.sort().values, lambda drawn: torch.cat([drawn, drawn])])
def test_draws_outside_their_range_that_are_not_returned_as_they_are(use):
    def reaches_one(x):
        return use(torch.rand_like(x))

    x = torch.zeros(1 << 15, dtype=torch.float16)
    is_wrong = bool(torch.compile(reaches_one)(x).max() == 1)
    report = check(reaches_one, x)
    assert ("fault.out_of_range" in found(report), report.verdict.harmless) == (is_wrong, not is_wrong)


def test_draws_that_a_kernel_uses_before_it_rounds_them_are_in_range():
    assert check(lambda x: torch.rand_like(x) < 0.5, torch.zeros(1 << 15, dtype=torch.float16)).verdict == "unspecified"
