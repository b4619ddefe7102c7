"""`compare` on code whose inside cannot be seen."""

import ctypes
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat

import torchverdict

_numbers = itertools.count()


def kernel(function, takes_float32=False):
    def checked(x: torch.Tensor) -> torch.Tensor:
        assert takes_float32 or x.dtype is not torch.float32
        return function(x).to(x.dtype)

    return torch.library.custom_op(f"test_compare::kernel{next(_numbers)}", checked, mutates_args=())


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def scale_of(x):
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)


def rows(count=32, dtype=torch.bfloat16):
    return (torch.randn(count, 128) * torch.rand(count, 1).add(0.5)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "inside",
    [
        lambda x: x * scale_of(x).to(x.dtype),
        lambda x: x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt(),
        lambda x: x * 128**0.5 / ((x * x).sum(-1, keepdim=True) + 128e-6).sqrt(),
    ],
)
def test_a_kernel_that_rounds_in_other_places_is_not_accused(inside, dtype):
    for count in 1, 32:
        report = torchverdict.compare(norm, kernel(inside), rows(count, dtype))
        assert report.verdict.harmless, str(report)


@pytest.mark.parametrize("factor", [0.998, 1.002])
def test_a_scale_of_a_fifth_of_a_percent_in_a_kernel_that_takes_only_bfloat16(factor):
    report = torchverdict.compare(norm, kernel(lambda x: x * scale_of(x) * factor), rows(16))
    assert codes(report.findings[0]) == ["fault.systematic"], str(report)
    assert report.findings[0].reasons[0].facts["share"] == pytest.approx(factor - 1, rel=0.1)


def test_the_stated_resolution_is_true():
    x = rows()
    report = torchverdict.compare(norm, kernel(lambda x: x * scale_of(x).to(x.dtype)), x)
    scale, any_fault = report.findings[0].reasons[0].facts["scale"], report.findings[0].resolution
    assert f"A wrong scale would show from {scale:.2%}" in " ".join(str(report).split())
    noise = torch.randn(x.shape) * any_fault * 1.5
    for inside in lambda x: x * scale_of(x).to(x.dtype).float() * (1 + 1.5 * scale), lambda x: x * scale_of(x) + noise:
        assert not torchverdict.compare(norm, kernel(inside), x).verdict.harmless


def test_a_kernel_that_takes_float32_is_judged_as_sharply_as_that():
    fused = torch.library.custom_op(
        "test_compare::with_epsilon",
        lambda x, eps: F.rms_norm(x.float(), (128,), eps=eps).to(x.dtype),
        mutates_args=(),
        schema="(Tensor x, float eps) -> Tensor",
    )
    report = torchverdict.compare(norm, lambda x: fused(x, 1e-4), rows())
    assert "With 1e-06 in place of the 0.0001 in test_compare.with_epsilon" in flat(report)


def test_a_kernel_that_rounds_to_16_bits_whatever_it_is_given_is_not_accused():
    report = torchverdict.compare(norm, kernel(lambda x: x * scale_of(x).bfloat16(), takes_float32=True), rows())
    assert (report.verdict, "given float32" in flat(report)) == ("rounding", False), str(report)


def test_a_fault_only_in_16_bits_is_not_cleared_by_float32():
    fused = kernel(lambda x: x * scale_of(x) * (1 if x.dtype is torch.float32 else 1.004), takes_float32=True)
    assert torchverdict.compare(norm, fused, rows()).verdict == "bug"


def test_a_tail_that_a_kernel_gets_wrong():
    report = torchverdict.compare(norm, kernel(lambda x: F.pad((x * scale_of(x))[:, :-2], (0, 2))), rows())
    assert (report.verdict, "only [:, 126:] is wrong" in flat(report)) == ("bug", True), str(report)


def test_partial_sums_may_be_rounded():
    weight = torch.randn(128, 48).bfloat16()
    split = kernel(lambda x: sum(a @ b for a, b in zip(x.chunk(4, 1), weight.chunk(4), strict=True)))
    for dtype in torch.bfloat16, torch.float16:
        weight.data = weight.to(dtype)
        assert torchverdict.compare(lambda x: x @ weight, split, rows(40, dtype)).verdict == "rounding"


def test_rounding_that_has_one_sign_for_similar_values_is_no_pattern():
    gelu = kernel(lambda x: x * 0.5 + x * 0.5 * torch.erf(x.float() * 0.5**0.5).to(x.dtype))
    for seed in 11, 18:
        x = (torch.randn(48, 250, generator=torch.Generator().manual_seed(seed)) * 3).bfloat16()
        assert torchverdict.compare(F.gelu, gelu, x).verdict == "rounding"


def test_subnormal_results_are_no_pattern():
    twice_rounded = kernel(lambda x: (x.float().softmax(-1) / 400).half().float() * 1.5)
    report = torchverdict.compare(
        lambda x: (x.float().softmax(-1) * 0.00375).half(), twice_rounded, rows(64, torch.float16) * 2
    )
    assert report.verdict == "rounding", str(report)


def test_a_float32_kernel_with_fewer_digits_is_inconclusive():
    fused = kernel(lambda x: x.half().float() @ x.half().float().T, takes_float32=True)
    report = torchverdict.compare(lambda x: x @ x.T, fused, rows(dtype=torch.float32))
    assert (report.verdict, "input_precision" in flat(report)) == ("inconclusive", True), str(report)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.002, "bug")])
def test_code_that_writes_through_a_pointer_or_runs_in_numpy(factor, verdict):
    inside = kernel(lambda x: x * scale_of(x).to(x.dtype).float() * factor if factor == 1 else x * scale_of(x) * factor)

    def extension(x):
        out, values = torch.empty_like(x), inside(x)
        ctypes.memmove(out.data_ptr(), values.data_ptr(), values.nbytes)
        return out

    def in_numpy(x):
        return torch.from_numpy(inside(x).float().numpy() * 1).to(x.dtype)

    assert [torchverdict.compare(norm, each, rows()).verdict for each in (extension, in_numpy)] == [verdict] * 2


def test_a_sum_into_memory_that_was_never_written():
    def accumulate(x):
        total = torch.empty(128, dtype=x.dtype)
        for part in x.chunk(2):
            total += part.sum(0)
        return total

    report = torchverdict.compare(lambda x: x.sum(0), accumulate, rows())
    assert (codes(report.findings[0]), "torch.empty" in flat(report)) == (["fault.unwritten"], True)


def test_a_kernel_without_a_backward_pass():
    fused, x = kernel(norm), rows().requires_grad_()
    report = torchverdict.compare(norm, fused, x)
    assert (report.verdict, "under `torch.no_grad()`" in flat(report)) == ("bug", True)
    with torch.no_grad():
        assert torchverdict.compare(norm, fused, x).verdict.harmless
