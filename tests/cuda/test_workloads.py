"""What users run. Each is harmless with nothing left to the allowance, and a bug with a fault of 0.1% in a kernel."""

import contextlib
import runpy

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import assert_all_kernels_judged
from support import ROOT, needs_cuda
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from wrong_triton import wrong_kernel

import torchverdict

pytestmark = needs_cuda

# Each with an operator for which Inductor generates a kernel.
FOUNDING = {
    "strided_stem_conv": "convolution",
    "parallel_linear_heads": "relu",
    "conv_gelu_mm_bias_chain": "max_pool2d",
    "conv_classifier_autotuned": "relu",
}


@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize("name", FOUNDING)
def test_a_founding_case_with_its_own_settings(name, factor):
    with (
        wrong_kernel(FOUNDING[name], factor),
        torch.device("cuda"),
        torchverdict.watch() as session,
        contextlib.suppress(AssertionError),  # its own test fails on rounding, which is what it was reported for
    ):
        runpy.run_path(str(ROOT / "corpus" / f"{name}.py"))
    assert session.report.total("calls_checked"), str(session)
    if factor == 1:
        assert_all_kernels_judged(session.report)
    else:
        assert session.verdict == "bug", str(session)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.to_heads, self.from_heads = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width), nn.Dropout(0.1))

    def forward(self, x):
        heads = self.to_heads(self.first_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.from_heads(mixed), 0.1)
        return x + self.mlp(self.second_norm(x))


class Transformer(nn.Module):
    def __init__(self, words=64, width=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def train(mode):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = Transformer().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    fast, step = torch.compile(model, mode=mode), torch.compile(optimizer.step)
    for ids in torch.randint(64, (3, 4, 16), device="cuda"):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = fast(ids)
        loss.backward()
        step()


@pytest.mark.parametrize(
    ("mode", "op", "phase"),
    [
        ("default", None, None),
        ("reduce-overhead", None, None),
        ("default", "gelu", "forward"),
        ("default", "native_layer_norm_backward", "backward"),
        ("default", "_foreach_", "forward"),
    ],
)
def test_a_transformers_training_step_from_a_warm_cache(monkeypatch, tmp_path, mode, op, phase):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with wrong_kernel(op, phase=phase, cached=True) if op else contextlib.nullcontext():
        train(mode)
    hits = counters["inductor"]["fxgraph_cache_hit"]
    with torchverdict.watch() as session:
        train(mode)
    assert counters["inductor"]["fxgraph_cache_hit"] > hits
    if op is None:
        assert_all_kernels_judged(session.report)
        assert (session.report.total("calls_checked"), session.report.total("gradients_checked")) == (6, 3)
    else:
        assert (session.verdict, session.report.findings[0].phase) == ("bug", phase), str(session)
