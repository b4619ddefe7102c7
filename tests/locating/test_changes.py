"""Which of a pass's changes is blamed. The graphs are rewritten by hand, so nothing is compiled."""

import pytest
import torch
from planted import aten
from torch.fx.experimental.proxy_tensor import make_fx

from torchverdict.compat.compiler.history import Version
from torchverdict.locating.changes import Change
from torchverdict.locating.evaluation import evaluate
from torchverdict.locating.float64 import misfits


def rewritten(function, rewrite, dtype=torch.float32):
    """How far the results move, and the name of the node that is blamed."""
    inputs = list(torch.randn(2, 4, 6, dtype=dtype))
    module = make_fx(function)(*(each.clone() for each in inputs))
    old = Version.of(module)
    rewrite(module.graph, {node.name: node for node in module.graph.nodes})
    new = Version.of(module)
    before, after = evaluate(old, inputs), evaluate(new, inputs)
    moved = max(*misfits(before.results, after.results), float(before.sharing != after.sharing))
    return moved, Change(old, new, inputs, moved).faulty_nodes()[0].name if moved > 1e-9 else None


def dropping(*names):
    def rewrite(graph, nodes):
        for name in names:
            nodes[name].replace_all_uses_with(nodes[name].args[0])
            graph.erase_node(nodes[name])

    return rewrite


def scalings(x, y):
    return ((x * 1).sin() * 1.001 * 1).view(-1).cos() + (y * 1).view(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_of_several_dropped_nodes_the_one_that_did_something_is_blamed_and_not_its_reader(dtype):
    moved, blamed = rewritten(scalings, dropping("mul", "mul_1", "mul_2", "mul_3"), dtype)
    assert (1e-5 < moved < 1e-3, blamed) == (True, "mul_1")


def test_the_same_mathematics_has_no_misfit_in_16_bits():
    def fuse(graph, nodes):
        # Behind its reader, as a pattern may leave it.
        with graph.inserting_after(nodes["tanh"]):
            fused = graph.call_function(aten.addcmul.default, (nodes["add"].args[1], *nodes["mul"].args))
        nodes["add"].replace_all_uses_with(fused)

    assert rewritten(lambda x, y: (x * y + x).tanh(), fuse, torch.bfloat16)[0] < 1e-14


def difference(x, y):
    return (x.sin() - y.cos() * 3).exp()


def exchange_operands(_, nodes):
    nodes["sub"].args = nodes["sub"].args[::-1]


def change_constant(_, nodes):
    nodes["mul"].update_arg(1, 2)


def change_operator(_, nodes):
    nodes["cos"].target = aten.cosh.default


def scale_result(graph, nodes):
    with graph.inserting_after(nodes["sin"]):
        scaled = graph.call_function(aten.mul.Tensor, (nodes["sin"], 1.01))
    nodes["sin"].replace_all_uses_with(scaled, lambda user: user is not scaled)


@pytest.mark.parametrize(
    ("rewrite", "blamed"),
    [(exchange_operands, "sub"), (change_constant, "mul"), (change_operator, "cos"), (scale_result, "sin")],
)
def test_each_kind_of_change_is_traced_to_its_node(rewrite, blamed):
    assert rewritten(difference, rewrite)[1] == blamed


def test_a_change_of_layout_that_is_made_good_is_not_blamed_for_a_fault_beside_it():
    def rewrite(graph, nodes):
        with graph.inserting_before(nodes["sin"]):
            nodes["sin"].args = (graph.call_function(aten.t.default, nodes["sin"].args),)
        with graph.inserting_after(nodes["sin"]):
            back = graph.call_function(aten.t.default, (nodes["sin"],))
        nodes["sin"].replace_all_uses_with(back, lambda user: user is not back)
        change_constant(graph, nodes)

    assert rewritten(lambda x, y: (x.sin().tanh() - y.cos() * 3).exp(), rewrite)[1] == "mul"


def test_of_two_operators_made_in_place_the_one_whose_operand_is_still_needed_is_blamed():
    def function(x, y):
        first, second = x.sin(), y.cos()
        return (first + 1) * (second + 2) + second.exp()

    def rewrite(_, nodes):
        nodes["add"].target = nodes["add_1"].target = aten.add_.Tensor

    assert rewritten(function, rewrite)[1] == "add_1"


def test_a_write_that_is_moved_before_a_read_is_blamed():
    def function(x, y):
        update = y.cos()
        read = x.sin()
        x.copy_(update)
        return read.exp()

    assert rewritten(function, lambda _, nodes: nodes["sin"].prepend(nodes["copy_"]))[1] == "copy_"


def test_a_dropped_copy_is_blamed_where_its_source_is_overwritten():
    def function(x, y):
        kept = x.clone().view(-1)
        x.copy_(y.cos())
        return kept

    assert rewritten(function, dropping("clone"))[1] == "clone"


def test_a_copy_that_comes_to_overlap_its_source_is_wrong():
    def function(x, y):
        totals = x.cumsum(1)
        totals[1:].copy_(totals[:-1].clone())
        totals[:1].copy_(totals[-1:].clone())
        return totals

    assert rewritten(function, dropping("clone_1")) == (0.0, None)
    assert rewritten(function, dropping("clone", "clone_1")) == (1.0, "clone")


def test_a_dropped_copy_is_blamed_where_a_result_then_shares_an_inputs_memory():
    assert rewritten(lambda x, y: (y.sin(), x.clone().t()), dropping("clone")) == (1.0, "clone")


def test_a_result_that_is_zero_but_for_rounding_has_no_misfit():
    large = torch.ones(3, dtype=torch.float64)
    assert max(misfits([large, large * 1e-17], [large, large * -2e-17])) < 1e-7
    assert misfits([large, large], [large * torch.nan, large[:2]]) == [1.0, 1.0]
