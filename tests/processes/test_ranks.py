"""Jobs of two ranks, started by torchrun, on gloo over loopback."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import flat, python, write

import torchverdict
from torchverdict import Report, Verdict
from torchverdict.processes.merging import merged
from torchverdict.results import Ending, Finding, Region, Stop, Tolerance

# For each scenario of job.py, the backward passes that rank 1 judges.
SCENARIOS = {
    "ddp_around_compile": 2,
    "compile_around_ddp": 2,
    "fsdp_around_compiled_blocks": 4,
    "fsdp_blocks_compiled_in_place": 4,
    "compile_around_fsdp": 2,
    "collectives": 0,
    "a_collective_in_backward": 1,
    "a_function_that_calls_ddp": 2,
    "tensor_parallel": 2,
    "a_compiled_optimizer_on_shards": 0,
}
NOT_JUDGED = {
    "a_whole_step_around_ddp": "a collective that eager mode does not",
    "a_function_that_calls_fsdp": "must not run twice",
    "a_bare_sequential_in_ddp": "torch.nn's own modules",
    "an_all_to_all_with_other_splits": "size or split",
    "a_collective_that_only_the_compiled_backward_makes": "a collective that eager mode does not",
}


def torchrun(*words, cwd):
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return python("-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", 2, *words, cwd=cwd, env=loopback)


@pytest.mark.slow
def test_each_way_to_distribute_is_judged_and_left_as_it_was(tmp_path):
    done = torchrun(Path(__file__).with_name("job.py"), *SCENARIOS, *NOT_JUDGED, cwd=tmp_path)
    assert (done.returncode, "torchverdict/compat" in done.stderr) == (0, False), done.stderr
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    for name, gradients in SCENARIOS.items():
        harmless = (first[name]["right"], first[name]["wrong"], second[name]["right"])
        assert all(Verdict(each).harmless for each in harmless), (name, first[name]["text"], second[name]["text"])
        assert (second[name]["wrong"], second[name]["gradients"]) == ("bug", gradients), (name, second[name]["text"])
    for name, reason in NOT_JUDGED.items():
        assert (second[name]["right"], reason in flat(second[name]["text"])) == ("inconclusive", True)


def test_one_report_names_the_rank_and_can_be_analyzed(tmp_path):
    program = """\
    import os, torch

    def backend(graph, _):
        return lambda *inputs: [each * (1 + (os.environ["RANK"] == "1")) for each in graph(*inputs)]

    class Model(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model(3, 2, bias=False))
    torch.compile(model, backend=backend)(torch.ones(4, 3)).sum().backward()
    torch.distributed.destroy_process_group()
    """
    write(tmp_path, "train.py", program)
    done = torchrun("-m", "torchverdict", "run", "train.py", cwd=tmp_path)
    (folder,) = (tmp_path / "torchverdict-runs").iterdir()
    assert (done.returncode, flat(done.stdout).count("The compiled program is wrong. On rank 1:")) == (1, 1), (
        done.stderr
    )
    assert sorted(os.listdir(folder / "ranks")) == ["0", "1"]
    report = torchverdict.analyze(folder, rerun=True)
    assert (report.ranks, report.findings[0].ranks, report.regions[0].calls_checked) == (2, [1], 2)
    assert "did not happen again" in flat(report) and "had a single rank" in flat(report)
    assert not any(finding.workaround for finding in report.findings)


def test_a_rank_that_stops_early_or_is_lost_is_no_pass():
    finished = Report(regions=[Region("f", calls=1, calls_checked=1)], ending=Ending(Stop.FINISHED))
    assert merged([finished, finished]).verdict == "identical"
    for other in (None, Report(ending=Ending(Stop.EXCEPTION, "KeyError"))):
        report = merged([finished, other])
        assert (report.verdict, report.ending.detail[:7]) == ("inconclusive", "rank 1:")


def test_the_tolerance_of_a_job_covers_every_rank():
    def rank(atol):
        finding = Finding(Verdict.ROUNDING, "It differs.", tolerance=Tolerance(1e-6, atol), top1_rows=4, top1_changed=1)
        return Report([finding], [Region("f", calls=9, calls_since_check=5)], ending=Ending(Stop.FINISHED))

    whole = merged([rank(1e-5), rank(1e-3)])
    (finding,) = whole.findings
    assert (finding.tolerance.atol, finding.top1_changed, whole.regions[0].calls_since_check) == (1e-3, 2, 5)


def test_one_rank_does_not_vouch_for_another():
    def report(findings=(), calls=1, ending=Stop.FINISHED, **others):
        return Report(list(findings), [Region("f", calls=calls, calls_checked=calls)], ending=Ending(ending), **others)

    harmless = [Finding(Verdict.ROUNDING, "It differs.")]
    assert merged([report(harmless), report(harmless, ending=Stop.ASSERTION)]).verdict == "rounding"
    for other in (report(ending=Stop.ASSERTION), report(harmless, doubts=["Call 9 raised."])):
        whole = merged([report(harmless), other])
        assert (whole.verdict, whole.summary[:10]) == ("inconclusive", "On rank 1:")
    assert merged([report(harmless), report(calls=0)]).not_checked == ["On rank 1: no compiled call was checked."]


@pytest.mark.parametrize(("alpha", "verdicts"), [(0.5, {"bug"}), (1, {"identical", "rounding"})])
@pytest.mark.slow
def test_a_job_with_a_real_miscompile_and_the_same_job_without(tmp_path, alpha, verdicts):
    def residual(x, weight):
        return torch.add(x @ weight, x, alpha=0.5)

    x = torch.randn(8, 8)
    if torch.allclose(torch.compile(residual)(x, x), residual(x, x), atol=1e-3):
        pytest.skip("this torch does not lose alpha when it fuses mm and add")
    program = f"""\
    import torch

    class Block(torch.nn.Linear):
        def forward(self, x):
            return torch.add(x @ self.weight, x, alpha={alpha})

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(Block(8, 8, bias=False))
    torch.compile(model)(torch.randn(8, 8)).square().sum().backward()
    torch.distributed.destroy_process_group()
    """
    write(tmp_path, "train.py", program)
    torchrun("-m", "torchverdict", "run", "--out", "out", "train.py", cwd=tmp_path)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["verdict"] in verdicts, report["regions"][0]["gradients_checked"]) == (True, 2), report["summary"]


@pytest.mark.slow
def test_a_bug_on_one_rank_is_analyzed_from_its_case(tmp_path):
    program = """\
    import os, torch

    def layer(x):
        return torch.relu(x * 2) + 1

    options = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"} if os.environ["RANK"] == "1" else {}
    torch.compile(layer, options=options)(torch.randn(8))
    """
    write(tmp_path, "train.py", program)
    torchrun("-m", "torchverdict", "run", "--out", "out", "train.py", cwd=tmp_path)
    finding = torchverdict.analyze(tmp_path / "out", rerun=True).findings[0]
    assert (finding.ranks, finding.source.line, finding.ops) == ([1], 4, ["aten.relu"])
    assert (finding.workaround.tested_on_case, finding.workaround.verified) == (True, False)
