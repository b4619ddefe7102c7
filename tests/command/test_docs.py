"""The Python in the README and the manual runs."""

import json
import re

import torch
from support import ROOT, first_output

import torchverdict


def run_examples(page):
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, namespace)
    return namespace


def test_the_readme(capsys):
    names = run_examples("README.md")
    assert "With 0.1767767 in place of" in capsys.readouterr().out
    assert names["report"].verdict.harmless
    assert names["session"].report.regions[0].gradients_checked == 1


def test_comparing_a_kernel():
    summary = run_examples("docs/compare.md")["report"].summary
    assert summary in " ".join((ROOT / "docs" / "compare.md").read_text().split())


def test_loading_saved_inputs(tmp_path):
    x = torch.randn(3, 4).t()[1:]
    with torchverdict.watch(tmp_path):
        torch.compile(lambda x: x * 2, backend=first_output(torch.neg))(x)
    finding = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    loaded = run_examples("docs/run-directory.md")["load_inputs"](tmp_path, finding)["x"]
    assert (torch.equal(loaded, x), loaded.stride()) == (True, x.stride())
