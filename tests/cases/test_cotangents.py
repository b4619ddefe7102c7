"""A backward bug that shows only with the program's own cotangents, as under loss scaling."""

import pytest
import torch
from planted import draft_of, investigate, line_of
from torch._inductor import config, lowering
from torch._inductor.virtualized import V

import torchverdict
from torchverdict.cases import __main__ as case_program
from torchverdict.cases import manifest
from torchverdict.graphs import cotangents
from torchverdict.rundir.directory import RunDirectory

aten = torch.ops.aten
SCALE = 4096.0


@pytest.fixture
def clipped_gradient(monkeypatch):
    """The gradient of exp is cut off at 1,000, which random cotangents never reach."""

    def lower(*args, real=lowering.lowerings[aten.mul.Tensor]):
        is_hit = V.graph.is_backward and "exp" in str(V.graph.current_node.args)
        return lowering.minimum(real(*args), 1000.0) if is_hit else real(*args)

    monkeypatch.setitem(lowering.lowerings, aten.mul.Tensor, lower)
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def layer(x):
    grown = x.exp()
    shifted = grown + 1
    torch._dynamo.graph_break()
    return shifted * SCALE


def step():
    torch.compile(layer)(torch.rand(8, requires_grad=True)).sum().backward()


def test_the_case_has_it(clipped_gradient, tmp_path, monkeypatch):
    with torchverdict.watch(tmp_path / "out") as session:
        step()
    words = manifest.command(RunDirectory(tmp_path / "out"), session.report.findings[0].case, None)
    monkeypatch.setattr("sys.argv", words[1:])
    with torchverdict.watch() as replayed:
        case_program.main()
    assert [(each.phase, each.verdict) for each in replayed.report.findings] == [("backward", "bug")]


def test_it_is_narrowed_down_to_its_line(clipped_gradient):
    finding, diagnosis = investigate(step, "backward")
    (culprit,) = diagnosis.analysis.culprits
    assert (finding.verdict, culprit.source.line, len(culprit.nodes)) == ("bug", line_of(layer, "exp"), 1)


def test_a_part_starts_from_the_gradient_that_reached_it_and_a_repro_takes_that_as_an_input():
    x, arriving = torch.rand(4, requires_grad=True), torch.tensor([0.0, 1, 2, 3])
    program = draft_of(lambda x: x.exp() * SCALE, x).program.with_cotangents({0: arriving}, unused=[])
    part = cotangents.traced_back(program).keeping(program.names[:1])
    assert part.cotangents[0].tolist() == [0, SCALE, 2 * SCALE, 3 * SCALE]
    weighted = cotangents.as_weights(part)
    torch.testing.assert_close(weighted.module(*weighted.inputs)[0], x.exp() * arriving * SCALE)
