"""Reducing Python source, against faults that are predicates on what a program does. Imports no torch of its own."""

import dataclasses
import functools
import os
import sysconfig
import textwrap
import types

import pytest
from support import write

from torchverdict.experiments.answers import Journal, Result, Symptom, Tried
from torchverdict.processes.rerun import Rerun
from torchverdict.reasons import Doubt, Fault, Rounding
from torchverdict.reduction import command
from torchverdict.reduction.checkpoints import Checkpoints, Options, Request
from torchverdict.reduction.reducer import Reducer
from torchverdict.reduction.source import passes, single_file
from torchverdict.reduction.source.search import SourceReduction
from torchverdict.results import Difference, Ending, Finding, Report, Repro, Stop
from torchverdict.rundir.directory import JOURNAL, RunDirectory
from torchverdict.verdict import Evidence, Verdict

PROGRAM = textwrap.dedent("""\
    import math, os

    def unused():
        return os.sep

    def faulty(value, scale=1):
        return math.hypot(value, 1000)

    with open(os.devnull):
        for size in (1, 2):
            result = faulty(size + 100, scale=3)
""")


def calls_hypot(source):
    namespace = {}
    try:
        exec(source, namespace)
    except Exception:
        return Tried(Result.INVALID)
    has_bug = "hypot(value, " in source and "faulty(" in source and isinstance(namespace.get("result"), float)
    return Tried(Result.SAME_BUG if has_bug else Result.PASS)


def reducer_with(journal, asked, limit=None):
    def trial(source):
        if len(asked) == limit:
            raise KeyboardInterrupt
        asked.append(source)
        return calls_hypot(source)

    def test(sources):
        return (journal.ask(passes.fingerprint(each), functools.partial(trial, each)) for each in sources)

    return Reducer(PROGRAM, test)


def test_every_pass_fires_and_the_minimum_is_reached():
    asked = []
    reducer = reducer_with(Journal(), asked)
    best = reducer.run(passes.PASSES)
    assert list(filter(None, best.splitlines())) == [
        "import math",
        "def faulty(value, scale=1):",
        "    return math.hypot(value, 2)",
        "size = 2",
        "result = faulty(size)",
    ]
    assert set(reducer.successes) == set(passes.PASSES)
    assert len(asked) == len(set(asked))


def test_a_stopped_reduction_resumes_without_repeating_a_trial(tmp_path):
    whole, first, second = [], [], []
    expected = reducer_with(Journal(), whole).run(passes.PASSES)
    directory = RunDirectory(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        reducer_with(Journal(directory, "topic"), first, limit=9).run(passes.PASSES)
    with (tmp_path / JOURNAL).open("ab") as log:
        log.write(b'\n["topic", "cut sho')
    assert reducer_with(Journal(directory, "topic"), second).run(passes.PASSES) == expected
    assert first + second == whole
    assert Journal(directory, "another topic").get(passes.fingerprint(whole[0])) is None


def test_the_users_modules_are_gathered_into_one_file(tmp_path):
    write(tmp_path, "parts/scale.py", "import math\nFACTOR = math.floor(2.5)\nif __name__ == '__main__':\n    1 / 0")
    write(tmp_path, "parts/__init__.py", "from .scale import FACTOR")
    write(tmp_path, "model.py", "from parts import FACTOR as K\ndef double(x):\n    return K * x")
    write(
        tmp_path,
        "main.py",
        "import sys, model\nif __name__ == '__main__':\n    result = model.double(int(sys.argv[1]))",
    )
    text = single_file.as_text(Report(command=["main.py", "21"], cwd=str(tmp_path)))
    namespace = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["repro.py"])
        exec(text, namespace)
    assert namespace["result"] == 42
    assert "model" not in text


@pytest.mark.parametrize("is_set", [True, False])
def test_a_repro_never_fails_merely_for_its_random_numbers(tmp_path, is_set):
    setting = "torch._inductor.config.fallback_random = True\n"
    write(tmp_path, "main.py", f"import torch\n{setting * is_set}unrelated = 1\nassert torch.faulty\n")

    def rerun(_, edited, compiling=True, **___):
        (source,) = edited.values()
        bug = dataclasses.replace(finding(WRONG), drew_other_numbers=setting not in source)
        fails = compiling and "faulty" in source
        report = Report([bug] * fails, ending=Ending(Stop.ASSERTION if fails else Stop.FINISHED))
        return Rerun(report, {}, 0, False)

    original = Report(command=["main.py"], cwd=str(tmp_path), ending=Ending(Stop.ASSERTION))
    bug, directory = dataclasses.replace(finding(WRONG), drew_other_numbers=not is_set), RunDirectory(tmp_path)
    request = Request(Options(), directory, directory, "", 0)
    saved = Checkpoints(request, lambda _: None)
    assert SourceReduction(
        single_file.main_file(original),
        original,
        bug,
        request,
        types.SimpleNamespace(run=rerun, scratch=tmp_path),
        saved,
    ).run()
    text = (tmp_path / "repro/repro.py").read_text()
    assert (setting in text, "unrelated" in text) == (True, False)


def test_a_larger_repro_is_taken_if_the_smallest_does_not_hold_up(tmp_path, monkeypatch):
    def reduce_graph(*_):
        for size in (40, 30, 20, 10):
            data = {f"data-{size}.pt": bytes(size)}
            minifier.checkpoints.save(str(size), data, Repro(finished=size == 10, ops=1, largest_input=size))

    monkeypatch.setattr(command._Minifier, "_reduce_graph", reduce_graph)
    monkeypatch.setattr(command, "_problem_with", lambda repro, *_: "it passes" if repro.largest_input < 30 else None)
    reruns, request = (
        types.SimpleNamespace(prepare_fresh_process=lambda: None, has_program=True),
        Request(Options(), RunDirectory(tmp_path), RunDirectory.create(tmp_path / "scratch"), "", 0),
    )
    minifier = command._Minifier(Report(), finding(WRONG), reruns, request, lambda _: None)
    minifier.run("whole program")
    files = {file.name: file.read_bytes() for file in (tmp_path / "repro").iterdir()}
    assert (files, minifier.checkpoints.read().replayed) == ({"repro.py": b"30", "data-30.pt": bytes(30)}, True)


def finding(reason):
    difference = Difference.of(Evidence("output", [reason]))
    return Finding(difference.verdict, "", differences=[difference])


WRONG = Fault.EXACT_VALUES(outside=3, total=9)
RAISES = Fault.RAISES(error="RuntimeError: size 12 of buf3 is not valid here")


@pytest.mark.parametrize(
    ("original", "seen", "strict", "expected"),
    [
        (WRONG, finding(WRONG.adding(outside=1, total=1)), False, Result.SAME_BUG),
        (WRONG, finding(Rounding.ZERO_SIGNS()), False, Result.PASS),
        (WRONG, finding(Rounding.ZERO_SIGNS()), True, Result.SAME_BUG),
        (WRONG, None, True, Result.PASS),
        (WRONG, finding(Doubt.AMPLIFIED(cause="conditioning")), False, Result.INVALID),
        (WRONG, finding(RAISES), False, Result.OTHER_FAILURE),
        (
            WRONG,
            finding(Fault.OTHER_FORM(quality="dtype", compiled="bool", eager="uint8")),
            False,
            Result.OTHER_FAILURE,
        ),
        (WRONG, Finding(Verdict.BUG, "crashes the process"), False, Result.OTHER_FAILURE),
        (RAISES, finding(Fault.RAISES(error="RuntimeError: size 2 of buf0 is not valid here")), False, Result.SAME_BUG),
        (RAISES, finding(Fault.RAISES(error="RuntimeError: out of luck")), False, Result.OTHER_FAILURE),
    ],
)
def test_what_counts_as_the_same_bug(original, seen, strict, expected):
    assert Symptom.of(finding(original), strict).match(seen)[0] is expected


@pytest.mark.parametrize("words", [["-m", "pytest"], [os.path.join(sysconfig.get_path("scripts"), "pytest")]])
def test_an_installed_program_is_no_repro(tmp_path, words):
    assert single_file.as_text(Report(command=words, cwd=str(tmp_path))) is None
