"""`check` and `watch` in a real Jupyter kernel, on functions that were defined in its cells."""

import os
import re

import pytest
from support import ROOT

manager = pytest.importorskip("jupyter_client.manager")

DEFINITIONS = """
import torch, torchverdict
from support import first_output

history = []

def step(x):
    print("stepping")
    history.append(x.sum())
    return x * 2  # <b>doubled</b>
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"PYTHONPATH": path, "IPYTHONDIR": str(folder)}
    del variables["PYTEST_CURRENT_TEST"]  # with it, the kernel does not show what child processes print
    kernel, client = manager.start_new_kernel(120, env=variables)

    def run_cell(code, stream="stdout"):
        outputs = []
        reply = client.execute_interactive(code, output_hook=lambda each: outputs.append(each["content"]), timeout=300)
        assert reply["content"]["status"] == "ok", reply["content"]
        printed = "".join(each["text"] for each in outputs if each.get("name") == stream)
        return printed, next((each["data"] for each in outputs if "data" in each), None)

    try:
        run_cell(DEFINITIONS)
        yield run_cell
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_report_shows_itself(run_cell):
    _, shown = run_cell("torchverdict.check(step, torch.ones(3), backend=first_output(torch.neg))")
    assert shown["text/plain"].startswith("BUG")
    assert "return x * 2  # &lt;b&gt;doubled&lt;/b&gt;" in shown["text/html"]
    assert ("<svg" in shown["text/html"], "<body" in shown["text/html"]) == (True, False)


def test_watching_leaves_a_cells_output_and_state_as_they_would_be(run_cell):
    printed, _ = run_cell(
        "with torchverdict.watch() as session:\n    torch.compile(step, backend='eager')(torch.ones(3))"
    )
    assert (printed, run_cell("print(len(history), session.verdict)")[0]) == ("stepping\n", "1 identical\n")


def test_a_session_shows_its_report(run_cell):
    _, shown = run_cell(
        "with torchverdict.watch() as session:\n    torch.compile(step, backend='eager')(torch.ones(3))\nsession"
    )
    assert (shown["text/plain"].split()[0], "IDENTICAL</span>" in shown["text/html"]) == ("IDENTICAL", True)


def test_check_leads_on_to_the_line_of_a_cell(run_cell, tmp_path):
    run_cell("def layer(x):\n    scaled = x * 2\n    return torch.relu(scaled) + 1")
    printed, _ = run_cell(f"""
import os
os.chdir({str(tmp_path)!r})
report = torchverdict.check(layer, torch.randn(8), options={{"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}})
print(report.directory, os.listdir())
print((analyzed := torchverdict.analyze(report)).findings[0].analysis.culprits[0].source_text)
print(report.directory.parent.name)
""")
    assert printed.splitlines() == ["None []", "return torch.relu(scaled) + 1", "torchverdict-runs"]
    shown, _ = run_cell("print(analyzed)")
    assert re.search(r"Place +Cell In\[\d+\], line 3\n", shown)
    assert [line.split() for line in shown.splitlines()[-2:]] == [
        ["Next", "torchverdict.minify(report)"],
        ["Details", "print(report.details)"],
    ]
    progress, _ = run_cell("torchverdict.analyze(report)", stream="stderr")
    assert re.search(r"^torchverdict: place: Cell In\[\d+\], line 3", progress, re.M)
    assert not re.search(r"\d\.py:3", progress + shown)
