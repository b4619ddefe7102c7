"""`compare` on a GPU, and with Triton kernels of the program's own."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import codes, flat, needs_cuda, python

import torchverdict

pytestmark = needs_cuda
KERNELS = Path(__file__).with_name("triton_kernels.py")


@pytest.fixture(scope="module")
def kernels():
    return runpy.run_path(KERNELS)


def norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_triton_kernel(kernels, dtype):
    x, fused = torch.randn(16, 100, device="cuda", dtype=dtype) / 10, kernels["rms_norm"]
    assert torchverdict.compare(norm, fused, x).verdict == "rounding"
    wrong = torchverdict.compare(norm, lambda x: fused(x, eps=1e-5), x)
    assert "With 1e-06 in place of the 1e-05 in _norm" in flat(wrong)
    short = torchverdict.compare(norm, lambda x: fused(x, rows=15), x)
    assert (codes(short.findings[0]), "_norm[" in flat(short)) == (["fault.unwritten"], True)


def test_a_product_on_tensor_cores(kernels):
    def reference(x):
        return sum(a @ b for a, b in zip(x.chunk(2, 1), x.chunk(2), strict=True))

    x, square = torch.randn(32, 32, device="cuda"), kernels["square"]
    assert torchverdict.compare(reference, square, x.bfloat16()).verdict == "rounding"
    assert torchverdict.compare(reference, lambda x: square(x, "ieee"), x).verdict == "rounding"
    assert codes(torchverdict.compare(reference, square, x).findings[0]) == ["doubt.fewer_digits"]


@pytest.mark.parametrize(("scale", "verdict"), [(64**-0.5, "rounding"), (0.1251, "bug")])
def test_fused_attention_against_attention_by_hand(scale, verdict):
    def by_hand(q, k, v):
        future = torch.ones(48, 48, dtype=torch.bool, device="cuda").triu(1)
        return (q @ k.mT * scale).masked_fill(future, -torch.inf).softmax(-1) @ v

    heads = [torch.randn(2, 2, 48, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    report = torchverdict.compare(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), by_hand, heads)
    assert report.verdict == verdict, str(report)
    assert verdict == "rounding" or "With 0.125 in place of" in flat(report)


def test_tritons_interpreter_is_not_accused_of_truncating(monkeypatch):
    program = """\
import torch, torchverdict, triton_kernels
x = torch.randn(16, 100).bfloat16()
print(torchverdict.assert_equivalent(lambda x: x / (x * x).mean(-1, True).add(1e-6).sqrt(), triton_kernels.rms_norm, x))
print(torchverdict.compare(lambda x: x @ x, triton_kernels.square, x[:, :16].contiguous()))
"""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(torchverdict.__file__).parents[1]))
    done = python("-c", program, cwd=KERNELS.parent)
    text = " ".join(done.stdout.split())
    assert "made to round, as a GPU does" in text, done.stderr
    assert "INCONCLUSIVE" in text and "cannot compute with bfloat16" in text
