"""Ids, `[tool.torchverdict]` and `diff`."""

import runpy
import site
import venv

import pytest
import torch
from support import ROOT, command, flat, run_script, without_caches, write, wrong_pass

import torchverdict
from torchverdict import TorchVerdictError, Verdict
from torchverdict.changes import Changes
from torchverdict.cli import main
from torchverdict.config import Config, known_in_test
from torchverdict.context import holding
from torchverdict.identity import finding_id
from torchverdict.judge.kernels.graph_check import KernelFindings
from torchverdict.locating import other_faults
from torchverdict.reasons import Doubt
from torchverdict.results import Culprit, Difference, Ending, Finding, Region, Report, Source, Stop
from torchverdict.rundir.directory import RunDirectory

aten = torch.ops.aten
PROGRAM = """\
def block(x, takes_logarithm=False):
    if takes_logarithm:
        return x.log()
    return x.exp()
"""


def test_an_id_survives_edits_and_other_inputs_and_another_fault_in_the_function_gets_its_own(tmp_path):
    def findings(folder, text, size, *calls):
        (tmp_path / folder).mkdir()
        block = runpy.run_path(write(tmp_path / folder, "model.py", text))["block"]
        faults = [
            wrong_pass(op.default, torch.ops.aten.add.Tensor, 0.5) for op in (torch.ops.aten.exp, torch.ops.aten.log)
        ]
        options = {"post_grad_custom_post_pass": lambda graph: [each(graph) for each in faults] and None}
        with without_caches(), torchverdict.watch(check_every=1) as session:
            compiled = torch.compile(block, options=options)
            for each in calls:
                compiled(torch.rand(size) + 1, each)
        return {finding.suspect.source_text: finding.id for finding in session.report.findings}

    before = findings("old", PROGRAM, 8, False)
    after = findings("new", f"import os\n\n\n{PROGRAM}", 20, False, True)
    assert (len(set(after.values())), after["return x.exp()"]) == (2, before["return x.exp()"])


def test_a_bug_is_located_and_kept_once_however_many_calls_have_it():
    compiled = torch.compile(lambda x: x.relu(), options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    with torchverdict.watch(check_every=1) as session:
        for _ in range(3):
            compiled(torch.randn(40))
    assert ([each.calls for each in session.report.findings], len(session.report._unsaved)) == ([3], 1)


def test_a_search_that_could_not_see_the_kernels_says_so(monkeypatch):
    def run():
        return torchverdict.check(two_steps, torch.randn(40), options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})

    monkeypatch.setattr(other_faults, "kernel_findings", lambda *_: KernelFindings(unseen="no_memory"))
    with holding(known_in_test, (run().findings[0].id,)):
        report = run()
    assert not report.findings[0].others_searched
    assert "its other kernels could not be judged" in report.not_checked[0]


def two_steps(x):
    first = x.exp()
    return first.relu() - x.log()


@pytest.mark.parametrize(
    ("second", "expected"),
    [(None, []), ("log", [("forward", "log")]), ("relu", [("forward", "relu")]), ("div", [("backward", "div")])],
)
def test_a_known_bug_hides_no_other_in_its_graph(second, expected):
    faults = [wrong_pass(aten.exp.default, aten.add.Tensor, 0.5)]
    if target := {"log": aten.log.default, "div": aten.div.Tensor}.get(second):
        faults.append(wrong_pass(target, aten.mul.Tensor, 1.001))
    options = {"post_grad_custom_post_pass": lambda graph: [each(graph) for each in faults] and None}
    options["cpp.inject_relu_bug_TESTING_ONLY"] = "accuracy" if second == "relu" else None
    region = Region("two_steps", Source(__file__, 1), {"backend": "inductor"}, qualified_name="two_steps")
    known = finding_id(bug(line="first = x.exp()", ops=["aten.exp"]), region)
    with without_caches(), holding(known_in_test, (known,)):
        x = torch.rand(40).add(1).requires_grad_(second == "div")
        report = torchverdict.check(two_steps, (x,), options=options)
    report.mark_known([known])
    new = [(each.phase, *each.suspect.ops) for each in report.findings if not each.known]
    assert new == [(phase, f"aten.{op}") for phase, op in expected]
    assert (report.known_but_gone, report.not_checked) == ([], [])


@pytest.mark.slow
def test_a_bug_that_only_the_other_python_has(tmp_path):
    program = """\
    import sys, torch

    options = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy" if sys.prefix.endswith("other") else None}
    torch.compile(lambda x: x.relu(), options=options)(torch.randn(40))
    """
    venv.create(other := tmp_path / "other")
    folders = [*site.getsitepackages(), str(ROOT / "src")]
    next(other.glob("lib/*/site-packages")).joinpath("base.pth").write_text("\n".join(folders))
    assert run_script(tmp_path, program)[1]["verdict"] == "identical"
    done = command("analyze", "out", "--python", other, cwd=tmp_path)
    assert (done.returncode, done.stdout.startswith("BUG  New with torch")) == (1, True), done.stdout + done.stderr


def test_run_takes_its_options_from_the_table(tmp_path):
    program = """\
    import torch

    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda x: [x])
    compiled(torch.ones(2))
    """
    write(tmp_path, "pyproject.toml", "[tool.torchverdict]\ncheck-every = 7")
    done, report = run_script(tmp_path, program)
    assert (done.returncode, report["schedule"]["every"]) == (1, 7)
    write(tmp_path, "pyproject.toml", f'[tool.torchverdict]\nknown = ["{report["findings"][0]["id"]}"]\nout = "again"')
    done = command("run", "program.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.startswith("KNOWN"), (tmp_path / "again").is_dir()) == (0, True, True)


def bug(region=0, line="y = x + 1", ops=("aten.add",), **fields):
    suspect = Culprit("inductor", "It is wrong.", list(ops), source_text=line) if line else None
    return Finding(
        Verdict.BUG,
        "Wrong.",
        "fg"[region],
        region,
        differences=[Difference("output", Verdict.BUG, "")],
        suspect=suspect,
        **fields,
    )


def run_of(*findings, calls=1, ending=Stop.FINISHED):
    regions = [
        Region(name, Source("/a/model.py", 1), calls=calls, calls_checked=calls, qualified_name=name) for name in "fg"
    ]
    report = Report(list(findings), regions, ending=Ending(ending))
    for each in findings:
        each.id = finding_id(each, report.region_of(each))
    return report


def doubt(region=0):
    return Finding(Verdict.INCONCLUSIVE, "Unclear.", "fg"[region], region, reasons=[Doubt.OUT_OF_MEMORY()])


@pytest.mark.parametrize(
    ("old", "new", "status", "expected"),
    [
        (run_of(), run_of(bug()), 1, "1 new bug; 0 bugs fixed"),
        (run_of(bug()), run_of(), 0, "No new bug was found; 1 bug fixed"),
        (run_of(bug()), run_of(bug(), bug(1)), 1, "1 new bug; 0 bugs fixed, 1 unchanged"),
        (run_of(bug()), run_of(bug(ops=["aten.add", "aten.mm"])), 0, "0 bugs fixed, 1 unchanged"),
        (run_of(bug()), run_of(bug(line="z = y.sum()")), 1, "Another finding there may hide it"),
        (run_of(bug()), run_of(bug(), bug(line=None)), 1, "1 new bug; 0 bugs fixed, 1 unchanged"),
        (run_of(bug()), run_of(bug(line="z = 2", others_searched=True)), 1, "1 new bug; 1 bug fixed"),
        (run_of(bug()), run_of(doubt()), 3, "0 bugs fixed"),
        (run_of(doubt()), run_of(doubt()), 0, "Unchanged INCONCLUSIVE"),
        (run_of(bug()), run_of(calls=0), 3, "did not get as far"),
        (run_of(), run_of(ending=Stop.EXCEPTION), 3, "did not run to its end"),
    ],
)
def test_diff(tmp_path, capsys, old, new, status, expected):
    for name, report in ("old", old), ("new", new):
        RunDirectory.create(tmp_path / name).write_report(report)
    assert main(["diff", str(tmp_path / "old"), str(tmp_path / "new")]) == status
    assert expected in " ".join(capsys.readouterr().out.split())


def test_a_run_from_before_there_were_ids_can_be_compared():
    old = run_of(bug(line=None))
    old.regions[0].qualified_name, old.findings[0].id = "", "0123456789"
    assert len(Changes.between(old, run_of(bug())).unchanged) == 1


def test_known_findings_decide_no_exit_status_and_hide_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gradients = bug(line=None, phase="backward")
    runs = {"known": run_of(bug(), gradients), "more": run_of(bug(), bug(1)), "unclear": run_of(bug(), doubt(1))}
    for name, report in runs.items():
        RunDirectory.create(name).write_report(report)
    write(tmp_path, "pyproject.toml", f'[tool.torchverdict]\nknown = ["{runs["known"].findings[0].id}", "0123456789"]')
    assert [main(["report", name]) for name in runs] == [0, 1, 3]
    headlines = [line.split()[0] for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert headlines == ["KNOWN", "BUG", "INCONCLUSIVE"]
    main(["report", "known", "--details"])
    assert "not found in this run: 0123456789" in flat(capsys.readouterr().out)


@pytest.mark.parametrize("run", [run_of(ending=Stop.EXCEPTION), run_of(doubt())])
def test_a_run_that_could_not_have_found_a_known_bug_does_not_call_it_gone(run):
    run.mark_known(["0123456789"])
    assert run.known_but_gone == []


def test_a_misspelt_table_is_an_error(tmp_path):
    write(tmp_path, "pyproject.toml", "[tool.torchverdit]\npytest = true\n[tool.torchvision]")
    with pytest.raises(TorchVerdictError, match=r"has a table \[tool.torchverdit\]"):
        Config.find(tmp_path)


def test_the_nearest_table_is_read_as_people_save_it(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(
        b'\xef\xbb\xbf[tool.torchverdict]\r\ncheck_every = 5\r\nknown = " 0123ABCDEF"'
    )
    (tmp_path / "inner").mkdir()
    write(tmp_path / "inner", "pyproject.toml", "[tool.ruff]")
    config = Config.find(tmp_path / "inner")
    assert (config.check_every, config.known) == (5, ("0123abcdef",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("knwon = []", "unknown key `knwon`. Its keys are known, "),
        ("known = [1234567890]", "1234567890, which is no id"),
        ("check-every = 0", "must be a whole number, 1 or more, not 0"),
        ('strict = "yes"', "must be true or false"),
        ("known = [abc]", "Cannot read .*pyproject.toml: .*line 2"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, line, message):
    write(tmp_path, "pyproject.toml", f"[tool.torchverdict]\n{line}")
    with pytest.raises(TorchVerdictError, match=message):
        Config.find(tmp_path)
