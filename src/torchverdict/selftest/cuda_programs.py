"""The correct programs for what only a GPU has: its libraries, its number formats and its ways to compile."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchverdict.compat.compiler.faults import has_triton_matmuls, scaled_mm
from torchverdict.selftest.case import GAIN, Case, Place, Step
from torchverdict.selftest.programs import Tensor, convnet, inference, training


def strided_convolution() -> Step:
    return inference(nn.Conv2d(3, 96, 3, stride=2, padding=1), torch.randn(64, 3, 32, 32))


def parallel_heads() -> Step:
    picture = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
    heads, classify = [nn.Linear(1024, 256) for _ in range(4)], nn.Linear(256, 10)

    def model(image: Tensor) -> Tensor:
        shared = picture(image)
        scores: Tensor = classify(sum(head(shared).relu() for head in heads))
        return scores

    return inference(model, torch.randn(4, 3, 32, 32))


def products_with_bias() -> Step:
    stem = nn.Sequential(nn.Conv2d(3, 32, 3), nn.MaxPool2d(2), nn.Conv2d(32, 64, 1), nn.GELU(), nn.Flatten())
    weights, biases = (torch.randn(3136, 256), torch.randn(256, 10)), (torch.randn(256), torch.randn(10))

    def model(image: Tensor) -> Tensor:
        return torch.mm((torch.mm(stem(image), weights[0]) + biases[0]).relu(), weights[1]) + biases[1]

    return inference(model, torch.randn(4, 3, 16, 16))


def tuned_classifier() -> Step:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    return inference(model, torch.randn(10, 3, 8, 8), mode="max-autotune")


def attention(backend: SDPBackend, dtype: torch.dtype, masked: bool = False, dropout: float = 0.0) -> Step:
    """Build an attention step whose sequence length is no multiple of 8, so that masks are padded."""
    query, key, value = (torch.randn(2, 4, 75, 64, dtype=dtype, requires_grad=True) for _ in range(3))
    mask = torch.rand(2, 1, 75, 75) < 0.8 if masked else None

    def model(value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query.sin(), key, value, mask, dropout, is_causal=not masked)

    step = training(model, value)
    return sdpa_kernel(backend)(step)


def deep_tf32(tuned: bool) -> Step:
    torch.set_float32_matmul_precision("high")
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512, bias=False), nn.ReLU())))
    if not tuned:
        return training(model, torch.randn(64, 512))
    # Force Triton, or cuBLAS may win all autotuning. On a small GPU, Inductor offers only cuBLAS.
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON" if has_triton_matmuls() else "ATEN"}
    return inference(model, torch.randn(64, 512), options=options)


def batch_norm_under_sum() -> Step:
    """Build a batch norm under a sum. A constant gradient vanishes in it, so all that is left is rounding."""
    model, x = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)), torch.randn(8, 16, 12, 12)
    fast = torch.compile(lambda x: model(x) * GAIN)
    return lambda: fast(x).sum().backward()


def recurrent(dtype: torch.dtype) -> Step:
    norm, lstm = nn.LayerNorm(32).to(dtype), nn.LSTM(32, 48, num_layers=2, bidirectional=True).to(dtype)
    return training(lambda x: lstm(x + norm(x))[0].tanh(), torch.randn(12, 8, 32, dtype=dtype))


def cuda_graphs() -> Step:
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)), torch.randn(32, 64)
    fast = torch.compile(lambda x: model(x) * GAIN, mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def steps() -> None:
        for _ in range(4):
            loss = fast(x).square().mean()
            # The last step's gradients are still there during the call, in memory that the graph reuses.
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return steps


def own_triton_kernel() -> Step:
    from torchverdict.selftest.triton_kernel import cubed

    return inference(lambda x: cubed(F.layer_norm(x, x.shape[-1:])) + x, torch.randn(64, 100))


def float8() -> Step:
    weight, scale = torch.randn(128, 512).to(torch.float8_e4m3fn), torch.tensor(0.125)

    def model(x: Tensor) -> Tensor:
        product = scaled_mm((x / scale).to(torch.float8_e4m3fn), weight.T, scale, scale, out_dtype=torch.bfloat16)
        return F.silu(product) + product

    return inference(model, torch.randn(64, 512))


_BOTH_GRAPHS = {Place.GRAPH: 1e-4, Place.BACKWARD_GRAPH: 1e-4}
_FLASH, _EFFICIENT, _CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION

CASES = [
    Case("max-autotune classifier", tuned_classifier, {Place.KERNEL: 1e-2}),
    Case("TF32 under max-autotune", partial(deep_tf32, tuned=True), {Place.GRAPH: 1e-4}),
    Case("TF32", partial(deep_tf32, tuned=False), {Place.KERNEL: 1e-4}),
    Case("strided convolution", strided_convolution, {Place.KERNEL: 1e-4}),
    Case("parallel linear heads", parallel_heads, {Place.GRAPH: 1e-4}),
    Case("convolutions, then mm + bias", products_with_bias, {Place.GRAPH: 1e-4}),
    Case("flash attention", partial(attention, _FLASH, torch.bfloat16), _BOTH_GRAPHS),
    Case("flash attention, dropout", partial(attention, _FLASH, torch.float16, dropout=0.2), _BOTH_GRAPHS),
    Case("efficient attention, mask", partial(attention, _EFFICIENT, torch.bfloat16, masked=True), _BOTH_GRAPHS),
    Case("efficient attention, float32", partial(attention, _EFFICIENT, torch.float32, True, 0.2), _BOTH_GRAPHS),
    Case("cuDNN attention", partial(attention, _CUDNN, torch.bfloat16), _BOTH_GRAPHS),
    Case("cuDNN attention, dropout", partial(attention, _CUDNN, torch.float16, True, 0.2), _BOTH_GRAPHS),
    Case("math attention", partial(attention, SDPBackend.MATH, torch.bfloat16), _BOTH_GRAPHS),
    Case("cuDNN convolution in TF32", partial(convnet, torch.float32, channels=32), _BOTH_GRAPHS),
    Case("cuDNN batch norm", batch_norm_under_sum, {Place.BACKWARD_GRAPH: 1e-4}),
    Case("cuDNN RNN in TF32", partial(recurrent, torch.float32), _BOTH_GRAPHS),
    Case("cuDNN RNN in float16", partial(recurrent, torch.float16), _BOTH_GRAPHS),
    Case("reduce-overhead", cuda_graphs, {Place.BACKWARD_KERNEL: 1e-4}),
    Case("own Triton kernel", own_triton_kernel, {Place.KERNEL: 1e-4}),
    Case("float8 matmul", float8, {Place.KERNEL: 1e-3}),
]
