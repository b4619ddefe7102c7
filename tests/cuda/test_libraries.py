"""The references for cuDNN, cuBLAS and fused attention, against those kernels themselves."""

import pytest
import torch
import torch.nn.functional as F
from support import ScaleGradient, first_output, inductor_then, needs_real_gpu, replay_errors, rule
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import torchverdict
from torchverdict.judge.reference import placement

pytestmark = needs_real_gpu

FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION


def leaf(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def with_gradients(function, leaves):
    def both():
        result = function()
        return result, *torch.autograd.grad(result, leaves, torch.ones_like(result).cumsum(-1).sin())

    return both


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("backend", "form"),
    [
        *((backend, "causal") for backend in (FLASH, EFFICIENT, CUDNN)),
        *((backend, "grouped") for backend in (FLASH, CUDNN)),
        *((backend, "mask") for backend in (EFFICIENT, CUDNN)),
        (EFFICIENT, "learned bias"),
        (EFFICIENT, "blind query"),
        (EFFICIENT, "packed"),
        (FLASH, "from the end"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_reference_of_attention_is_what_the_kernel_computes(backend, form, dropout):
    keys, heads = 75 if form in ("causal", "packed") else 141, 2 if form == "grouped" else 4
    leaves = query, key, value = [leaf(2, 4, 75, 64), leaf(2, heads, keys, 64), leaf(2, heads, keys, 64)]
    mask = torch.rand(2, 1, 75, keys, device="cuda") < 0.8 if form in ("mask", "blind query") else None
    if form == "blind query":
        mask[:, :, 5] = False
    elif form == "learned bias":
        leaves.append(mask := leaf(2, 4, 75, keys))
    elif form == "from the end":
        mask = causal_lower_right(75, keys)
    elif form == "packed":
        leaves = [leaf(2, 75, 3, 4, 64)]

    def attend():
        operands = leaves[0].permute(2, 0, 3, 1, 4).unbind() if form == "packed" else (query, key, value)
        return F.scaled_dot_product_attention(*operands, mask, dropout, form == "causal", enable_gqa=heads == 2)

    with sdpa_kernel(backend):
        errors = replay_errors(with_gradients(attend, leaves))
    # Neither zero, as a rerun of the kernel would be, nor more than float16's rounding.
    assert all(1e-5 < each < 2e-3 for each in errors), errors


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 16, "batch_first": True}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "tanh"}),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_the_reference_of_a_recurrent_layer_is_what_cudnn_computes(kind, options, packed):
    torch.backends.cudnn.allow_tf32 = False
    layer, x = kind(24, 32, **options).cuda(), leaf(4, 4, 24, dtype=torch.float32)

    def run():
        if packed:
            return layer(nn.utils.rnn.pack_padded_sequence(x, [4, 3, 3, 1]))[0].data
        return layer(x)[0]

    errors = replay_errors(with_gradients(run, [x, *layer.parameters()]))
    assert all(0 < each < 2e-5 for each in errors), errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_reference_of_batch_norm_is_what_cudnn_computes(dtype, layout):
    layer, x = nn.BatchNorm2d(16).cuda(), leaf(8, 16, 9, 9, dtype=dtype)
    both = with_gradients(lambda: layer(x.contiguous(memory_format=layout)), [x, layer.weight])
    errors = replay_errors(lambda: (*both(), layer.running_var))
    assert max(errors) < 4 * torch.finfo(dtype).eps * 8, errors


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("depth", [128, 4096])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_float8_product_may_add_as_this_gpu_does(fast, depth, by_row):
    left, right = (torch.rand(rows, depth, device="cuda").to(torch.float8_e4m3fn) for rows in (64, 128))
    scales = [torch.rand(shape if by_row else (), device="cuda") + 1 for shape in ((64, 1), (1, 128))]

    def product(fast):
        return torch._scaled_mm(left, right.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    exact = (left.double() @ right.double().T * scales[0] * scales[1]).bfloat16()
    assert rule(lambda: product(fast), compiled=exact).verdict.harmless
    assert rule(lambda: product(fast), compiled=exact * 1.5).verdict == "bug"


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN], ids=lambda each: each.name)
@pytest.mark.parametrize(("scale", "verdict"), [(1, "unspecified"), (1.2, "bug")])
def test_a_wrong_gradient_behind_the_dropout_of_attention(backend, scale, verdict):
    def model(x):
        x = F.dropout(x.sin(), 0.1)
        return F.scaled_dot_product_attention(x, x.cos(), x, dropout_p=0.2)

    faulty = inductor_then(lambda output: ScaleGradient.apply(output, scale))
    with sdpa_kernel(backend):
        report = torchverdict.check(model, leaf(2, 4, 64, 64, dtype=torch.bfloat16), backend=faulty)
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "rounding"), (1.1, "bug")])
def test_a_reference_on_the_cpu_needs_no_kernel_of_the_gpus(monkeypatch, scale, verdict):
    monkeypatch.setattr(placement, "has_float64", lambda _: False)
    norm = nn.BatchNorm2d(4).cuda()

    def model(x):
        x = norm(x * 0.3).half()
        return F.scaled_dot_product_attention(x, x.sin() * 0.7, x)

    backend = inductor_then(lambda output: output * scale)
    report = torchverdict.check(model, leaf(2, 4, 64, 64, dtype=torch.float32), backend=backend)
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("positive", [False, True])
def test_triton_truncates_to_tf32_layer_after_layer(positive):
    torch.set_float32_matmul_precision("high")
    draw = (lambda *shape: torch.rand(*shape) / 256) if positive else (lambda *shape: torch.randn(*shape) / 16)
    weight, x = draw(512, 512).cuda(), torch.rand(64, 512, device="cuda")

    def model(x):
        for _ in range(16):
            x = (x @ weight).relu()
        return x

    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    report = torchverdict.check(model, x, options=options)
    assert report.verdict == "rounding", str(report)
    assert torchverdict.check(model, x, backend=first_output(lambda output: output * 1.25)).verdict == "bug"


@pytest.mark.parametrize("function", [torch.sigmoid, torch.exp, F.silu, F.softplus, lambda x: x.softmax(-1)])
def test_exponentials_of_large_arguments(function):
    report = torchverdict.check(function, 10 * torch.randn(256, 1024, device="cuda"))
    assert report.verdict.harmless, str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 7])
def test_convolutions_by_whichever_algorithm_is_fastest(monkeypatch, dtype, size):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.backends.cudnn.allow_tf32 = False
    model = nn.Sequential(nn.Conv2d(64, 64, size, padding=1), nn.SiLU(), nn.Conv2d(64, 64, size)).to("cuda", dtype)
    report = torchverdict.check(model, leaf(16, 64, 28, 28, dtype=dtype))
    assert report.verdict.harmless, str(report)
