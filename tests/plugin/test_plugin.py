"""Suites as people have them, under `pytest --torchverdict`."""

import gc
import importlib.metadata
import os
import re

import pytest
from support import ROOT, command, flat, python, write

from torchverdict import TorchVerdictError, policy
from torchverdict.compat import probes
from torchverdict.watching.watcher import watcher

PLUGIN = re.search(r'pytest11\]\ntorchverdict = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]
# By the name of its entry point where that is installed.
LOAD = ["-p", "torchverdict" if importlib.metadata.entry_points(group="pytest11", name="torchverdict") else PLUGIN]
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "COLUMNS": "200"}

PREAMBLE = """
import unittest, pytest, torch, torch.utils.flop_counter, torchverdict
from support import ScaleGradient, first_output

def compiled(fault):
    torch._dynamo.reset()
    return torch.compile(lambda x: x.exp(), backend=first_output(fault))

def call(fault=lambda y: y):
    return compiled(fault)(torch.rand(5) + 1)

def wrong():
    return call(torch.neg)

def rounded():
    return call(lambda y: y.nextafter(y * 2))

def unchecked():
    torch.compile(lambda x, numbers: x + next(numbers), backend="eager")(torch.ones(2), (n for n in range(9)))

def broken():
    def backend(graph, inputs):
        raise OSError(28, "No space left on device")
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
"""


class Results:
    def __init__(self):
        self.outcomes, self.texts = {}, {}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.rpartition("::test_")[2]
        if report.when == "call" or not report.passed:
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self.outcomes[name] = outcome if report.when == "call" else f"{outcome} in {report.when}"
            self.texts[name] = flat(report.longreprtext)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In this process, which has imported torch already."""
    for name, value in ALONE.items():
        monkeypatch.setenv(name, value)

    def run(tests, *options):
        suite = write(tmp_path, f"test_{tmp_path.name}.py", tests)
        suite.write_text(PREAMBLE + suite.read_text())
        words = [*LOAD, "--import-mode=importlib", "--capture=sys", "--strict-markers", "--rootdir", tmp_path, suite]
        # That plugin collects garbage at the end, which with torch loaded takes a second.
        pytest.main([*map(str, words), "-p", "no:unraisableexception", *options], [results := Results()])
        results.summary = capsys.readouterr().out.rpartition("= torchverdict =")[2]
        assert not watcher._users
        return results

    return run


def test_one_real_bug_and_one_harmless_mismatch_give_one_failure_under_xdist(tmp_path):
    suite = """
        import pathlib, torch

        torch.manual_seed(0)
        x, weight = torch.randn(2, 16, 16)

        def test_residual():
            def residual(x, weight):
                return torch.add(x @ weight, x, alpha=0.5)

            if not torch.allclose(torch.compile(residual)(x, weight), residual(x, weight), atol=1e-3):
                pathlib.Path("miscompiled").touch()

        def test_activation():
            torch.compile(lambda x: x.softmax(-1), backend="aot_eager_decomp_partition")(x)
    """
    write(tmp_path, "test_model.py", suite)
    words = ["-m", "pytest", *LOAD, "-p", "xdist", "--torchverdict", "-n", "2"]
    # No C++ is compiled here, so Inductor need not try out the compiler first.
    quick = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = python(*words, "-p", "no:unraisableexception", cwd=tmp_path, env=os.environ | ALONE | quick)
    if "2 passed" in done.stdout and not (tmp_path / "miscompiled").exists():
        pytest.skip("this torch does not lose alpha when it fuses mm and add")
    assert (done.returncode, "1 failed, 1 passed" in done.stdout) == (1, True), done.stdout
    assert "BUG The compiled program is wrong. In compiled residual" in flat(done.stdout)
    assert "BUG  test_model.py::test_residual (failed)" in done.stdout
    assert "2 tests: 1 bug, 1 rounding." in done.stdout
    assert "torch.__trace" not in done.stdout


def test_unused_it_imports_no_torch_and_prints_nothing(tmp_path):
    write(tmp_path, "test_plain.py", "import sys\ndef test(): assert not {'torch', 'jinja2'} & sys.modules.keys()")
    done = python("-m", "pytest", *LOAD, "-q", cwd=tmp_path, env=os.environ | ALONE)
    assert (done.returncode, "torchverdict" in done.stdout) == (0, False), done.stdout


def test_only_a_bug_fails_a_test_and_the_hooks_are_installed_once(run, monkeypatch):
    walks, get_referrers = [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *given: walks.append(1) or get_referrers(*given))
    tests = """
        def test_bug(): wrong()
        def test_rounding(): rounded()
        def test_inconclusive(): unchecked()
        def test_plain(): pass

        class Case(unittest.TestCase):
            def test_unittest(self):
                with self.subTest(): call()
                wrong()
    """
    results = run(tests, "--torchverdict")
    assert {name for name, outcome in results.outcomes.items() if outcome != "passed"} == {"bug", "unittest"}
    assert results.texts["bug"].count("BUG The compiled program is wrong.") == 1
    assert "::test_inconclusive (passed): In compiled" in results.summary
    assert "4 tests: 2 bug, 1 inconclusive, 1 rounding. 1 other made no compiled call." in results.summary
    # One looks for compiled functions, and one for their graphs.
    assert len(walks) == 2


def test_every_call_is_judged_however_long_that_takes(run, monkeypatch):
    monkeypatch.setattr(policy, "HEAD_START_WORK", 0)
    tests = """
        def test_loop():
            function = compiled(lambda y: y.clamp(max=100))
            for n in (4.4, 4.4, 4.4, 4.8): function(torch.tensor([n]))
    """
    assert "call 4" in run(tests, "--torchverdict").texts["loop"]


def test_strict_fails_on_inconclusive_but_not_where_nothing_was_compiled(run):
    tests = """
        def test_inconclusive(): unchecked()
        def test_plain(): pass

        def test_left_to_eager():
            with torch.compiler.set_stance("force_eager"): call()

        def test_put_off():
            with torch.utils.flop_counter.FlopCounterMode(display=False): call()

        def test_invalid_input():
            with pytest.raises(RuntimeError):
                torch.compile(lambda x: x @ x, backend="eager")(torch.ones(2, 3))

        @pytest.mark.torchverdict(strict=False)
        def test_excused(): unchecked()
    """
    results = run(tests, "--torchverdict-strict")
    failed = {name for name, outcome in results.outcomes.items() if outcome != "passed"}
    assert (failed, len(results.outcomes)) == ({"inconclusive", "left_to_eager", "put_off"}, 6)
    assert results.texts["inconclusive"].startswith("INCONCLUSIVE Cannot tell.")


def test_the_marker_turns_it_on(run):
    tests = """
        @pytest.mark.torchverdict
        def test_marked(): wrong()
        def test_unmarked(): wrong()

        @pytest.mark.torchverdict("off")
        def test_mistyped(): pass
    """
    results = run(tests)
    assert results.outcomes == {"marked": "failed", "unmarked": "passed", "mistyped": "failed in setup"}
    assert "takes only True and False" in results.texts["mistyped"]


def test_the_marker_turns_it_off_and_a_run_without_checks_says_so(run):
    tests = """
        def test_plain(): pass

        @pytest.mark.torchverdict(False)
        def test_marked(): wrong()
    """
    results = run(tests, "--torchverdict")
    assert (set(results.outcomes.values()), "nothing was checked" in results.summary) == ({"passed"}, True)


def test_calls_in_fixtures(run):
    tests = """
        @pytest.fixture
        def loss():
            return compiled(lambda y: ScaleGradient.apply(y, 2.0))(torch.ones(3, requires_grad=True)).sum()

        @pytest.fixture
        def bad_ending():
            yield
            wrong()

        @pytest.fixture
        def bad_start():
            wrong()
            raise ValueError("its own")

        def test_backward(loss): loss.backward()
        def test_teardown(bad_ending): pass
        def test_setup(bad_start): pass
        def test_next(): pass
    """
    results = run(tests, "--torchverdict")
    assert list(results.outcomes.values()) == ["failed", "failed in teardown", "failed in setup", "passed"]
    assert "The backward pass of call 1" in results.texts["backward"]
    assert ("its own" in results.texts["setup"], "BUG" in results.texts["setup"]) == (True, True)


def test_a_test_keeps_an_outcome_of_its_own(run):
    tests = """
        def test_failing():
            rounded()
            assert False, "its own"

        @pytest.mark.xfail(strict=True)
        def test_known(): wrong()

        def test_skipped():
            wrong()
            pytest.skip()
    """
    results = run(tests, "--torchverdict", "--show-capture=no")
    assert results.outcomes == {"failing": "failed", "known": "xfailed", "skipped": "skipped"}
    assert re.search("its own.*ROUNDING Harmless", results.texts["failing"])
    assert ("test_known (xfailed)" in results.summary, "test_skipped (skipped)" in results.summary) == (True, True)


def test_tests_that_use_torchverdict_themselves(run):
    tests = """
        def test_asserts():
            torchverdict.assert_compiles_correctly(torch.sin, torch.ones(2), backend=first_output(torch.neg))

        def test_watches():
            call()
            with torchverdict.watch() as session: rounded()
            assert (session.verdict, session.report.regions[0].calls) == ("rounding", 1)

        def test_ignores_the_verdict():
            with torchverdict.watch(): wrong()
    """
    results = run(tests, "--torchverdict")
    assert results.outcomes == {"asserts": "failed", "watches": "passed", "ignores_the_verdict": "failed"}
    assert results.texts["asserts"].count("The compiled program is wrong.") == 1


def test_a_tool_error_is_never_a_pass(run):
    tests = """
        def test_caught():
            with pytest.raises(Exception): broken()

        @pytest.mark.xfail
        def test_xfail(): broken()

        def test_skipped():
            try: broken()
            except Exception: pytest.skip()

        def test_next(): call()
    """
    results = run(tests, "--torchverdict")
    assert results.outcomes == {"caught": "failed", "xfail": "failed", "skipped": "failed", "next": "passed"}
    assert "could not judge this test: torch.compile ran out of disk space" in results.texts["caught"]
    assert "4 tests: 3 tool error, 1 identical." in results.summary


def test_a_torch_that_cannot_be_watched_fails_each_test_once(run, monkeypatch):
    def refuse():
        raise TorchVerdictError("torch is too old")

    monkeypatch.setattr(probes, "verify", refuse)
    results = run("def test_plain(): pass", "--torchverdict")
    assert (results.outcomes, "too old" in results.texts["plain"]) == ({"plain": "failed in setup"}, True)


WRONG_TEST = """
import torch

def test_layer():
    torch.compile(torch.relu, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})(torch.randn(8))
"""


def test_a_bug_is_saved_and_the_next_command_is_printed(tmp_path):
    write(tmp_path, "test_it.py", WRONG_TEST)
    done = python("-m", "pytest", *LOAD, "--torchverdict", cwd=tmp_path, env=os.environ | ALONE)
    (folder,) = (tmp_path / "torchverdict-runs").iterdir()
    assert f"torchverdict analyze {folder}" in done.stdout
    assert '"case": "inputs/' in (folder / "report.json").read_text()


@pytest.mark.slow
def test_a_test_that_ran_under_the_command_gets_a_repro(tmp_path):
    write(tmp_path, "test_it.py", WRONG_TEST)
    done = command(
        "run", "--minify", "--out", "out", "-m", "pytest", "test_it.py", cwd=tmp_path, env=os.environ | ALONE
    )
    assert "In a fresh process it fails" in flat(done.stdout), done.stderr
    assert "torch.relu" in (tmp_path / "out/repro/repro.py").read_text()
