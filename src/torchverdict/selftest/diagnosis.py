"""Takes a planted bug in a Triton kernel through `run`, `analyze` and `minify`."""

import tempfile
from pathlib import Path

import torch

from torchverdict import api
from torchverdict.processes.launch import launch
from torchverdict.results import Schedule
from torchverdict.selftest.results import Result

NAME = "analyze and minify"
_PROGRAM = """\
import torch

torch.manual_seed(0)
x = torch.randn(40, 50, device="{device}")
options = {{"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}}
torch.compile(lambda x: (x @ x.T).relu().sum(0), options=options)(x)
"""


def try_diagnosis(device: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        script, out = Path(folder, "program.py"), Path(folder, "out")
        script.write_text(_PROGRAM.format(device=device))
        launch([str(script)], str(out), Schedule())
        api.analyze(out, rerun=True)
        report = api.minify(out, rerun=True)
    finding = report.findings[0]
    is_placed = finding.ops == [str(torch.ops.aten.relu)] and finding.workaround and finding.workaround.verified
    if is_placed and finding.repro and (finding.repro.ops, finding.repro.replayed) == (1, True):
        return Result(NAME, "")
    return Result(
        NAME, "", problem=f"It should blame the ReLU, with a workaround and a repro of it alone:\n{report.details}"
    )
