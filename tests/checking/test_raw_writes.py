"""Extensions and NumPy write through pointers, which the dispatcher does not see."""

import ctypes

import pytest
import torch
from support import codes, first_output

import torchverdict


@torch.compiler.disable
def by_pointer(x):
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result


@torch.compiler.disable
def by_numpy(x):
    result = torch.empty_like(x)
    array = result.numpy()
    array[:] = 1
    half = result * 0.5
    array[:] = x.numpy()
    return result + half


@pytest.mark.parametrize("copy", [by_pointer, by_numpy])
@pytest.mark.parametrize(("scale", "verdict"), [(1, "identical"), (1 + 2**-23, "rounding"), (-3, "bug")])
def test_what_they_write_is_not_unwritten_memory(copy, scale, verdict):
    backend = first_output(lambda output: output * scale)
    assert torchverdict.check(lambda x: copy(x) * 3, torch.randn(300), backend=backend).verdict == verdict


def test_rounding_that_goes_into_them_is_not_blamed_on_the_compiler():
    x = torch.randn(64, 64, dtype=torch.bfloat16)
    report = torchverdict.check(lambda x: by_pointer((x * 0.3 + 1).sin()).float() * 3, x)
    assert codes(report.findings[0]) == ["rounding.kernel_by_kernel"]


def test_memory_that_nothing_writes_is_still_unspecified():
    backend = first_output(lambda output: output + 1)
    assert torchverdict.check(lambda x: x.new_empty(8) * 2, torch.ones(1), backend=backend).verdict == "unspecified"
