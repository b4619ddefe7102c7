"""Tensor subclasses, jagged and sparse tensors are judged through the tensors inside them."""

import pytest
import torch
from support import flat
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import torchverdict


def with_fault(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = lambda x: torch.tanh(x) * 1.001
    graph.recompile()
    return graph.forward


def one_step_off(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = lambda x: torch.tanh(x) * (1 + 2**-23)
    graph.recompile()
    return graph.forward


def jagged():
    offsets, mix = torch.tensor([0, 4, 11, 19]), nn.Linear(8, 8)
    batch = torch.nested.nested_tensor_from_jagged(torch.randn(19, 8), offsets).requires_grad_()
    return lambda batch: torch.tanh(mix(batch)).softmax(-1), batch


def jagged_made_inside():
    offsets = torch.tensor([0, 4, 11, 19])
    return lambda x: torch.tanh(torch.nested.nested_tensor_from_jagged(x, offsets)).values(), torch.randn(19, 8)


def two_tensors():
    weight = nn.Parameter(TwoTensor(torch.randn(8, 8), torch.randn(8, 8)))
    return lambda x: torch.tanh(x @ weight), TwoTensor(torch.randn(9, 8), torch.randn(9, 8))


def sparse(layout=torch.sparse_coo):
    adjacency = (torch.rand(20, 20) < 0.2).float().to_sparse(layout=layout)

    def smooth(x):
        x = torch.tanh(x)
        torch._dynamo.graph_break()
        return torch.sparse.mm(adjacency, x) * 2

    return smooth, torch.randn(20, 8, requires_grad=True)


def compressed():
    return sparse(torch.sparse_csr)


def sparse_result():
    places = torch.arange(64).view(1, 64)
    return lambda x: torch.sparse_coo_tensor(places, torch.tanh(x), (99,), check_invariants=True), torch.randn(64)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", [jagged, jagged_made_inside, two_tensors, sparse, compressed, sparse_result])
@pytest.mark.parametrize(("backend", "verdict"), [(one_step_off, "rounding"), (with_fault, "bug")])
def test_results_and_gradients(make, backend, verdict):
    function, x = make()
    with torchverdict.watch() as session:
        result = torch.compile(function, backend=backend)(x)
        if result.requires_grad:
            result.backward(result.detach().sin())
    (region,) = session.report.regions
    assert (session.verdict, region.gradients_checked) == (verdict, int(result.requires_grad)), session.report
    assert {each.verdict for each in session.report.findings} == {verdict}


def test_check_makes_up_cotangents_for_them():
    for make in (jagged, two_tensors):
        report = torchverdict.check(*make(), backend="aot_eager")
        assert (report.verdict.harmless, report.regions[0].gradients_checked) == (True, 1), report


def test_a_write_to_a_part_happens_once_and_a_lost_one_is_a_bug():
    def on_copies(graph, _):
        return lambda *inputs: graph(*(each.clone() for each in inputs))

    for backend, verdict, value in (("aot_eager", "identical", 2), (on_copies, "bug", 1)):
        x = TwoTensor(torch.ones(3), torch.ones(3))
        with torchverdict.watch() as session:
            torch.compile(lambda x: x.add_(1).sum(), backend=backend)(x)
        assert (session.verdict, x.b[0]) == (verdict, value), session.report


def test_a_subclass_that_does_not_name_its_parts_is_refused():
    class Secretive(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return torch.ones(2)

    x = torch.Tensor._make_wrapper_subclass(Secretive, (2,))
    with torchverdict.watch() as session:
        torch.compile(lambda x, y: y + 1, backend="eager")(x, torch.ones(2))
    assert (session.verdict, "no `__tensor_flatten__`" in flat(session)) == ("inconclusive", True)


@pytest.mark.parametrize(
    "name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"]
)
def test_torchao(name):
    quantization = pytest.importorskip("torchao.quantization")

    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](torch.tanh(self[0](x)))

    model, x = Model(nn.Linear(32, 32), nn.Linear(32, 16)), torch.randn(24, 32)
    quantization.quantize_(model, getattr(quantization, name)(set_inductor_config=False))
    with torch.no_grad():
        right, wrong = torchverdict.check(model, x), torchverdict.check(model, x, backend=with_fault)
    assert type(model[0].weight) not in (torch.Tensor, nn.Parameter)
    assert (right.verdict.harmless, wrong.verdict) == (True, "bug"), f"{right}\n{wrong}"
