"""The user's program is started again only if they ask. Without that, a case still leads to a patch and a repro."""

import os
import subprocess
import sys

import pytest
from support import command, flat, python, run_script, write

import torchverdict
from torchverdict.cases.manifest import Outline
from torchverdict.diagnosis import patches
from torchverdict.diagnosis.remedies import Remedy, RemedyKind
from torchverdict.reduction.source.file_guard import FileGuard
from torchverdict.results import Ending, Finding, Region, Report, Source, Stop
from torchverdict.rundir.directory import RunDirectory
from torchverdict.verdict import Verdict

COUNTING = 'open("starts", "a").write("x")\n'
WITH_A_CASE = """\
import torch

def layer(x):
    return torch.relu(x * 2).sin() + 1

x = torch.randn(8)
fast = torch.compile(layer, fullgraph=True, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
torch.testing.assert_close(fast(x), layer(x))
"""


def starts(folder):
    return len((folder / "starts").read_text()) if (folder / "starts").exists() else 0


@pytest.fixture
def without_a_case(tmp_path):
    """A run directory such as a stranger could send."""
    write(tmp_path, "program.py", COUNTING)
    finding, ending = Finding(Verdict.BUG, "It is wrong.", "f", no_case="a backend of its own"), Ending(Stop.FINISHED)
    report = Report([finding], [Region("f")], ending=ending, command=["program.py", "a b"], cwd=str(tmp_path))
    report.variables_set = ["SO_THAT_TORCH_IS_NOT_IMPORTED"]
    RunDirectory.create(tmp_path / "out").write_report(report)
    return tmp_path


@pytest.mark.parametrize("name", ["analyze", "minify"])
@pytest.mark.parametrize("flags", [[], ["--no-rerun"]])
def test_unasked_it_gives_the_command_and_what_that_means(without_a_case, name, flags):
    done = command(name, "out", *flags, cwd=without_a_case, input="y\n")
    assert (done.returncode, starts(without_a_case)) == (2, 0)
    assert f"`torchverdict {name} out --rerun`" in done.stderr
    assert f"starts `python program.py 'a b'` in {without_a_case}, several times" in done.stderr
    with pytest.raises(torchverdict.TorchVerdictError, match="rerun=True"):
        getattr(torchverdict, name)(without_a_case / "out")


@pytest.mark.parametrize(
    ("flags", "typed", "is_asked", "runs"),
    [([], "y", True, 1), ([], "", True, 0), (["--no-rerun"], "y", False, 0), (["--rerun"], "n", False, 1)],
)
def test_at_a_terminal_it_asks(without_a_case, flags, typed, is_asked, runs):
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{typed}\n".encode())
    command("analyze", "out", *flags, cwd=without_a_case, stdin=terminal)
    assert (b"Run it again? [y/N]" in os.read(keyboard, 10_000), starts(without_a_case)) == (is_asked, runs)
    os.close(keyboard), os.close(terminal)


def test_run_keeps_the_status_of_its_verdict(tmp_path):
    program = "import torch\ntorch.compile(torch.sin, backend=lambda *_: lambda x: [x])(torch.ones(2))"
    write(tmp_path, "program.py", COUNTING + program)
    done = command("run", "--analyze", "--minify", "program.py", cwd=tmp_path)
    assert (done.returncode, starts(tmp_path), done.stderr.count("-1 --rerun`")) == (1, 1, 2)
    assert "--rerun  # starts your program again" in done.stdout
    assert "real inputs and weights" in done.stderr
    assert [each.read_text() for each in tmp_path.glob("torchverdict-runs/*/.gitignore")] == ["*\n"]


def test_a_case_gives_a_patch_that_works_and_a_repro_and_runs_nothing_of_the_folders(tmp_path):
    run_script(tmp_path, COUNTING + WITH_A_CASE)
    write(tmp_path, "out/repro/torch.py", f"open({str(tmp_path / 'starts')!r}, 'a').write('x')")
    shown = flat(command("analyze", "out", cwd=tmp_path).stdout)
    for part in ("Place program.py:5", "verified on the saved call", "git apply out/workaround.patch"):
        assert part in shown
    assert (torchverdict.minify(tmp_path / "out").findings[0].repro.replayed, starts(tmp_path)) == (True, 1)
    subprocess.run(["git", "apply", "out/workaround.patch"], cwd=tmp_path, check=True)
    assert "run_eagerly(lambda: torch.relu(x * 2)).sin() + 1" in (tmp_path / "program.py").read_text()
    assert python("program.py", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_case_in_which_no_node_is_to_blame_gives_a_patch_too(tmp_path):
    program = """\
    import torch

    def decay_and_peek(table, recent):
        table.mul_(0.9)
        return recent[1]

    a, b = torch.arange(35.0).view(7, 5), torch.arange(35.0).view(7, 5)
    torch.testing.assert_close(torch.compile(decay_and_peek)(b, b[3:]), decay_and_peek(a, a[3:]))
    """
    if run_script(tmp_path, program)[0].returncode == 0:
        pytest.skip("this torch rebuilds the view rightly")
    assert torchverdict.analyze(tmp_path / "out").findings[0].workaround.tested_on_case
    subprocess.run(["git", "apply", "out/workaround.patch"], cwd=tmp_path, check=True)
    assert python("program.py", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("text", "is_unchanged"), [("a\r\nb  \r\nnew\r\n", True), ("new\na\nb\n", False), ("a\n", False)]
)
def test_a_file_is_patched_only_if_its_lines_are_where_they_were(tmp_path, text, is_unchanged):
    (path := tmp_path / "model.py").write_bytes(text.encode())
    case = Outline("forward", [], {}, 1, {str(path): {"1": "a", "2": "b"}})
    assert (case.is_unchanged(str(path)), case.is_unchanged(__file__)) == (is_unchanged, False)


def patched(folder, line, remedy, options=None, **facts):
    path = write(folder, "model.py", f"import torch\n{line}\n")
    remedy.source = place = Source(str(path), 2)
    finding = Finding(Verdict.BUG, "", compiled_at=place, **facts)
    texts = patches.edited_texts(patches.Patcher().sure_to_apply(remedy, finding, options or {}))
    return next((text.splitlines()[-1] for text in texts.values()), None)


@pytest.mark.parametrize(
    ("line", "word", "expected"),
    [
        (
            "y = relu(relu(a)) + relu(b)",
            "relu",
            "y = run_eagerly(lambda: relu(relu(a))) + run_eagerly(lambda: relu(b))",
        ),
        ("y = block(a) + 1", "relu", "y = run_eagerly(lambda: block(a) + 1)"),
        ("y += block(a)", "iadd", None),
        ("y = torch.compile(lambda a: block(a))(a)", "relu", None),
    ],
)
def test_a_patch_that_no_rerun_confirms_covers_every_use_of_the_operator(tmp_path, line, word, expected):
    assert patched(tmp_path, line, Remedy(RemedyKind.EXPRESSION, words=[word])) == expected


@pytest.mark.parametrize(("options", "has_patch"), [({}, True), ({"max_autotune": "True"}, False)])
def test_no_setting_is_patched_in_where_the_programs_own_would_override_it(tmp_path, options, has_patch):
    remedy = Remedy(RemedyKind.SETTINGS, {"torch._inductor.config.max_autotune": "False"})
    assert bool(patched(tmp_path, "f = torch.compile(f, mode=mode)", remedy, options)) is has_patch


@pytest.mark.parametrize(
    ("trial", "is_allowed"),
    [
        ("open('log', 'w'); open('new', 'w'); os.remove('new')", True),
        ("open('kept/best.pt', 'w')", False),
        ("import torch; torch.save(1, 'kept/best.pt')", False),
        ("os.replace('log', 'kept/best.pt')", False),
        ("shutil.rmtree('kept')", False),
        ("os.system('rm -r kept')", False),
    ],
)
def test_a_cut_down_program_changes_no_file_that_the_whole_one_leaves_alone(tmp_path, trial, is_allowed):
    checkpoint = write(tmp_path, "kept/best.pt", "a week of training")

    def status(code, is_whole_program):
        if not (process := os.fork()):
            try:
                os.chdir(tmp_path)
                FileGuard(tmp_path / "changes", is_whole_program)()
                exec(compile(f"import os, shutil; {code}", "trial.py", "exec"), {"__name__": "trial"})
            finally:
                os._exit(2 if sys.exc_info()[0] else 0)
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])

    assert (status("open('log', 'w')", True), status(trial, False)) == (0, 0 if is_allowed else 1)
    assert checkpoint.read_text() == "a week of training"
