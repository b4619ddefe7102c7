"""The draft of an issue, as a Markdown parser reads it."""

import dataclasses
import socket

import pytest
import torch
from markdown_it import MarkdownIt
from support import flat

from torchverdict import Verdict, check
from torchverdict.candidates.recipes import Level
from torchverdict.diagnosis.causes.piece_cause import stopping_after
from torchverdict.experiments.answers import Result, Tried
from torchverdict.reporters import issue
from torchverdict.reporters.privacy import Scrubber
from torchverdict.rundir.directory import REPRO


def test_a_draft_has_what_the_template_asks_for(report, directory):
    draft = issue.render(report, directory)
    for part in (
        "# torch.compile disagrees with eager mode on `aten.add` (`inductor`)",
        "```python\nimport torch\n\nx = torch.ones(4, 8) / 2\n```",
        "| `output` | `float32[4, 8]` | 1e-07, 2e-07 | 0.18, 0.5 |",
        "`fp64_ref` returns `False`",
        "torch: 2.13.0+cpu",
        "torch._dynamo.config.recompile_limit = 5",
        "Gone with torch 2.14.1",
        "collect_env",
    ):
        assert part in draft
    assert ("real weights" in draft, "/home/" in draft) == (False, False)


def test_the_ablation_claims_only_what_was_tried(report, directory):
    def table(*tried):
        report.findings[0].analysis.culprits[0].experiments = [
            stopping_after(level, Tried(result)) for level, result in tried
        ]
        rows = (
            issue.render(report, directory).partition("| Backend | Result |\n| --- | --- |\n")[2].partition("\n\n")[0]
        )
        return [row.split(" | ")[1].strip("*| ") for row in rows.splitlines()]

    assert table((Level.PASSES, Result.PASS)) == [*["did not have the bug"] * 3, "right", "wrong"]
    assert table((Level.DYNAMO, Result.SAME_BUG)) == ["wrong", "wrong"]
    each = table((Level.AOT, Result.PASS), (Level.DECOMPOSED, Result.INVALID))
    assert each == ["did not have the bug", "right", "not settled", "wrong"]
    assert table() == ["wrong"]


def test_what_is_missing_is_asked_for(report, directory):
    report.findings[0].analysis = report.findings[0].repro = report.findings[0].stage = None
    report.regions[0].options["backend"] = "homemade"
    report.add(dataclasses.replace(report.findings[0], order=1))
    draft = issue.render(report, directory)
    for part in ("analyze DIR` for the ablation", "minify DIR` for a repro", "*Not made.*", "its authors", "1 more"):
        assert part in draft


@pytest.mark.parametrize(
    ("verdict", "opening"),
    [("rounding", "There is nothing to file. "), ("inconclusive", "There is nothing to file yet: no bug was shown")],
)
def test_without_a_bug_there_is_no_draft(report, directory, verdict, opening):
    report.findings[0].verdict = Verdict(verdict)
    text = issue.render(report, directory)
    assert (text.startswith(opening), "Describe the bug" in text, "Not checked" in text) == (True, False, True)


@torch.library.custom_op("issue::clip", mutates_args=())
def clip(x: torch.Tensor) -> torch.Tensor:
    return x.clamp_(max=0).sum()


clip.register_fake(lambda x: x.new_empty(()))


def test_a_misdeclared_operator_is_not_for_pytorch(directory):
    report = check(lambda x: (clip(x), x + 1)[1], torch.ones(3), backend="aot_eager")
    text = flat(issue.render(report, directory))
    assert (report.verdict, text.startswith("There is nothing to file with PyTorch")) == ("bug", True)
    assert "issue::clip" in text


@pytest.mark.parametrize(
    ("code", "facts", "warning"),
    [
        ("x = torch.tensor([0.125, 3.5])", {}, "numbers written out in the repro may be your real weights"),
        ("x = torch.full((2,), 0.125)", {}, "numbers written out in the repro may be your real weights"),
        ("x = load('x')", {"data": ["data-1.pt"]}, "loads your real weights or data"),
        ("class Secret: pass", {"ops": None}, "cut down from your own source"),
        ("x = 1", {"replayed": False}, "has not been seen to fail"),
        ("x = 1\n" * 9999, {}, "too long to quote"),
    ],
    ids=["inlined", "filled", "data", "source", "not replayed", "long"],
)
def test_warnings_come_before_the_draft(report, directory, code, facts, warning):
    directory.write(REPRO, code.encode())
    vars(report.findings[0].repro).update(facts)
    assert warning in issue.render(report, directory).partition("\n# ")[0]


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("at /home/ada/my project/lib/model.py:7", "at ./lib/model.py:7"),
        ("'/mnt/team/ada/weights.pt', ~ada/notes/a.txt", "'.../weights.pt', .../a.txt"),
        ("/home/grace and /Users/grace/", "~ and ~"),
        (r"C:\Users\ada\model.py", ".../model.py"),
        ('#include "/tmp/torchinductor_ada/pi/cpi.h" /tmp/torchinductor_ada', '#include ".../cpi.h" .../torchinductor'),
        ("on atlas, atlas.lab.example.org, tcp://node7:29500", "on HOST, HOST, tcp://HOST"),
        ("file:///home/grace/a.py and PATH=/home/grace/bin:/opt/grace/bin", "file://.../a.py and PATH=.../bin:.../bin"),
        ("a/b/c, 1/2, /dev/null, #include <torch/csrc/a.h>, self.atlas, https://docs.pytorch.org/a/b", None),
    ],
)
def test_paths_and_hosts_are_left_out(monkeypatch, text, scrubbed):
    monkeypatch.setattr(socket, "gethostname", lambda: "atlas.lab.example.org")
    assert Scrubber("/home/ada/my project").text(text) == (scrubbed or text)


def test_no_part_of_a_draft_keeps_a_path_and_code_stays_code(report, directory, with_each, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "atlas")
    directory.write(REPRO, b"atlas = x /y/z  # on atlas\nopen('/home/grace/a.txt')")
    report = with_each(report, str, lambda text: f"{text} # /home/grace/b.txt atlas")
    draft = issue.render(report, directory)
    assert "atlas = x /y/z  # on HOST\nopen('.../a.txt')" in draft
    # Once in the repro, and once in its regression test.
    assert draft.count("atlas") == draft.count("atlas = x /y/z  # on HOST") == 2
    assert ("grace" in draft, "See that it still fails" in draft) == (False, True)


def test_the_programs_text_is_only_ever_code(report, directory, with_each):
    markup = "`|\\|``\n```\n````\n~~~\n\n# planted <img src=planted> [planted](x) @planted\x1b\u2028`"
    directory.write(REPRO, markup.encode())
    report.findings[0].repro.data = ["data.pt"]
    draft = issue.render(with_each(report, str, lambda text: text + markup), directory)
    blocks = MarkdownIt("commonmark").enable("table").parse(draft)
    tokens = [token for block in blocks for token in block.children or [block]]
    assert {token.type for token in tokens if "planted" in token.content} == {"fence", "code_inline"}
    assert draft.replace("\n", "").isprintable()
