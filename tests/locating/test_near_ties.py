import torch
from planted import draft_of, line_of

from torchverdict.compat.capture import provenance
from torchverdict.locating.near_ties import node_that_flips


def routed(x, router, experts):
    bounded = torch.where(x > 100, 100, x)
    chosen = (bounded @ router).topk(2).indices
    return experts[chosen].sum(1)


def inputs(dtype):
    return torch.randn(512, 16, dtype=dtype), torch.randn(16, 8, dtype=dtype), torch.randn(8, 4, dtype=dtype)


def test_the_top_k_is_named_and_not_a_threshold_that_is_never_close():
    node = node_that_flips(draft_of(routed, *inputs(torch.bfloat16)).program, error=0.1)
    assert provenance.source_of(node).line == line_of(routed, ".topk")


def test_nothing_is_named_where_rounding_decides_nothing():
    assert node_that_flips(draft_of(routed, *inputs(torch.float64)).program, error=0.1) is None


def test_flips_that_move_no_result_are_not_named():
    def gated(x):
        hidden = x.sin() * 3 + x - 0.3
        return torch.where(hidden > 0.25, hidden, 0.25)

    assert node_that_flips(draft_of(gated, torch.randn(5000).bfloat16()).program, error=0.1) is None
