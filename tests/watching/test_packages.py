"""An AOTInductor package is judged against the module that it was exported from."""

import io
import shutil
import zipfile

import pytest
import torch
from support import flat, run_script
from torch import nn

import torchverdict

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(8, 8), []

    def forward(self, x, *, scale):
        self.calls.append(1)
        return {"scores": (self.linear(x) * scale).softmax(-1), "bias": self.linear.bias}


def test_a_right_package_and_what_cannot_be_said_of_it(tmp_path):
    model, x = Model(), torch.randn(6, 8)
    with torchverdict.watch() as session:
        shapes = {"x": {0: torch.export.Dim("batch", max=64)}, "scale": None}
        program = torch.export.export(model, (x,), {"scale": 2}, dynamic_shapes=shapes).run_decompositions({})
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "first.pt2"))
        model.linear.reset_parameters()
        package = torch._inductor.aoti_load_package(shutil.move(tmp_path / "first.pt2", str(tmp_path / "moved.pt2")))
        results = [package(each, scale=2) for each in (x, x[:3])]
    (region,) = session.report.regions
    assert (session.verdict.harmless, region.name, region.calls_checked) == (True, "Model", 2), session.report
    torch.testing.assert_close(results[0], package(x, scale=2), rtol=0, atol=0)

    def doubt(call):
        with torchverdict.watch() as session:
            call()
        assert session.verdict == "inconclusive"
        return flat(session.report.summary)

    assert "do not suit the package" in doubt(lambda: package(x, scale=3))
    with zipfile.ZipFile(tmp_path / "moved.pt2", "a") as archive:
        archive.writestr(archive.namelist()[0].partition("/")[0] + "/extra/note", "from elsewhere")
    load = torch._inductor.aoti_load_package
    assert "moved.pt2 is unknown" in doubt(lambda: load(str(tmp_path / "moved.pt2"))(x, scale=2))
    assert "in memory is unknown" in doubt(lambda: load(io.BytesIO((tmp_path / "moved.pt2").read_bytes()))(x, scale=2))


@pytest.mark.slow
def test_a_miscompile_in_a_package_gets_its_line_and_a_repro(tmp_path):
    program = """\
    import torch

    class Layer(torch.nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return torch.relu(hidden)

    x, options = torch.randn(4, 8), {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    file = torch._inductor.aoti_compile_and_package(torch.export.export(Layer(8, 8), (x,)), inductor_configs=options)
    torch._inductor.aoti_load_package(file)(x)
    """
    done, _ = run_script(tmp_path, program)
    assert done.returncode == 1, done.stderr
    torchverdict.analyze(tmp_path / "out", rerun=False)
    (finding,) = torchverdict.minify(tmp_path / "out", rerun=True).findings
    assert (finding.source.line, finding.ops, finding.repro.replayed) == (6, ["aten.relu"], True)
