"""What the tests in tests/cuda share."""

import contextlib
import gc

import torch
from torch import nn

import torchverdict


def network(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width)).cuda()


def watched_and_not(program):
    """The report, after making sure that watching changes no bit of what the program returns."""
    with torchverdict.watch(check_every=1) as session:
        seen = program()
    torch._dynamo.reset()
    torch.testing.assert_close(seen, program(), rtol=0, atol=0)
    return session.report


def assert_all_kernels_judged(report):
    """It is harmless, and nothing of it is left to the allowance."""
    assert report.verdict.harmless, str(report)
    assert all(each.kernels and each.kernels.checked == each.kernels.operators for each in report.findings), (
        report.details
    )
    left = {"skipped.kernels", "skipped.operators", "skipped.rewrites"}
    assert not left & {each.code for each in report.not_checked_reasons}, report.details


@contextlib.contextmanager
def with_room_for(size):
    """Let the process allocate only so many bytes more on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
